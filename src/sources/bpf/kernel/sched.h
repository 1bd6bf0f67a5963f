/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only */
/*
 * Writes scheduling events to this CPU's ring. Every context switch of the machine pays for this
 * code, and a helper call costs more than all the rest of it, so the usual path only reads the
 * clock.
 */
#pragma once

#include "sources/bpf/kernel/types.h"

#define BATCH 128

/* Turns into a plain load what would otherwise be a helper call. Linux 6.2 has it. */
extern void *bpf_rdonly_cast(const void *address, __u32 type) __ksym __weak;

/* The recorder sets both sizes. */
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, sizeof(struct kymo_bpf_ring));
} rings SEC(".maps");

/* Carries nothing: writing to it is the one safe way to wake the recorder from the scheduler. */
struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 4096);
} bell SEC(".maps");

static __always_inline struct kymo_bpf_ring *own_ring(void)
{
    __u32 cpu = bpf_get_smp_processor_id();
    return bpf_map_lookup_elem(&rings, &cpu);
}

static __always_inline __u32 preempt_count(struct kymo_bpf_ring *ring)
{
#ifdef KYMO_aarch64
    (void)ring;
    struct task_struct *current = (void *)bpf_get_current_task();
    return BPF_CORE_READ(current, thread_info.preempt_count);
#else
    /* Not every kernel tells the address of a per-CPU variable, but each task knows one. */
    if (unlikely(!ring->preempt_count_address)) {
        struct task_struct *current = (void *)bpf_get_current_task();
        ring->preempt_count_address =
            (__u64)BPF_CORE_READ(current, se.cfs_rq, rq) + settings.preempt_count_distance;
    }
    if (settings.has_cast) {
        /* Any 32-bit field will do, laid over the count. */
        struct task_struct *overlay = bpf_rdonly_cast(
            (void *)ring->preempt_count_address - bpf_core_field_offset(struct task_struct, flags),
            bpf_core_type_id_kernel(struct task_struct));
        return overlay->flags;
    }
    __u32 count;
    bpf_probe_read_kernel(&count, sizeof(count), (void *)ring->preempt_count_address);
    return count;
#endif
}

static __always_inline enum kymo_bpf_kind waking_kind(struct kymo_bpf_ring *ring)
{
    __u32 count = preempt_count(ring);
    return count & settings.hardirq_mask ? KYMO_BPF_WAKING_BY_HARDIRQ
           : count & SOFTIRQ_OFFSET      ? KYMO_BPF_WAKING_BY_SOFTIRQ
                                         : KYMO_BPF_WAKING_BY_TASK;
}

static __always_inline void describe(struct kymo_bpf_event *event, struct task_struct *task)
{
    event->name[0] = *(__u64 *)&task->comm[0];
    event->name[1] = *(__u64 *)&task->comm[8];
    event->tid = task->pid;
    event->priority = task->prio + 1;
}

static __always_inline bool describes(const struct kymo_bpf_event *event, struct task_struct *task)
{
    return event->name[0] == *(__u64 *)&task->comm[0] &&
           event->name[1] == *(__u64 *)&task->comm[8] && event->tid == task->pid &&
           event->priority == (__u8)(task->prio + 1);
}

/*
 * Takes the ring if it has room for an event, a KYMO_BPF_CURRENT and a batch; else counts a loss.
 * Kernels before 6.1 let an interrupt run a program that is already running.
 */
static __always_inline bool ring_enter(struct kymo_bpf_ring *ring)
{
    if (likely(!SHARED(ring->busy))) {
        SHARED(ring->busy) = true;
        barrier();
        /* Pairs with the recorder's release of `tail`: the records before it have been copied. */
        if (likely(ring->head - SHARED(ring->tail) < settings.ring_records - BATCH - 2))
            return true;
        SHARED(ring->busy) = false;
    }
    ADD(ring->lost, 1);
    ring->after_gap = true;
    return false;
}

