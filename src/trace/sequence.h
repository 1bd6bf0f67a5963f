/*
 * A packet sequence for dense events on one track: times are deltas and names are interned, so a
 * begin takes 12 bytes and an end 10.
 *
 * An event starts as a kymo_stamp, which is best made once for an event that repeats. Intern all
 * text before an event is begun, as that may write packets. A text is known by its keyed 64-bit
 * hash, and is not kept.
 *
 * Ownership: the writer is borrowed. Threads: the writer's.
 */
#pragma once

#include "base/map.h"
#include "trace/writer.h"

/*
 * How deep slices may nest on a track, instants included. Perfetto 47 takes the end of a deeper one
 * for that of an outer one, and reports nothing. Later versions nest 512.
 */
#define KYMO_SLICE_DEPTH_MAX 255

/* Keeps ids within two bytes, and the memory of a sequence within 512 KiB. */
#define KYMO_SEQUENCE_TEXTS_MAX 16000

struct kymo_sequence {
    struct kymo_writer *writer;
    uint32_t id;
    uint64_t time_ns; /* of the last event; an earlier one is moved up to it */

    /* The rest is private. */
    uint64_t track_uuid;
    struct kymo_map ids;                                  /* by the hash of a table and a text */
    uint32_t last_ids[PB_INTERNED_ANNOTATION_STRING + 1]; /* by table */
};

/* A sample of the texts that were not interned. It starts zeroed, and sequences may share it. */
struct kymo_sightings {
    uint64_t dice;
    uint32_t hashes[4096];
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

/* Starts afresh, and returns true, if the interned texts have outgrown their limit. */
static inline bool kymo_sequence_trim(struct kymo_sequence *sequence)
{
    if (KYMO_LIKELY(sequence->ids.count <= KYMO_SEQUENCE_TEXTS_MAX))
        return false;
    kymo_sequence_start(sequence, sequence->writer, sequence->track_uuid);
    return true;
}

/* `table` is PB_INTERNED_CATEGORY, _EVENT_NAME, _ANNOTATION_NAME or _ANNOTATION_STRING. */
uint32_t kymo_sequence_intern(struct kymo_sequence *sequence, unsigned table, const void *text,
                              size_t size);

/* Text that one place in a program makes at run time, and that may never come again. */
struct kymo_varying_text {
    uint32_t id;     /* of the latest, or 0 if it has to be written into its event */
    uint32_t misses; /* in a row; it starts at 0 */
};

/* Finds the id of the next text from a place. A text gets one when it has come about 16 times. */
void kymo_sequence_intern_common(struct kymo_sequence *sequence, struct kymo_sightings *sightings,
                                 unsigned table, struct kymo_text text,
                                 struct kymo_varying_text *place);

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

/* The room that an event needs beside the fields that follow its stamp: two lengths may grow. */
#define KYMO_EVENT_OVERHEAD_MAX (KYMO_STAMPED_MAX + 2 * KYMO_VARINT_MAX)

uint8_t *kymo_stamp_extend_far(uint8_t *packet, uint8_t *fields, const uint8_t *end);

/*
 * Makes a stamped packet take in the TrackEvent fields that were written after it, up to `end`.
 * `fields` lies the stamp's `event_size` before them. Returns the packet's new end.
 */
static inline uint8_t *kymo_stamp_extend(uint8_t *packet, uint8_t *fields, uint8_t *end)
{
    if (KYMO_UNLIKELY(end - packet - 2 >= 0x80))
        return kymo_stamp_extend_far(packet, fields, end);
    packet[1] = (uint8_t)(end - packet - 2);
    fields[-1] = (uint8_t)(end - fields);
    return end;
}
