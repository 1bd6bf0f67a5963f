/*
 * Merges streams of records by time. A stream is mostly in order already, so it is kept as runs of
 * packed bytes, and only the head of each run takes part in the merge. Equal times keep their
 * order within a stream.
 */
#pragma once

#include "base/array.h"
#include "base/buffer.h"
#include "base/cursor.h"
#include "base/varint.h"

#define KYMO_QUEUED_KINDS 16
#define KYMO_QUEUED_FIELDS 6

struct kymo_queued {
    uint64_t time_ns;
    unsigned kind;
    uint64_t fields[KYMO_QUEUED_FIELDS]; /* those that were not pushed come back as 0 */
    struct kymo_cursor tail;             /* any further bytes */
};

struct kymo_run {
    struct kymo_buffer bytes;
    size_t read;      /* bytes already taken */
    uint64_t last_ns; /* of the last record pushed */
    struct kymo_stream *stream;
};

/* Embed it in what the records are about. It starts zeroed, and must not move. */
struct kymo_stream {
    struct kymo_run *run;
    bool goes_first; /* before other streams' records of the same time */
};

struct kymo_queue_head {
    uint64_t time_ns, rank;
    struct kymo_run *run;
};

/* A zeroed queue is empty. */
struct kymo_queue {
    KYMO_ARRAY(struct kymo_queue_head) heap;
    struct kymo_run *spent; /* the last record's tail may point into it */
    /* Small runs that are over. Each async span has a stream, so runs may be as many as records. */
    KYMO_ARRAY(struct kymo_run *) spare;
    uint64_t runs, pushed, popped;
    bool failed; /* memory ran out */
};

void kymo_queue_deinit(struct kymo_queue *queue);
struct kymo_run *kymo_queue_start_run(struct kymo_queue *queue, struct kymo_stream *stream,
                                      uint64_t time_ns);
bool kymo_run_make_room(struct kymo_run *run, size_t size);

/* Pushes the record with its first `count` fields. */
static inline __attribute__((always_inline)) void kymo_queue_push(struct kymo_queue *queue,
                                                                  struct kymo_stream *stream,
                                                                  const struct kymo_queued *record,
                                                                  unsigned count)
{
    struct kymo_run *run = stream->run;
    if (KYMO_UNLIKELY(!run || record->time_ns < run->last_ns))
        run = kymo_queue_start_run(queue, stream, record->time_ns);
    size_t tail = kymo_cursor_left(&record->tail);
    size_t most = (count + 3) * KYMO_VARINT_MAX + tail;
    if (KYMO_UNLIKELY(!run || (run->bytes.capacity - run->bytes.size <= most &&
                               !kymo_run_make_room(run, most)))) {
        queue->failed = true;
        return;
    }
    uint8_t *at = run->bytes.data + run->bytes.size;
    /* The time of a run's first record is in the heap. */
    if (run->bytes.size)
        at = kymo_varint_put(at, record->time_ns - run->last_ns);
    *at++ = (uint8_t)(record->kind << 4 | (tail ? 8 : 0) | count);
    for (unsigned i = 0; i < count; i++)
        at = kymo_varint_put(at, record->fields[i]);
    if (tail)
        at = mempcpy(kymo_varint_put(at, tail), record->tail.at, tail);
    kymo_buffer_advance_to(&run->bytes, at);
    run->last_ns = record->time_ns;
    queue->pushed++;
}

/*
 * Takes the earliest record if its time is at most `until_ns`, and returns its stream; else NULL.
 * The record's tail is valid until the next push or pop. Do not pop from a queue that has failed.
 */
struct kymo_stream *kymo_queue_pop(struct kymo_queue *queue, uint64_t until_ns,
                                   struct kymo_queued *record);
