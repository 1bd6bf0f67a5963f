/* All that every thread and CPU did during a few periods of a trace, kept for looking up by time.
 */
#pragma once

#include "analysis/summary.h"
#include "analysis/why/periods.h"

struct kymo_seen_stretch {
    enum kymo_state state;
    union {
        uint32_t cpu;   /* if it is runnable */
        uint32_t waker; /* of a sleep: a thread's index plus one, or 0 */
    };
    bool was_woken, was_stopped;
};

/* Each of these opens with its period, and those of one thread are in order. */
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
    struct kymo_periods stretches; /* for kymo_stretch_unpack() */
    KYMO_ARRAY(struct kymo_seen_sample) samples;
    struct kymo_seen_slices waits, reclaims;
    struct kymo_seen_slices spans; /* only the longer ones, and inner before outer */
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
    KYMO_ARRAY(struct kymo_periods) cpus;        /* of the index of the thread that ran */
    const struct kymo_summary *summary;
    struct kymo_inquiry **inquiries; /* while gathering; ends with NULL */
};

/* Reads the trace again, for all processes. The summary and the inquiries are borrowed. */
struct kymo_error *kymo_evidence_gather(const struct kymo_query *query,
                                        const struct kymo_summary *summary,
                                        struct kymo_inquiry **inquiries,
                                        struct kymo_evidence *evidence);
void kymo_evidence_deinit(struct kymo_evidence *evidence);

/* Two bits of state, one of a wake-up and one of a stop, under the CPU or the waker. */
static inline uint64_t kymo_stretch_pack(const struct kymo_stretch *stretch)
{
    uint64_t waker = stretch->waker ? stretch->waker->index + 1 : 0;
    return (stretch->state == KYMO_STATE_RUNNABLE ? stretch->cpu : waker) << 4 |
           (uint64_t)stretch->was_stopped << 3 | (uint64_t)stretch->was_woken << 2 |
           (stretch->state - KYMO_STATE_RUNNING);
}

static inline struct kymo_seen_stretch kymo_stretch_unpack(uint64_t value)
{
    return (struct kymo_seen_stretch){ .state = (enum kymo_state)(KYMO_STATE_RUNNING + (value & 3)),
                                       .cpu = (uint32_t)(value >> 4),
                                       .was_stopped = value & 8,
                                       .was_woken = value & 4 };
}

/* The first item of an array above that ends after a time, or NULL. */
#define KYMO_FIRST_AFTER(array, time_ns)                                                   \
    ((const __typeof__(*(array)->items) *)kymo_first_after((array)->items, (array)->count, \
                                                           sizeof(*(array)->items), time_ns))

const void *kymo_first_after(const void *items, size_t count, size_t item_size, uint64_t time_ns);
