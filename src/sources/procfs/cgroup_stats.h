/*
 * Polls the memory and CPU throttling of the cgroups that the target's processes are in, and of
 * those above them that set a limit. A zeroed struct is empty.
 */
#pragma once

#include "base/map.h"
#include "sources/procfs/samples.h"

#define KYMO_CGROUP_LIMIT 2048

struct kymo_cgroup_stats {
    bool throttling; /* a cgroup was throttled lately, so finer polls are worth their cost */

    /* Private. */
    struct kymo_map cgroups; /* by hash of the name */
    struct kymo_buffer text;
};

void kymo_cgroup_stats_deinit(struct kymo_cgroup_stats *stats);

/* Starts to poll a cgroup, named as in /proc/PID/cgroup. Returns its key, or 0 if it cannot. */
uint64_t kymo_cgroup_stats_add(struct kymo_cgroup_stats *stats, const char *name);

/* Records which CPU quotas hold a process that is in the cgroup with this key. */
void kymo_cgroup_stats_add_member(const struct kymo_cgroup_stats *stats, uint64_t key,
                                  uint64_t process_uuid, struct kymo_samples *samples);

void kymo_cgroup_stats_poll(struct kymo_cgroup_stats *stats, bool quotas_only,
                            struct kymo_samples *samples);
