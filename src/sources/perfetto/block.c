#include "sources/perfetto/block.h"

#include "base/map.h"
#include "sources/perfetto/packet.h"

/* What an output knows of a sequence. It fits a map's number, and `id` keeps that nonzero. */
union progress {
    struct {
        uint32_t id;
        uint32_t next_number : 30;
        uint32_t lacks_state : 1;
        uint32_t owes_mark : 1; /* the next packet must say that some were lost */
    };
    uint64_t number;
};

#define NUMBER_MASK ((1U << 30) - 1)

/* The fields that end each packet. The room is for a copy of constant size. */
struct trailer {
    uint8_t bytes[32];
    size_t size;
};

static uint8_t *put_field(uint8_t *at, uint32_t field, uint64_t value)
{
    return kymo_varint_put(kymo_varint_put(at, KYMO_PROTO_TAG(field, KYMO_WIRE_VARINT)), value);
}

static struct trailer trailer_of(const struct kymo_packet_block *block, union progress progress)
{
    struct trailer trailer = { 0 };
    uint8_t *at = put_field(trailer.bytes, SDK_PACKET_TRUSTED_UID, block->block.user);
    at = put_field(at, PB_PACKET_SEQUENCE, progress.id);
    if (block->pid > 0)
        at = put_field(at, SDK_PACKET_TRUSTED_PID, (uint32_t)block->pid);
    if (progress.owes_mark)
        at = put_field(at, PB_PACKET_PREVIOUS_DROPPED, 1);
    trailer.size = (size_t)(at - trailer.bytes);
    return trailer;
}

static inline void put_packet(struct kymo_buffer *out, struct kymo_cursor packet,
                              const struct trailer *trailer)
{
    size_t size = kymo_cursor_left(&packet);
    uint8_t *at = kymo_buffer_reserve(out, 1 + KYMO_VARINT_MAX + size + sizeof(trailer->bytes));
    if (!at)
        return;
    *at++ = KYMO_PROTO_TAG(PB_TRACE_PACKET, KYMO_WIRE_BYTES);
    at = kymo_varint_put(at, size + trailer->size);
    memcpy(at, packet.at, size);
    memcpy(at + size, trailer->bytes, sizeof(trailer->bytes));
    kymo_buffer_advance_to(out, at + size + trailer->size);
}

/* Writes the packets that follow a gap, for as long as that takes care. */
static void recover(const struct kymo_packet_block *block, struct kymo_cursor *packets,
                    union progress *progress, struct kymo_encoding *encoding)
{
    while ((progress->lacks_state || progress->owes_mark) && kymo_cursor_left(packets)) {
        struct kymo_cursor packet = kymo_packets_next(packets);
        unsigned traits = kymo_packet_traits(packet);
        if (traits & KYMO_PACKET_CLEARS_STATE)
            progress->lacks_state = false;
        if (progress->lacks_state && traits & KYMO_PACKET_NEEDS_STATE) {
            encoding->unreadable++;
            continue;
        }
        struct trailer trailer = trailer_of(block, *progress);
        put_packet(&encoding->writer->packets, packet, &trailer);
        progress->owes_mark = false;
    }
}

static void encode(void *state, const struct kymo_block *header, struct kymo_encoding *encoding)
{
    const struct kymo_packet_block *block = (const void *)header;
    struct kymo_writer *writer = encoding->writer;
    struct kymo_map *sequences = state;
    union progress progress = { .number = kymo_map_get_number(sequences, block->sequence) };
    if (!progress.id)
        progress.id = kymo_writer_new_sequence(writer);
    if (block->after_gap || progress.next_number != (block->number & NUMBER_MASK))
        progress.lacks_state = progress.owes_mark = true;
    progress.next_number = (block->number + 1) & NUMBER_MASK;

    struct kymo_cursor packets = kymo_cursor_over(block->packets, block->size);
    recover(block, &packets, &progress, encoding);
    struct trailer trailer = trailer_of(block, progress);
    while (kymo_cursor_left(&packets))
        put_packet(&writer->packets, kymo_packets_next(&packets), &trailer);

    if (block->is_last)
        kymo_map_remove(sequences, block->sequence);
    else if (!kymo_map_put_number(sequences, block->sequence, progress.number))
        kymo_writer_out_of_memory(writer);
    kymo_writer_commit(writer);
}

static void finish(void *state, KYMO_UNUSED struct kymo_encoding *encoding)
{
    kymo_map_deinit(state);
}

const struct kymo_block_type kymo_packet_block_type = {
    .state_size = sizeof(struct kymo_map),
    .encode = encode,
    .finish = finish,
};

struct kymo_packet_block *kymo_packet_block_create(size_t size)
{
    struct kymo_packet_block *block =
        kymo_block_create(&kymo_packet_block_type, sizeof(*block) + size);
    if (block) {
        memset(&block->block + 1, 0, sizeof(*block) - sizeof(block->block));
        block->size = size;
    }
    return block;
}
