#include "sources/procfs/samples.h"

#include "base/cursor.h"
#include "base/intern.h"
#include "trace/track.h"

/* In place of a unit. */
#define MEMBER 0xff

/*
 * The packets come first. Each record after them is a value, the size of its key, and the key: a
 * unit, the parent's uuid, a group and a name.
 */
struct samples_block {
    struct kymo_block block;
    size_t packets_size, records_size;
    uint8_t bytes[];
};

struct samples_encoder {
    struct kymo_intern keys; /* of tracks and of groups */
    struct kymo_map uuids;   /* by key */
};

/* The track for a key, and whether it has yet to be described. 0 when out of memory. */
static uint64_t track_of(struct samples_encoder *encoder, const void *key, size_t size,
                         struct kymo_writer *writer, bool *is_new)
{
    uint32_t id = kymo_intern_add(&encoder->keys, key, size, is_new);
    if (!id || (*is_new && !kymo_map_put_number(&encoder->uuids, id, kymo_writer_new_uuid(writer))))
        kymo_writer_out_of_memory(writer);
    return kymo_map_get_number(&encoder->uuids, id);
}

static void encode_record(struct samples_encoder *encoder, struct kymo_cursor key,
                          struct kymo_track_event *event, struct kymo_writer *writer)
{
    bool is_new = false, is_new_group = false;
    event->track_uuid = track_of(encoder, key.at, kymo_cursor_left(&key), writer, &is_new);
    unsigned unit = kymo_cursor_u8(&key);
    uint64_t parent_uuid = kymo_cursor_u64(&key);
    const char *group = kymo_cursor_string(&key), *name = kymo_cursor_string(&key);

    if (unit == MEMBER) {
        struct kymo_annotation path = { "path", .text = group };
        struct kymo_track_event instant = { PB_TYPE_INSTANT, parent_uuid, event->time_ns, "cgroup",
                                            "kymo",          0,           &path,          1 };
        if (is_new)
            kymo_track_write(writer, &instant);
        return;
    }
    if (is_new && !parent_uuid)
        parent_uuid = track_of(encoder, group, strlen(group), writer, &is_new_group);
    if (is_new_group)
        kymo_track_describe(writer, parent_uuid, 0, group);
    if (is_new)
        kymo_track_describe_counter(writer, event->track_uuid, parent_uuid, name, unit);
    kymo_track_write(writer, event);
}

static void encode(void *state, const struct kymo_block *block, struct kymo_encoding *encoding)
{
    const struct samples_block *samples = (const struct samples_block *)block;
    if (block->last_ns < encoding->from_ns)
        return;
    kymo_buffer_append(&encoding->writer->packets, samples->bytes, samples->packets_size);
    kymo_writer_commit(encoding->writer);

    struct kymo_cursor records =
        kymo_cursor_over(samples->bytes + samples->packets_size, samples->records_size);
    while (kymo_cursor_left(&records)) {
        struct kymo_track_event event = { PB_TYPE_COUNTER, .time_ns = block->last_ns };
        event.value = (int64_t)kymo_cursor_u64(&records);
        struct kymo_cursor key = kymo_cursor_slice(&records, kymo_cursor_u32(&records));
        encode_record(state, key, &event, encoding->writer);
    }
}

static void finish(void *state, KYMO_UNUSED struct kymo_encoding *encoding)
{
    struct samples_encoder *encoder = state;
    kymo_intern_deinit(&encoder->keys);
    kymo_map_deinit(&encoder->uuids);
}

void kymo_samples_deinit(struct kymo_samples *samples)
{
    kymo_buffer_deinit(&samples->packets);
    kymo_buffer_deinit(&samples->records);
}

