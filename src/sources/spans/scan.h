/*
 * Goes through a drained block's records in place, and turns its runs into segments.
 *
 * Threads: the loop.
 */
#pragma once

#include "sources/spans/reduce.h"

/* A writer, while one thread has it. */
struct kymo_lane {
    uint64_t id; /* 0 between threads */
    struct kymo_thread *thread;
    pid_t inner_tid;
    uint64_t base, ticks; /* of the last record */
    struct kymo_open_span *top;
    uint32_t height; /* of the stack under `top`, with its hidden spans */
    uint64_t excess; /* spans open beyond the limit of depth */
};

/* Marks the producer as damaged if a run holds garbage; what came before that is kept. */
void kymo_scan_block(struct kymo_reducer *reducer, struct kymo_span_block *block);

/* A segment with no records yet. It holds a reference to `before`, and to nothing else. */
struct kymo_segment kymo_lane_segment(const struct kymo_lane *lane, uint32_t begin,
                                      uint64_t first_ns);

/* Consumes such a segment. False when out of memory. */
bool kymo_lane_add_segment(struct kymo_span_block *block, struct kymo_segment segment,
                           const struct kymo_lane *lane, uint64_t last_ns);

/* 0 if the thread's id could not be translated. */
pid_t kymo_lane_tid(const struct kymo_lane *lane);

/* Forgets the thread and its open spans. */
void kymo_lane_clear(struct kymo_producer *producer, struct kymo_lane *lane);
