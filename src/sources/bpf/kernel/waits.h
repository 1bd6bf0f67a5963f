/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only */
/*
 * Finds the long waits of the target's threads. A short wait only notes its start and compares it.
 *
 * A long one is reported when it is woken, with the sleeper's kernel stack and the waker's stacks.
 * The sleeper's user stack can only be copied while its own memory is mapped: when it resumes, if
 * the kernel has a tracepoint there, and otherwise on a guess when it blocks.
 */
#pragma once

#include "sources/bpf/kernel/sched.h"
#include "sources/bpf/kernel/stacks.h"

#define CGROUP_DEPTH 32

/*
 * The budget for guesses. Each place where a thread blocks has one, and so has each CPU. A budget
 * is the time until which it has been spent; it may run ahead of the clock by a burst.
 */
#define PLACES 16
#define PLACE_COST_NS 4000000ULL
#define PLACE_BURST 32
#define CPU_COST_NS 200000ULL
#define CPU_BURST 2048

struct thread {
    __u64 blocked_ns; /* 0 unless it last left its CPU to wait */
    bool uninterruptible;
    bool owes_stack; /* it was woken from a long wait, and has yet to resume */
    bool has_guessed;
    __u16 waited_long; /* a bit for each place: its last wait was long */
    __u64 spent_ns[PLACES];
};

/* Only the threads that may be in the target have one. The scheduler is no place to allocate. */
struct {
    __uint(type, BPF_MAP_TYPE_TASK_STORAGE);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __type(key, int);
    __type(value, struct thread);
} threads SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, KYMO_BPF_WAITS_RING_SIZE);
} waits SEC(".maps");

struct scratch {
    __u64 spent_ns; /* the CPU's budget */
    struct kymo_bpf_wait wait;
};

/* Two for each CPU, since an interrupt's waking may cut into a resuming thread's copy. */
enum scratch_user {
    FOR_SLEEPER,
    FOR_WAKER
};

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, sizeof(struct scratch) + KYMO_BPF_COPY_LIMIT + COPY_STEP);
} scratches SEC(".maps");

volatile struct kymo_bpf_target target SEC(".data.target");
__u64 counters[KYMO_BPF_COUNTERS] SEC(".data.counters");
/* How many threads owe a stack. While none does, resuming costs one load. */
__s64 debts SEC(".data.debts");

static __always_inline struct thread *thread_of(struct task_struct *task)
{
    return task->bpf_storage ? bpf_task_storage_get(&threads, task, NULL, 0) : NULL;
}

static __always_inline struct thread *follow(struct task_struct *task)
{
    struct thread *thread =
        bpf_task_storage_get(&threads, task, NULL, BPF_LOCAL_STORAGE_GET_F_CREATE);
    if (!thread)
        ADD(counters[KYMO_BPF_LOST_THREADS], 1);
    return thread;
}

static __always_inline bool may_follow(struct task_struct *task, struct task_struct *parent)
{
    if (task->flags & PF_KTHREAD || task->tgid == target.own_pid)
        return false;
    return !target.root_pid || task->tgid == target.root_pid || thread_of(parent);
}

/* Whether a followed thread is in the target just now. */
static __always_inline bool is_in_target(struct task_struct *task)
{
    if (!target.cgroup_id)
        return !(target.is_command && task->pid == target.root_pid && task->flags & PF_FORKNOEXEC);
    struct cgroup *cgroup = task->cgroups->dfl_cgrp;
    for (int level = 0; level < CGROUP_DEPTH && cgroup; level++) {
        if (cgroup->kn->id == target.cgroup_id)
            return true;
        cgroup = cgroup->self.parent->cgroup;
    }
    return false;
}

static __always_inline struct scratch *own_scratch(enum scratch_user user)
{
    __u32 index = bpf_get_smp_processor_id() * 2 + user;
    return bpf_map_lookup_elem(&scratches, &index);
}

