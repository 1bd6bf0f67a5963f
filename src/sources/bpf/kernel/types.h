/* SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only */
/*
 * The few kernel fields that the programs read. libbpf finds their places in the running kernel's
 * BTF; a name after three underscores is the same type as other kernels have it.
 */
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_helpers.h>

#include "sources/bpf/layout.h"

#define TASK_INTERRUPTIBLE 0x1
#define TASK_UNINTERRUPTIBLE 0x2
#define TASK_DEAD 0x80
#define PF_FORKNOEXEC 0x40
#define PF_KTHREAD 0x200000
#define SOFTIRQ_OFFSET 0x100

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define SHARED(place) (*(volatile __typeof__(place) *)&(place))
/* For any stronger order, clang 20 writes an instruction that older kernels refuse. */
#define ADD(place, amount) ((void)__atomic_fetch_add(&(place), amount, __ATOMIC_RELAXED))

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

#ifdef KYMO_aarch64
struct pt_regs {
    __u64 regs[31], sp, pc;
};

struct thread_struct {
    struct {
        unsigned long tp_value;
    } uw;
};
#else
struct pt_regs {
    unsigned long ax, dx, cx, bx, si, di, bp, sp, r8, r9, r10, r11, r12, r13, r14, r15, ip;
};

struct thread_struct {
    unsigned long fsbase;
};
#endif

struct thread_info {
    __u32 cpu;
    __u64 preempt_count;
};

struct cfs_rq {
    struct rq *rq;
};

struct sched_entity {
    struct cfs_rq *cfs_rq;
};

struct mm_struct {
    unsigned long start_stack;
};

struct kernfs_node {
    __u64 id;
};

struct cgroup_subsys_state {
    struct cgroup *cgroup;
    struct cgroup_subsys_state *parent;
};

struct cgroup {
    struct cgroup_subsys_state self;
    struct kernfs_node *kn;
};

struct css_set {
    struct cgroup *dfl_cgrp;
};

struct task_struct {
    struct thread_info thread_info;
    unsigned __state, flags;
    int on_cpu, prio, exit_state, pid, tgid;
    struct sched_entity se;
    struct mm_struct *mm;
    struct task_struct *real_parent;
    char comm[16];
    struct css_set *cgroups;
    struct bpf_local_storage *bpf_storage;
    struct thread_struct thread;
};

struct task_struct___old {
    long state;
    unsigned cpu;
};

struct bpf_iter_meta {
    struct seq_file *seq;
};

struct bpf_iter__task {
    struct bpf_iter_meta *meta;
    struct task_struct *task;
};

#pragma clang attribute pop

const volatile struct kymo_bpf_settings settings SEC(".rodata.settings");

static __always_inline __u32 state_of(struct task_struct *task)
{
    if (bpf_core_field_exists(task->__state))
        return task->__state;
    return ((struct task_struct___old *)task)->state;
}

static __always_inline __u32 cpu_of(struct task_struct *task)
{
    if (bpf_core_field_exists(task->thread_info.cpu))
        return task->thread_info.cpu;
    return ((struct task_struct___old *)task)->cpu;
}

/* The field's width varies between kernels, so read its low byte. */
static __always_inline bool is_on_cpu(struct task_struct *task)
{
    __u8 low = 0;
    bpf_core_read(&low, sizeof(low), &task->on_cpu);
    return low;
}
