/*
 * Keeps a family of perf events open on a target: the system calls that family.h leaves out.
 *
 * A command is followed from its exec and a process from now on, each with all its descendants.
 * A cgroup or the machine has a member for each CPU, which is replaced after CPU hotplug, and
 * when the cgroup is made again.
 *
 * Ownership: the target is borrowed. Threads: one at a time.
 */
#pragma once

#include "sources/perf/event.h"
#include "sources/perf/family.h"

struct kymo_monitor;

struct kymo_monitor_config {
    const struct kymo_target *target;
    const struct kymo_perf_event *events; /* checked by kymo_perf_event_check(); they are copied */
    size_t event_count;
    bool writes_records; /* to the rings of kymo_monitor_set_output(); else it only counts */
    bool paused;
};

struct kymo_error *kymo_monitor_create(const struct kymo_monitor_config *config,
                                       struct kymo_monitor **out);
void kymo_monitor_destroy(struct kymo_monitor *monitor);

/* Every CPU that is present, whether online or not. */
const struct kymo_cpus *kymo_monitor_cpus(const struct kymo_monitor *monitor);
const struct kymo_family *kymo_monitor_family(const struct kymo_monitor *monitor);

/* Opens the events. The target's pid must be known, and a command must not have run yet. */
struct kymo_error *kymo_monitor_start(struct kymo_monitor *monitor);

/* What the user should know about threads that are left out, or NULL. Valid until the next call. */
const char *kymo_monitor_caveat(struct kymo_monitor *monitor);

void kymo_monitor_set_enabled(struct kymo_monitor *monitor, bool enabled);

/* Makes `fd` the ring of `cpu`, as a new generation of output. Members move there gradually. */
void kymo_monitor_set_output(struct kymo_monitor *monitor, unsigned cpu, int fd);

/* Moves members to the newest output until `deadline_ns`. The kernel waits for RCU at each. */
void kymo_monitor_redirect(struct kymo_monitor *monitor, uint64_t deadline_ns);

/* Call a few times a second. It retires members whose threads are gone, and follows hotplug. */
void kymo_monitor_tick(struct kymo_monitor *monitor);

/* The thread that a member of a running process's family was opened on, or 0. */
pid_t kymo_monitor_thread(const struct kymo_monitor *monitor, size_t member);

/* The family's totals, with exited children and retired members: one for each event. */
void kymo_monitor_read(struct kymo_monitor *monitor, struct kymo_count *totals);

/* Disables the family for good. It can still be read. */
void kymo_monitor_close(struct kymo_monitor *monitor);
