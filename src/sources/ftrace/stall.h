/* Measures the share of time that tasks stall for memory, from PSI: the machine's and cgroups'. */
#pragma once

#include <stdint.h>
#include <sys/types.h>

#include "base/array.h"
#include "base/error.h"

/* Further cgroups wait for the next measurement. */
#define KYMO_STALL_MAX_PLACES 16

struct kymo_stall_place {
    char *folder; /* NULL for the machine */
    int fd;
    pid_t tid; /* that led to it, or 0 */
    uint64_t start_ns, stalled_ns;
};

/* A zeroed one measures nothing. */
struct kymo_stall {
    struct kymo_stall_place places[KYMO_STALL_MAX_PLACES];
    size_t count;
};

/* The time for which some task has stalled, from the text of a pressure file. */
bool kymo_stall_parse(const char *text, uint64_t *stalled_ns);

/* Each starts to measure one more place, unless it already is; false if that has no PSI. */
bool kymo_stall_add_machine(struct kymo_stall *stall);
bool kymo_stall_add_cgroup(struct kymo_stall *stall, const char *folder, pid_t tid);
bool kymo_stall_add_cgroup_of(struct kymo_stall *stall, pid_t tid);

/* The place that has stalled most since it was added, and its share. NULL if none has. */
const struct kymo_stall_place *kymo_stall_worst(const struct kymo_stall *stall, double *percent);

void kymo_stall_clear(struct kymo_stall *stall);
