/* Sets of CPUs, as the kernel lists them: "0-3,8". */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

#define KYMO_CPUS_MAX 8192U
#define KYMO_CPUS_ONLINE "/sys/devices/system/cpu/online"
#define KYMO_CPUS_POSSIBLE "/sys/devices/system/cpu/possible"
#define KYMO_CPUS_PRESENT "/sys/devices/system/cpu/present"

struct kymo_cpus {
    unsigned count;
    unsigned limit; /* one more than the highest */
    uint64_t bits[KYMO_CPUS_MAX / 64];
};

static inline bool kymo_cpus_has(const struct kymo_cpus *cpus, unsigned cpu)
{
    return cpu < cpus->limit && cpus->bits[cpu / 64] >> cpu % 64 & 1;
}

/* False if the list is malformed or names a CPU past the limit. */
bool kymo_cpus_parse(const char *text, struct kymo_cpus *cpus);

struct kymo_error *kymo_cpus_read(const char *path, struct kymo_cpus *cpus);

/*
 * How many CPUs are there, online or not; at least 1. _SC_NPROCESSORS_CONF counts the possible
 * ones, of which a small virtual machine often has over a hundred.
 */
unsigned kymo_cpus_count_present(void);
