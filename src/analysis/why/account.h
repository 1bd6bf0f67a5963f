/*
 * Where a thread's time went. Every nanosecond belongs to exactly one cause, so the causes add up
 * to their parts, and the parts to the whole. Names and threads are those of the evidence's trace.
 */
#pragma once

#include "analysis/why/evidence.h"

enum kymo_part {
    KYMO_PART_RUNNING,
    KYMO_PART_RUNNABLE,
    KYMO_PART_BLOCKED,
    KYMO_PART_IO,
    KYMO_PART_RECLAIM,
    KYMO_PART_UNKNOWN, /* the trace does not say */
    KYMO_PARTS
};

struct kymo_cause {
    enum kymo_part part;
    uint64_t ns;
    uint64_t count; /* of samples, or of stretches */
    /* Running: the commonest stack that ends in one function. Blocked and I/O: where. */
    kymo_stack_id stack;
    /* Runnable: who had the CPU, or NULL if it was idle. Blocked: the waker, or NULL. */
    const struct kymo_trace_thread *thread;
    kymo_stack_id waker_stack;
    bool was_woken;
    bool was_stopped;           /* blocked: by a signal or a debugger */
    bool is_unsampled;          /* running: beyond what its samples stand for */
    const char *name;           /* runnable: the cgroup whose quota held it; reclaim: what kind */
    struct kymo_account *chain; /* what the waker did meanwhile, for the largest causes */

    /* Private. */
    struct kymo_periods periods;
    uint64_t stack_count;
    uint32_t rank;
};

struct kymo_account {
    const struct kymo_trace_thread *thread;
    uint64_t total_ns, parts_ns[KYMO_PARTS];
    kymo_string_id span;                  /* the innermost one that covers most of it, or 0 */
    KYMO_ARRAY(struct kymo_cause) causes; /* by part, the most telling first; then by time */
};

/*
 * Accounts for one period. Parts rank by how far they exceed those of `typical`, which may be
 * NULL. `*out` must be destroyed whatever the result, which is false when out of memory.
 */
bool kymo_account_create(const struct kymo_evidence *evidence, uint32_t thread_index,
                         struct kymo_period period, const struct kymo_account *typical,
                         struct kymo_account **out);
void kymo_account_destroy(struct kymo_account *account);
