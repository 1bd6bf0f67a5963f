/* The `events` source: the tracepoints that -e asks for, and the `oom` and `event=` triggers. */
#pragma once

#include "recorder/source.h"
#include "sources/ftrace/graph.h"

struct kymo_event_request {
    const char *patterns; /* as for kymo_event_set_add() */
    const char *filter;   /* or NULL */
};

struct kymo_events_options {
    const struct kymo_event_request *requests;
    size_t request_count;
    bool has_sched; /* another source records every switch and waking */
};

/* Leaves `*out` NULL if nothing asks for it, or only a default rule that ftrace cannot serve. */
struct kymo_error *kymo_events_create(struct kymo_recorder *recorder,
                                      const struct kymo_events_options *options,
                                      struct kymo_source **out);

/* The same source for just the calls of the kernel's functions. */
struct kymo_error *kymo_events_create_graph(struct kymo_recorder *recorder,
                                            const struct kymo_graph_options *graph,
                                            struct kymo_source **out);
