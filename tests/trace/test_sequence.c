/* Events written in place, against the same ones built field by field. */
#include "trace/sequence.h"
#include "unit.h"

#define TEXT_BYTES_MAX 20000

static const char text[TEXT_BYTES_MAX] = "any bytes";

static void build(struct kymo_buffer *out, const struct kymo_sequence *sequence, uint64_t delta_ns,
                  uint32_t name_id, size_t size)
{
    size_t packet = kymo_proto_begin(out, PB_TRACE_PACKET);
    kymo_proto_uint(out, PB_PACKET_TIMESTAMP, delta_ns);
    kymo_proto_uint(out, PB_PACKET_SEQUENCE, sequence->id);
    size_t event = kymo_proto_begin(out, PB_PACKET_TRACK_EVENT);
    kymo_proto_uint(out, PB_EVENT_TYPE, PB_TYPE_BEGIN);
    kymo_proto_uint(out, PB_EVENT_CATEGORY_IID, name_id);
    kymo_proto_uint(out, PB_EVENT_NAME_IID, name_id);
    kymo_proto_bytes(out, PB_EVENT_CATEGORY, text, size);
    kymo_proto_end(out, event);
    kymo_proto_end(out, packet);
}

TEST(an_event_of_any_size_has_its_shortest_form)
{
    struct kymo_writer writer;
    assert_ok(kymo_writer_init(&writer, -1, "test", KYMO_COMPRESS_NONE));
    KYMO_AUTO_BUFFER struct kymo_buffer expected = { 0 };
    uint64_t seed = 1;
    for (size_t size = 0; size < TEXT_BYTES_MAX; size++) {
        struct kymo_sequence sequence = { &writer, .id = UINT32_MAX >> random_below(&seed, 32) };
        uint64_t time_ns = UINT64_MAX >> random_below(&seed, 64);
        uint32_t name_id = UINT32_MAX >> random_below(&seed, 32);
        writer.packets.size = expected.size = 0;
        build(&expected, &sequence, time_ns, name_id, size);

        struct kymo_stamp stamp;
        kymo_stamp_init(&stamp, &sequence, PB_TYPE_BEGIN, name_id, name_id);
        struct kymo_open_event open;
        uint8_t *at = kymo_sequence_begin_event(&sequence, &stamp, time_ns, size + 5, &open);
        assert_non_null(at);
        at = mempcpy(kymo_proto_put_length(at, PB_EVENT_CATEGORY, size), text, size);
        kymo_sequence_end_event(&sequence, open, at);
        assert_int_equal(writer.packets.size, expected.size);
        assert_memory_equal(writer.packets.data, expected.data, expected.size);
    }
    kymo_writer_deinit(&writer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_event_of_any_size_has_its_shortest_form),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
