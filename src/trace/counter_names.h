/* perf's names for the values of Perfetto's enum PerfEvents.Counter. */
#pragma once

#include <stdint.h>

/* NULL if it has none. For 0 it is the clock, which Perfetto samples by default. */
const char *kymo_counter_name(uint64_t counter);
