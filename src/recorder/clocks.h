/*
 * How the machine's clocks relate. A suspend, or setting the time, moves them apart, and a reader
 * can place a timestamp of another clock only if it has had a snapshot from each side of that.
 *
 * The process keeps the latest such jumps, since a trace may be written long after its events.
 * Threads: any, except that a watch belongs to its loop.
 */
#pragma once

#include "trace/writer.h"

#define KYMO_CLOCK_JUMPS_MAX 255

struct event;
struct event_base;

/*
 * A descriptor that wakes an edge-triggered epoll, and needs no reading, each time the machine
 * resumes or its clock is set. -1 with errno set on failure.
 */
int kymo_resume_alarm_create(void);

/* Notes each jump as it happens, and not only when a trace is next written to. */
struct kymo_error *kymo_clock_watch_create(struct event_base *loop, struct event **out);
void kymo_clock_watch_destroy(struct event *watch);

/*
 * Writes the snapshots that a trace lacks; the first call, also one of the present. `*written`
 * belongs to the trace, and starts at 0.
 */
void kymo_clocks_write(struct kymo_writer *writer, uint64_t *written);
