/*
 * A trace as stretches of time: slices with both their ends, and the states of threads. This is
 * where --process, --event, --from and --to take effect, for every command that reads a trace.
 */
#pragma once

#include "analysis/tally.h"
#include "trace/reader/reader.h"

/* A time in a trace, as the user gave it. */
struct kymo_moment {
    bool is_set, from_end;
    uint64_t offset_ns; /* after the first event, or before the last */
};

/* What to read. All but `path` may be zero. Everything is borrowed. */
struct kymo_query {
    const char *path;
    const char *const *processes; /* names or pids; an unknown one is an error */
    size_t process_count;
    const char *event; /* the measure whose samples count; an unknown one is an error */
    struct kymo_moment from, to;
    struct kymo_read_hooks hooks;
};

enum kymo_slice_kind {
    KYMO_SLICE_SPAN,    /* the application's own */
    KYMO_SLICE_WAIT,    /* a thread was blocked */
    KYMO_SLICE_RECLAIM, /* a thread freed or compacted memory */
    KYMO_SLICE_LIFE,    /* of a process */
};

struct kymo_slice {
    enum kymo_slice_kind kind;
    struct kymo_trace_track *track;
    kymo_string_id name, category;
    /* Not clipped to the window. An unfinished one ends with its thread, process or trace. */
    uint64_t begin_ns, end_ns;
    uint64_t self_ns; /* outside the slices in it */
    size_t depth;
    /* If it began before the window: how many did first, on its track at that time. */
    uint32_t ordinal;
    bool finished;
    struct kymo_cursor arguments; /* of its begin, then of its end; valid during the call */
    kymo_stack_id stack;
    /* Of a wait. */
    kymo_stack_id waker_stack;
    pid_t waker_tid; /* or 0 */
};

enum kymo_state {
    KYMO_STATE_UNKNOWN,
    KYMO_STATE_RUNNING,
    KYMO_STATE_RUNNABLE,
    KYMO_STATE_SLEEPING, /* or stopped, or an idle kernel thread */
    KYMO_STATE_UNINTERRUPTIBLE,
};

/* A stretch that a thread spent in one known state, clipped to the window. */
struct kymo_stretch {
    struct kymo_trace_thread *thread;
    enum kymo_state state;
    uint32_t cpu;                    /* where it ran; if runnable, where it ran next or last */
    uint64_t begin_ns, end_ns;       /* an unfinished one ends with the trace */
    struct kymo_trace_thread *waker; /* who ended a sleep; NULL for an interrupt, or not known */
    bool was_stopped;                /* the sleep was forced on it by a signal or a debugger */
    bool was_woken, finished;
};

/*
 * Each may be NULL, and an error ends the walk. Slices and stretches come as they end, so inner
 * before outer; those that the trace leaves open come last.
 */
struct kymo_visitor {
    /* Those that overlap the window. */
    struct kymo_error *(*slice)(void *context, const struct kymo_slice *slice);
    struct kymo_error *(*stretch)(void *context, const struct kymo_stretch *stretch);
    /*
     * Instants, counter values and samples in the window. A counter's last value before the window
     * comes at its start. Instants in KYMO_CATEGORY_RECORDER come whatever the query says.
     */
    kymo_event_handler *event;
    /*
     * Adds the stretch that a thread's first event implies, from where scheduling starts: it ran
     * before it was switched out, and slept before it was woken. Perfetto shows no such stretch.
     */
    bool infers_first_stretch;
    /* Gives the samples of every measure, not just those of the selected one. */
    bool takes_every_measure;
    bool ignores_arguments; /* as in kymo_read_hooks */
};

/* What the query came to. Reading fills it before the first visit. */
struct kymo_selection {
    uint64_t from_ns, to_ns; /* the end is UINT64_MAX until the trace's own is known */
    /* By index, with --process; else NULL. */
    bool *threads, *processes;
    size_t thread_count, process_count;
    size_t measure; /* 1 + its index in the trace; with no --event, 0 until the first sample */
};

void kymo_selection_deinit(struct kymo_selection *selection);

static inline bool kymo_selection_has_thread(const struct kymo_selection *selection,
                                             const struct kymo_trace_thread *thread)
{
    return !selection->threads ||
           (thread->index < selection->thread_count && selection->threads[thread->index]);
}

static inline bool kymo_selection_has_process(const struct kymo_selection *selection,
                                              const struct kymo_trace_process *process)
{
    return !selection->processes ||
           (process->index < selection->process_count && selection->processes[process->index]);
}

/* The measure whose samples count, or NULL if it has none so far. */
static inline const struct kymo_trace_measure *
kymo_selection_measure(const struct kymo_selection *selection, const struct kymo_trace *trace)
{
    bool is_known = selection->measure && selection->measure <= trace->measures.count;
    return is_known ? &trace->measures.items[selection->measure - 1] : NULL;
}

/* Samples of different measures must not be added up. The first call settles the default. */
bool kymo_selection_has_sample(struct kymo_selection *selection, const struct kymo_trace *trace,
                               const struct kymo_trace_event *sample);

/* Appends the first few measures but `except`, which may be NULL, with their numbers of samples. */
void kymo_measures_list(const struct kymo_trace *trace, const struct kymo_trace_measure *except,
                        struct kymo_buffer *out);

/* Whether `wanted` is this id, in decimal, or this name. */
bool kymo_task_matches(const struct kymo_trace *trace, const char *wanted, pid_t id,
                       kymo_string_id name);

/* For kymo_walk(): what needs a reading of its own. Processes, a measure, times from the end. */
struct kymo_error *kymo_selection_prepare(const struct kymo_query *query,
                                          struct kymo_selection *selection);

/* `trace` and `selection` start zeroed, and must be deinitialised whatever the result. */
struct kymo_error *kymo_walk(const struct kymo_query *query, const struct kymo_visitor *visitor,
                             void *context, struct kymo_trace *trace,
                             struct kymo_selection *selection);
