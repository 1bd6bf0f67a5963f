/* All that every thread and CPU did during a few periods of a trace, kept for looking up by time.
 */
#pragma once

#include "analysis/summary.h"

struct kymo_period {
    uint64_t begin_ns, end_ns;
};

struct kymo_periods {
    struct kymo_period *items;
    size_t count, capacity;
};

/* Each of these opens with its period, and those of one thread or CPU are in order. */
struct kymo_seen_stretch {
    struct kymo_period period;
    uint32_t waker; /* a thread's index plus one, or 0 */
    uint16_t cpu;
    uint8_t state;
    bool was_woken;
};

struct kymo_seen_run {
    struct kymo_period period;
    const struct kymo_trace_thread *thread;
};

struct kymo_seen_slice {
    struct kymo_period period;
    kymo_string_id name;
    kymo_stack_id stack, waker_stack;
    pid_t waker_tid;
    bool finished;
};

struct kymo_seen_sample {
    struct kymo_period period; /* one nanosecond */
    kymo_stack_id stack;
    uint64_t weight_ns;
};

struct kymo_seen_slices {
    struct kymo_seen_slice *items;
    size_t count, capacity;
};

struct kymo_seen_thread {
    KYMO_ARRAY(struct kymo_seen_stretch) stretches;
    KYMO_ARRAY(struct kymo_seen_sample) samples;
    struct kymo_seen_slices waits, reclaims;
    struct kymo_seen_slices spans; /* only the longer ones, and inner before outer */
};

struct kymo_seen_cpu {
    struct kymo_seen_run *items;
    size_t count, capacity;
};

/* A period to gather evidence on. If it is a span's, the span's arguments are noted too. */
struct kymo_inquiry {
    struct kymo_period period;
    const struct kymo_trace_track *track; /* of the summary's trace, or NULL */
    uint64_t began_ns;                    /* if that was before the trace; else 0 */
    struct kymo_buffer arguments;         /* "rows=5 table=users" */
};

/* It starts zeroed. Its trace has the same threads, by index, as the summary's. */
struct kymo_evidence {
    struct kymo_trace trace;
    KYMO_ARRAY(struct kymo_seen_thread) threads; /* by index, for every thread */
    KYMO_ARRAY(struct kymo_seen_cpu) cpus;
    const struct kymo_summary *summary;
    struct kymo_inquiry **inquiries; /* while gathering; ends with NULL */
};

/* Reads the trace again, for all processes. The summary and the inquiries are borrowed. */
struct kymo_error *kymo_evidence_gather(const struct kymo_query *query,
                                        const struct kymo_summary *summary,
                                        struct kymo_inquiry **inquiries,
                                        struct kymo_evidence *evidence);
void kymo_evidence_deinit(struct kymo_evidence *evidence);

/* The first item of an array above that ends after a time, or NULL. */
#define KYMO_FIRST_AFTER(array, time_ns)                                                   \
    ((const __typeof__(*(array)->items) *)kymo_first_after((array)->items, (array)->count, \
                                                           sizeof(*(array)->items), time_ns))

const void *kymo_first_after(const void *items, size_t count, size_t item_size, uint64_t time_ns);

static inline uint64_t kymo_period_length(struct kymo_period period)
{
    return period.end_ns - period.begin_ns;
}

/* What two periods share, which may be of no length. */
static inline struct kymo_period kymo_period_overlap(struct kymo_period a, struct kymo_period b)
{
    uint64_t begin_ns = KYMO_MAX(a.begin_ns, b.begin_ns), end_ns = KYMO_MIN(a.end_ns, b.end_ns);
    return (struct kymo_period){ begin_ns, KYMO_MAX(begin_ns, end_ns) };
}
