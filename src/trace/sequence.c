#include "trace/sequence.h"

/* One in this many of the texts that have no id is compared with the sightings, and joins them. */
#define SIGHTING_ODDS 8
/* After this many in a row from one place, the rest are not even hashed until one has an id. */
#define MISSES_MAX 64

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
    kymo_map_deinit(&sequence->ids);
    memset(sequence->last_ids, 0, sizeof(sequence->last_ids));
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

static uint64_t key_of(unsigned table, struct kymo_text text)
{
    return kymo_hash_bytes(text.bytes, text.size) + table;
}

static uint32_t add_text(struct kymo_sequence *sequence, uint64_t key, unsigned table,
                         struct kymo_text text)
{
    uint32_t id = ++sequence->last_ids[table];
    if (!kymo_map_put_number(&sequence->ids, key, id))
        kymo_writer_out_of_memory(sequence->writer);

    struct kymo_buffer *out = &sequence->writer->packets;
    size_t packet = kymo_packet_begin(sequence->writer, sequence->id, 0);
    size_t data = kymo_proto_begin(out, PB_PACKET_INTERNED_DATA);
    size_t entry = kymo_proto_begin(out, table);
    kymo_proto_uint(out, PB_INTERNED_IID, id);
    kymo_proto_text(out, PB_INTERNED_TEXT, text.bytes, text.size);
    kymo_proto_end(out, entry);
    kymo_proto_end(out, data);
    kymo_packet_end(sequence->writer, packet);
    return id;
}

uint32_t kymo_sequence_intern(struct kymo_sequence *sequence, unsigned table, const void *text,
                              size_t size)
{
    uint64_t key = key_of(table, (struct kymo_text){ text, size });
    uint32_t id = (uint32_t)kymo_map_get_number(&sequence->ids, key);
    return id ? id : add_text(sequence, key, table, (struct kymo_text){ text, size });
}

static bool was_sighted(struct kymo_sightings *sightings, uint64_t key)
{
    uint32_t *slot = &sightings->hashes[key % KYMO_COUNT(sightings->hashes)], before = *slot;
    *slot = (uint32_t)(key >> 32);
    return *slot == before;
}

/*
 * Sampling leaves out most texts that come only a few times, such as a request's id, which readers
 * would have to keep. It also lets two texts that take turns in one slot both be seen twice.
 */
void kymo_sequence_intern_common(struct kymo_sequence *sequence, struct kymo_sightings *sightings,
                                 unsigned table, struct kymo_text text,
                                 struct kymo_varying_text *place)
{
    sightings->dice = sightings->dice * 0xd1342543de82ef95 + 1;
    bool is_sampled = sightings->dice < UINT64_MAX / SIGHTING_ODDS;
    place->id = 0;
    if (!is_sampled && place->misses >= MISSES_MAX)
        return;
    uint64_t key = key_of(table, text);
    place->id = (uint32_t)kymo_map_get_number(&sequence->ids, key);
    if (!place->id && is_sampled && was_sighted(sightings, key))
        place->id = add_text(sequence, key, table, text);
    place->misses = place->id ? 0 : place->misses + 1;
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

uint8_t *kymo_stamp_extend_far(uint8_t *packet, uint8_t *fields, const uint8_t *end)
{
    /* What lies between the two lengths: the time, the sequence and the TrackEvent's tag. */
    uint8_t between[KYMO_STAMPED_MAX];
    size_t between_size = (size_t)(fields - packet) - 3;
    memcpy(between, packet + 2, sizeof(between));

    size_t event_size = (size_t)(end - fields);
    size_t packet_size = between_size + kymo_varint_size(event_size) + event_size;
    uint8_t *new_end = packet + 1 + kymo_varint_size(packet_size) + packet_size;
    memmove(new_end - event_size, fields, event_size);
    uint8_t *at = mempcpy(kymo_varint_put(packet + 1, packet_size), between, between_size);
    kymo_varint_put(at, event_size);
    return new_end;
}
