/*
 * Polls the memory of the target's processes and, on request, the CPU time of their threads.
 *
 * Each process's statm stays open, which spares the look-up of its path and never follows the pid
 * to another process. Threads: the loop thread.
 */
#pragma once

#include "base/proc.h"
#include "recorder/catalog.h"
#include "sources/procfs/cgroup_stats.h"

#define KYMO_LARGEST_PROCESSES 8

struct kymo_process_size {
    struct kymo_process *process; /* borrowed until the next poll */
    uint64_t resident_bytes;
};

/* The largest processes come first. */
struct kymo_process_summary {
    uint64_t resident_bytes; /* of all */
    struct kymo_process_size largest[KYMO_LARGEST_PROCESSES];
};

struct kymo_process_stats {
    /* Set these. The pointers are borrowed. */
    struct kymo_catalog *catalog;
    struct kymo_cgroup_stats *cgroups;
    bool cpu_time;
    bool spare_idle; /* a process that has not run is read only for keyframes */

    struct kymo_process_summary summary; /* as of the last poll */

    /* Private. */
    struct kymo_map processes; /* by track uuid */
    struct kymo_pids tids;
    size_t kept_open;
    uint64_t polls;
};

void kymo_process_stats_deinit(struct kymo_process_stats *stats);
void kymo_process_stats_poll(struct kymo_process_stats *stats, struct kymo_samples *samples);