static __always_inline void begin_record(struct kymo_bpf_wait *wait, enum kymo_bpf_wait_kind kind,
                                         struct task_struct *task, const struct thread *thread)
{
    wait->kind = kind;
    wait->uninterruptible = thread->uninterruptible;
    wait->copy_size = 0;
    wait->pid = task->tgid;
    wait->tid = task->pid;
    wait->waker_pid = wait->waker_tid = 0;
    wait->blocked_ns = thread->blocked_ns;
    wait->woken_ns = 0;
    wait->waker_place.pc = wait->waker_place.depth = 0;
}

/* The last quarter of the ring is kept for waits themselves. */
static __always_inline bool has_room_for_copies(void)
{
    return bpf_ringbuf_query(&waits, BPF_RB_AVAIL_DATA) < KYMO_BPF_WAITS_RING_SIZE / 4 * 3;
}

static __always_inline bool send(struct kymo_bpf_wait *wait)
{
    __u64 size = SHARED(wait->copy_size);
    bool filling = bpf_ringbuf_query(&waits, BPF_RB_AVAIL_DATA) > KYMO_BPF_WAITS_RING_SIZE / 8;
    barrier_var(size);
    return size <= KYMO_BPF_COPY_LIMIT &&
           !bpf_ringbuf_output(&waits, wait, sizeof(*wait) + size,
                               filling ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP);
}

static __always_inline void send_own_stack(struct kymo_bpf_wait *wait, enum kymo_bpf_wait_kind kind,
                                           struct task_struct *current, const struct thread *thread)
{
    if (!has_room_for_copies())
        return;
    begin_record(wait, kind, current, thread);
    copy_stack(wait, current, ((struct pt_regs *)bpf_task_pt_regs(current))->sp);
    send(wait);
}

/* Stack pointers tell places apart better than the one instruction that makes a system call. */
static __always_inline __u64 place_index(struct task_struct *task)
{
    struct pt_regs *registers = (struct pt_regs *)bpf_task_pt_regs(task);
    return registers->sp * 0x9e3779b97f4a7c15 >> 60;
}

static __always_inline bool spend(__u64 *spent_ns, __u64 now_ns, __u64 cost_ns, __u64 burst)
{
    __u64 from_ns = *spent_ns > now_ns ? *spent_ns : now_ns;
    if (from_ns - now_ns >= cost_ns * burst)
        return false;
    *spent_ns = from_ns + cost_ns;
    return true;
}

static __always_inline void guess(struct task_struct *current, struct thread *thread)
{
    __u64 place = place_index(current), now_ns = thread->blocked_ns;
    bool favoured = thread->waited_long >> place & 1;
    thread->waited_long &= ~(1U << place);
    if (!spend(&thread->spent_ns[place], now_ns, PLACE_COST_NS, PLACE_BURST))
        return;
    struct scratch *scratch = own_scratch(FOR_SLEEPER);
    if (!scratch || !is_in_target(current) ||
        !(favoured || spend(&scratch->spent_ns, now_ns, CPU_COST_NS, CPU_BURST)))
        return;
    thread->has_guessed = true;
    send_own_stack(&scratch->wait, KYMO_BPF_BLOCKING, current, thread);
}

static __always_inline void reward(struct task_struct *task, struct thread *thread)
{
    __u64 place = place_index(task);
    thread->waited_long |= 1U << place;
    thread->spent_ns[place] = 0;
}

static __always_inline void cancel_debt(struct thread *thread)
{
    thread->owes_stack = false;
    ADD(debts, -1);
}

static __always_inline void waits_switch(struct task_struct *prev, __u32 state, __u64 now_ns)
{
    struct thread *thread = thread_of(prev);
    if (!thread)
        return;
    if (unlikely(thread->owes_stack))
        cancel_debt(thread);
    if (state & (TASK_INTERRUPTIBLE | TASK_UNINTERRUPTIBLE)) {
        thread->blocked_ns = now_ns ?: bpf_ktime_get_boot_ns();
        thread->uninterruptible = state & TASK_UNINTERRUPTIBLE;
        if (!settings.has_resume)
            guess(prev, thread);
        return;
    }
    thread->blocked_ns = 0;
    struct scratch *scratch;
    if (unlikely(state & TASK_DEAD) && !settings.has_resume && thread->has_guessed &&
        (scratch = own_scratch(FOR_SLEEPER))) {
        begin_record(&scratch->wait, KYMO_BPF_GONE, prev, thread);
        send(&scratch->wait);
    }
}

