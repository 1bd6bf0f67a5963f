/*
 * What a trace comes to, as data. Each table is sorted with its most important row first.
 *
 * Ownership: a summary owns all that it points at, and names are ids in its `trace`.
 */
#pragma once

#include "analysis/profile.h"

/* Bucket 0 counts zeros, and bucket N the values from 2^(N-1) to 2^N - 1 nanoseconds. */
struct kymo_histogram {
    uint64_t buckets[64];
};

static inline void kymo_histogram_add(struct kymo_histogram *histogram, uint64_t ns)
{
    histogram->buckets[63 - __builtin_clzll(ns << 1 | 1)]++;
}

/* Values over time, in order. */
struct kymo_series {
    struct kymo_point {
        uint64_t time_ns;
        double value;
    } * items;
    size_t count, capacity;
};

struct kymo_durations {
    uint64_t count, total_ns, max_ns;
    uint64_t max_at_ns; /* when the longest began */
};

struct kymo_label {
    kymo_string_id key, value;
};

struct kymo_source_totals {
    kymo_string_id name;
    uint64_t events, lost, from_ns;
};

/* From the `kymo` track. All is zero in another tool's trace. */
struct kymo_recording {
    kymo_string_id version, host, boot_id, wall_time, target;
    pid_t target_pid;
    uint64_t time_ns;
    KYMO_ARRAY(struct kymo_label) labels;
    KYMO_ARRAY(struct kymo_source_totals) sources;
    kymo_string_id shortage; /* what the recorder ran out of */
    bool is_complete;        /* its closing events are there */
};

/* One occurrence of a span, or the life of a process. */
struct kymo_occurrence {
    const struct kymo_trace_track *track;
    uint64_t begin_ns, end_ns;
    bool finished;
};

#define KYMO_OPEN_SPANS 8

struct kymo_trigger_row {
    uint64_t time_ns, suppressed;
    kymo_string_id name, subject, detail, wall_time;
    pid_t pid, tid;
    bool is_inferred; /* a crash that only the process's life tells of */
    /* These are known only of the first few. */
    struct kymo_occurrence hit; /* the span, wait or spell that fired it; else its end is 0 */
    kymo_string_id open_spans[KYMO_OPEN_SPANS]; /* on its thread, innermost first; then 0 */
    uint64_t innermost_ns;                      /* when the first of those began */
};

struct kymo_activity {
    uint64_t cpu_ns; /* from scheduling; without that, from /proc or else from samples */
    uint64_t samples, sampled_ns;
    struct kymo_durations runnable, blocked, reclaim;
    /* Of a thread: each from a wake-up to the next sleep that is not uninterruptible. */
    struct kymo_durations spells;
    uint64_t uninterruptible_ns;
    uint64_t reclaim_from_ns, reclaim_to_ns; /* of a thread: its first stall to its last */
};

struct kymo_process_row {
    const struct kymo_trace_process *process;
    struct kymo_activity activity;
    bool is_target;              /* the trace has its life, spans, samples or waits */
    struct kymo_occurrence life; /* if it has a track */
    /* Resident bytes, thinned to a few hundred points that keep the ends and each peak. */
    struct kymo_series memory;
    uint64_t memory_first, memory_peak, memory_last;
};

#define KYMO_SLOWEST 3
/* A histogram is larger than all else about a span, so only the first rows have one. */
#define KYMO_SPAN_HISTOGRAMS 200

/* All but `unfinished` and `slowest` are of finished spans. Percentiles are by nearest rank. */
struct kymo_span_row {
    kymo_string_id name;
    uint64_t count, unfinished, total_ns, self_ns, p50_ns, p99_ns, max_ns;
    struct kymo_histogram *histogram;             /* or NULL */
    struct kymo_occurrence slowest[KYMO_SLOWEST]; /* those with a track */
    struct kymo_occurrence typical;               /* one near the median, if it has a track */
};

/* One thread's waits in one place. Without the `waits` source, its sleeps, with no stacks. */
struct kymo_wait_row {
    const struct kymo_trace_thread *thread;
    kymo_stack_id stack;
    struct kymo_durations waits;
    /* Of the longest. */
    const struct kymo_trace_thread *waker; /* or NULL */
    kymo_stack_id waker_stack;
    pid_t waker_tid;
    bool finished;
    bool is_idle; /* it looks like waiting for work: a poll, a timer, a condition variable */
    bool is_uninterruptible; /* known only of sleeps */
};

struct kymo_quota_row {
    kymo_string_id cgroup;
    struct kymo_series throttled_ns; /* a running total */
};

