/* The summary as JSON: times in nanoseconds, sizes in bytes. */
#include "analysis/render.h"
#include "base/text.h"

void kymo_json_finish(struct json_object *report, struct kymo_buffer *out)
{
    int flags = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    const char *json = kymo_json_print(report, flags);
    out->failed |= !json;
    kymo_text_append_json(out, json ? json : "");
    kymo_buffer_append(out, "\n", 1);
    json_object_put(report);
}

/* Returns the member, borrowed; or NULL, which every setter accepts. */
struct json_object *kymo_json_add_array(struct json_object *object, const char *key)
{
    kymo_json_set(object, key, json_object_new_array());
    return json_object_object_get(object, key);
}

struct json_object *kymo_json_add_row(struct json_object *array)
{
    size_t index = array ? json_object_array_length(array) : 0;
    kymo_json_append(array, json_object_new_object());
    return array ? json_object_array_get_idx(array, index) : NULL;
}

void kymo_json_set_name(struct json_object *object, const char *key, const struct kymo_trace *trace,
                        kymo_string_id name)
{
    kymo_json_set_text(object, key, kymo_trace_text(trace, name));
}

void kymo_json_set_stack(struct json_object *object, const char *key,
                         const struct kymo_trace *trace, kymo_stack_id stack)
{
    struct json_object *names = kymo_json_add_array(object, key);
    KYMO_STACK_FOREACH(at, trace, stack)
        kymo_json_append(
            names, kymo_json_string(kymo_trace_text(trace, kymo_stack_frame(trace, at)->function)));
}

static void set_process(struct json_object *object, const struct kymo_trace *trace,
                        const struct kymo_trace_process *process)
{
    kymo_json_set_uint(object, "pid", (uint32_t)process->pid);
    kymo_json_set_name(object, "process", trace, process->name);
}

void kymo_json_set_thread(struct json_object *object, const char *key,
                          const struct kymo_trace *trace, const struct kymo_trace_thread *thread)
{
    if (!thread)
        return;
    struct json_object *member = json_object_new_object();
    kymo_json_set_uint(member, "tid", (uint32_t)thread->tid);
    kymo_json_set_name(member, "name", trace, thread->name);
    set_process(member, trace, thread->process);
    kymo_json_set(object, key, member);
}

static void set_durations(struct json_object *object, const char *key,
                          const struct kymo_durations *durations)
{
    struct json_object *member = json_object_new_object();
    kymo_json_set_uint(member, "count", durations->count);
    kymo_json_set_uint(member, "total_ns", durations->total_ns);
    kymo_json_set_uint(member, "max_ns", durations->max_ns);
    kymo_json_set_uint(member, "max_at_ns", durations->max_at_ns);
    kymo_json_set(object, key, member);
}

static struct json_object *trace_json(const struct kymo_summary *summary)
{
    static const char *const endings[] = { "whole", "truncated", "damaged" };
    const struct kymo_trace *trace = &summary->trace;
    const struct kymo_recording *recording = &summary->recording;
    struct json_object *object = json_object_new_object(), *labels = json_object_new_object();
    kymo_json_set_text(object, "path", summary->path);
    kymo_json_set_text(object, "file", endings[trace->ending]);
    kymo_json_set_uint(object, "start_ns", trace->start_ns);
    kymo_json_set_uint(object, "end_ns", trace->end_ns);
    kymo_json_set_uint(object, "from_ns", summary->selection.from_ns);
    kymo_json_set_uint(object, "to_ns", summary->selection.to_ns);
    kymo_json_set_uint(object, "events", trace->events);
    kymo_json_set_uint(object, "unknown_packets", trace->unknown_packets);
    kymo_json_set_uint(object, "skipped_events", trace->skipped_events);
    kymo_json_set_uint(object, "gaps", trace->gaps);
    kymo_json_set_name(object, "host", trace, recording->host);
    kymo_json_set_name(object, "boot_id", trace, recording->boot_id);
    kymo_json_set_name(object, "kernel", trace, trace->kernel_release);
    kymo_json_set_name(object, "wall_time", trace, recording->wall_time);
    kymo_json_set_name(object, "target", trace, recording->target);
    KYMO_ARRAY_FOREACH(label, &recording->labels) {
        KYMO_AUTO_JSON struct json_object *key =
            kymo_json_string(kymo_trace_text(trace, label->key));
        if (key)
            kymo_json_set_name(labels, json_object_get_string(key), trace, label->value);
    }
    kymo_json_set(object, "labels", labels);
    return object;
}

