/*
 * Merges streams of records by time. A stream is mostly in order already, so it is kept as runs of
 * packed bytes, and only the head of each run takes part in the merge. Equal times keep their
 * order within a stream, and between streams the run that started first goes first.
 */
#pragma once

#include "base/array.h"
#include "base/cursor.h"
#include "base/varint.h"

#define KYMO_QUEUED_KINDS 16
#define KYMO_QUEUED_FIELDS 6

struct kymo_queued {
    uint64_t time_ns;
    unsigned kind;
    bool goes_first; /* before other streams' records of the same time; alike in a stream */
    uint64_t fields[KYMO_QUEUED_FIELDS]; /* those that were not pushed come back as 0 */
    struct kymo_cursor tail;             /* any further bytes */
};

/*
 * Part of a run. The first opens with the run's time and rank. Each record is a step in time, a
 * header, its fields and its tail.
 */
struct kymo_piece {
    struct kymo_piece *next;
    struct kymo_piece *follower; /* a run that joins the heap when this one has begun */
    struct kymo_stream *stream;
    uint64_t last_ns; /* of the last record pushed */
    uint32_t read, size, capacity;
    uint32_t slab_offset;
    uint8_t bytes[];
};

/* Embed it in what the records are about. It starts zeroed, and must not move. */
struct kymo_stream {
    struct kymo_piece *last;
};

struct kymo_queue_head {
    uint64_t time_ns, rank;
    struct kymo_piece *piece;
};

/* A zeroed queue is empty. */
struct kymo_queue {
    KYMO_ARRAY(struct kymo_queue_head) heap;
    struct kymo_queue_head newest; /* of the last run to start, unless it has begun */
    size_t followers;
    struct kymo_slab *slab;
    struct kymo_piece *spent; /* the last record's tail may point into it */
    uint64_t runs, pushed, popped;
    bool failed; /* memory ran out */
};

/* The streams of the records that are left must still exist. */
void kymo_queue_deinit(struct kymo_queue *queue);

/* For kymo_queue_push(): goes on with the stream's run, or starts one, with room for `size`. */
struct kymo_piece *kymo_queue_add_piece(struct kymo_queue *queue, struct kymo_stream *stream,
                                        uint64_t time_ns, bool goes_first, size_t size);

/* Pushes the record with its first `count` fields. */
static inline __attribute__((always_inline)) void kymo_queue_push(struct kymo_queue *queue,
                                                                  struct kymo_stream *stream,
                                                                  const struct kymo_queued *record,
                                                                  unsigned count)
{
    struct kymo_piece *piece = stream->last;
    size_t tail = kymo_cursor_left(&record->tail);
    size_t most = (count + 2) * KYMO_VARINT_MAX + 1 + tail;
    if (KYMO_UNLIKELY(!piece || record->time_ns < piece->last_ns ||
                      piece->capacity - piece->size < most)) {
        piece = kymo_queue_add_piece(queue, stream, record->time_ns, record->goes_first, most);
        if (!piece)
            return;
    }
    uint8_t *at = kymo_varint_put(piece->bytes + piece->size, record->time_ns - piece->last_ns);
    *at++ = (uint8_t)(record->kind << 4 | (tail ? 8 : 0) | count);
#pragma GCC unroll 6
    for (unsigned i = 0; i < count; i++)
        at = kymo_varint_put(at, record->fields[i]);
    if (tail)
        at = mempcpy(kymo_varint_put(at, tail), record->tail.at, tail);
    piece->size = (uint32_t)(at - piece->bytes);
    piece->last_ns = record->time_ns;
    queue->pushed++;
}

/*
 * Takes the earliest record if its time is at most `until_ns`, and returns its stream; else NULL.
 * The record's tail is valid until the next push or pop.
 */
struct kymo_stream *kymo_queue_pop(struct kymo_queue *queue, uint64_t until_ns,
                                   struct kymo_queued *record);
