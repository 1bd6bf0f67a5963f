#include "import/pt/path.h"
#include "import/pt/recording.h"
#include "unit.h"

#define TRACE_SIZE 20000
#define SYNC_PERIOD 500

static uint8_t trace[TRACE_SIZE], copies[8 * TRACE_SIZE], joined[TRACE_SIZE + 8];

/* Noise with sync points, and with runs of zeros that look like perf's padding. */
static void make_trace(uint64_t *seed)
{
    for (size_t i = 0; i < TRACE_SIZE; i++) {
        uint8_t noise = (uint8_t)(random_below(seed, 2) * (4 + random_below(seed, 100)));
        trace[i] = i % SYNC_PERIOD >= KYMO_PT_PSB_SIZE ? noise : i % 2 ? 0x82 : 2;
    }
}

static struct kymo_cursor padded_copy(size_t *used, size_t from, size_t to)
{
    size_t size = (to - from + 7) / 8 * 8;
    uint8_t *copy = memcpy(memset(copies + *used, 0, size), trace + from, to - from);
    *used += size;
    return kymo_cursor_over(copy, size);
}

static void assert_whole(struct kymo_pt_stream *stream, uint64_t *seed)
{
    assert_int_equal(stream->breaks.count, 0);
    assert_in_range(stream->size, TRACE_SIZE, TRACE_SIZE + 7);
    kymo_pt_stream_read(stream, 0, TRACE_SIZE, joined);
    assert_memory_equal(joined, trace, TRACE_SIZE);
    uint64_t from = random_below(seed, TRACE_SIZE - SYNC_PERIOD);
    assert_int_equal(kymo_pt_stream_find_sync(stream, from, TRACE_SIZE),
                     (from + SYNC_PERIOD - 1) / SYNC_PERIOD * SYNC_PERIOD);
    kymo_pt_stream_deinit(stream);
}

TEST(test_buffers_and_overlapping_snapshots_join_to_the_original)
{
    for (uint64_t round = 1, seed = 1; round <= 100; round++) {
        make_trace(&seed);
        struct kymo_pt_stream buffers = { 0 }, snapshots = { 0 };
        size_t used = 0;
        for (size_t from = 0, to; from < TRACE_SIZE; from = to) {
            to = from + 900 + random_below(&seed, 1000);
            to = KYMO_MIN(to, TRACE_SIZE);
            assert_true(kymo_pt_stream_add(&buffers, padded_copy(&used, from, to), 77 + from));
            size_t oldest = to - KYMO_MIN(to, 3000);
            assert_true(kymo_pt_stream_add_snapshot(&snapshots, padded_copy(&used, oldest, to)));
        }
        assert_whole(&buffers, &seed);
        assert_whole(&snapshots, &seed);
    }
}

TEST(test_lost_bytes_are_breaks)
{
    uint64_t seed = 1;
    size_t used = 0;
    make_trace(&seed);
    struct kymo_pt_stream buffers = { 0 }, snapshots = { 0 };
    kymo_pt_stream_add(&buffers, padded_copy(&used, 0, 1000), 0);
    kymo_pt_stream_add(&buffers, padded_copy(&used, 2000, 3000), 2000);
    kymo_pt_stream_break(&buffers, 2600);
    kymo_pt_stream_break(&buffers, 9000);
    assert_int_equal(buffers.breaks.count, 2);
    assert_memory_equal(buffers.breaks.items, ((uint64_t[]){ 1000, 1600 }), 16);

    kymo_pt_stream_add_snapshot(&snapshots, padded_copy(&used, 100, 1300));
    kymo_pt_stream_add_snapshot(&snapshots, padded_copy(&used, 1200, 2400));
    assert_int_equal(snapshots.breaks.count, 1);
    assert_int_equal(snapshots.breaks.items[0], 800);
    kymo_pt_stream_deinit(&buffers);
    kymo_pt_stream_deinit(&snapshots);
}

TEST(test_a_tsc_gets_its_high_bits_from_the_reference)
{
    const uint64_t wrap = UINT64_C(1) << 56;
    struct kymo_pt_clock clock = { .zero_ns = (uint64_t)-1000, .multiplier = 512, .shift = 10 };
    struct kymo_pt_stream stream = { .tsc_reference = wrap + 10 };
    assert_int_equal(kymo_pt_time_ns(&clock, &stream, wrap - 20), wrap / 2 - 1010);
    assert_int_equal(kymo_pt_time_ns(&clock, &stream, 4), wrap / 2 - 998);
    assert_int_equal(kymo_pt_time_ns(&clock, &(struct kymo_pt_stream){ 0 }, 4000), 1000);
}

