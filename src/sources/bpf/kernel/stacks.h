/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only */
/* Reads where a thread is: its registers, its kernel stack and the top of its user stack. */
#pragma once

#include "sources/bpf/kernel/types.h"

#define COPY_STEP 4096 /* no page is smaller */
#define TOP_MARGIN 64

static __always_inline void read_registers(struct kymo_bpf_place *place, struct task_struct *task)
{
    struct pt_regs *registers = (struct pt_regs *)bpf_task_pt_regs(task);
    place->sp = registers->sp;
#ifdef KYMO_aarch64
    place->pc = registers->pc;
    place->fp = registers->regs[29];
    place->lr = registers->regs[30];
#else
    place->pc = registers->ip;
    place->fp = registers->bp;
    place->general[0] = registers->ax;
    place->general[1] = registers->dx;
    place->general[2] = registers->cx;
    place->general[3] = registers->bx;
    place->general[4] = registers->si;
    place->general[5] = registers->di;
    place->general[8] = registers->r8;
    place->general[9] = registers->r9;
    place->general[10] = registers->r10;
    place->general[11] = registers->r11;
    place->general[12] = registers->r12;
    place->general[13] = registers->r13;
    place->general[14] = registers->r14;
    place->general[15] = registers->r15;
#endif
}

static __always_inline void set_depth(struct kymo_bpf_place *place, long bytes)
{
    place->depth = bytes > 0 ? (__u64)bytes / sizeof(place->kernel[0]) : 0;
}

/* The task must not be on a CPU. */
static __always_inline void read_sleeper(struct kymo_bpf_place *place, struct task_struct *task)
{
    read_registers(place, task);
    set_depth(place, bpf_get_task_stack(task, place->kernel, sizeof(place->kernel), 0));
}

/*
 * How much of a user stack can hold frames. C libraries put a thread's control block above its
 * stack, and the kernel knows where the first thread's began. Most copies are thus small.
 */
static __always_inline __u64 stack_extent(struct task_struct *task, __u64 sp)
{
#ifdef KYMO_aarch64
    __u64 below_block = task->thread.uw.tp_value - sp;
#else
    __u64 below_block = task->thread.fsbase - sp;
#endif
    __u64 below_start = task->mm->start_stack + TOP_MARGIN - sp;
    __u64 extent = below_block < below_start ? below_block : below_start;
    return extent < KYMO_BPF_COPY_LIMIT ? extent : KYMO_BPF_COPY_LIMIT;
}

/* Shows the verifier that `value` is less than `limit`, a power of two. */
static __always_inline __u64 below(__u64 value, __u64 limit)
{
    barrier_var(value);
    value &= limit - 1;
    barrier_var(value);
    return value;
}

/*
 * Copies the current task's stack, page by page, since a large buffer on it may never have been
 * touched. `wait` has room for a step past the limit, which the verifier cannot rule out.
 */
static __always_inline void copy_stack(struct kymo_bpf_wait *wait, struct task_struct *current,
                                       __u64 sp)
{
    __u64 extent = stack_extent(current, sp), done = 0;
    wait->copy_size = 0;
    for (int page = 0; page <= KYMO_BPF_COPY_LIMIT / COPY_STEP && done < extent; page++) {
        __u64 size = COPY_STEP - (sp + done) % COPY_STEP;
        size = size < extent - done ? size : extent - done;
        if (!bpf_probe_read_user(wait->copy + below(done, KYMO_BPF_COPY_LIMIT),
                                 below(size - 1, COPY_STEP) + 1, (void *)(sp + done)))
            wait->copy_size = done + size;
        else if (!done)
            return;
        done += size;
    }
}
