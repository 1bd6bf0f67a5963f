/*
 * The bytes of one CPU's or thread's trace, joined from the buffers that perf saved.
 *
 * Ownership: the bytes are borrowed. A zeroed stream is empty.
 * Threads: build it on one; after that any may read it.
 */
#pragma once

#include <sys/types.h>

#include "base/array.h"
#include "base/cursor.h"

#define KYMO_PT_PSB_SIZE 16

struct kymo_pt_extent {
    const uint8_t *bytes;
    uint64_t size;
    uint64_t position; /* in the stream */
    uint64_t offset;   /* as perf counts what went through its ring */
};

struct kymo_pt_stream {
    uint32_t cpu;           /* UINT32_MAX for a thread's */
    pid_t tid;              /* 0 or less if it is not known */
    uint64_t tsc_reference; /* a reading of all 64 bits; packets have 56 */
    uint64_t size;
    KYMO_ARRAY(uint64_t) breaks; /* the positions before which data was lost */

    /* Private. */
    KYMO_ARRAY(struct kymo_pt_extent) extents;
};

void kymo_pt_stream_deinit(struct kymo_pt_stream *stream);

/* Adds the bytes from `offset` on, which may end in padding. False when out of memory. */
bool kymo_pt_stream_add(struct kymo_pt_stream *stream, struct kymo_cursor bytes, uint64_t offset);

/* Adds a copy of a whole ring, less what the previous copy had. False when out of memory. */
bool kymo_pt_stream_add_snapshot(struct kymo_pt_stream *stream, struct kymo_cursor bytes);

/* Data was lost at `offset`. Call it after the last add. False when out of memory. */
bool kymo_pt_stream_break(struct kymo_pt_stream *stream, uint64_t offset);

/* The range must lie in the stream. */
void kymo_pt_stream_read(const struct kymo_pt_stream *stream, uint64_t position, size_t size,
                         uint8_t *out);

/* The position of the first PSB packet that lies between the two, or `end`. */
uint64_t kymo_pt_stream_find_sync(const struct kymo_pt_stream *stream, uint64_t position,
                                  uint64_t end);
