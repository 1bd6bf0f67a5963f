/*
 * A tracing session: one TraceConfig being recorded, from producers and kymo's probes, into
 * buffers. Its trace either goes to a destination, or is taken block by block (serve/readout.h).
 *
 * Nothing here waits. A call sets work going, and `changed` is called from the loop whenever the
 * public fields may have moved on; it may destroy the session.
 *
 * Ownership: the options' pointers are borrowed and outlive it. Threads: the loop thread.
 */
#pragma once

#include "consumer.pb-c.h"
#include "recorder/stream.h"
#include "serve/probes.h"
#include "serve/store.h"
#include "sources/perfetto/port.h"

/* The index of the source that producers' blocks count under. */
#define KYMO_SOURCE_PRODUCERS (KYMO_SOURCE_OWN - 1)

/* How long producers have to answer, unless the config says. */
#define KYMO_TRACING_PATIENCE_MS 5000

/* The kernel's events come in blocks that a smaller buffer might not hold one of. */
#define KYMO_TRACING_PROBE_BUFFER_MIN KYMO_MIB

/* The most triggers that a trace lists. Later ones still act. */
#define KYMO_TRACING_HITS_MAX 1024

enum kymo_tracing_stage {
    KYMO_TRACING_CONFIGURED,
    KYMO_TRACING_STARTED,
    KYMO_TRACING_FLUSHING, /* for the last time */
    KYMO_TRACING_STOPPING,
    KYMO_TRACING_WRITING,
    KYMO_TRACING_ENDED,
};

enum kymo_tracing_timer {
    KYMO_TIMER_ADVANCE,
    KYMO_TIMER_PATIENCE, /* with producers that have not answered */
    KYMO_TIMER_END,
    KYMO_TIMER_FLUSH,
    KYMO_TIMER_WRITE,
    KYMO_TIMER_COLLECT,
    KYMO_TIMERS
};

/* A trigger that fired. */
struct kymo_hit {
    const Kymo__Tc__Trigger *trigger;
    char producer[128];
    uid_t user;
    uint64_t time_ns;
};

struct kymo_tracing_options {
    struct event_base *loop;
    struct kymo_port *port; /* or NULL */
    struct kymo_target *target;
    uint64_t id;
    /* Gets the trace as it grows if the config says write_into_file, else at the end. Or NULL. */
    struct kymo_destination *destination;
    const char *const *labels;
    size_t label_count;

    void *context;
    void (*changed)(void *context);
    void (*warn)(void *context, const char *text);
    /* Optional: a CLONE_SNAPSHOT trigger has fired and its delay has passed. */
    void (*snapshot_due)(void *context, const struct kymo_hit *hit);
};

struct kymo_tracing {
    Kymo__Tc__TraceConfig *config;
    enum kymo_tracing_stage stage;
    uint64_t all_started_ns; /* 0 until every data source has started */
    uint64_t flushes_done;   /* the ticket of the latest flush that has ended */
    bool flush_timed_out;    /* that one did */
    uint64_t start_ns, end_ns;
    struct kymo_preamble preamble;
    /* Once it has ended, of what went to the destination. */
    struct kymo_error *failure;
    struct kymo_stream_totals totals;
    bool is_full; /* it reached max_file_size_bytes */

    /* Private to this folder. */
    struct kymo_tracing_options options;
    struct kymo_filter *filter;
    struct event *clock_watch;
    struct kymo_store store;
    struct kymo_port_recording *producers;
    struct kymo_probe_plan plan;
    struct kymo_probes *probes;
    struct kymo_triggers *triggers;
    struct kymo_sink sink;
    struct kymo_stream *stream;
    struct kymo_bell stream_ended;
    struct event *timers[KYMO_TIMERS];
    struct kymo_intern warnings;
    KYMO_ARRAY(struct kymo_hit) hits;
    struct kymo_packet_stats *packet_stats; /* by buffer, as of the last collection */
    uint64_t watermark_ns, flush_ns, probes_flushed_ns, named_ns;
    uint64_t flushes_asked, flushes_failed;
    bool write_after_flush;
    size_t warnings_told, warnings_noted, hits_noted;
    bool start_noted, all_started_noted, end_noted;
    bool lists_cpus, prepared, probes_run, out_of_patience, opening_noted, written;
};

/* Takes the config, a checked one, even on failure. Producers are set up, but nothing starts. */
struct kymo_error *kymo_tracing_create(const struct kymo_tracing_options *options,
                                       Kymo__Tc__TraceConfig *config, struct kymo_tracing **out);

/* Makes a session that has ended, with what `from` holds now. It needs no port. */
struct kymo_error *kymo_tracing_clone(const struct kymo_tracing *from,
                                      const struct kymo_tracing_options *options,
                                      struct kymo_tracing **out);

/* Waits for a destination that is still being written. */
void kymo_tracing_destroy(struct kymo_tracing *tracing);

/* Readies the probes, which may add to a command's environment. Starting does this if need be. */
void kymo_tracing_prepare(struct kymo_tracing *tracing);

/* Does nothing unless it is configured. A failure ends the session. */
void kymo_tracing_start(struct kymo_tracing *tracing);

/* Follows the filters of producers in `config`, and leaves the old ones there. */
struct kymo_error *kymo_tracing_change(struct kymo_tracing *tracing, Kymo__Tc__TraceConfig *config);

/* Returns a ticket: see `flushes_done`. A timeout of 0 takes the config's. */
uint64_t kymo_tracing_flush(struct kymo_tracing *tracing, uint32_t timeout_ms, uint64_t flags);

void kymo_tracing_stop(struct kymo_tracing *tracing, bool flush_first);

/* Until a trigger fires, a session that has any gives no trace. Only its clones do. */
bool kymo_tracing_awaits_trigger(const struct kymo_tracing *tracing);

/* Whether an SDK program or a libkymo program is being recorded. */
bool kymo_tracing_has_programs(const struct kymo_tracing *tracing);

/* Has `changed` called soon. */
void kymo_tracing_poke(struct kymo_tracing *tracing);

/* Publishes what producers have finished so far. */
void kymo_tracing_collect(struct kymo_tracing *tracing);

/* Within this folder: */

void kymo_tracing_arm(struct kymo_tracing *tracing, enum kymo_tracing_timer timer, uint64_t ms);

/* Makes the producers' recording, and the plan for the probes. */
struct kymo_error *kymo_tracing_request_sources(struct kymo_tracing *tracing,
                                                struct kymo_port_recording_options *options);
