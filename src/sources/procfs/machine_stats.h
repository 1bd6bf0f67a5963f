/* Polls what /proc says about the whole machine: memory, paging, CPU time, stalls and disks. */
#pragma once

#include "base/map.h"
#include "sources/procfs/samples.h"

enum kymo_machine_file {
    KYMO_MACHINE_MEMINFO,
    KYMO_MACHINE_VMSTAT,
    KYMO_MACHINE_STAT,
    KYMO_MACHINE_CPU_PRESSURE,
    KYMO_MACHINE_IO_PRESSURE,
    KYMO_MACHINE_MEMORY_PRESSURE,
    KYMO_MACHINE_DISKSTATS,
    KYMO_MACHINE_FILES
};

/* The few readings that are also kept for an hour. All but the sizes add up from boot. */
struct kymo_machine_summary {
    uint64_t available_bytes, anonymous_bytes, slab_bytes, swap_used_bytes;
    uint64_t cpu_busy_ns, memory_stall_ns, disk_bytes;
};

struct kymo_machine_stats {
    struct kymo_machine_summary summary; /* as of the last poll */

    /* Private. */
    int fds[KYMO_MACHINE_FILES];
    struct kymo_map last; /* 1 + each reading, by file and key */
    struct kymo_buffer text;
};

/* A file that this kernel lacks is left out. */
void kymo_machine_stats_init(struct kymo_machine_stats *stats);
void kymo_machine_stats_deinit(struct kymo_machine_stats *stats);
void kymo_machine_stats_poll(struct kymo_machine_stats *stats, struct kymo_samples *samples);

/* Adds one file's readings, given its text, to an open SysStats packet. */
void kymo_machine_stats_parse(struct kymo_machine_stats *stats, enum kymo_machine_file file,
                              const char *text, struct kymo_samples *samples);
