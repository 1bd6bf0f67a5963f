/*
 * Chrome's trace events. The format has only processes and threads, so CPUs and tracks that are no
 * thread's own become threads with ids that Linux never gives.
 */
#include <math.h>

#include "analysis/export/common.h"
#include "analysis/export/json_text.h"

enum {
    PID_LIMIT = 1 << 22,
    MACHINE_PID = PID_LIMIT,
    CPUS_PID,
    FIRST_CPU_TID,
    FIRST_TRACK_TID = 2 * PID_LIMIT,
};

/* Where events go. It is fixed by the first, since a thread's process may be learnt later. */
struct row {
    uint32_t pid, tid;
    bool is_used;
    bool is_shown; /* as a thread, which a counter's is not */
};

struct chrome {
    struct kymo_export *export;
    const struct kymo_trace *trace;
    struct kymo_buffer out;
    KYMO_ARRAY(struct row) threads, tracks, cpus;
    KYMO_ARRAY(bool) used_stacks;
    struct kymo_map named_pids;
};

static void chrome_deinit(struct chrome *chrome)
{
    kymo_buffer_deinit(&chrome->out);
    free(chrome->threads.items);
    free(chrome->tracks.items);
    free(chrome->cpus.items);
    free(chrome->used_stacks.items);
    kymo_map_deinit(&chrome->named_pids);
}

static struct row *place(struct row *row, uint32_t pid, uint32_t tid)
{
    if (row && !row->is_used)
        *row = (struct row){ .pid = pid, .tid = tid, .is_used = true };
    return row;
}

static uint32_t pid_of(const struct kymo_trace_thread *thread)
{
    return (uint32_t)(thread->process ? thread->process->pid : thread->tid);
}

static struct row *thread_row(struct chrome *chrome, const struct kymo_trace_thread *thread)
{
    return place(KYMO_ARRAY_SLOT(&chrome->threads, thread->index), pid_of(thread),
                 (uint32_t)thread->tid);
}

static uint32_t track_pid(const struct kymo_trace_track *track)
{
    return track->home->thread    ? pid_of(track->home->thread)
           : track->home->process ? (uint32_t)track->home->process->pid
                                  : MACHINE_PID;
}

static struct row *track_row(struct chrome *chrome, const struct kymo_trace_track *track)
{
    if (track->is_thread)
        return thread_row(chrome, track->home->thread);
    return place(KYMO_ARRAY_SLOT(&chrome->tracks, track->index), track_pid(track),
                 FIRST_TRACK_TID + track->index);
}

static void put_microseconds(struct kymo_buffer *out, uint64_t ns)
{
    unsigned rest = (unsigned)(ns % 1000);
    char fraction[] = { '.', (char)('0' + rest / 100), (char)('0' + rest / 10 % 10),
                        (char)('0' + rest % 10) };
    kymo_json_put_uint(out, ns / 1000);
    kymo_buffer_append(out, fraction, sizeof(fraction));
    /* Perfetto multiplies and truncates. A nanosecond less could take a slice out of its parent. */
    if (KYMO_UNLIKELY((uint64_t)((double)ns / 1000 * 1000) < ns))
        KYMO_PUT_LITERAL(out, "1");
}

static void put_ids(struct kymo_buffer *out, const struct row *row)
{
    KYMO_PUT_LITERAL(out, ",\"pid\":");
    kymo_json_put_uint(out, row->pid);
    KYMO_PUT_LITERAL(out, ",\"tid\":");
    kymo_json_put_uint(out, row->tid);
}

/* Leaves the event open after the key of its name. */
static void open_event(struct kymo_buffer *out, char phase, struct row *row, uint64_t time_ns)
{
    row->is_shown |= phase != 'C';
    KYMO_PUT_LITERAL(out, ",\n{\"ph\":\"");
    kymo_buffer_append(out, (char[]){ phase, '"' }, 2);
    put_ids(out, row);
    KYMO_PUT_LITERAL(out, ",\"ts\":");
    put_microseconds(out, time_ns);
    KYMO_PUT_LITERAL(out, ",\"name\":");
}

static void put_details(struct chrome *chrome, kymo_string_id category, kymo_stack_id stack,
                        struct kymo_cursor arguments, bool finished)
{
    struct kymo_buffer *out = &chrome->out;
    if (category) {
        KYMO_PUT_LITERAL(out, ",\"cat\":");
        kymo_json_put_name(out, chrome->trace, category);
    }
    if (stack) {
        bool *used = KYMO_ARRAY_SLOT(&chrome->used_stacks, stack);
        if (used)
            *used = true;
        out->failed |= !used;
        KYMO_PUT_LITERAL(out, ",\"sf\":");
        kymo_json_put_uint(out, stack);
    }
    if (!kymo_cursor_left(&arguments) && finished)
        return;
    KYMO_PUT_LITERAL(out, ",\"args\":{");
    size_t start = out->size;
    kymo_json_put_arguments(out, chrome->trace, arguments);
    if (!finished)
        kymo_buffer_printf(out, "%s\"kymo.unfinished\":true", out->size == start ? "" : ",");
    KYMO_PUT_LITERAL(out, "}");
}

