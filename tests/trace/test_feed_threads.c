/* The feed against what was written: each packet comes back whole and in order, at any length. */
#include <sys/mman.h>

#include "base/file.h"
#include "trace/fields.h"
#include "trace/reader/feed.h"
#include "trace/reader/wire.h"
#include "unit.h"

#define LARGE_EVERY 30011

struct file {
    int fd;
    char path[32];
    size_t size;
};

static bool is_descriptor(uint64_t serial)
{
    return serial % 5 == 0;
}

static size_t text_size(uint64_t serial)
{
    return serial % LARGE_EVERY > LARGE_EVERY - 3 ? 2 * KYMO_MIB : random_below(&serial, 40);
}

/* Each packet has its serial number as its time and in its payload. */
static struct file write_file(size_t packets, size_t cut)
{
    static char text[2 * KYMO_MIB];
    struct kymo_buffer out = { 0 };
    for (uint64_t serial = 0; serial < packets; serial++) {
        size_t packet = kymo_proto_begin(&out, PB_TRACE_PACKET);
        kymo_proto_uint(&out, PB_PACKET_TIMESTAMP, serial);
        size_t payload = kymo_proto_begin(&out, is_descriptor(serial) ? PB_PACKET_TRACK_DESCRIPTOR
                                                                      : PB_PACKET_TRACK_EVENT);
        kymo_proto_bytes(&out, PB_TRACK_NAME, text, text_size(serial));
        kymo_proto_uint(&out, PB_TRACK_UUID, serial);
        kymo_proto_end(&out, payload);
        kymo_proto_end(&out, packet);
    }
    struct file file = { .fd = memfd_create("trace", MFD_CLOEXEC), .size = out.size - cut };
    assert_true(!out.failed && kymo_fd_write_all(file.fd, out.data, file.size));
    snprintf(file.path, sizeof(file.path), "/proc/self/fd/%d", file.fd);
    kymo_buffer_deinit(&out);
    return file;
}

static void check_group(const struct kymo_packet_group *group, uint64_t *serial)
{
    size_t descriptors = 0;
    KYMO_ARRAY_FOREACH(packet, &group->packets) {
        struct kymo_wire_message payload =
            kymo_wire_parse(kymo_group_bytes(group, packet->payload));
        assert_true(packet->has_time && !packet->is_malformed);
        assert_int_equal(packet->time, *serial);
        assert_int_equal(payload.at[PB_TRACK_UUID].value, *serial);
        assert_int_equal(kymo_cursor_left(&payload.at[PB_TRACK_NAME].bytes), text_size(*serial));
        assert_int_equal(packet->kind == PB_PACKET_TRACK_DESCRIPTOR, is_descriptor(*serial));
        if (is_descriptor(*serial))
            assert_int_equal(group->uuids.items[descriptors++], *serial);
        ++*serial;
    }
    assert_int_equal(descriptors, group->uuids.count);
}

TEST(test_packets_come_back_whole_and_in_order)
{
    static const size_t lengths[] = { 1, 3000, 5000, 7000, 12000, 100000 };
    for (size_t i = 0; i < 2 * KYMO_COUNT(lengths); i++) {
        size_t packets = lengths[i / 2], cut = i % 2;
        struct file file = write_file(packets, cut);
        struct kymo_feed feed;
        assert_ok(kymo_feed_open(&feed, file.path));
        uint64_t serial = 0, position = 0;
        for (const struct kymo_packet_group *group; (group = kymo_feed_next(&feed));) {
            check_group(group, &serial);
            position = group->position;
        }
        assert_ok(kymo_feed_close(&feed));
        assert_int_equal(serial, packets - cut);
        assert_int_equal(position == file.size, !cut);
        assert_int_equal(feed.file.ending, cut ? KYMO_TRACE_TRUNCATED : KYMO_TRACE_WHOLE);
        close(file.fd);
    }
}

TEST(test_it_may_be_closed_early_and_is_never_far_ahead)
{
    struct file file = write_file(200000, 0);
    for (size_t groups = 0; groups < 12; groups++) {
        struct kymo_feed feed;
        assert_ok(kymo_feed_open(&feed, file.path));
        uint64_t serial = 0;
        for (size_t i = 0; i < groups; i++)
            check_group(kymo_feed_next(&feed), &serial);
        assert_ok(kymo_feed_close(&feed));
        assert_true(feed.file.position < file.size / 2);
    }
    close(file.fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_packets_come_back_whole_and_in_order),
        cmocka_unit_test(test_it_may_be_closed_early_and_is_never_far_ahead),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
