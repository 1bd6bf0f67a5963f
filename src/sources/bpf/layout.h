/* The memory that the BPF programs share with the recorder. Both sides compile this file. */
#pragma once

#include <linux/types.h>

/* Fixed before loading, so that the verifier removes the code that they rule out. */
struct kymo_bpf_settings {
    __u32 ring_records; /* a power of two; 0 leaves out `sched` */
    __u32 hardirq_mask; /* of the preemption count */
    /* On x86-64: from a CPU's run queue to its preemption count. */
    __s64 preempt_count_distance;
    __u8 with_waits;
    __u8 switch_has_state; /* sched_switch passes the state that the scheduler acted on */
    __u8 has_resume;       /* sched_exit_tp exists */
    __u8 has_cast;         /* bpf_rdonly_cast() does */
};

/* Scheduling */

enum kymo_bpf_kind {
    KYMO_BPF_END, /* no event */
    /*
     * Tells who has the CPU, when that is not the task of the last switch as it was then. In place
     * of a time it has the ring's `lost`, and `detail` says whether events are missing before it.
     */
    KYMO_BPF_CURRENT,
    KYMO_BPF_SWITCH, /* `detail` is the kernel's state bits of the task that left */
    KYMO_BPF_PREEMPTION,
    KYMO_BPF_WAKING_BY_TASK, /* `detail` is the task's CPU */
    KYMO_BPF_WAKING_BY_HARDIRQ,
    KYMO_BPF_WAKING_BY_SOFTIRQ,
};

struct kymo_bpf_event {
    __u64 time_ns;
    __u64 name[2];
    __s32 tid;
    __u8 priority; /* one more than the kernel's, which starts at -1 */
    __u8 kind;
    __u16 detail;
};

/* One CPU's ring. Positions count records and never wrap. Each side writes its own cache line. */
struct kymo_bpf_ring {
    __u64 head;
    __u64 lost;
    __u64 preempt_count_address;
    struct kymo_bpf_event current; /* KYMO_BPF_END while the reader cannot know it */
    __u8 busy, after_gap;
    __u64 tail __attribute__((aligned(64)));
    struct kymo_bpf_event events[] __attribute__((aligned(64)));
};

/* Waits */

#define KYMO_BPF_KERNEL_DEPTH 48
#define KYMO_BPF_COPY_LIMIT 32768
#define KYMO_BPF_WAITS_RING_SIZE (4 << 20)

/* Set by the recorder before `waits` starts. */
struct kymo_bpf_target {
    __u64 min_wait_ns;
    __u64 cgroup_id; /* or 0 */
    __s32 root_pid;  /* 0 for every process */
    __s32 own_pid;
    __u8 is_command; /* the root runs kymo's code until it execs */
};

enum kymo_bpf_counter {
    KYMO_BPF_LOST_WAITS,
    KYMO_BPF_LOST_THREADS, /* that could not be followed */
    KYMO_BPF_COUNTERS,
};

enum kymo_bpf_wait_kind {
    KYMO_BPF_WOKEN,    /* a long wait ended; `copy` is of the waker's stack */
    KYMO_BPF_BLOCKING, /* the stack of a wait that may turn out long, before its WOKEN */
    KYMO_BPF_RESUMED,  /* the stack of a long wait, after its WOKEN */
    KYMO_BPF_GONE,     /* a thread that had sent a BLOCKING has exited */
    KYMO_BPF_BLOCKED,  /* from a listing; `copy_size` is how much to read, and there is no copy */
};

struct kymo_bpf_place {
    __u64 pc, sp, fp, lr; /* in user space; `pc` is 0 when there is none to tell */
    __u64 general[16];    /* x86-64's, by DWARF number: vfork keeps its return address in one */
    __u64 depth;
    __u64 kernel[KYMO_BPF_KERNEL_DEPTH];
};

/* A wait is known by its `tid` and `blocked_ns`. */
struct kymo_bpf_wait {
    __u8 kind;
    __u8 uninterruptible;
    __u32 copy_size;
    __s32 pid, tid;
    __s32 waker_pid, waker_tid; /* 0 for an interrupt */
    __u64 blocked_ns, woken_ns;
    struct kymo_bpf_place place, waker_place;
    __u8 copy[]; /* a user stack, from its `sp` up */
};

_Static_assert(sizeof(struct kymo_bpf_event) == 32, "two to a cache line");
_Static_assert(sizeof(struct kymo_bpf_ring) == 128, "a cache line for each side");
_Static_assert(sizeof(struct kymo_bpf_wait) == __builtin_offsetof(struct kymo_bpf_wait, copy),
               "the copy follows the record");
