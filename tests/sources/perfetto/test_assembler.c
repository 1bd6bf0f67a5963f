#include "sources/perfetto/assembler.h"
#include "sources/perfetto/packet.h"
#include "unit.h"

enum {
    PAYLOAD = 120,
    CHUNKS_MAX = 4096,
    FILLER_FIELD = 900,
};

/* Where blocks end up: their packets one after another, each after its length. */
static struct {
    struct kymo_route route;
    struct kymo_packet_stats stats;
    size_t held_bytes;
    struct kymo_holdings holdings;
    struct kymo_buffer packets;
    uint64_t events, lost, blocks;
} sink;

static void put_packet(struct kymo_buffer *out, struct kymo_cursor packet)
{
    kymo_proto_bytes(out, PB_TRACE_PACKET, packet.at, kymo_cursor_left(&packet));
}

static void publish(KYMO_UNUSED struct kymo_route *route, struct kymo_block *header)
{
    const struct kymo_packet_block *block = (void *)header;
    assert_int_equal(block->number, sink.blocks++);
    uint64_t count = 0;
    for (struct kymo_cursor rest = kymo_cursor_over(block->packets, block->size);
         kymo_cursor_left(&rest); count++) {
        struct kymo_cursor packet = kymo_packets_next(&rest);
        assert_false(kymo_packet_traits(packet) & KYMO_PACKET_INVALID);
        put_packet(&sink.packets, packet);
    }
    assert_int_equal(count, header->events);
    sink.events += count;
    sink.lost += header->lost;
    kymo_block_unref(header);
}

static void begin(struct kymo_assembler *assembler)
{
    kymo_buffer_deinit(&sink.packets);
    memset(&sink, 0, sizeof(sink));
    sink.holdings.user_bytes = &sink.held_bytes;
    sink.route =
        (struct kymo_route){ .holdings = &sink.holdings, .stats = &sink.stats, .publish = publish };
    kymo_assembler_init(assembler, &sink.route);
}

/* A writer whose chunks are all kept, so that any can be shown again. */
static struct {
    struct chunk {
        uint8_t payload[PAYLOAD], flags, patch[4];
        uint16_t fragments;
        uint32_t size, patch_offset;
    } chunks[CHUNKS_MAX];
    uint32_t current, committed, patched;
} writer;

static struct kymo_chunk_view view_of(uint32_t id)
{
    const struct chunk *chunk = &writer.chunks[id];
    bool is_complete = id < writer.current;
    return (struct kymo_chunk_view){
        id,           1,           chunk->fragments + !is_complete,
        chunk->flags, is_complete, kymo_cursor_over(chunk->payload, PAYLOAD)
    };
}

static void write_packet(const struct kymo_buffer *packet, uint64_t *seed)
{
    for (size_t done = 0; done < packet->size;) {
        if (PAYLOAD - writer.chunks[writer.current].size < 8)
            writer.current++;
        struct chunk *chunk = &writer.chunks[writer.current];
        size_t size = KYMO_MIN(packet->size - done, PAYLOAD - chunk->size - 1);
        chunk->flags |= done ? KYMO_CHUNK_CONTINUES_PREVIOUS : 0;
        chunk->payload[chunk->size++] = (uint8_t)size;
        uint8_t *piece = memcpy(chunk->payload + chunk->size, packet->data + done, size);
        done += size;
        if (done < packet->size && random_below(seed, 2)) {
            chunk->flags |= KYMO_CHUNK_NEEDS_PATCHES;
            chunk->patch_offset = chunk->size;
            memcpy(chunk->patch, piece, sizeof(chunk->patch));
            memset(piece, 0, sizeof(chunk->patch));
        }
        chunk->flags |= done < packet->size ? KYMO_CHUNK_CONTINUES_IN_NEXT : 0;
        chunk->size += size;
        chunk->fragments++;
    }
}

static void commit_up_to(struct kymo_assembler *assembler, uint32_t end)
{
    for (; writer.committed < end; writer.committed++) {
        struct kymo_chunk_view view = view_of(writer.committed);
        kymo_assembler_commit(assembler, &view);
    }
}

static void patch_up_to(struct kymo_assembler *assembler, uint32_t end)
{
    for (; writer.patched < end; writer.patched++) {
        const struct chunk *chunk = &writer.chunks[writer.patched];
        if (!(chunk->flags & KYMO_CHUNK_NEEDS_PATCHES))
            continue;
        assert_true(kymo_assembler_patch(assembler, writer.patched, chunk->patch_offset,
                                         kymo_cursor_over(chunk->patch, sizeof(chunk->patch))));
        kymo_assembler_patched(assembler, writer.patched, true);
    }
}

static void scrape(struct kymo_assembler *assembler)
{
    for (uint32_t id = writer.committed; id <= writer.current; id++) {
        struct kymo_chunk_view view = view_of(id);
        kymo_assembler_scrape(assembler, &view);
    }
}

