/*
 * Reads records from a perf ring: a control page and a power of two of data bytes. It makes no
 * system call; monitor.h maps the kernel's rings.
 *
 * Ownership: the memory is borrowed. Threads: one reader at a time, beside the kernel's writer.
 */
#pragma once

#include "sources/perf/record.h"

/* Room for the largest record, for the one that wraps around the end of a ring. */
struct kymo_perf_scratch {
    uint8_t bytes[UINT16_MAX + 1];
};

struct kymo_perf_ring {
    struct perf_event_mmap_page *control;
    const uint8_t *data;
    size_t size;
    uint64_t head, tail;
};

/* `memory` starts with the control page, which says where the data is. */
void kymo_perf_ring_init(struct kymo_perf_ring *ring, void *memory);

/* Takes note of what has been written so far, and returns how many bytes are unread. */
size_t kymo_perf_ring_refresh(struct kymo_perf_ring *ring);

/*
 * The oldest record as of the last refresh, or an empty cursor. It is valid until it is popped or
 * `scratch` is used again. A record of impossible size empties the ring and fails the cursor.
 */
struct kymo_cursor kymo_perf_ring_peek(struct kymo_perf_ring *ring,
                                       struct kymo_perf_scratch *scratch);

/* Gives the room of the oldest record, of `size` bytes, back to the writer. */
void kymo_perf_ring_pop(struct kymo_perf_ring *ring, size_t size);