TEST(test_time_is_spread_over_instructions_but_not_over_a_pause)
{
    struct kymo_pt_move moves[] = { { .time_ns = 10 }, { .time_ns = 30 }, { .time_ns = 40 },
                                    { .time_ns = 45 }, { .time_ns = 45 }, { .time_ns = 50 },
                                    { .time_ns = 900 } };
    struct kymo_pt_anchor anchors[] = { { 2, 1400, false }, { 4, 9000, true } };
    struct kymo_pt_path path = { .moves = { moves, KYMO_COUNT(moves) }, .anchors = { anchors, 2 } };
    kymo_pt_path_time(&path, 1000, 9100);
    static const uint64_t times[] = { 1100, 1300, 1400, 1405, 9000, 9005, 9100 };
    for (size_t i = 0; i < KYMO_COUNT(times); i++)
        assert_int_equal(moves[i].time_ns, times[i]);
}

static const struct kymo_binary *binary_at(const struct kymo_pt_task *task, uint64_t time_ns,
                                           uint64_t address)
{
    const struct kymo_pt_mapping *mapping =
        kymo_pt_layout_find(kymo_pt_task_layout(task, time_ns), address);
    return mapping && mapping->file ? mapping->file->binary : NULL;
}

TEST(test_layouts_follow_mappings_forks_and_execs)
{
    struct kymo_pt_tasks tasks = { 0 };
    struct kymo_image_cache *cache;
    struct kymo_binary *one, *two;
    assert_ok(kymo_catalog_create_offline(&tasks.catalog));
    assert_ok(kymo_image_cache_create(NULL, &cache));
    assert_ok(kymo_binary_open(cache, "/proc/self/exe", &one));
    assert_ok(kymo_binary_open(cache, "/bin/sh", &two));

    const struct kymo_pt_task *parent = kymo_pt_tasks_see(&tasks, 7, 7, 1);
    kymo_pt_tasks_map(&tasks, 7, 10, &(struct kymo_mapping){ 100, 200, .binary = one });
    kymo_pt_tasks_fork(&tasks, 7, 8, 20);
    const struct kymo_pt_task *child = kymo_pt_tasks_see(&tasks, 8, 8, 20);
    kymo_pt_tasks_map(&tasks, 7, 30, &(struct kymo_mapping){ 150, 250, .binary = two });
    kymo_pt_tasks_map(&tasks, 8, 40, &(struct kymo_mapping){ 300, 400, .binary = two });
    kymo_pt_tasks_map(&tasks, 7, 50, &(struct kymo_mapping){ .start = 100, .end = 120 });
    kymo_pt_tasks_exec(&tasks, 8, 60);

    assert_ptr_equal(binary_at(parent, 5, 160), one);
    assert_ptr_equal(binary_at(parent, 29, 160), one);
    assert_ptr_equal(binary_at(parent, 30, 160), two);
    assert_ptr_equal(binary_at(parent, 49, 110), one);
    assert_null(binary_at(parent, 50, 110));
    assert_ptr_equal(binary_at(parent, 50, 130), one);
    assert_null(binary_at(parent, 45, 300));
    assert_ptr_equal(binary_at(child, 59, 160), one);
    assert_ptr_equal(binary_at(child, 59, 300), two);
    assert_null(binary_at(child, 60, 160));

    struct kymo_catalog *catalog = tasks.catalog;
    kymo_pt_tasks_deinit(&tasks);
    kymo_binary_unref(one);
    kymo_binary_unref(two);
    kymo_image_cache_destroy(cache);
    kymo_catalog_destroy(catalog);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_buffers_and_overlapping_snapshots_join_to_the_original),
        cmocka_unit_test(test_lost_bytes_are_breaks),
        cmocka_unit_test(test_a_tsc_gets_its_high_bits_from_the_reference),
        cmocka_unit_test(test_time_is_spread_over_instructions_but_not_over_a_pause),
        cmocka_unit_test(test_layouts_follow_mappings_forks_and_execs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