TEST(any_order_of_scrapes_commits_and_patches_gives_each_valid_packet_once)
{
    static const char filler[400];
    for (uint64_t round = 1; round <= 200; round++) {
        uint64_t seed = round, invalid = 0;
        struct kymo_assembler assembler;
        begin(&assembler);
        memset(&writer, 0, sizeof(writer));
        struct kymo_buffer expected = { 0 }, packet = { 0 };
        for (uint64_t i = 0; i < 300; i++) {
            bool is_forged = !random_below(&seed, 30);
            packet.size = 0;
            kymo_proto_uint(&packet, is_forged ? PB_PACKET_SEQUENCE : PB_PACKET_TIMESTAMP, i);
            kymo_proto_bytes(&packet, FILLER_FIELD, filler,
                             random_below(&seed, random_below(&seed, 5) ? 20 : sizeof(filler)));
            write_packet(&packet, &seed);
            invalid += is_forged;
            if (!is_forged)
                put_packet(&expected, kymo_cursor_over(packet.data, packet.size));

            uint64_t action = random_below(&seed, 8);
            if (action == 0)
                scrape(&assembler);
            else if (action == 1)
                commit_up_to(&assembler, writer.current);
            else if (action == 2)
                patch_up_to(&assembler, writer.committed);
        }
        commit_up_to(&assembler, writer.current);
        patch_up_to(&assembler, writer.committed);
        scrape(&assembler);
        kymo_assembler_finish(&assembler);

        assert_int_equal(sink.packets.size, expected.size);
        assert_memory_equal(sink.packets.data, expected.data, expected.size);
        assert_int_equal(sink.lost, invalid);
        assert_int_equal(sink.stats.invalid_packets, invalid);
        assert_int_equal(sink.held_bytes, 0);
        kymo_buffer_deinit(&expected);
        kymo_buffer_deinit(&packet);
    }
}

TEST(nonsense_yields_only_valid_packets_and_holds_nothing_afterwards)
{
    uint64_t seed = 7;
    struct kymo_assembler assembler;
    begin(&assembler);
    for (int i = 0; i < 200000; i++) {
        static const uint8_t alphabet[] = { 0, 2, 2, 2, 4, 0x40, 0x40, 0x40, 0x0a, 0x7f, 0xff };
        uint8_t payload[32];
        for (size_t at = 0; at < sizeof(payload); at++)
            payload[at] = alphabet[random_below(&seed, sizeof(alphabet))];
        struct kymo_chunk_view view = {
            .id = assembler.next_chunk + (uint32_t)random_below(&seed, 7) / 2 - 1,
            .fragments = (uint16_t)random_below(&seed, 6),
            .flags = (uint8_t)random_below(&seed, 8),
            .is_complete = random_below(&seed, 2),
            .payload = kymo_cursor_over(payload, 4 + random_below(&seed, sizeof(payload) - 4)),
        };
        uint32_t earlier = view.id - (uint32_t)random_below(&seed, 4);
        kymo_assembler_patch(&assembler, earlier, (uint32_t)random_below(&seed, 40),
                             kymo_cursor_over(payload, 4));
        kymo_assembler_patched(&assembler, earlier, random_below(&seed, 2));
        uint64_t action = random_below(&seed, 200);
        if (action < 90) {
            kymo_assembler_commit(&assembler, &view);
        } else if (action < 180) {
            kymo_assembler_scrape(&assembler, &view);
        } else if (action < 195) {
            kymo_assembler_salvage(&assembler, &view);
        } else {
            kymo_assembler_finish(&assembler);
            assert_int_equal(sink.held_bytes, 0);
            sink.blocks = 0;
            kymo_assembler_init(&assembler, &sink.route);
        }
    }
    kymo_assembler_finish(&assembler);
    assert_true(sink.events > 1000 && sink.lost > 1000);
    assert_int_equal(sink.events, sink.stats.packets);
}

TEST(an_endless_packet_is_given_up_at_the_limit)
{
    static uint8_t payload[3 + (1 << 14)] = { 0x80, 0x80, 0x01 };
    struct kymo_assembler assembler;
    begin(&assembler);
    struct kymo_chunk_view view = { 0,    1,
                                    1,    KYMO_CHUNK_CONTINUES_IN_NEXT,
                                    true, kymo_cursor_over(payload, sizeof(payload)) };
    for (; view.id < 3000; view.id++) {
        kymo_assembler_commit(&assembler, &view);
        view.flags |= KYMO_CHUNK_CONTINUES_PREVIOUS;
        assert_true(sink.held_bytes <= KYMO_HELD_BYTES_MAX);
    }
    assert_int_equal(sink.held_bytes, 0);
    view.flags = 0;
    view.payload = kymo_cursor_over("\x02\x40\x01", 3);
    kymo_assembler_commit(&assembler, &view);
    kymo_assembler_finish(&assembler);
    assert_int_equal(sink.events, 1);
    assert_int_equal(sink.lost, 1);
}

TEST(chunk_ids_wrap_around)
{
    struct kymo_assembler assembler;
    begin(&assembler);
    struct kymo_chunk_view view = { .fragments = 1,
                                    .is_complete = true,
                                    .payload = kymo_cursor_over("\x02\x40\x01", 3) };
    static const uint32_t ids[] = { UINT32_MAX - 1, UINT32_MAX, 0, UINT32_MAX, 0, 1 };
    for (size_t i = 0; i < KYMO_COUNT(ids); i++) {
        view.id = ids[i];
        kymo_assembler_commit(&assembler, &view);
    }
    kymo_assembler_finish(&assembler);
    assert_int_equal(sink.events, 4);
    assert_int_equal(sink.lost, 1); /* all that came before the first */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_order_of_scrapes_commits_and_patches_gives_each_valid_packet_once),
        cmocka_unit_test(nonsense_yields_only_valid_packets_and_holds_nothing_afterwards),
        cmocka_unit_test(an_endless_packet_is_given_up_at_the_limit),
        cmocka_unit_test(chunk_ids_wrap_around),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