static struct kymo_error *close_event(struct chrome *chrome)
{
    KYMO_PUT_LITERAL(&chrome->out, "}");
    return kymo_export_commit(chrome->export, &chrome->out);
}

static struct kymo_error *on_slice(void *context, const struct kymo_slice *slice)
{
    struct chrome *chrome = context;
    struct row *row = track_row(chrome, slice->track);
    if (!row)
        return kymo_error_no_memory();
    open_event(&chrome->out, 'X', row, slice->begin_ns);
    kymo_json_put_name(&chrome->out, chrome->trace, slice->name);
    KYMO_PUT_LITERAL(&chrome->out, ",\"dur\":");
    put_microseconds(&chrome->out, slice->end_ns - slice->begin_ns);
    put_details(chrome, slice->category, slice->stack, slice->arguments, slice->finished);
    return close_event(chrome);
}

static struct kymo_error *on_stretch(void *context, const struct kymo_stretch *stretch)
{
    if (stretch->state != KYMO_STATE_RUNNING)
        return NULL;
    struct chrome *chrome = context;
    struct row *row =
        place(KYMO_ARRAY_SLOT(&chrome->cpus, stretch->cpu), CPUS_PID, FIRST_CPU_TID + stretch->cpu);
    if (!row)
        return kymo_error_no_memory();
    struct kymo_buffer *out = &chrome->out;
    open_event(out, 'X', row, stretch->begin_ns);
    kymo_json_put_name(out, chrome->trace, stretch->thread->name);
    KYMO_PUT_LITERAL(out, ",\"dur\":");
    put_microseconds(out, stretch->end_ns - stretch->begin_ns);
    KYMO_PUT_LITERAL(out, ",\"cat\":\"sched\",\"args\":{\"tid\":");
    kymo_json_put_uint(out, (uint32_t)stretch->thread->tid);
    KYMO_PUT_LITERAL(out, "}");
    return close_event(chrome);
}

/* Counters belong to processes, so a thread's own are told apart by an id. */
static void put_counter(struct chrome *chrome, const struct kymo_trace_event *event)
{
    struct kymo_buffer *out = &chrome->out;
    const struct kymo_trace_track *track = event->track;
    kymo_json_put_name(out, chrome->trace, track->name);
    if (track->home->thread || kymo_track_parent_name(track)) {
        KYMO_PUT_LITERAL(out, ",\"id\":");
        if (track->home->thread)
            kymo_buffer_printf(out, "\"%d\"", track->home->thread->tid);
        else
            kymo_json_put_name(out, chrome->trace, kymo_track_parent_name(track));
    }
    KYMO_PUT_LITERAL(out, ",\"args\":{\"value\":");
    kymo_json_put_real(out, event->value);
    KYMO_PUT_LITERAL(out, "}");
}

static struct kymo_error *on_event(void *context, const struct kymo_trace_event *event)
{
    struct chrome *chrome = context;
    struct kymo_buffer *out = &chrome->out;
    if (event->kind == KYMO_READ_COUNTER && !isfinite(event->value))
        return NULL;
    bool is_sample = event->kind == KYMO_READ_SAMPLE;
    struct row *row =
        is_sample ? thread_row(chrome, event->thread) : track_row(chrome, event->track);
    if (!row)
        return kymo_error_no_memory();
    if (event->kind == KYMO_READ_COUNTER) {
        open_event(out, 'C', row, event->time_ns);
        put_counter(chrome, event);
        return close_event(chrome);
    }
    open_event(out, is_sample ? 'P' : 'i', row, event->time_ns);
    if (is_sample)
        KYMO_PUT_LITERAL(out, "\"sample\"");
    else
        kymo_json_put_name(out, chrome->trace, event->name);
    put_details(chrome, event->category, event->stack, event->arguments, true);
    return close_event(chrome);
}

static void put_metadata(struct kymo_buffer *out, const struct row *row, const char *kind,
                         const char *name)
{
    KYMO_PUT_LITERAL(out, ",\n{\"ph\":\"M\"");
    put_ids(out, row);
    KYMO_PUT_LITERAL(out, ",\"name\":\"");
    kymo_buffer_append(out, kind, strlen(kind));
    KYMO_PUT_LITERAL(out, "\",\"args\":{\"name\":");
    kymo_json_put_text(out, name, strlen(name));
    KYMO_PUT_LITERAL(out, "}}");
}

