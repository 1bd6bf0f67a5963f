/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only */
/*
 * The BPF programs. `sched` and `waits` share those on the scheduler's tracepoints, and so pay
 * once for entering a program and reading the clock. `arguments` are those of the tracepoint.
 */
#include "sources/bpf/kernel/sched.h"
#include "sources/bpf/kernel/waits.h"

char kymo_license[] SEC("license") = "GPL";

SEC("tp_btf/sched_switch")
int kymo_switch(__u64 *arguments)
{
    bool preempted = arguments[0];
    struct task_struct *prev = (void *)arguments[1], *next = (void *)arguments[2];
    __u32 state;
    if (settings.switch_has_state) {
        state = arguments[3];
        barrier_var(state);
    } else {
        state = state_of(prev);
    }

    struct kymo_bpf_ring *ring = settings.ring_records ? own_ring() : NULL;
    __u64 now_ns = ring ? put_switch(ring, preempted, prev, next, state) : 0;
    if (settings.with_waits)
        waits_switch(prev, preempted ? 0 : state, now_ns);
    return 0;
}

SEC("tp_btf/sched_waking")
int kymo_waking(__u64 *arguments)
{
    struct task_struct *task = (void *)arguments[0];
    struct kymo_bpf_ring *ring = own_ring();
    if (!ring)
        return 0;
    __u64 now_ns = settings.ring_records ? put_waking(ring, task) : 0;
    if (settings.with_waits)
        waits_waking(arguments, ring, task, now_ns);
    return 0;
}

/* A new thread's first wait for a CPU has no sched_waking. */
SEC("tp_btf/sched_wakeup_new")
int kymo_first_run(__u64 *arguments)
{
    struct kymo_bpf_ring *ring = own_ring();
    if (ring)
        put_waking(ring, (void *)arguments[0]);
    return 0;
}

SEC("tp_btf/sched_exit_tp")
int kymo_resume(void)
{
    waits_resume();
    return 0;
}

SEC("tp_btf/sched_process_fork")
int kymo_fork(__u64 *arguments)
{
    struct task_struct *parent = (void *)arguments[0], *child = (void *)arguments[1];
    if (may_follow(child, parent))
        follow(child);
    return 0;
}

/* Writes a byte for each task that it starts to follow. */
SEC("iter/task")
int kymo_adopt(struct bpf_iter__task *context)
{
    struct task_struct *task = context->task;
    char mark = 1;
    if (task && waits_adopt(task))
        bpf_seq_write(context->meta->seq, &mark, sizeof(mark));
    return 0;
}

/* Writes a KYMO_BPF_BLOCKED for each of the target's threads that is waiting. */
SEC("iter/task")
int kymo_list(struct bpf_iter__task *context)
{
    struct task_struct *task = context->task;
    if (task)
        waits_list(context->meta->seq, task);
    return 0;
}
