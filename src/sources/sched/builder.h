/*
 * What every back end of `sched` shares: it takes switches, wakings and loss, publishes them as
 * compact blocks, and watches the `runnable=` and `blocked=` rules.
 *
 * Each CPU's events must come in time order; CPUs may be interleaved in any way. A back end that
 * sees only some threads reports a switch to or from any other as one to or from the idle task.
 *
 * Ownership: the source is borrowed. Threads: the loop thread only.
 */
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

/* For `prev.tid` and `waker_tid`: whichever thread the CPU's last switch brought in. */
#define KYMO_TID_CURRENT (-1)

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

struct kymo_sched_builder;

/* Without `sees_wakings`, a sleep lasts until the thread runs, and only preemption is runnable. */
struct kymo_error *kymo_sched_builder_create(struct kymo_source *source, bool sees_wakings,
                                             struct kymo_sched_builder **out);
void kymo_sched_builder_destroy(struct kymo_sched_builder *builder);

/* Call once events flow. Marks the rules as watched and finds the threads that already wait. */
void kymo_sched_builder_start(struct kymo_sched_builder *builder);

void kymo_sched_builder_switch(struct kymo_sched_builder *builder, unsigned cpu,
                               const struct kymo_switch *event);
void kymo_sched_builder_waking(struct kymo_sched_builder *builder, unsigned cpu,
                               const struct kymo_waking *event);

/* A gap in this CPU's events, which ends at about `time_ns`. `events` may be 0 if unknown. */
void kymo_sched_builder_lose(struct kymo_sched_builder *builder, unsigned cpu, uint64_t time_ns,
                             uint64_t events);

/*
 * Call at the end of every reduce. Every CPU's events up to `complete_ns` have been given: it is
 * the `now_ns` of the latest drain that emptied all buffers and whose records have been reduced.
 */
void kymo_sched_builder_flush(struct kymo_sched_builder *builder, enum kymo_flush flush,
                              uint64_t complete_ns);
