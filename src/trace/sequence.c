#include "trace/sequence.h"

/* Keeps ids within two bytes, and the memory of a sequence within a few hundred KiB. */
#define NAMES_MAX 8192
#define NAME_BYTES_MAX (256 * KYMO_KIB)

static void put_clock(struct kymo_buffer *out, unsigned id)
{
    size_t clock = kymo_proto_begin(out, PB_SNAPSHOT_CLOCK);
    kymo_proto_uint(out, PB_CLOCK_ID, id);
    /* Readers reject a snapshot earlier than the sequence's last, so every start counts from 0. */
    kymo_proto_uint(out, PB_CLOCK_TIMESTAMP, 0);
    if (id == PB_CLOCK_FIRST_OF_SEQUENCE)
        kymo_proto_uint(out, PB_CLOCK_IS_INCREMENTAL, 1);
    kymo_proto_end(out, clock);
}

void kymo_sequence_deinit(struct kymo_sequence *sequence)
{
    for (size_t i = 0; i < KYMO_COUNT(sequence->names); i++)
        kymo_intern_deinit(&sequence->names[i]);
}

void kymo_sequence_start(struct kymo_sequence *sequence, struct kymo_writer *writer,
                         uint64_t track_uuid)
{
    kymo_sequence_deinit(sequence);
    sequence->writer = writer;
    sequence->id = sequence->id ? sequence->id : kymo_writer_new_sequence(writer);
    sequence->time_ns = 0;
    sequence->track_uuid = track_uuid;

    struct kymo_buffer *out = &writer->packets;
    size_t packet = kymo_packet_begin(writer, sequence->id, 0);
    kymo_proto_uint(out, PB_PACKET_SEQUENCE_FLAGS, PB_SEQUENCE_CLEARED);
    size_t defaults = kymo_proto_begin(out, PB_PACKET_DEFAULTS);
    kymo_proto_uint(out, PB_DEFAULTS_TIMESTAMP_CLOCK, PB_CLOCK_FIRST_OF_SEQUENCE);
    size_t event = kymo_proto_begin(out, PB_DEFAULTS_TRACK_EVENT);
    kymo_proto_uint(out, PB_EVENT_TRACK_UUID, track_uuid);
    kymo_proto_end(out, event);
    kymo_proto_end(out, defaults);
    size_t snapshot = kymo_proto_begin(out, PB_PACKET_CLOCK_SNAPSHOT);
    put_clock(out, PB_CLOCK_BOOTTIME);
    put_clock(out, PB_CLOCK_FIRST_OF_SEQUENCE);
    kymo_proto_end(out, snapshot);
    kymo_packet_end(writer, packet);
}

bool kymo_sequence_trim(struct kymo_sequence *sequence)
{
    for (size_t i = 0; i < KYMO_COUNT(sequence->names); i++) {
        const struct kymo_intern *table = &sequence->names[i];
        if (table->starts.count > NAMES_MAX || table->bytes.size > NAME_BYTES_MAX) {
            kymo_sequence_start(sequence, sequence->writer, sequence->track_uuid);
            return true;
        }
    }
    return false;
}

uint32_t kymo_sequence_intern(struct kymo_sequence *sequence, unsigned table, const void *text,
                              size_t size)
{
    bool added;
    uint32_t id = kymo_intern_add(&sequence->names[table - 1], text, size, &added);
    if (!id)
        kymo_writer_out_of_memory(sequence->writer);
    if (!added)
        return id;

    struct kymo_buffer *out = &sequence->writer->packets;
    size_t packet = kymo_packet_begin(sequence->writer, sequence->id, 0);
    size_t data = kymo_proto_begin(out, PB_PACKET_INTERNED_DATA);
    size_t entry = kymo_proto_begin(out, table);
    kymo_proto_uint(out, PB_INTERNED_IID, id);
    kymo_proto_text(out, PB_INTERNED_TEXT, text, size);
    kymo_proto_end(out, entry);
    kymo_proto_end(out, data);
    kymo_packet_end(sequence->writer, packet);
    return id;
}

void kymo_stamp_init(struct kymo_stamp *stamp, const struct kymo_sequence *sequence, unsigned type,
                     uint32_t category_id, uint32_t name_id)
{
    uint8_t *at = kymo_proto_put_uint(stamp->bytes, PB_PACKET_SEQUENCE, sequence->id);
    uint8_t *fields = kymo_proto_put_length(at, PB_PACKET_TRACK_EVENT, 0);
    at = kymo_proto_put_uint(fields, PB_EVENT_TYPE, type);
    at = category_id ? kymo_proto_put_uint(at, PB_EVENT_CATEGORY_IID, category_id) : at;
    at = name_id ? kymo_proto_put_uint(at, PB_EVENT_NAME_IID, name_id) : at;
    stamp->event_size = fields[-1] = (uint8_t)(at - fields);
    stamp->size = (uint8_t)(at - stamp->bytes);
}

uint8_t *kymo_sequence_end_long_event(struct kymo_open_event open, const uint8_t *end)
{
    /* What lies between the two lengths: the time, the sequence and the TrackEvent's tag. */
    uint8_t between[KYMO_STAMPED_MAX];
    size_t between_size = (size_t)(open.fields - open.packet) - 3;
    memcpy(between, open.packet + 2, sizeof(between));

    size_t event_size = (size_t)(end - open.fields);
    size_t packet_size = between_size + kymo_varint_size(event_size) + event_size;
    uint8_t *new_end = open.packet + 1 + kymo_varint_size(packet_size) + packet_size;
    memmove(new_end - event_size, open.fields, event_size);
    uint8_t *at = mempcpy(kymo_varint_put(open.packet + 1, packet_size), between, between_size);
    kymo_varint_put(at, event_size);
    return new_end;
}
