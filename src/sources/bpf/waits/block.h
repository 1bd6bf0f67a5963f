/* A block of one process's waits, and its encoding as slices on a track beside each thread. */
#pragma once

#include "recorder/block.h"
#include "recorder/catalog.h"
#include "sources/perf/stack_table.h"

struct kymo_wait {
    uint64_t blocked_ns;
    uint64_t woken_ns; /* 0 while it lasts */
    struct kymo_thread *thread;
    const struct kymo_stack *stack, *waker_stack; /* each may be NULL */
    pid_t waker_pid, waker_tid;                   /* 0 if no thread woke it */
    bool uninterruptible;
};

/*
 * Takes over the waits' references to their threads, unless it is out of memory and returns NULL.
 * The stacks are `table`'s. Waits that still last count as happening at `now_ns`.
 */
struct kymo_block *kymo_wait_block_create(const struct kymo_wait *waits, size_t count,
                                          struct kymo_stack_table *table, uint64_t now_ns);
