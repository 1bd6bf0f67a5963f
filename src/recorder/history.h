/*
 * Blocks in the order they were published, within a memory limit.
 *
 * At the limit, the user who holds the most loses a block: from that user's largest source, the
 * oldest of its largest stream. So a flood evicts only itself. This is a flight recorder's ring,
 * and also the queue in front of an encoder.
 *
 * Threads: the caller serialises all calls.
 */
#pragma once

#include <sys/queue.h>

#include "base/array.h"
#include "recorder/block.h"

/* Of one user's source, this many streams have a share of their own; the rest have one together. */
#define KYMO_HISTORY_STREAMS 256

struct kymo_history_entry {
    struct kymo_block *block;
    uint64_t watermark_ns; /* this block and all later ones start at or after it */

    /* Private. */
    TAILQ_ENTRY(kymo_history_entry) link;
    struct kymo_history_entry *next_in_stream;
    struct kymo_share *share;
};

/* What a source lost to the limit. */
struct kymo_evicted {
    uint64_t events;   /* those that the blocks held or reported lost */
    uint64_t until_ns; /* the source is complete only after this */
};

/* A node of the tree of users, their sources and the streams of those. */
struct kymo_share {
    uint64_t key;
    size_t bytes;
    struct kymo_share *parent;
    KYMO_ARRAY(struct kymo_share *) children;
    struct kymo_history_entry *oldest, *newest; /* of a stream */
};

struct kymo_history {
    TAILQ_HEAD(, kymo_history_entry) entries; /* oldest first, by `link` */
    struct kymo_evicted evicted[KYMO_SOURCES_MAX];
    size_t limit;
    struct kymo_share all;
};

void kymo_history_init(struct kymo_history *history, size_t limit);
void kymo_history_deinit(struct kymo_history *history);

/* Takes the caller's reference. A block that there is no memory for counts as evicted. */
void kymo_history_add(struct kymo_history *history, struct kymo_block *block,
                      uint64_t watermark_ns);

/* Removes the oldest block and gives its reference to the caller; NULL when empty. */
struct kymo_block *kymo_history_take(struct kymo_history *history, uint64_t *watermark_ns);

/* Drops the oldest blocks while they end before `time_ns`. */
void kymo_history_expire(struct kymo_history *history, uint64_t time_ns);

/* The memory that one source's blocks take. */
size_t kymo_history_bytes(const struct kymo_history *history, unsigned source);