struct kymo_sample_packet kymo_samples_begin(struct kymo_samples *samples, uint32_t payload_field)
{
    struct kymo_buffer *out = &samples->packets;
    struct kymo_sample_packet open = { .before = out->size };
    open.packet = kymo_proto_begin(out, PB_TRACE_PACKET);
    kymo_proto_uint(out, PB_PACKET_TIMESTAMP, samples->time_ns);
    kymo_proto_uint(out, PB_PACKET_SEQUENCE, KYMO_SEQUENCE_PLAIN);
    open.payload = kymo_proto_begin(out, payload_field);
    return open;
}

void kymo_samples_end(struct kymo_samples *samples, struct kymo_sample_packet open)
{
    struct kymo_buffer *out = &samples->packets;
    if (out->size == open.payload) {
        out->size = open.before;
        return;
    }
    kymo_proto_end(out, open.payload);
    kymo_proto_end(out, open.packet);
}

void kymo_samples_add(struct kymo_samples *samples, const struct kymo_counter *counter,
                      uint64_t value)
{
    const char *group = counter->group ? counter->group : "";
    size_t group_size = strlen(group) + 1, name_size = strlen(counter->name) + 1;
    uint8_t unit = (uint8_t)counter->unit;
    uint32_t key_size = (uint32_t)(sizeof(unit) + sizeof(uint64_t) + group_size + name_size);

    struct kymo_buffer *out = &samples->records;
    kymo_buffer_append(out, &value, sizeof(value));
    kymo_buffer_append(out, &key_size, sizeof(key_size));
    kymo_buffer_append(out, &unit, sizeof(unit));
    kymo_buffer_append(out, &counter->parent_uuid, sizeof(uint64_t));
    kymo_buffer_append(out, group, group_size);
    kymo_buffer_append(out, counter->name, name_size);
    samples->events += counter->unit != MEMBER;
}

void kymo_samples_add_member(struct kymo_samples *samples, uint64_t process_uuid, const char *path)
{
    kymo_samples_add(samples, &(struct kymo_counter){ process_uuid, path, "", MEMBER }, 0);
}

void kymo_samples_publish(struct kymo_samples *samples, struct kymo_source *source)
{
    static const struct kymo_block_type type = { sizeof(struct samples_encoder), encode, finish,
                                                 NULL };
    struct kymo_buffer *packets = &samples->packets, *records = &samples->records;
    if (!packets->size && !records->size)
        return;
    size_t size = sizeof(struct samples_block) + packets->size + records->size;
    struct samples_block *block =
        packets->failed || records->failed ? NULL : kymo_block_create(&type, size);
    if (block) {
        block->block.bytes = size;
        block->block.first_ns = block->block.last_ns = samples->time_ns;
        block->block.events = samples->events;
        block->packets_size = packets->size;
        block->records_size = records->size;
        memcpy(block->bytes, kymo_buffer_text(packets), packets->size);
        memcpy(block->bytes + packets->size, kymo_buffer_text(records), records->size);
        kymo_source_publish(source, &block->block);
    } else {
        kymo_source_lose(source, samples->events);
    }
    packets->size = records->size = samples->events = 0;
    packets->failed = records->failed = false;
}

const char *kymo_reread(int fd, struct kymo_buffer *text)
{
    /* The kernel gives a long file a page at a time, cut at a line, and a short one whole. */
    enum {
        PAGE = 4096,
        LONGEST_LINE = 1024
    };
    text->size = 0;
    for (ssize_t got = PAGE; fd >= 0 && got > PAGE - LONGEST_LINE;) {
        uint8_t *at = kymo_buffer_reserve(text, PAGE);
        got = at ? pread(fd, at, text->capacity - text->size - 1, (off_t)text->size) : -1;
        text->size = got < 0 ? 0 : text->size + (size_t)got;
    }
    return kymo_buffer_text(text);
}

bool kymo_keyed_number(const char *text, const char *key, uint64_t *value)
{
    for (const char *at = text; (at = strstr(at, key)); at++) {
        if (at == text || at[-1] == '\n') {
            *value = strtoull(at + strlen(key), NULL, 10);
            return true;
        }
    }
    return false;
}
