/*
 * Encodes and writes blocks on a thread of its own, so that the loop never waits for the disk.
 * A recording is one stream, and so is each dump.
 *
 * Blocks wait in a queue that is shared out like a history; what overflows it counts as lost.
 *
 * Threads: call from the loop thread. The destination is called on the stream's thread. The
 * queue's lock is a leaf.
 */
#pragma once

#include "recorder/output.h"
#include "recorder/thread.h"

/* Supplies the files. Every successful open is followed by a close. */
struct kymo_destination {
    /* The descriptor and the name stay the destination's. */
    struct kymo_error *(*open)(struct kymo_destination *destination, int *fd, const char **name);
    /* `complete` is false after a failed write. */
    struct kymo_error *(*close)(struct kymo_destination *destination, bool complete);
    /* Optional, and given the destination: see kymo_writer.make_room. */
    bool (*make_room)(void *destination);
};

struct kymo_stream_options {
    struct kymo_output_options output;
    struct kymo_destination *destination;
    size_t memory;          /* for the queue */
    uint64_t part_bytes;    /* go on in a new file once this much is written; or 0 */
    struct kymo_bell *done; /* rung when the stream has ended or failed */
};

struct kymo_stream_totals {
    struct kymo_counts counts[KYMO_SOURCES_MAX];
    uint64_t bytes;
    unsigned parts;
};

struct kymo_stream;

struct kymo_error *kymo_stream_create(const struct kymo_stream_options *options,
                                      struct kymo_stream **out);

/* Opens the first file and begins to write. Until then, blocks only gather. */
void kymo_stream_start(struct kymo_stream *stream);

/* Takes the reference. */
void kymo_stream_add(struct kymo_stream *stream, struct kymo_block *block, uint64_t watermark_ns);

/* Has the file brought up to date. Returns the time from which the stream still needs names. */
uint64_t kymo_stream_flush(struct kymo_stream *stream, uint64_t time_ns);

/* Has the blocks that are added from now on go to a new file. */
void kymo_stream_cut(struct kymo_stream *stream, uint64_t time_ns);

/* Has the trace end at `time_ns`, after what is queued. */
void kymo_stream_end(struct kymo_stream *stream, uint64_t time_ns);

/* What has been written so far. */
struct kymo_stream_totals kymo_stream_totals(struct kymo_stream *stream);

/* Ends the stream if need be, waits for it, and frees it. Returns its failure, if any. */
struct kymo_error *kymo_stream_finish(struct kymo_stream *stream,
                                      struct kymo_stream_totals *totals);
