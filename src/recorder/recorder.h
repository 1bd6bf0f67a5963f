/*
 * Runs sources and passes what they publish to a sink, which is the policy: stream it to a file,
 * or keep the newest until a trigger fires. recorder/source.h has the sources' side.
 *
 * Ownership: the recorder owns its sources and the catalog. Destroy the sink, and with it every
 * block, before the recorder. Threads: the loop thread only.
 */
#pragma once

#include "base/intern.h"
#include "recorder/source.h"

struct kymo_sink {
    /* Takes the reference. This block and all later ones start at or after `watermark_ns`. */
    void (*add)(struct kymo_sink *sink, struct kymo_block *block, uint64_t watermark_ns);
    /*
     * Every source has published what it had at `time_ns`. Returns the time from which the sink
     * may still need names.
     */
    uint64_t (*flushed)(struct kymo_sink *sink, enum kymo_flush flush, uint64_t time_ns);
    /* Optional: see kymo_recorder_fire(). */
    bool (*fire)(struct kymo_sink *sink, const struct kymo_trigger *trigger);
};

/* All of it is borrowed. */
struct kymo_recorder_options {
    struct event_base *loop;
    struct kymo_target *target;
    struct kymo_rules *rules; /* of a flight recorder, else NULL */
};

struct kymo_counts {
    uint64_t events, lost;
};

struct kymo_error *kymo_recorder_create(const struct kymo_recorder_options *options,
                                        struct kymo_recorder **out);
void kymo_recorder_destroy(struct kymo_recorder *recorder);

/* Takes the source. */
void kymo_recorder_add(struct kymo_recorder *recorder, struct kymo_source *source);

/* Starts an added source. One that fails is removed and destroyed. */
struct kymo_error *kymo_recorder_start_source(struct kymo_recorder *recorder,
                                              struct kymo_source *source);

/* Begins draining. The sink first gets what sources published while they started. */
struct kymo_error *kymo_recorder_start(struct kymo_recorder *recorder, struct kymo_sink *sink);

/* Has every source flushed soon; the sink hears of it. */
void kymo_recorder_flush(struct kymo_recorder *recorder, enum kymo_flush flush);

/* Stops the sources and gives the sink the rest, ending with KYMO_FLUSH_FINAL. */
void kymo_recorder_stop(struct kymo_recorder *recorder);

/* Whether any source is fed by processes that outlived the command. */
bool kymo_recorder_busy(struct kymo_recorder *recorder);

/* The type of the source with this index, or NULL if there is none. */
const struct kymo_source_type *kymo_recorder_source_type(const struct kymo_recorder *recorder,
                                                         unsigned index);

/* What that source has published. */
struct kymo_counts kymo_recorder_counts(const struct kymo_recorder *recorder, unsigned index);

/* When the first source was started. Creating them takes long, and records nothing. */
uint64_t kymo_recorder_start_ns(const struct kymo_recorder *recorder);

/* The sources' notes, in order. */
const struct kymo_intern *kymo_recorder_notes(const struct kymo_recorder *recorder);
