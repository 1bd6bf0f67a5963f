/*
 * Holds perf records from several rings until they can be read in time order. A zeroed queue is
 * empty. Threads: one at a time.
 */
#pragma once

#include "base/array.h"
#include "base/buffer.h"
#include "sources/perf/record.h"

struct kymo_perf_queue_entry {
    uint64_t time_ns;
    size_t offset;
};

struct kymo_perf_queue {
    struct kymo_buffer bytes;
    KYMO_ARRAY(struct kymo_perf_queue_entry) entries;
};

/* Leaves the queue empty and ready for use. */
void kymo_perf_queue_deinit(struct kymo_perf_queue *queue);

/*
 * Copies the record that was parsed from `bytes`. Of a sample's stack, which must be its last
 * field, only the bytes that the kernel filled are kept. False when out of memory.
 */
bool kymo_perf_queue_push(struct kymo_perf_queue *queue, struct kymo_cursor bytes,
                          const struct kymo_perf_record *record);

/* Records of equal time stay in the order they were pushed. */
void kymo_perf_queue_sort(struct kymo_perf_queue *queue);

/* The record has the time that it was pushed with, and is valid until the queue changes. */
void kymo_perf_queue_get(const struct kymo_perf_queue *queue, size_t index,
                         const struct perf_event_attr *attr, struct kymo_perf_record *record);

/* Empties the queue, and gives back the memory that a burst took. */
void kymo_perf_queue_clear(struct kymo_perf_queue *queue);