static void add_notices(const struct kymo_summary *summary, struct json_object *array)
{
    KYMO_AUTO_BUFFER struct kymo_buffer notices = { 0 };
    kymo_summary_notices(summary, &notices);
    KYMO_AUTO_FREE char *lines = strdup(kymo_buffer_text(&notices));
    for (char *rest = lines; rest && *rest;)
        kymo_json_append(array, kymo_json_string(strsep(&rest, "\n")));
}

struct json_object *kymo_heading_json(const struct kymo_summary *summary)
{
    const struct kymo_trace *trace = &summary->trace;
    struct json_object *report = json_object_new_object();
    kymo_json_set(report, "trace", trace_json(summary));
    add_notices(summary, kymo_json_add_array(report, "notices"));

    struct json_object *array = kymo_json_add_array(report, "triggers");
    KYMO_ARRAY_FOREACH(trigger, &summary->triggers) {
        struct json_object *row = kymo_json_add_row(array);
        kymo_json_set_name(row, "name", trace, trigger->name);
        kymo_json_set_name(row, "subject", trace, trigger->subject);
        kymo_json_set_name(row, "detail", trace, trigger->detail);
        kymo_json_set_name(row, "wall_time", trace, trigger->wall_time);
        kymo_json_set_uint(row, "time_ns", trigger->time_ns);
        kymo_json_set_uint(row, "pid", (uint32_t)trigger->pid);
        kymo_json_set_uint(row, "tid", (uint32_t)trigger->tid);
        kymo_json_set_uint(row, "suppressed", trigger->suppressed);
    }
    array = kymo_json_add_array(report, "sources");
    KYMO_ARRAY_FOREACH(source, &summary->recording.sources) {
        struct json_object *row = kymo_json_add_row(array);
        kymo_json_set_name(row, "name", trace, source->name);
        kymo_json_set_uint(row, "events", source->events);
        kymo_json_set_uint(row, "lost", source->lost);
    }
    return report;
}

static void add_cpu(const struct kymo_summary *summary, size_t rows, struct json_object *report)
{
    static const char *const bases[] = { "none", "samples", "proc", "sched" };
    const struct kymo_trace *trace = &summary->trace;
    kymo_json_set_text(report, "cpu_from", bases[summary->cpu_basis]);
    struct json_object *array = kymo_json_add_array(report, "processes");
    KYMO_ARRAY_FOREACH_FIRST(process, &summary->processes, rows) {
        struct json_object *row = kymo_json_add_row(array);
        set_process(row, trace, process->process);
        kymo_json_set_name(row, "command", trace, process->process->command);
        kymo_json_set_uint(row, "cpu_ns", process->activity.cpu_ns);
        kymo_json_set_uint(row, "samples", process->activity.samples);
        set_durations(row, "runnable", &process->activity.runnable);
        kymo_json_set_uint(row, "uninterruptible_ns", process->activity.uninterruptible_ns);
    }
    if (summary->held_up) {
        kymo_json_set_thread(report, "held_up", trace, summary->held_up);
        set_durations(json_object_object_get(report, "held_up"), "spells",
                      &summary->threads.items[summary->held_up->index].spells);
    }
    array = kymo_json_add_array(report, "quotas");
    KYMO_ARRAY_FOREACH(quota, &summary->quotas) {
        struct json_object *row = kymo_json_add_row(array);
        kymo_json_set_name(row, "cgroup", trace, quota->cgroup);
        kymo_json_set_uint(row, "throttled_ns", kymo_series_growth(&quota->throttled_ns));
    }
}

static void add_spans(const struct kymo_summary *summary, size_t rows, struct json_object *array)
{
    KYMO_ARRAY_FOREACH_FIRST(span, &summary->spans, rows) {
        struct json_object *row = kymo_json_add_row(array);
        kymo_json_set_name(row, "name", &summary->trace, span->name);
        kymo_json_set_uint(row, "count", span->count);
        kymo_json_set_uint(row, "unfinished", span->unfinished);
        kymo_json_set_uint(row, "total_ns", span->total_ns);
        kymo_json_set_uint(row, "self_ns", span->self_ns);
        kymo_json_set_uint(row, "p50_ns", span->p50_ns);
        kymo_json_set_uint(row, "p99_ns", span->p99_ns);
        kymo_json_set_uint(row, "max_ns", span->max_ns);
    }
}

static void add_events(const struct kymo_summary *summary, struct json_object *report)
{
    const struct kymo_trace *trace = &summary->trace;
    const struct kymo_trace_measure *chosen = kymo_selection_measure(&summary->selection, trace);
    if (chosen)
        kymo_json_set_name(report, "event", trace, chosen->name);
    kymo_json_set_uint(report, "samples", summary->cpu_profile.count);
    kymo_json_set_uint(report, "weight", summary->cpu_profile.weight);
    struct json_object *array = kymo_json_add_array(report, "events");
    KYMO_ARRAY_FOREACH(measure, &trace->measures) {
        struct json_object *row = kymo_json_add_row(array);
        kymo_json_set_name(row, "name", trace, measure->name);
        kymo_json_set_uint(row, "samples", measure->samples);
    }
}

