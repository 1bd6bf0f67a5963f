/*
 * Pairs perf's records of threads that leave and arrive into the switches of a sched builder.
 *
 * Ownership: the caller fills in the struct, with zeroed `cpus`, and frees what it put there.
 * Threads: one at a time.
 */
#pragma once

#include "sources/perf/record.h"
#include "sources/sched/builder.h"

struct kymo_handover_cpu {
    pid_t tid;        /* the thread that the builder last saw arrive, or 0 */
    uint64_t left_ns; /* when that left, if the builder has yet to hear of it; else 0 */
    uint32_t left_state;
    bool seen; /* it has had a record */
};

struct kymo_handovers {
    struct kymo_sched_builder *builder;
    struct kymo_handover_cpu *cpus;
    unsigned cpu_limit;
    uint64_t start_ns;
    bool follows_threads; /* and not CPUs, so no switch follows an exit */
};

static inline bool kymo_perf_record_is_switch(const struct kymo_perf_record *record)
{
    return record->type == PERF_RECORD_SWITCH || record->type == PERF_RECORD_SWITCH_CPU_WIDE;
}

/* Give it records in time order. It uses SWITCH, SWITCH_CPU_WIDE, COMM, EXIT and LOST. */
void kymo_handovers_apply(struct kymo_handovers *handovers, const struct kymo_perf_record *record);

/* Tells the builder of the threads that have left with no successor. Call before flushing it. */
void kymo_handovers_settle(struct kymo_handovers *handovers);
