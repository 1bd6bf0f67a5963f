/* The `counters` source: the rates of perf events over the whole target, on the timeline. */
#pragma once

#include "recorder/source.h"

struct kymo_counters_options {
    const char *list;     /* as for kymo_perf_events_parse() */
    uint64_t interval_ns; /* 0 gives the default */
    bool paused;
};

struct kymo_error *kymo_counters_create(struct kymo_recorder *recorder,
                                        const struct kymo_counters_options *options,
                                        struct kymo_source **out);
