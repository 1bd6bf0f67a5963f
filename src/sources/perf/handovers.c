#include "sources/perf/handovers.h"

#include "sources/perf/feed.h"

#define USUAL_PRIORITY 120

/* A thread that arrives this soon after another has left took the CPU straight from it. */
#define HANDOVER_NS (5 * KYMO_MICROSECOND)

static void switch_to(struct kymo_handovers *handovers, unsigned index, pid_t tid, uint64_t time_ns)
{
    struct kymo_handover_cpu *cpu = &handovers->cpus[index];
    struct kymo_switch event = {
        .time_ns = time_ns,
        .prev = { cpu->tid, USUAL_PRIORITY, NULL },
        .next = { tid, USUAL_PRIORITY, NULL },
        .prev_state = cpu->left_ns ? cpu->left_state : KYMO_TASK_RUNNABLE,
    };
    if (tid || cpu->tid)
        kymo_sched_builder_switch(handovers->builder, index, &event);
    *cpu = (struct kymo_handover_cpu){ .tid = tid, .seen = true };
}

static void finish_leaving(struct kymo_handovers *handovers, unsigned index)
{
    if (handovers->cpus[index].left_ns)
        switch_to(handovers, index, 0, handovers->cpus[index].left_ns);
}

static void arrive(struct kymo_handovers *handovers, const struct kymo_perf_record *record)
{
    const struct kymo_handover_cpu *cpu = &handovers->cpus[record->cpu];
    if (record->time_ns - cpu->left_ns > HANDOVER_NS)
        finish_leaving(handovers, record->cpu);
    if (cpu->tid != record->tid || cpu->left_ns)
        switch_to(handovers, record->cpu, KYMO_MAX(record->tid, 0), record->time_ns);
}

static void leave(struct kymo_handovers *handovers, const struct kymo_perf_record *record,
                  uint32_t state)
{
    struct kymo_handover_cpu *cpu = &handovers->cpus[record->cpu];
    finish_leaving(handovers, record->cpu);
    /* A thread that was running when recording began has no record of its arrival. */
    if (!cpu->seen && record->tid > 0)
        switch_to(handovers, record->cpu, record->tid,
                  KYMO_MIN(handovers->start_ns, record->time_ns));
    cpu->seen = true;
    cpu->left_ns = record->time_ns;
    cpu->left_state = state;
}

static void lose(struct kymo_handovers *handovers, const struct kymo_perf_record *record)
{
    uint64_t events = record->lost;
    for (unsigned index = 0; index < handovers->cpu_limit; index++) {
        if (index != record->cpu && record->cpu != KYMO_PERF_SOME_CPU)
            continue;
        finish_leaving(handovers, index);
        kymo_sched_builder_lose(handovers->builder, index, record->time_ns, events);
        handovers->cpus[index] = (struct kymo_handover_cpu){ .seen = true };
        events = 0;
    }
}

void kymo_handovers_apply(struct kymo_handovers *handovers, const struct kymo_perf_record *record)
{
    bool is_switch = kymo_perf_record_is_switch(record);
    if (record->type == PERF_RECORD_LOST)
        lose(handovers, record);
    else if (record->cpu >= handovers->cpu_limit)
        return;
    else if (is_switch && record->misc & PERF_RECORD_MISC_SWITCH_OUT)
        leave(handovers, record,
              record->misc & PERF_RECORD_MISC_SWITCH_OUT_PREEMPT ? KYMO_TASK_PREEMPTED
                                                                 : KYMO_TASK_SLEEPING);
    /* A command's events start in the middle of its exec, and a thread's end at its exit. */
    else if (is_switch ||
             (record->type == PERF_RECORD_COMM && record->misc & PERF_RECORD_MISC_COMM_EXEC))
        arrive(handovers, record);
    else if (record->type == PERF_RECORD_EXIT && handovers->follows_threads)
        leave(handovers, record, KYMO_TASK_DEAD);
}

void kymo_handovers_settle(struct kymo_handovers *handovers)
{
    for (unsigned index = 0; index < handovers->cpu_limit; index++)
        finish_leaving(handovers, index);
}
