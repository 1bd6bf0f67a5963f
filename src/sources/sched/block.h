/*
 * The blocks of `sched`: one CPU's switches and wakings, at about five bytes each.
 *
 * A block lists each thread once, with its name and priority, and its records refer to that list.
 * A record is a varint of (task << KYMO_SCHED_KIND_BITS | kind), and for an event two more: the
 * time since the event before, and the state left or the CPU woken on.
 */
#pragma once

#include "sources/sched/builder.h"

#define KYMO_SCHED_KIND_BITS 3

enum kymo_sched_kind {
    KYMO_SCHED_WAKING, /* plus an enum kymo_waking_context */
    KYMO_SCHED_SWITCH = 3,
    /* These precede an event whose running thread does not follow from the switch before it. */
    KYMO_SCHED_PREV,
    KYMO_SCHED_WAKER, /* holds a tid in place of a task */
};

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
    struct kymo_sched_task tasks[]; /* followed by `size` bytes of records */
};

extern const struct kymo_block_type kymo_sched_block_type;
