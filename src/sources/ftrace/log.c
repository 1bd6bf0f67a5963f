#include "sources/ftrace/log.h"

#include "sources/ftrace/bundle.h"

/* Under malloc's threshold for mapping, and under a packet's advised size once decoded. */
#define FULL_BYTES (64 * KYMO_KIB)

/* Each record is three varints (kind, time since the one before, size) and then its bytes. */
struct log_block {
    struct kymo_block header;
    struct kymo_codec *const *codecs;
    unsigned cpu;
    bool after_gap;
    size_t size;
    uint8_t records[];
};

struct kymo_log_lane {
    struct kymo_buffer records;
    uint64_t first_ns, last_ns, events, lost;
    bool after_gap;
};

struct state {
    struct kymo_namer namer;
    uint32_t sequence;
};

static void encode(void *opaque, const struct kymo_block *header, struct kymo_encoding *encoding)
{
    const struct log_block *block = (const struct log_block *)header;
    struct state *state = opaque;
    struct kymo_buffer *out = &encoding->writer->packets, *interned = &state->namer.interned;
    bool is_first = !state->sequence;
    if (is_first)
        state->sequence = kymo_writer_new_sequence(encoding->writer);
    size_t packet = kymo_packet_begin(encoding->writer, state->sequence, 0);
    if (is_first)
        kymo_proto_uint(out, PB_PACKET_SEQUENCE_FLAGS, PB_SEQUENCE_CLEARED);

    size_t bundle = kymo_bundle_begin(out, block->cpu, block->after_gap);
    struct kymo_cursor records = kymo_cursor_over(block->records, block->size);
    struct kymo_record record = { .time_ns = header->first_ns, .cpu = block->cpu };
    while (kymo_cursor_left(&records)) {
        const struct kymo_codec *codec = block->codecs[kymo_cursor_varint(&records)];
        record.time_ns += kymo_cursor_varint(&records);
        record.size = (uint32_t)kymo_cursor_varint(&records);
        record.data = kymo_cursor_bytes(&records, record.size);
        kymo_codec_write(codec, &record, &state->namer, out);
    }
    kymo_proto_end(out, bundle);

    if (interned->size)
        kymo_proto_bytes(out, PB_PACKET_INTERNED_DATA, interned->data, interned->size);
    if (interned->failed)
        kymo_writer_out_of_memory(encoding->writer);
    interned->size = 0;
    kymo_packet_end(encoding->writer, packet);
}

static void finish(void *state, KYMO_UNUSED struct kymo_encoding *encoding)
{
    kymo_namer_deinit(&((struct state *)state)->namer);
}

static const struct kymo_block_type log_block_type = {
    .state_size = sizeof(struct state),
    .encode = encode,
    .finish = finish,
};

void kymo_log_deinit(struct kymo_log *log)
{
    KYMO_ARRAY_FOREACH(codec, &log->codecs)
        kymo_codec_destroy(*codec);
    KYMO_ARRAY_FOREACH(lane, &log->lanes)
        kymo_buffer_deinit(&lane->records);
    free(log->codecs.items);
    free(log->lanes.items);
}

struct kymo_error *kymo_log_add_kind(struct kymo_log *log, const struct kymo_format *format,
                                     bool generic, uint32_t *kind)
{
    struct kymo_codec *codec =
        KYMO_ARRAY_RESERVE(&log->codecs, 1) ? kymo_codec_create(format, generic) : NULL;
    if (!codec)
        return kymo_error_no_memory();
    *kind = (uint32_t)log->codecs.count;
    log->codecs.items[log->codecs.count++] = codec;
    return NULL;
}

static void publish(struct kymo_log *log, struct kymo_log_lane *lane)
{
    struct log_block *block =
        lane->records.failed
            ? NULL
            : kymo_block_create(&log_block_type, sizeof(*block) + lane->records.size);
    if (block) {
        block->cpu = (unsigned)(lane - log->lanes.items);
        block->header.stream = (uint64_t)log->number << 32 | block->cpu;
        block->header.first_ns = lane->first_ns;
        block->header.last_ns = lane->last_ns;
        block->header.events = lane->events;
        block->header.lost = lane->lost;
        block->codecs = log->codecs.items;
        block->after_gap = lane->after_gap;
        block->size = lane->records.size;
        if (block->size)
            memcpy(block->records, lane->records.data, block->size);
        kymo_source_publish(log->source, &block->header);
    }
    lane->lost = block ? 0 : lane->lost + lane->events;
    lane->after_gap = !block;
    lane->events = lane->records.size = 0;
    lane->records.failed = false;
}

/* Out of memory, it counts `events` as lost and returns NULL. */
static inline struct kymo_log_lane *lane_of(struct kymo_log *log, unsigned cpu, uint64_t events)
{
    while (KYMO_UNLIKELY(cpu >= log->lanes.count)) {
        if (!KYMO_ARRAY_PUSH(&log->lanes, (struct kymo_log_lane){ 0 })) {
            kymo_source_lose(log->source, events);
            return NULL;
        }
    }
    return &log->lanes.items[cpu];
}

void kymo_log_add(struct kymo_log *log, uint32_t kind, const struct kymo_record *record)
{
    struct kymo_log_lane *lane = lane_of(log, record->cpu, 1);
    if (!lane)
        return;
    if (!lane->events++)
        lane->first_ns = lane->last_ns = record->time_ns;
    uint8_t *at = kymo_buffer_reserve(&lane->records, 3 * KYMO_VARINT_MAX + record->size);
    if (!at)
        return;
    uint64_t delta_ns = kymo_clock_before(record->time_ns, lane->last_ns);
    lane->last_ns += delta_ns;
    at = kymo_varint_put(kymo_varint_put(kymo_varint_put(at, kind), delta_ns), record->size);
    kymo_buffer_advance_to(&lane->records, mempcpy(at, record->data, record->size));
    if (lane->records.size >= FULL_BYTES)
        publish(log, lane);
}

void kymo_log_lose(struct kymo_log *log, unsigned cpu, uint64_t time_ns, uint64_t events)
{
    struct kymo_log_lane *lane = lane_of(log, cpu, events);
    if (!lane)
        return;
    if (lane->events)
        publish(log, lane);
    lane->first_ns = lane->last_ns = KYMO_MAX(time_ns, lane->last_ns);
    lane->lost += events;
    lane->after_gap = true;
}

void kymo_log_flush(struct kymo_log *log)
{
    KYMO_ARRAY_FOREACH(lane, &log->lanes) {
        if (lane->events || lane->after_gap)
            publish(log, lane);
    }
}
