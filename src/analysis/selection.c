/* Finds the processes, measure and times that a query means. */
#include <inttypes.h>
#include <stdio.h>

#include "analysis/walk.h"
#include "base/clock.h"
#include "base/text.h"

#define MEASURES_LISTED 12

void kymo_selection_deinit(struct kymo_selection *selection)
{
    free(selection->threads);
    free(selection->processes);
    *selection = (struct kymo_selection){ 0 };
}

bool kymo_task_matches(const struct kymo_trace *trace, const char *wanted, pid_t id,
                       kymo_string_id name)
{
    char number[16];
    snprintf(number, sizeof(number), "%d", id);
    return strcmp(wanted, number) == 0 || strcmp(wanted, kymo_trace_text(trace, name)) == 0;
}

static struct kymo_error *ignore(KYMO_UNUSED void *context,
                                 KYMO_UNUSED const struct kymo_trace_event *event)
{
    return NULL;
}

static struct kymo_error *select_process(const struct kymo_trace *trace, const char *wanted,
                                         bool *chosen)
{
    struct kymo_nearest nearest = { .wanted = wanted };
    bool found = false;
    KYMO_ARRAY_FOREACH(item, &trace->processes) {
        const struct kymo_trace_process *process = *item;
        /* Tools such as top show the main thread's name, which may differ. */
        const struct kymo_trace_thread *main_thread = process->main_thread;
        if (kymo_task_matches(trace, wanted, process->pid, process->name) ||
            (main_thread && kymo_task_matches(trace, wanted, process->pid, main_thread->name)))
            found = chosen[process->index] = true;
        else if (process->name && !found)
            kymo_nearest_offer(&nearest, kymo_trace_text(trace, process->name));
    }
    if (found)
        return NULL;
    if (!nearest.best || !wanted[strspn(wanted, "0123456789")])
        return kymo_error_format(KYMO_ERROR_NOT_FOUND, "the trace has no process '%s'", wanted);
    return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                             "the trace has no process '%s'; the nearest name is '%s'", wanted,
                             nearest.best);
}

static struct kymo_error *select_processes(const struct kymo_query *query,
                                           const struct kymo_trace *trace,
                                           struct kymo_selection *selection)
{
    selection->process_count = trace->processes.count;
    selection->thread_count = trace->threads.count;
    selection->processes = calloc(selection->process_count + 1, sizeof(bool));
    selection->threads = calloc(selection->thread_count + 1, sizeof(bool));
    if (!selection->processes || !selection->threads)
        return kymo_error_no_memory();
    for (size_t i = 0; i < query->process_count; i++) {
        struct kymo_error *err = select_process(trace, query->processes[i], selection->processes);
        if (err)
            return kymo_error_wrap(err, "%s", query->path);
    }
    KYMO_ARRAY_FOREACH(thread, &trace->threads)
        selection->threads[(*thread)->index] = selection->processes[(*thread)->process->index];
    return NULL;
}

bool kymo_selection_has_sample(struct kymo_selection *selection, const struct kymo_trace *trace,
                               const struct kymo_trace_event *sample)
{
    for (size_t i = 0; !selection->measure && i < trace->measures.count; i++)
        if (trace->measures.items[i].follows_time)
            selection->measure = i + 1;
    selection->measure = KYMO_MAX(selection->measure, 1);
    const struct kymo_trace_measure *measure = kymo_selection_measure(selection, trace);
    return measure && measure->name == sample->name;
}

void kymo_measures_list(const struct kymo_trace *trace, const struct kymo_trace_measure *except,
                        struct kymo_buffer *out)
{
    size_t listed = 0;
    KYMO_ARRAY_FOREACH(measure, &trace->measures) {
        if (measure == except)
            continue;
        kymo_buffer_printf(out, "%s", listed ? ", " : "");
        if (listed++ == MEASURES_LISTED) {
            kymo_buffer_printf(out, "...");
            return;
        }
        kymo_buffer_printf(out, "%s (%" PRIu64 ")", kymo_trace_text(trace, measure->name),
                           measure->samples);
    }
}

/* perf's modifiers and terms may be left off a name, if that still means one measure. */
static struct kymo_error *select_measure(const struct kymo_query *query,
                                         const struct kymo_trace *trace, size_t *number)
{
    size_t length = strlen(query->event), matches = 0;
    for (size_t i = 0; i < trace->measures.count; i++) {
        const char *name = kymo_trace_text(trace, trace->measures.items[i].name);
        if (strncmp(name, query->event, length) != 0 || !strchr(":/,", name[length]))
            continue;
        *number = i + 1;
        if (!name[length])
            return NULL;
        matches++;
    }
    if (matches == 1)
        return NULL;
    KYMO_AUTO_BUFFER struct kymo_buffer known = { 0 };
    kymo_measures_list(trace, NULL, &known);
    return kymo_error_format(KYMO_ERROR_NOT_FOUND, "%s has %s '%s'; it has samples of %s",
                             query->path, matches ? "several events named" : "no event",
                             query->event, known.size ? kymo_buffer_text(&known) : "none");
}

struct kymo_error *kymo_selection_prepare(const struct kymo_query *query,
                                          struct kymo_selection *selection)
{
    selection->to_ns = UINT64_MAX;
    if (!query->process_count && !query->event && !query->from.from_end && !query->to.from_end)
        return NULL;

    KYMO_AUTO(kymo_trace_deinit) struct kymo_trace trace = { 0 };
    struct kymo_read_hooks hooks = { .progress = query->hooks.progress,
                                     .context = query->hooks.context,
                                     .ignores_arguments = true };
    struct kymo_error *err = kymo_trace_read(&trace, query->path, &hooks, ignore, NULL);
    if (!err && query->event)
        err = select_measure(query, &trace, &selection->measure);
    if (err)
        return err;
    if (query->from.from_end)
        selection->from_ns = kymo_clock_before(trace.end_ns, query->from.offset_ns);
    if (query->to.from_end)
        selection->to_ns = kymo_clock_before(trace.end_ns, query->to.offset_ns);
    return query->process_count ? select_processes(query, &trace, selection) : NULL;
}
