/*
 * The mappings of the target's processes, kept up to date for the sources that unwind stacks.
 * All sources of one recorder share one tracker, and with it one image cache. It also tells the
 * catalog of the forks, execs, names and exits that it sees.
 *
 * A source calls the function of the same name from each of its own steps, and all do the work
 * only once. Threads: as for those steps.
 */
#pragma once

#include "image/space.h"
#include "recorder/source.h"

struct kymo_tracker;

/* It fails, with the remedy, where perf events are closed to this user. */
struct kymo_error *kymo_tracker_create(struct kymo_recorder *recorder, struct kymo_tracker **out);
struct kymo_error *kymo_tracker_start(struct kymo_tracker *tracker, struct kymo_source *source);

/* Call it before handing the loop thread any stack up to `drain->now_ns`. */
void kymo_tracker_drain(struct kymo_tracker *tracker, struct kymo_drain *drain);

/* Call it after taking the drained stacks, and before unwinding them. */
void kymo_tracker_reduce(struct kymo_tracker *tracker, enum kymo_flush flush);

/* The last source to leave takes the image cache with it. Stack tables do not need that. */
void kymo_tracker_destroy(struct kymo_tracker *tracker, struct kymo_source *source);

/*
 * The space of a process at `time_ns`, for kymo_unwind(); never NULL, and borrowed until the next
 * reduce. What has since exited or been replaced is known for a second after that.
 */
struct kymo_space *kymo_tracker_space(struct kymo_tracker *tracker, pid_t pid, uint64_t time_ns);

struct kymo_image_cache *kymo_tracker_cache(struct kymo_tracker *tracker);
