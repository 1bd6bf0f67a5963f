/*
 * The blocks of `sched`: one CPU's switches and wakings, at five bytes each.
 *
 * A block lists each thread once, with its name and priority, and its records refer to that list.
 * Records have one size, so that neither writing nor reading one branches on its values.
 */
#pragma once

#include "sources/sched/event.h"

/* An event's record, from the low bits: kind, task, state left or CPU woken on, time since the
 * last. */
enum {
    KYMO_SCHED_RECORD_BYTES = 5,
    KYMO_SCHED_TASK_SHIFT = 3,
    KYMO_SCHED_DETAIL_SHIFT = 13,
    KYMO_SCHED_DELTA_SHIFT = 23,
    KYMO_SCHED_MAX_FIELD = (1 << 10) - 1, /* of task and detail */
    KYMO_SCHED_MAX_DELTA_NS = (1 << 17) - 1,
};

#define KYMO_SCHED_RECORD_MASK ((UINT64_C(1) << 8 * KYMO_SCHED_RECORD_BYTES) - 1)

enum kymo_sched_kind {
    KYMO_SCHED_WAKING, /* plus an enum kymo_waking_context */
    KYMO_SCHED_SWITCH = 3,
    /* These precede an event, and all their bits above the kind are one number. */
    KYMO_SCHED_TIME,    /* that passed, beyond what the event can hold: see below */
    KYMO_SCHED_RUNNING, /* a switch's task or a waker's tid, unless the last switch tells it */
};

/* The lowest bit of a time tells its unit, 1 ns or 2^36, so two records hold any length. */
#define KYMO_SCHED_COARSE_SHIFT 36

static inline uint64_t kymo_sched_time_ns(uint64_t record)
{
    uint64_t number = record >> KYMO_SCHED_TASK_SHIFT;
    return number >> 1 << (number & 1) * KYMO_SCHED_COARSE_SHIFT;
}

struct kymo_sched_task {
    pid_t tid;
    int32_t priority;
    char name[KYMO_TASK_NAME_SIZE]; /* the bytes after a NUL mean nothing */
};

struct kymo_sched_block {
    struct kymo_block header; /* its stream is the CPU */
    uint64_t number;          /* counts the CPU's blocks */
    bool after_gap;
    /* When the thread that runs at the block's start came in; 0 if unknown. It is task 0. */
    uint64_t running_since_ns;
    size_t task_count, size;
    struct kymo_sched_task tasks[]; /* followed by `size` bytes of records, and 8 of padding */
};

extern const struct kymo_block_type kymo_sched_block_type;
