/* The `counters` source: the rates of perf events over the whole target, on the timeline. */
#pragma once

#include "recorder/source.h"

/* `list` is as for kymo_perf_events_parse(). An `interval_ns` of 0 gives the default. */
struct kymo_error *kymo_counters_create(struct kymo_recorder *recorder, const char *list,
                                        uint64_t interval_ns, struct kymo_source **out);
