#include "unit.h"

#include "base/cursor.h"
#include "sources/procfs/cgroup_stats.h"
#include "sources/procfs/last_hour.h"

static bool has_record(const struct kymo_samples *samples, const char *name)
{
    return memmem(samples->records.data, samples->records.size, name, strlen(name));
}

TEST(disks_are_counted_once_and_only_if_used)
{
    static const char text[] = "   7       0 loop0 0 0 0 0 0 0 0 0 0 0 0\n"
                               " 259       0 nvme0n1 5 0 10 0 6 0 20 0 0 7 0 0 0 0 0 0 0\n"
                               " 259       1 nvme0n1p1 5 0 10 0 6 0 20 0 0 7 0\n"
                               "   8       0 sda 1 0 100 0 0 0 0 0 0 0 0\n"
                               "   8       1 sda1 1 0 100 0 0 0 0 0 0 0 0\n"
                               "  65     160 sdaa 1 0 1000 0 0 0 0 0 0 0 0\n"
                               " 253       1 dm-1 1 0 10000\n"
                               " 253      10 dm-10 1 0 100000";
    struct kymo_machine_stats stats = { 0 };
    struct kymo_samples samples = { 0 };
    kymo_machine_stats_parse(&stats, KYMO_MACHINE_DISKSTATS, text, &samples);
    assert_int_equal(stats.summary.disk_bytes, 111130 * 512);
    assert_int_equal(samples.events, 5 * 5);
    assert_true(has_record(&samples, "disk.dm-10.read_bytes"));
    assert_false(has_record(&samples, "sda1") || has_record(&samples, "loop0"));

    kymo_machine_stats_parse(&stats, KYMO_MACHINE_DISKSTATS, text, &samples);
    assert_int_equal(samples.events, 5 * 5);
    samples.keyframe = true;
    kymo_machine_stats_parse(&stats, KYMO_MACHINE_DISKSTATS, text, &samples);
    assert_int_equal(samples.events, 2 * 5 * 5);
    kymo_map_deinit(&stats.last);
    kymo_samples_deinit(&samples);
}

TEST(a_key_matches_only_at_the_start_of_a_line)
{
    uint64_t value = 0;
    assert_true(kymo_keyed_number("SwapCached: 1 kB\nCached:   22 kB\n", "Cached:", &value));
    assert_int_equal(value, 22);
    assert_false(kymo_keyed_number("SwapCached: 1 kB\n", "Cached:", &value));
}

TEST(any_text_is_survived)
{
    static const char *const pieces[] = {
        "\n", " ", "cpu", "total=", "sda", "MemFree:", "pgfault ", "7", "99999999999999999999"
    };
    struct kymo_machine_stats stats = { 0 };
    for (uint64_t round = 0, seed = 1; round < 20000; round++) {
        KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
        for (uint64_t count = random_below(&seed, 20); count--;)
            kymo_buffer_printf(&text, "%s", pieces[random_below(&seed, KYMO_COUNT(pieces))]);
        /* With no room to spare, so that a sanitizer sees any read past the end. */
        KYMO_AUTO_FREE char *exact = strdup(kymo_buffer_text(&text));
        struct kymo_samples samples = { 0 };
        kymo_machine_stats_parse(&stats, round % KYMO_MACHINE_FILES, exact, &samples);
        assert_true(samples.events <= 5 * text.size);
        kymo_samples_deinit(&samples);
    }
    kymo_map_deinit(&stats.last);
}

/* Three hours of polls, drawn into a window of 30 s. */
TEST(the_last_hour_is_drawn_inside_the_window)
{
    KYMO_AUTO_FREE struct kymo_last_hour *hour = calloc(1, sizeof(*hour));
    struct kymo_hour_sample sample = { 0 };
    for (uint64_t second = 1; second <= 3 * UINT64_C(3600) + 1; second++) {
        sample.time_ns = second * KYMO_SECOND;
        kymo_last_hour_offer(hour, &sample);
    }
    struct kymo_block *block = kymo_last_hour_block(hour, &sample);
    struct kymo_writer writer;
    assert_ok(kymo_writer_init(&writer, -1, "nowhere", KYMO_COMPRESS_NONE));
    struct kymo_encoding encoding = { &writer, .from_ns = sample.time_ns - 30 * KYMO_SECOND };
    block->type->encode(NULL, block, &encoding);

    uint64_t first_ns = UINT64_MAX, last_ns = 0;
    struct kymo_cursor file = kymo_cursor_over(writer.packets.data, writer.packets.size);
    while (kymo_cursor_varint(&file)) {
        struct kymo_cursor packet = kymo_cursor_slice(&file, kymo_cursor_varint(&file));
        if (kymo_cursor_varint(&packet) != KYMO_PROTO_TAG(PB_PACKET_TIMESTAMP, KYMO_WIRE_VARINT))
            continue;
        uint64_t time_ns = kymo_cursor_varint(&packet);
        first_ns = KYMO_MIN(first_ns, time_ns);
        last_ns = KYMO_MAX(last_ns, time_ns);
    }
    assert_int_equal(first_ns, encoding.from_ns);
    assert_int_equal(last_ns, sample.time_ns);
    assert_non_null(memmem(writer.packets.data, writer.packets.size, "60 min 0 s ago", 14));
    kymo_writer_deinit(&writer);
    kymo_block_unref(block);
}

TEST(cgroups_past_the_limit_are_not_polled)
{
    struct kymo_cgroup_stats stats = { 0 };
    /* The root is one of them. */
    for (int count = 2; count <= 2049; count++) {
        char name[32];
        (void)snprintf(name, sizeof(name), "/kymo-absent-%d", count);
        assert_int_equal(kymo_cgroup_stats_add(&stats, name) != 0, count <= 2048);
    }
    assert_int_not_equal(kymo_cgroup_stats_add(&stats, "/kymo-absent-2048"), 0);
    kymo_cgroup_stats_deinit(&stats);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(disks_are_counted_once_and_only_if_used),
        cmocka_unit_test(a_key_matches_only_at_the_start_of_a_line),
        cmocka_unit_test(any_text_is_survived),
        cmocka_unit_test(the_last_hour_is_drawn_inside_the_window),
        cmocka_unit_test(cgroups_past_the_limit_are_not_polled),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
