/* Perf events by name, and opening them with errors that say how to get access. */
#pragma once

#include <linux/perf_event.h>
#include <time.h>

#include "base/cpus.h"
#include "recorder/target.h"

#define KYMO_PMU_FOLDER "/sys/bus/event_source/devices"

/* Hardware events and tracepoints may fire in an NMI, so the kernel refuses them CLOCK_BOOTTIME. */
#define KYMO_PERF_CLOCK CLOCK_MONOTONIC

struct kymo_perf_event {
    char name[80];
    struct perf_event_attr attr;
    struct kymo_cpus cpus; /* those of its PMU on a hybrid machine; else empty */
};

struct kymo_perf_events {
    struct kymo_perf_event *items;
    size_t count, capacity;
};

/*
 * Appends the events of a comma-separated list. Each has perf's name ("cycles", "page-faults",
 * "LLC-load-misses", "r1a8", "sched:sched_switch") and may end in ":u" or ":k". A hardware event
 * is appended once for each kind of core that `pmu_folder` lists.
 */
struct kymo_error *kymo_perf_events_parse(const char *list, const char *pmu_folder,
                                          struct kymo_perf_events *events);

/* Sets the name from the attributes: perf's where there is one, else the type and the number. */
void kymo_perf_event_name(struct kymo_perf_event *event);

/* An event that counts nothing, to carry other records. Any user of perf may open it. */
struct kymo_perf_event kymo_perf_event_dummy(void);

/* Whether it counts nanoseconds. */
bool kymo_perf_event_is_clock(const struct kymo_perf_event *event);

/*
 * Checks that the event can be opened on this kind of target. Where the kernel is closed to this
 * user it sets exclude_kernel and adds ":u" to the name, unless that would leave nothing to count.
 */
struct kymo_error *kymo_perf_event_check(struct kymo_perf_event *event, enum kymo_target_kind kind);

/* The system call, with close-on-exec. -1 and errno on failure. */
int kymo_perf_event_open(const struct perf_event_attr *attr, pid_t pid, int cpu,
                         unsigned long flags);

/* Whether such a target is followed thread by thread, and not CPU by CPU. */
static inline bool kymo_perf_follows_threads(enum kymo_target_kind kind)
{
    return kind == KYMO_TARGET_COMMAND || kind == KYMO_TARGET_PROCESS;
}

/* The value of kernel.perf_event_NAME, or `otherwise` if it cannot be read. */
long kymo_perf_setting(const char *name, long otherwise);