static void add_functions(const struct kymo_summary *summary, size_t rows,
                          struct json_object *array)
{
    KYMO_ARRAY_FOREACH_FIRST(function, &summary->functions, rows) {
        struct json_object *row = kymo_json_add_row(array);
        kymo_json_set_name(row, "name", &summary->trace, function->name);
        kymo_json_set_uint(row, "self", function->self);
        kymo_json_set_uint(row, "total", function->total);
        kymo_json_set_uint(row, "self_ns", function->self_ns);
        if (function->heaviest)
            kymo_json_set_stack(row, "stack", &summary->trace, function->heaviest->stack);
    }
}

void kymo_waits_json(const struct kymo_summary *summary, const struct kymo_trace_process *process,
                     size_t rows, struct json_object *array)
{
    const struct kymo_trace *trace = &summary->trace;
    KYMO_ARRAY_FOREACH(wait, &summary->waits) {
        if (!rows || (process && (wait->finished || wait->thread->process != process)))
            continue;
        rows--;
        struct json_object *row = kymo_json_add_row(array);
        kymo_json_set_thread(row, "thread", trace, wait->thread);
        set_durations(row, "waits", &wait->waits);
        kymo_json_set(row, "finished", json_object_new_boolean(wait->finished));
        kymo_json_set(row, "idle", json_object_new_boolean(wait->is_idle));
        kymo_json_set_stack(row, "stack", trace, wait->stack);
        kymo_json_set_thread(row, "waker", trace, wait->waker);
        kymo_json_set_stack(row, "waker_stack", trace, wait->waker_stack);
    }
}

void kymo_memory_json(const struct kymo_summary *summary, size_t rows, struct json_object *into)
{
    struct json_object *array = kymo_json_add_array(into, "memory_growth");
    KYMO_ARRAY_FOREACH_FIRST(process, &summary->growers, rows) {
        struct json_object *row = kymo_json_add_row(array);
        set_process(row, &summary->trace, (*process)->process);
        kymo_json_set_uint(row, "first_bytes", (*process)->memory_first);
        kymo_json_set_uint(row, "peak_bytes", (*process)->memory_peak);
        kymo_json_set_uint(row, "last_bytes", (*process)->memory_last);
    }
    array = kymo_json_add_array(into, "memory_trends");
    KYMO_ARRAY_FOREACH_FIRST(trend, &summary->trends, rows) {
        struct json_object *row = kymo_json_add_row(array);
        kymo_json_set_text(
            row, "of", kymo_trace_text(&summary->trace, trend->track) + strlen(KYMO_TREND_PREFIX));
        kymo_json_set_uint(row, "over_ns", summary->trend_ns);
        kymo_json_set_uint(row, "first_bytes", trend->first_bytes);
        kymo_json_set_uint(row, "last_bytes", trend->last_bytes);
    }
    array = kymo_json_add_array(into, "full_cgroups");
    KYMO_ARRAY_FOREACH(cgroup, &summary->cgroups) {
        if (!kymo_cgroup_is_full(cgroup))
            continue;
        struct json_object *row = kymo_json_add_row(array);
        kymo_json_set_name(row, "cgroup", &summary->trace, cgroup->name);
        kymo_json_set_uint(row, "peak_bytes", cgroup->peak_bytes);
        kymo_json_set_uint(row, "limit_bytes", cgroup->limit_bytes);
    }
    array = kymo_json_add_array(into, "reclaim_stalls");
    KYMO_ARRAY_FOREACH_FIRST(process, &summary->stallers, rows) {
        struct json_object *row = kymo_json_add_row(array);
        set_process(row, &summary->trace, (*process)->process);
        set_durations(row, "stalls", &(*process)->activity.reclaim);
    }
}

struct json_object *kymo_summary_json(const struct kymo_summary *summary, size_t rows)
{
    struct json_object *report = kymo_heading_json(summary);
    add_cpu(summary, rows, report);
    add_spans(summary, rows, kymo_json_add_array(report, "spans"));
    add_events(summary, report);
    add_functions(summary, rows, kymo_json_add_array(report, "functions"));
    kymo_waits_json(summary, NULL, rows, kymo_json_add_array(report, "waits"));
    kymo_memory_json(summary, rows, report);
    return report;
}
