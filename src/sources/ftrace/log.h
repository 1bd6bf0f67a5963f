/*
 * Keeps one instance's records as the kernel wrote them, in blocks that are decoded only when a
 * trace is written.
 *
 * Ownership: the source is borrowed, and the log outlives its blocks. Threads: the loop thread.
 */
#pragma once

#include "recorder/source.h"
#include "sources/ftrace/codec.h"

struct kymo_log_lane;

/* Set the first two fields and zero the rest. */
struct kymo_log {
    struct kymo_source *source;
    uint32_t number; /* tells the source's logs apart, so that each has its own share of memory */

    /* Private. */
    KYMO_ARRAY(struct kymo_codec *) codecs;
    KYMO_ARRAY(struct kymo_log_lane) lanes;
};

void kymo_log_deinit(struct kymo_log *log);

/* Before any record: adds a kind of record, with `generic` as for a codec, and numbers it. */
struct kymo_error *kymo_log_add_kind(struct kymo_log *log, const struct kymo_format *format,
                                     bool generic, uint32_t *kind);

void kymo_log_add(struct kymo_log *log, uint32_t kind, const struct kymo_record *record);
void kymo_log_lose(struct kymo_log *log, unsigned cpu, uint64_t time_ns, uint64_t events);

/* Publishes what has gathered. */
void kymo_log_flush(struct kymo_log *log);
