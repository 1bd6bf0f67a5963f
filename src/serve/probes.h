/*
 * kymo's own sources, behind the names of Perfetto's data sources, in a recorder of their own.
 *
 * Ownership: counted by reference, since a clone's blocks need the recorder after its session has
 * gone. Threads: the loop thread.
 */
#pragma once

#include "recorder/recorder.h"
#include "serve/config.h"
#include "sources/perfetto/link.h"

enum kymo_probe {
    KYMO_PROBE_FTRACE,
    KYMO_PROBE_PROCESS_STATS,
    KYMO_PROBE_SYS_STATS,
    KYMO_PROBE_SYSTEM_INFO,
    KYMO_PROBE_PERF,
    KYMO_PROBE_TRACK_EVENT,
    KYMO_PROBES
};

/* The data source's name, and that of the producer that a config's filters know it by. */
extern const struct kymo_probe_name {
    const char *source, *producer;
} kymo_probe_names[KYMO_PROBES];

/* What a config asks of the probes. All of it is borrowed. */
struct kymo_probe_plan {
    const Kymo__Tc__TraceConfig *config;
    const Kymo__Tc__Source *sources[KYMO_PROBES]; /* NULL where it is not wanted */
    KYMO_ARRAY(const char *) events;              /* of every linux.ftrace */
    const Kymo__Tc__Ftrace *graph;                /* the first that asks for the function graph */
    bool full_sched;                              /* one of them turns compact_sched off */
};

struct kymo_probes {
    struct kymo_recorder *recorder;
    struct kymo_linker *linker;
    size_t buffers[KYMO_SOURCES_MAX];      /* by source */
    bool lists_processes, lists_arguments; /* what the config asked to be told of all tasks */
    unsigned references;

    /* Private. */
    struct kymo_probe_sources {
        struct kymo_probe_source {
            struct kymo_source *source;
            enum kymo_probe probe;
        } items[KYMO_SOURCES_MAX];
        unsigned count;
    } slow, added; /* the first await their turn to be added to the recorder */
    struct kymo_buffer sample_event;
};

/*
 * Makes the sources that take long to make and record nothing until they start, so that a trigger
 * need not wait for them. A source that cannot run is a warning. If the plan needs none, `*out`
 * stays NULL.
 */
struct kymo_error *kymo_probes_create(const struct kymo_probe_plan *plan,
                                      const struct kymo_recorder_options *options,
                                      struct kymo_intern *warnings, struct kymo_probes **out);
void kymo_probes_unref(struct kymo_probes *probes);

/* Makes the other sources. Call it once, just before the start. */
void kymo_probes_prepare(struct kymo_probes *probes, const struct kymo_probe_plan *plan,
                         struct kymo_intern *warnings);

struct kymo_error *kymo_probes_start(struct kymo_probes *probes, struct kymo_sink *sink,
                                     struct kymo_intern *warnings);
