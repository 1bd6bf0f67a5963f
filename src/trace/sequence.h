/*
 * A packet sequence for dense events on one track: times are deltas and names are interned, so a
 * begin takes 12 bytes and an end 10.
 *
 * An event starts as a kymo_stamp, which is best made once for an event that repeats. Intern all
 * names before an event is begun, as that may write packets.
 *
 * Ownership: the writer is borrowed. Threads: the writer's.
 */
#pragma once

#include "base/intern.h"
#include "trace/writer.h"

/*
 * How deep slices may nest on a track, instants included. Perfetto 47 takes the end of a deeper one
 * for that of an outer one, and reports nothing. Later versions nest 512.
 */
#define KYMO_SLICE_DEPTH_MAX 255

struct kymo_sequence {
    struct kymo_writer *writer;
    uint32_t id;
    uint64_t time_ns; /* of the last event; an earlier one is moved up to it */

    /* The rest is private. */
    uint64_t track_uuid;
    struct kymo_intern names[PB_INTERNED_ANNOTATION_NAME];
};

/* The bytes that follow the time in the packet of an event with no arguments. */
struct kymo_stamp {
    uint8_t bytes[22], size;
    uint8_t event_size; /* of the TrackEvent's fields, which come last */
};

#define KYMO_STAMPED_MAX (3 + KYMO_VARINT_MAX + sizeof(struct kymo_stamp))

/*
 * Starts a zeroed sequence, or starts a used one afresh under the same id, which makes its stamps
 * and interned ids void.
 */
void kymo_sequence_start(struct kymo_sequence *sequence, struct kymo_writer *writer,
                         uint64_t track_uuid);
void kymo_sequence_deinit(struct kymo_sequence *sequence);

/* Starts afresh, and returns true, if the interned names have outgrown their limit. */
bool kymo_sequence_trim(struct kymo_sequence *sequence);

/* `table` is PB_INTERNED_CATEGORY, PB_INTERNED_EVENT_NAME or PB_INTERNED_ANNOTATION_NAME. */
uint32_t kymo_sequence_intern(struct kymo_sequence *sequence, unsigned table, const void *text,
                              size_t size);

/* `type` is a PB_TYPE_ value. An id of 0 is left out. */
void kymo_stamp_init(struct kymo_stamp *stamp, const struct kymo_sequence *sequence, unsigned type,
                     uint32_t category_id, uint32_t name_id);

/* Writes a packet into KYMO_STAMPED_MAX reserved bytes, and returns its end. */
static inline uint8_t *kymo_stamp_put(uint8_t *packet, const struct kymo_stamp *stamp,
                                      uint64_t delta_ns)
{
    size_t size = stamp->size;
    packet[0] = KYMO_PROTO_TAG(PB_TRACE_PACKET, KYMO_WIRE_BYTES);
    packet[2] = KYMO_PROTO_TAG(PB_PACKET_TIMESTAMP, KYMO_WIRE_VARINT);
    uint8_t *at = kymo_varint_put(packet + 3, delta_ns);
    memcpy(at, stamp, sizeof(*stamp));
    packet[1] = (uint8_t)(at + size - packet - 2);
    return at + size;
}

struct kymo_open_event {
    uint8_t *packet, *fields;
};

/* Returns room for `extra` bytes of further TrackEvent fields, or NULL when out of memory. */
static inline uint8_t *kymo_sequence_begin_event(struct kymo_sequence *sequence,
                                                 const struct kymo_stamp *stamp, uint64_t time_ns,
                                                 size_t extra, struct kymo_open_event *open)
{
    /* Two lengths may have to grow. */
    open->packet = kymo_buffer_reserve(&sequence->writer->packets,
                                       KYMO_STAMPED_MAX + extra + 2 * KYMO_VARINT_MAX);
    if (!open->packet)
        return NULL;
    uint64_t delta_ns = time_ns > sequence->time_ns ? time_ns - sequence->time_ns : 0;
    sequence->time_ns += delta_ns;
    uint8_t *end = kymo_stamp_put(open->packet, stamp, delta_ns);
    open->fields = end - stamp->event_size;
    return end;
}

uint8_t *kymo_sequence_end_long_event(struct kymo_open_event open, const uint8_t *end);

static inline void kymo_sequence_end_event(struct kymo_sequence *sequence,
                                           struct kymo_open_event open, const uint8_t *end)
{
    if (KYMO_LIKELY(end - open.packet - 2 < 0x80)) {
        open.packet[1] = (uint8_t)(end - open.packet - 2);
        open.fields[-1] = (uint8_t)(end - open.fields);
    } else {
        end = kymo_sequence_end_long_event(open, end);
    }
    kymo_buffer_advance_to(&sequence->writer->packets, end);
    kymo_writer_commit(sequence->writer);
}
