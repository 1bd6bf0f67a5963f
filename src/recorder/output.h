/*
 * One trace being written: turns blocks into packets, and holds the encoders' state.
 *
 * Ownership: the descriptor, its name, the preamble, the catalog and the filter are borrowed.
 * Threads: one at a time, not necessarily the loop's.
 */
#pragma once

#include "recorder/preamble.h"
#include "recorder/recorder.h"

struct kymo_output_options {
    const struct kymo_preamble *preamble;
    struct kymo_catalog *catalog; /* or NULL, and only tasks that have tracks are named */
    bool hides_arguments;         /* of command lines */
    uint64_t limit;               /* on the trace's bytes, or 0 */
    enum kymo_compression compression;
    const struct kymo_filter *filter; /* or NULL */
    uint64_t from_ns;
    bool is_window; /* of a longer history, so that what precedes it is not loss */
    /* By source: where its data starts, if that is after `from_ns`. */
    uint64_t source_from_ns[KYMO_SOURCES_MAX];
};

struct kymo_encoder_slot {
    const struct kymo_block_type *type;
    void *state;
};

struct kymo_output {
    struct kymo_writer writer;
    struct kymo_counts counts[KYMO_SOURCES_MAX];

    /* Private. */
    struct kymo_output_options options;
    struct kymo_encoding encoding;
    KYMO_ARRAY(struct kymo_encoder_slot) encoders;
    uint64_t clocks_written, catalog_version, watermark_ns, last_ns;
    bool ended;
};

/* On success, end with kymo_output_finish(). */
struct kymo_error *kymo_output_init(struct kymo_output *output, int fd, const char *name,
                                    const struct kymo_output_options *options);

/* Writes the names that changed, and the promise that later events are not before `watermark_ns`.
 */
void kymo_output_advance(struct kymo_output *output, uint64_t watermark_ns);

void kymo_output_encode(struct kymo_output *output, const struct kymo_block *block);
void kymo_output_lose(struct kymo_output *output, unsigned source, uint64_t events,
                      uint64_t time_ns);

/* Writes the last packets, at `to_ns` or the last event. Nothing can be encoded after it. */
void kymo_output_end(struct kymo_output *output, uint64_t to_ns);

/* Ends the trace if need be, writes it out, and frees all but the counts. */
struct kymo_error *kymo_output_finish(struct kymo_output *output, uint64_t to_ns, uint64_t *bytes);