/* A process outside the target is only named: none of its stacks is read. */
static __always_inline void read_waker(void *context, struct kymo_bpf_ring *ring,
                                       struct kymo_bpf_wait *wait)
{
    struct kymo_bpf_place *place = &wait->waker_place;
    struct task_struct *current = bpf_get_current_task_btf();
    if (waking_kind(ring) == KYMO_BPF_WAKING_BY_TASK) {
        wait->waker_pid = current->tgid;
        wait->waker_tid = current->pid;
        if (!(current->flags & PF_KTHREAD)) {
            if (!thread_of(current) || !is_in_target(current))
                return;
            read_registers(place, current);
            if (has_room_for_copies())
                copy_stack(wait, current, place->sp);
        }
    }
    set_depth(place, bpf_get_stack(context, place->kernel, sizeof(place->kernel), 0));
}

static __always_inline void waits_waking(void *context, struct kymo_bpf_ring *ring,
                                         struct task_struct *task, __u64 now_ns)
{
    struct thread *thread = thread_of(task);
    if (!thread || !thread->blocked_ns)
        return;
    now_ns = now_ns ?: bpf_ktime_get_boot_ns();
    if (likely(now_ns < thread->blocked_ns + target.min_wait_ns))
        return;
    /* A thread can be woken before it has left its CPU. The time is then that of an older wait. */
    if (is_on_cpu(task) || thread->owes_stack)
        return;
    struct scratch *scratch = own_scratch(FOR_WAKER);
    if (!scratch || !is_in_target(task))
        return;

    struct kymo_bpf_wait *wait = &scratch->wait;
    begin_record(wait, KYMO_BPF_WOKEN, task, thread);
    wait->woken_ns = now_ns;
    read_sleeper(&wait->place, task);
    read_waker(context, ring, wait);
    if (!send(wait)) {
        ADD(counters[KYMO_BPF_LOST_WAITS], 1);
    } else if (settings.has_resume) {
        thread->owes_stack = true;
        ADD(debts, 1);
    } else {
        reward(task, thread);
    }
}

static __always_inline void waits_resume(void)
{
    if (likely(!SHARED(debts)))
        return;
    struct task_struct *current = bpf_get_current_task_btf();
    struct thread *thread = thread_of(current);
    if (!thread || !thread->owes_stack)
        return;
    cancel_debt(thread);
    struct scratch *scratch = own_scratch(FOR_SLEEPER);
    if (scratch)
        send_own_stack(&scratch->wait, KYMO_BPF_RESUMED, current, thread);
}

static __always_inline bool is_blocked(struct task_struct *task)
{
    return state_of(task) & (TASK_INTERRUPTIBLE | TASK_UNINTERRUPTIBLE) && !is_on_cpu(task);
}

/* Follows a task that was there before the recording. False if there was nothing to do. */
static __always_inline bool waits_adopt(struct task_struct *task)
{
    if (thread_of(task) || !may_follow(task, task->real_parent))
        return false;
    struct thread *thread = follow(task);
    if (thread && is_blocked(task)) {
        thread->uninterruptible = state_of(task) & TASK_UNINTERRUPTIBLE;
        thread->blocked_ns = bpf_ktime_get_boot_ns();
    }
    return thread;
}

/* A listing can be preempted, so it has a record of its own. */
struct kymo_bpf_wait listed SEC(".data.listed");

static __always_inline void waits_list(struct seq_file *out, struct task_struct *task)
{
    struct thread *thread = thread_of(task);
    if (!thread || !thread->blocked_ns || !is_blocked(task) || !is_in_target(task))
        return;
    begin_record(&listed, KYMO_BPF_BLOCKED, task, thread);
    read_sleeper(&listed.place, task);
    listed.copy_size = stack_extent(task, listed.place.sp);
    bpf_seq_write(out, &listed, sizeof(listed));
}
