/*
 * Turns the ticks in records into CLOCK_BOOTTIME.
 *
 * A timeline joins readings of both clocks with straight lines, and starts a new line when the
 * last one has drifted, or the clocks have jumped apart in a suspend. A block takes a copy of the
 * lines that it needs.
 *
 * Threads: a timeline belongs to one at a time.
 */
#pragma once

#include "base/clock.h"
#include "shm/protocol.h"

#define KYMO_TIMELINE_LINES 64

struct kymo_clock_pair {
    uint64_t ticks, time_ns;
    uint64_t asleep_ns; /* CLOCK_BOOTTIME less CLOCK_MONOTONIC */
};

struct kymo_tick_line {
    uint64_t ticks, time_ns; /* where it starts */
    uint64_t length;         /* in ticks */
    uint64_t slope;          /* nanoseconds per tick, times 2^32 */
};

struct kymo_timeline {
    struct kymo_clock_pair last;
    struct kymo_tick_line lines[KYMO_TIMELINE_LINES]; /* oldest first */
    size_t count;
};

/* The CPU's counter if the kernel keeps time by it, which means that it is sound. */
enum kymo_tick_source kymo_tick_source_find(void);

struct kymo_clock_pair kymo_clock_pair_read(enum kymo_tick_source source);

/* Extends a timeline that starts zeroed. It has a line from the second pair on. */
void kymo_timeline_add(struct kymo_timeline *timeline, struct kymo_clock_pair pair);

/* The index of the first line that ends after `time_ns`, or else of the last. */
size_t kymo_timeline_since(const struct kymo_timeline *timeline, uint64_t time_ns);

static inline uint64_t kymo_line_time(const struct kymo_tick_line *line, uint64_t ticks)
{
    __int128 scaled = (__int128)(int64_t)(ticks - line->ticks) * (int64_t)line->slope;
    return line->time_ns + (uint64_t)(scaled >> 32);
}

const struct kymo_tick_line *kymo_lines_search(const struct kymo_tick_line *lines, size_t count,
                                               uint64_t ticks);

/* The newest line that holds `ticks`, or else the nearest. There must be one. */
static inline const struct kymo_tick_line *kymo_lines_find(const struct kymo_tick_line *lines,
                                                           size_t count, uint64_t ticks)
{
    const struct kymo_tick_line *newest = &lines[count - 1];
    return count == 1 || ticks - newest->ticks <= newest->length
               ? newest
               : kymo_lines_search(lines, count, ticks);
}
