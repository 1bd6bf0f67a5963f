/*
 * A block: a stretch of one source's records that can be encoded with no other block at hand.
 *
 * A source embeds the header as the first member of its own struct, fills it in, and publishes
 * it. From then on it is immutable and counted by reference, so any thread may read it.
 */
#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#include "trace/writer.h"

/* A recorder has fewer sources than this. The last index is for its own marks. */
#define KYMO_SOURCES_MAX 16
#define KYMO_SOURCE_OWN (KYMO_SOURCES_MAX - 1)

struct kymo_block;

/* What an output lends to the code that encodes into it. It belongs to the output's thread. */
struct kymo_encoding {
    struct kymo_writer *writer;
    /*
     * Where the trace's window starts. A block that straddles it may be written whole, but
     * something that has merely been open since earlier (a span, a wait) is shown from here.
     */
    uint64_t from_ns;
    uint64_t own_track_uuid; /* the track of events about the recording itself */
    /* Set by an encoder: how many of the block's events depend on an earlier, missing block. */
    uint64_t unreadable;
};

struct kymo_block_type {
    /* Each output keeps this many bytes for the type's encoder, zeroed at first. */
    size_t state_size;
    /*
     * Writes the block's packets. Blocks of one stream come in the order they were published,
     * but the first may be any of them, and some may be missing in between.
     */
    void (*encode)(void *state, const struct kymo_block *block, struct kymo_encoding *encoding);
    /* Optional: writes any last packets and frees what the state holds. */
    void (*finish)(void *state, struct kymo_encoding *encoding);
    /* Optional: frees what the block holds, on any thread. The block itself is then freed. */
    void (*release)(struct kymo_block *block);
};

struct kymo_block {
    const struct kymo_block_type *type;
    size_t bytes;               /* memory that keeping it costs */
    uint64_t first_ns, last_ns; /* the times of its records */
    uint64_t events;            /* how many it holds */
    uint64_t lost;              /* how many were lost since the stream's previous block */
    /*
     * Memory is shared out by user, then by source, then by stream, so that a flood evicts only
     * itself. A stream is a process, a CPU or whatever else the source wants kept apart.
     */
    uid_t user;
    uint64_t stream;
    /* Shows what is unfinished at a KYMO_FLUSH_SNAPSHOT, so only the trace ending there gets it. */
    bool snapshot_only;

    /* Private. */
    unsigned source; /* its index in the recorder */
    atomic_uint references;
};

/* Allocates `size` bytes and zeroes only the header. NULL when out of memory. */
void *kymo_block_create(const struct kymo_block_type *type, size_t size);

struct kymo_block *kymo_block_ref(struct kymo_block *block);
void kymo_block_unref(struct kymo_block *block);