static struct kymo_error *name_row(struct chrome *chrome, const struct row *row,
                                   const char *process, const char *thread)
{
    if (row->is_shown)
        put_metadata(&chrome->out, row, "thread_name", thread);
    if (row->is_used && !kymo_map_get_number(&chrome->named_pids, row->pid)) {
        chrome->out.failed |= !kymo_map_put_number(&chrome->named_pids, row->pid, true);
        put_metadata(&chrome->out, &(struct row){ .pid = row->pid, .tid = row->pid },
                     "process_name", process);
    }
    return kymo_export_commit(chrome->export, &chrome->out);
}

static struct kymo_error *name_rows(struct chrome *chrome)
{
    const struct kymo_trace *trace = chrome->trace;
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    struct kymo_error *err = NULL;
    for (size_t i = 0; !err && i < chrome->threads.count; i++) {
        const struct kymo_trace_thread *thread = trace->threads.items[i];
        err = name_row(chrome, &chrome->threads.items[i],
                       kymo_trace_text(trace, thread->process->name),
                       kymo_trace_text(trace, thread->name));
    }
    for (size_t i = 0; !err && i < chrome->tracks.count; i++) {
        const struct kymo_trace_track *track = kymo_trace_track_at(trace, i);
        const struct kymo_trace_process *process = kymo_track_process(track);
        const char *own = kymo_trace_text(trace, track->name);
        name.size = 0;
        if (track->home->thread)
            kymo_buffer_printf(&name, "%s %d: %s",
                               kymo_trace_text(trace, track->home->thread->name),
                               track->home->thread->tid, own);
        err = name_row(chrome, &chrome->tracks.items[i],
                       process ? kymo_trace_text(trace, process->name) : "Machine",
                       track->home->thread ? kymo_buffer_text(&name) : own);
    }
    for (size_t i = 0; !err && i < chrome->cpus.count; i++) {
        name.size = 0;
        kymo_buffer_printf(&name, "CPU %zu", i);
        err = name_row(chrome, &chrome->cpus.items[i], "CPUs", kymo_buffer_text(&name));
    }
    chrome->out.failed |= name.failed;
    return err;
}

static struct kymo_error *put_frames(struct chrome *chrome)
{
    const struct kymo_trace *trace = chrome->trace;
    struct kymo_buffer *out = &chrome->out;
    struct kymo_error *err = NULL;
    const char *separator = "";
    /* Callers have lower ids, so going down marks each before it is reached. */
    for (kymo_stack_id stack = (kymo_stack_id)chrome->used_stacks.count; !err && stack-- > 1;) {
        if (!chrome->used_stacks.items[stack])
            continue;
        const struct kymo_trace_frame *frame = kymo_stack_frame(trace, stack);
        kymo_stack_id callers = kymo_stack_callers(trace, stack);
        chrome->used_stacks.items[callers] = true;
        kymo_buffer_printf(out, "%s\n\"%u\":{\"name\":", separator, stack);
        kymo_json_put_name(out, trace, frame->function);
        KYMO_PUT_LITERAL(out, ",\"category\":");
        kymo_json_put_name(out, trace, frame->file);
        if (callers)
            kymo_buffer_printf(out, ",\"parent\":\"%u\"", callers);
        separator = ",";
        err = close_event(chrome);
    }
    return err;
}

struct kymo_error *kymo_export_json(struct kymo_export *export)
{
    static const struct kymo_visitor visitor = { .slice = on_slice,
                                                 .stretch = on_stretch,
                                                 .event = on_event };
    KYMO_AUTO(chrome_deinit)
    struct chrome chrome = { .export = export, .trace = &export->summary.trace };
    /* A first event lets every later one start with a comma. */
    kymo_buffer_printf(&chrome.out,
                       "{\"traceEvents\":[\n{\"ph\":\"M\",\"pid\":%d,\"name\":"
                       "\"process_sort_index\",\"args\":{\"sort_index\":-1}}",
                       CPUS_PID);
    struct kymo_error *err = kymo_export_walk(export, &visitor, &chrome);
    if (!err)
        err = name_rows(&chrome);
    if (err)
        return err;
    KYMO_PUT_LITERAL(&chrome.out, "\n],\"stackFrames\":{");
    err = put_frames(&chrome);
    KYMO_PUT_LITERAL(&chrome.out, "\n}}\n");
    return err ? err : kymo_export_flush(export, &chrome.out);
}
