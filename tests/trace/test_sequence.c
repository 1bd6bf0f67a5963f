/* Packets written in place, against the same ones built field by field; and interning. */
#include "trace/sequence.h"
#include "trace/track.h"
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
    static uint8_t packet[KYMO_EVENT_OVERHEAD_MAX + 5 + TEXT_BYTES_MAX];
    KYMO_AUTO_BUFFER struct kymo_buffer expected = { 0 };
    uint64_t seed = 1;
    for (size_t size = 0; size < TEXT_BYTES_MAX; size++) {
        struct kymo_sequence sequence = { .id = UINT32_MAX >> random_below(&seed, 32) };
        uint64_t time_ns = UINT64_MAX >> random_below(&seed, 64);
        uint32_t name_id = UINT32_MAX >> random_below(&seed, 32);
        expected.size = 0;
        build(&expected, &sequence, time_ns, name_id, size);

        struct kymo_stamp stamp;
        kymo_stamp_init(&stamp, &sequence, PB_TYPE_BEGIN, name_id, name_id);
        uint8_t *at = kymo_stamp_put(packet, &stamp, time_ns), *fields = at - stamp.event_size;
        at = mempcpy(kymo_proto_put_length(at, PB_EVENT_CATEGORY, size), text, size);
        assert_int_equal(kymo_stamp_extend(packet, fields, at) - packet, expected.size);
        assert_memory_equal(packet, expected.data, expected.size);
    }
}

static void build_track(struct kymo_writer *writer, const struct kymo_track_descriptor *track)
{
    struct kymo_buffer *out = &writer->packets;
    size_t packet = kymo_packet_begin(writer, KYMO_SEQUENCE_PLAIN, 0);
    size_t descriptor = kymo_proto_begin(out, PB_PACKET_TRACK_DESCRIPTOR);
    kymo_proto_uint(out, PB_TRACK_UUID, track->uuid);
    kymo_proto_text(out, PB_TRACK_NAME, track->name.bytes, track->name.size);
    if (track->parent_uuid)
        kymo_proto_uint(out, PB_TRACK_PARENT_UUID, track->parent_uuid);
    if (track->is_counter) {
        size_t counter = kymo_proto_begin(out, PB_TRACK_COUNTER);
        if (track->unit != PB_UNIT_NONE)
            kymo_proto_uint(out, PB_TRACK_COUNTER_UNIT, track->unit);
        kymo_proto_end(out, counter);
    }
    kymo_proto_end(out, descriptor);
    kymo_packet_end(writer, packet);
}

TEST(a_track_of_any_size_has_its_shortest_form)
{
    struct kymo_writer writer;
    assert_ok(kymo_writer_init(&writer, -1, "test", KYMO_COMPRESS_NONE));
    uint8_t name[300] = { 0 };
    uint64_t seed = 2;
    for (int round = 0; round < 5000; round++) {
        name[random_below(&seed, sizeof(name))] = (uint8_t)random_below(&seed, 130);
        struct kymo_track_descriptor track = { .name.bytes = name, .is_counter = round % 2 };
        track.uuid = UINT64_MAX >> random_below(&seed, 64);
        track.parent_uuid = (uint64_t)INT64_MAX >> random_below(&seed, 64);
        track.name.size = random_below(&seed, sizeof(name));
        track.unit = (unsigned)random_below(&seed, 4);
        writer.packets.size = 0;
        build_track(&writer, &track);
        size_t size = writer.packets.size;
        kymo_track_write_descriptor(&writer, &track);
        assert_int_equal(writer.packets.size, 2 * size);
        assert_memory_equal(writer.packets.data, writer.packets.data + size, size);
    }
    kymo_writer_deinit(&writer);
}

/* How many of `count` texts from one place have an id. Each comes `run` times, of `kinds` in turn.
 */
static size_t count_interned(size_t count, size_t run, size_t kinds)
{
    struct kymo_writer writer;
    assert_ok(kymo_writer_init(&writer, -1, "test", KYMO_COMPRESS_NONE));
    struct kymo_sequence sequence = { 0 };
    kymo_sequence_start(&sequence, &writer, 1);
    struct kymo_sightings sightings = { 0 };
    struct kymo_varying_text place = { 0 };
    size_t interned = 0;
    for (size_t i = 0; i < count; i++) {
        size_t number = i / run % kinds;
        struct kymo_text value = { (const uint8_t *)&number, sizeof(number) };
        kymo_sequence_trim(&sequence);
        kymo_sequence_intern_common(&sequence, &sightings, PB_INTERNED_ANNOTATION_STRING, value,
                                    &place);
        if (place.id)
            assert_int_equal(place.id,
                             kymo_sequence_intern(&sequence, PB_INTERNED_ANNOTATION_STRING,
                                                  value.bytes, value.size));
        assert_true(place.id < 1 << 14 &&
                    sequence.ids.capacity * sizeof(*sequence.ids.slots) <= 512 * KYMO_KIB);
        interned += place.id != 0;
    }
    kymo_sequence_deinit(&sequence);
    kymo_writer_deinit(&writer);
    return interned;
}

TEST(only_common_text_is_interned)
{
    static const struct {
        const char *name;
        size_t count, run, kinds, least, most;
    } rows[] = {
        { "always the same", 100000, 1, 1, 99700, 100000 },
        { "1,000 in turn", 100000, 1, 1000, 75000, 100000 },
        { "each twice", 100000, 2, SIZE_MAX, 0, 1000 },
        { "never the same", 100000, 1, SIZE_MAX, 0, 1 },
        { "more common ones than are kept", 1000000, 50, SIZE_MAX, 600000, 1000000 },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        size_t interned = count_interned(rows[i].count, rows[i].run, rows[i].kinds);
        if (interned < rows[i].least || interned > rows[i].most)
            fail_msg("%s: %zu were interned", rows[i].name, interned);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_event_of_any_size_has_its_shortest_form),
        cmocka_unit_test(a_track_of_any_size_has_its_shortest_form),
        cmocka_unit_test(only_common_text_is_interned),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
