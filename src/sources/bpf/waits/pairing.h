/*
 * Joins the record of a wait's end with the copy of the sleeper's stack, which comes before it on
 * some kernels and after it on others. It makes no system call.
 *
 * Zero it, then set the public fields. Threads: one at a time.
 */
#pragma once

#include "base/map.h"
#include "sources/bpf/layout.h"

struct kymo_wait_pairing {
    bool stack_follows;
    /* Called once for each KYMO_BPF_WOKEN, in order for a thread. `stack` is NULL if none came. */
    void (*complete)(void *context, const struct kymo_bpf_wait *woken,
                     const struct kymo_bpf_wait *stack);
    void *context;

    struct kymo_map held; /* private: a copy of a record, by thread */
};

void kymo_wait_pairing_deinit(struct kymo_wait_pairing *pairing);

/* A KYMO_BPF_BLOCKED counts as a KYMO_BPF_BLOCKING. */
void kymo_wait_pairing_add(struct kymo_wait_pairing *pairing, const struct kymo_bpf_wait *record);

/* Gives up on the stacks of the waits that ended before `before_ns`. */
void kymo_wait_pairing_expire(struct kymo_wait_pairing *pairing, uint64_t before_ns);
