/* Switches and wakings, as a back end of `sched` reports them. */
#pragma once

#include "base/proc.h"
#include "recorder/source.h"

/* The state in which a thread leaves its CPU: the values of sched_switch since Linux 4.14. */
enum kymo_task_state {
    KYMO_TASK_RUNNABLE = 0,
    KYMO_TASK_SLEEPING = 0x1,
    KYMO_TASK_UNINTERRUPTIBLE = 0x2,
    KYMO_TASK_STOPPED = 0x4,
    KYMO_TASK_TRACED = 0x8,
    KYMO_TASK_DEAD = 0x10,
    KYMO_TASK_ZOMBIE = 0x20,
    KYMO_TASK_PARKED = 0x40,
    KYMO_TASK_IDLE = 0x80,
    KYMO_TASK_PREEMPTED = 0x100,
};

struct kymo_task {
    pid_t tid;        /* 0 is the idle task */
    int32_t priority; /* the kernel's: 120 is nice 0 */
    /* KYMO_TASK_NAME_SIZE readable bytes; or NULL, and the catalog is asked once for each block. */
    const char *name;
};

struct kymo_switch {
    uint64_t time_ns;
    struct kymo_task prev, next;
    uint32_t prev_state; /* an enum kymo_task_state */
};

enum kymo_waking_context {
    KYMO_WAKING_BY_TASK,
    KYMO_WAKING_BY_HARDIRQ,
    KYMO_WAKING_BY_SOFTIRQ,
};

struct kymo_waking {
    uint64_t time_ns;
    struct kymo_task task;
    pid_t waker_tid;
    uint32_t target_cpu;
    enum kymo_waking_context context;
};
