/*
 * Turns a place that the BPF programs read into a named stack.
 *
 * Zero it, then set the tracker, which is borrowed. Threads: the loop thread.
 */
#pragma once

#include "base/map.h"
#include "sources/bpf/layout.h"
#include "sources/perf/stack_table.h"
#include "sources/perf/tracker.h"

struct kymo_wait_frames {
    struct kymo_tracker *tracker;

    /* Private. */
    struct kymo_map roles; /* by kernel address */
    struct kymo_buffer name;
    struct kymo_frame frames[KYMO_STACK_MAX_DEPTH - 1];
};

struct kymo_wait_site {
    const struct kymo_bpf_place *place;
    const struct kymo_bpf_wait *copy; /* the record that holds its user stack, or NULL */
    pid_t pid;
    uint64_t time_ns;
    bool is_waker; /* so the kernel stack was read from inside a BPF program */
};

void kymo_wait_frames_deinit(struct kymo_wait_frames *frames);

/* NULL when nothing is known of the place, or memory is out. */
const struct kymo_stack *kymo_wait_frames_name(struct kymo_wait_frames *frames,
                                               struct kymo_stack_table *table,
                                               const struct kymo_wait_site *site);