/* A process is under each quota of its cgroup and of those above. */
struct kymo_quota_member {
    const struct kymo_trace_process *process;
    kymo_string_id cgroup;
};

struct kymo_cgroup_row {
    kymo_string_id name;
    uint64_t peak_bytes, limit_bytes; /* the second is 0 if it has none */
};

/* Whether it was seen to use four fifths of a limit. A poll can miss the last rise. */
static inline bool kymo_cgroup_is_full(const struct kymo_cgroup_row *row)
{
    return row->limit_bytes && row->peak_bytes >= row->limit_bytes / 5 * 4;
}

/* A process's memory over the hour, or less, that a flight recorder remembers. */
struct kymo_trend_row {
    kymo_string_id track; /* KYMO_TREND_PREFIX, then the process */
    uint64_t first_bytes, last_bytes;
};

#define KYMO_TREND_PREFIX "last hour: RSS of "

enum kymo_cpu_basis {
    KYMO_CPU_UNKNOWN,
    KYMO_CPU_FROM_SAMPLES,
    KYMO_CPU_FROM_PROC,
    KYMO_CPU_FROM_SCHEDULING,
};

struct kymo_summary {
    const char *path; /* borrowed from the query */
    struct kymo_trace trace;
    struct kymo_selection selection;
    struct kymo_recording recording;
    KYMO_ARRAY(struct kymo_trigger_row) triggers; /* earliest first */

    bool has_target; /* some process row is_target */
    enum kymo_cpu_basis cpu_basis;
    KYMO_ARRAY(struct kymo_process_row) processes; /* those that did something, by CPU time */
    KYMO_ARRAY(struct kymo_activity) threads;      /* by index, for every thread */
    /* A thread of the target that works in short spells, and had one very long one; or NULL. */
    const struct kymo_trace_thread *held_up;
    struct kymo_histogram runnable_histogram;
    KYMO_ARRAY(struct kymo_quota_row) quotas;
    KYMO_ARRAY(struct kymo_quota_member) quota_members;

    KYMO_ARRAY(struct kymo_span_row) spans; /* by total */
    struct kymo_weights cpu_profile, wait_profile;
    struct kymo_functions functions;
    KYMO_ARRAY(struct kymo_wait_row) waits; /* by the longest */

    /* Processes whose memory grew, by peak less first; and that stalled, by time in reclaim. */
    struct kymo_process_rows {
        const struct kymo_process_row **items;
        size_t count, capacity;
    } growers, stallers;
    struct kymo_series memory_available; /* of the machine, thinned, keeping each low */
    uint64_t memory_total;
    KYMO_ARRAY(struct kymo_cgroup_row) cgroups;
    KYMO_ARRAY(struct kymo_trend_row) trends; /* by growth; none if the time was narrowed */
    uint64_t trend_ns;                        /* how far back they go */
};

/* `summary` starts zeroed, and must be deinitialised whatever the result. */
struct kymo_error *kymo_summary_read(const struct kymo_query *query, struct kymo_summary *summary);
void kymo_summary_deinit(struct kymo_summary *summary);

/* Appends one line for each thing that makes the figures less than whole: loss, a cut file. */
void kymo_summary_notices(const struct kymo_summary *summary, struct kymo_buffer *out);

/* Whether memory pressure or an OOM kill is among its triggers. */
bool kymo_summary_is_about_memory(const struct kymo_summary *summary);

/* The name of the measure whose samples it has, or "". */
static inline const char *kymo_summary_event(const struct kymo_summary *summary)
{
    const struct kymo_trace_measure *measure =
        kymo_selection_measure(&summary->selection, &summary->trace);
    return kymo_trace_text(&summary->trace, measure ? measure->name : 0);
}

static inline uint64_t kymo_summary_length(const struct kymo_summary *summary)
{
    return summary->selection.to_ns - summary->selection.from_ns;
}

static inline uint64_t kymo_occurrence_length(const struct kymo_occurrence *instance)
{
    return instance->end_ns - instance->begin_ns;
}

/* The mean of all but the longest, of which there must be some. */
static inline uint64_t kymo_durations_mean_of_rest(const struct kymo_durations *durations)
{
    return (durations->total_ns - durations->max_ns) / (durations->count - 1);
}

/* How far a running total rose. */
static inline uint64_t kymo_series_growth(const struct kymo_series *series)
{
    double growth =
        series->count ? series->items[series->count - 1].value - series->items[0].value : 0;
    return growth > 0 ? (uint64_t)growth : 0;
}