static __always_inline struct kymo_bpf_event *ring_slot(struct kymo_bpf_ring *ring)
{
    return &ring->events[ring->head & (settings.ring_records - 1)];
}

/*
 * A context switch waits for every store before it, so each cache miss in the ring would be paid
 * in full. Claiming a batch's lines at once lets their misses overlap.
 */
static __always_inline void begin_batch(struct kymo_bpf_ring *ring, __u64 head)
{
    struct kymo_bpf_event *batch = &ring->events[head & (settings.ring_records - BATCH)];
#pragma unroll
    for (int i = 0; i < BATCH; i += 2)
        SHARED(batch[i].kind) = KYMO_BPF_END;
    if (head % (settings.ring_records / 4) == 0) {
        __u64 nothing = 0;
        bpf_ringbuf_output(&bell, &nothing, sizeof(nothing), BPF_RB_FORCE_WAKEUP);
    }
}

static __always_inline void ring_advance(struct kymo_bpf_ring *ring)
{
    __u64 head = ring->head + 1;
    /* Pairs with the recorder's acquire of `head`: whoever sees it sees the records before it. */
#ifdef KYMO_aarch64
    __sync_lock_test_and_set(&ring->head, head);
#else
    barrier();
    SHARED(ring->head) = head;
#endif
    if (unlikely(head % BATCH == 0))
        begin_batch(ring, head);
}

static __always_inline void ring_leave(struct kymo_bpf_ring *ring)
{
    ring_advance(ring);
    barrier();
    SHARED(ring->busy) = false;
}

static __always_inline bool reader_knows_current(struct kymo_bpf_ring *ring)
{
    return ring->current.kind != KYMO_BPF_END && !ring->after_gap;
}

/* Sends `ring->current`. */
static __always_inline void put_current(struct kymo_bpf_ring *ring)
{
    ring->current.kind = KYMO_BPF_CURRENT;
    ring->current.detail = ring->after_gap;
    ring->after_gap = false;
    ring->current.time_ns = ring->lost;
    *ring_slot(ring) = ring->current;
    ring_advance(ring);
}

/* These return the event's time, or 0 if it was not recorded. */

static __always_inline __u64 put_switch(struct kymo_bpf_ring *ring, bool preempted,
                                        struct task_struct *prev, struct task_struct *next,
                                        __u32 state)
{
    if (!ring_enter(ring))
        return 0;
    __u64 now_ns = bpf_ktime_get_boot_ns();
    if (unlikely(!reader_knows_current(ring) || !describes(&ring->current, prev))) {
        describe(&ring->current, prev);
        put_current(ring);
    }
    struct kymo_bpf_event *event = ring_slot(ring);
    event->time_ns = now_ns;
    event->kind = preempted ? KYMO_BPF_PREEMPTION : KYMO_BPF_SWITCH;
    event->detail = state | prev->exit_state;
    describe(event, next);
    describe(&ring->current, next);
    ring_leave(ring);
    return now_ns;
}

static __always_inline __u64 put_waking(struct kymo_bpf_ring *ring, struct task_struct *task)
{
    if (!ring_enter(ring))
        return 0;
    __u64 now_ns = bpf_ktime_get_boot_ns();
    /* An exec can change a thread's id, and a kernel can leave a switch unreported. */
    __s32 tid = bpf_get_current_pid_tgid();
    if (unlikely(!reader_knows_current(ring) || ring->current.tid != tid)) {
        struct task_struct *current = (void *)bpf_get_current_task();
        bpf_get_current_comm(ring->current.name, sizeof(ring->current.name));
        ring->current.tid = tid;
        ring->current.priority = BPF_CORE_READ(current, prio) + 1;
        put_current(ring);
    }
    struct kymo_bpf_event *event = ring_slot(ring);
    event->time_ns = now_ns;
    event->kind = waking_kind(ring);
    event->detail = cpu_of(task);
    describe(event, task);
    ring_leave(ring);
    return now_ns;
}
