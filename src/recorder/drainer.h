/*
 * The drain thread: drains each source when it asked to be, when one of its descriptors is
 * readable, and all of them at every tick. It rings a bell when there is something to reduce.
 *
 * Threads: call from the loop thread, except watch and unwatch. The lock is a leaf, held only to
 * exchange a few words, so draining never waits for the loop.
 */
#pragma once

#include "recorder/source.h"
#include "recorder/thread.h"

struct kymo_drainer;

/* What has been drained since the loop last asked. */
struct kymo_drained {
    uint32_t sources; /* a bit for each index to reduce */
    enum kymo_flush flush;
    uint64_t flush_ns; /* when the latest flush began */
};

struct kymo_error *kymo_drainer_create(struct kymo_bell *bell, struct kymo_drainer **out);
void kymo_drainer_destroy(struct kymo_drainer *drainer);

/* `sources` is borrowed, and indexed by source->index, with NULL in unused places. */
struct kymo_error *kymo_drainer_start(struct kymo_drainer *drainer,
                                      struct kymo_source *const sources[KYMO_SOURCES_MAX]);

/* Ends the thread. Harmless when there is none. */
void kymo_drainer_stop(struct kymo_drainer *drainer);

/* After stop: drains every source for the last time, on the caller's thread. */
void kymo_drainer_finish(struct kymo_drainer *drainer);

/* Has every source drained now, at this level. */
void kymo_drainer_request(struct kymo_drainer *drainer, enum kymo_flush flush);

struct kymo_drained kymo_drainer_collect(struct kymo_drainer *drainer);

struct kymo_error *kymo_drainer_watch(struct kymo_drainer *drainer, struct kymo_source *source,
                                      int fd);
void kymo_drainer_unwatch(struct kymo_drainer *drainer, int fd);
