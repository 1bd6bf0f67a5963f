#include "base/buffer.h"
#include "base/units.h"
#include "sources/ftrace/dispatch.h"
#include "sources/ftrace/tracefs.h"
#include "unit.h"

#define START_NS UINT64_C(5000000000)

/* A page being made, and what should be read from it. */
struct maker {
    struct kymo_page_layout layout;
    struct kymo_buffer entries;
    uint64_t time_ns;
    KYMO_ARRAY(struct kymo_record) expected;
};

static void put_word(struct maker *maker, uint32_t word)
{
    kymo_buffer_append(&maker->entries, &word, 4);
}

static void put_head(struct maker *maker, uint32_t type, uint64_t delta_ns)
{
    put_word(maker, (uint32_t)delta_ns << 5 | type);
}

/* Every word of the record holds `id`. */
static void put_record(struct maker *maker, uint32_t delta_ns, uint32_t size, uint32_t id)
{
    put_head(maker, size <= 112 ? size / 4 : 0, delta_ns);
    if (size > 112)
        put_word(maker, size + 4);
    for (uint32_t i = 0; i < size / 4; i++)
        put_word(maker, id);
    maker->time_ns += delta_ns;
    assert_true(
        KYMO_ARRAY_PUSH(&maker->expected, (struct kymo_record){ maker->time_ns, NULL, size, id }));
}

static void put_wide_time(struct maker *maker, uint32_t type, uint64_t ns)
{
    put_head(maker, type, ns);
    put_word(maker, (uint32_t)(ns >> 27));
    maker->time_ns = type == KYMO_ENTRY_TIME_STAMP ? ns : maker->time_ns + ns;
}

static void put_discarded(struct maker *maker, uint32_t delta_ns, uint32_t words)
{
    put_head(maker, KYMO_ENTRY_PADDING, delta_ns);
    for (uint32_t i = 0; i < words; i++)
        put_word(maker, 4 * words);
    maker->time_ns += delta_ns;
}

static uint8_t *finish_page(const struct maker *maker, uint64_t flags)
{
    uint8_t *page = calloc(1, maker->layout.size);
    uint64_t start_ns = START_NS, commit = maker->entries.size | flags;
    assert_non_null(page);
    memcpy(page, &start_ns, 8);
    memcpy(page + 8, &commit, maker->layout.commit_size);
    memcpy(page + maker->layout.data_offset, maker->entries.data, maker->entries.size);
    return page;
}

static void maker_deinit(struct maker *maker)
{
    kymo_buffer_deinit(&maker->entries);
    free(maker->expected.items);
}

static struct kymo_page_layout layout_of(unsigned commit_size, unsigned size)
{
    char text[256];
    snprintf(text, sizeof(text),
             "\tfield: u64 timestamp;\toffset:0;\tsize:8;\tsigned:0;\n"
             "\tfield: local_t commit;\toffset:8;\tsize:%u;\tsigned:1;\n"
             "\tfield: char data;\toffset:%u;\tsize:%u;\tsigned:0;\n",
             commit_size, 8 + commit_size, size - 8 - commit_size);
    struct kymo_page_layout layout;
    assert_ok(kymo_page_layout_parse(text, &layout));
    assert_int_equal(layout.size, size);
    return layout;
}

static void fill_at_random(struct maker *maker, uint64_t *seed)
{
    while (maker->entries.size + 600 < maker->layout.size) {
        uint32_t delta_ns = 1 + (uint32_t)random_below(seed, (1 << 27) - 1);
        uint64_t choice = random_below(seed, 8);
        if (choice == 0)
            put_wide_time(maker, KYMO_ENTRY_TIME_EXTEND, random_below(seed, UINT64_C(1) << 40));
        else if (choice == 1)
            put_wide_time(maker, KYMO_ENTRY_TIME_STAMP, maker->time_ns + delta_ns);
        else if (choice == 2)
            put_discarded(maker, delta_ns, 1 + (uint32_t)random_below(seed, 40));
        else
            put_record(maker, delta_ns,
                       4 + 4 * (uint32_t)random_below(seed, choice == 3 ? 120 : 28),
                       (uint32_t)random_below(seed, 60000));
    }
    put_head(maker, KYMO_ENTRY_PADDING, 0);
    put_word(maker, UINT32_MAX);
}

TEST(every_kind_of_entry_is_read_in_every_layout)
{
    static const unsigned sizes[] = { 4096, 16384, 65536 };
    /* None; loss; and loss with a stored count, sign-extended as the kernel leaves it. */
    static const uint64_t flags[] = { 0, UINT64_C(1) << 31, ~UINT64_C(0) << 30 };
    for (uint64_t round = 0, seed = 7; round < 180; round++) {
        struct maker maker = { .layout = layout_of(round % 2 ? 4 : 8, sizes[round % 3]),
                               .time_ns = START_NS };
        fill_at_random(&maker, &seed);
        uint8_t *bytes = finish_page(&maker, flags[round / 6 % 3]);
        struct kymo_page page = kymo_page_open(&maker.layout, bytes);
        assert_int_equal(page.after_gap, round / 6 % 3 != 0);
        struct kymo_record record = { 0 };
        KYMO_ARRAY_FOREACH(expected, &maker.expected) {
            assert_true(kymo_page_next(&page, &record));
            assert_int_equal(record.time_ns, expected->time_ns);
            assert_int_equal(record.size, expected->size);
            assert_int_equal(kymo_record_id(&record), expected->cpu);
        }
        assert_false(kymo_page_next(&page, &record));
        assert_false(page.entries.failed);
        free(bytes);
        maker_deinit(&maker);
    }
}

struct tally {
    uint64_t records, gaps, lost, sum;
};

static void count_record(void *context, const struct kymo_record *record)
{
    struct tally *tally = context;
    assert_true(record->size >= 8);
    tally->records++;
    tally->sum += record->data[record->size - 1];
}

static void count_loss(void *context, KYMO_UNUSED unsigned cpu, KYMO_UNUSED uint64_t time_ns,
                       uint64_t events)
{
    struct tally *tally = context;
    tally->gaps++;
    tally->lost += events;
}

static struct tally dispatch_page(struct kymo_page_layout layout, const uint8_t *bytes,
                                  struct kymo_page_label label)
{
    struct tally tally = { 0 };
    struct kymo_dispatch dispatch = { .layout = layout, .lose = count_loss, .context = &tally };
    const struct kymo_format format = { .id = 9, .min_size = 8 };
    assert_ok(kymo_dispatch_add(&dispatch, &format, count_record, &tally));
    kymo_dispatch_page(&dispatch, bytes, &label);
    kymo_dispatch_deinit(&dispatch);
    return tally;
}

TEST(damage_is_counted_and_skipped)
{
    static const struct {
        const char *name;
        uint32_t words[2];
        uint64_t commit, records, lost;
    } rows[] = {
        { "none: an event of another kind", { 1, 77 }, 0, 2, 0 },
        { "a record shorter than its format", { 1, 9 }, 0, 2, 1 },
        { "a record past the commit", { 28, 9 }, 0, 1, 1 },
        { "a long record of no length", { 0, 0 }, 0, 1, 1 },
        { "a long record past the page", { 0, 1 << 20 }, 0, 1, 1 },
        { "padding past the page", { 1 << 5 | 29, 1 << 20 }, 0, 1, 1 },
        { "a commit past the page", { 1, 77 }, 1 << 16, 0, 1 },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        struct maker maker = { .layout = layout_of(8, 4096) };
        put_record(&maker, 1, 8, 9);
        put_word(&maker, rows[i].words[0]);
        put_word(&maker, rows[i].words[1]);
        put_record(&maker, 1, 8, 9);
        uint8_t *bytes = finish_page(&maker, rows[i].commit);
        struct tally tally = dispatch_page(maker.layout, bytes, (struct kymo_page_label){ 0 });
        struct tally after_gap =
            dispatch_page(maker.layout, bytes, (struct kymo_page_label){ 0, true, 40 });
        free(bytes);
        maker_deinit(&maker);
        if (tally.records != rows[i].records || tally.lost != rows[i].lost ||
            after_gap.lost != tally.lost + 40)
            fail_msg("%s: %" PRIu64 " records, %" PRIu64 " lost", rows[i].name, tally.records,
                     tally.lost);
    }
}

TEST(random_damage_never_yields_a_record_outside_the_page)
{
    for (uint64_t round = 0, seed = 3; round < 2000; round++) {
        struct maker maker = { .layout = layout_of(8, 4096), .time_ns = START_NS };
        fill_at_random(&maker, &seed);
        uint8_t *bytes = finish_page(&maker, 0);
        for (int i = 0; i < 30; i++)
            bytes[random_below(&seed, 4096)] = (uint8_t)random_below(&seed, 256);
        struct kymo_page page = kymo_page_open(&maker.layout, bytes);
        for (struct kymo_record record; kymo_page_next(&page, &record);)
            assert_true(record.size >= 4 && record.data >= bytes + 16 &&
                        record.data + record.size <= bytes + 4096);
        free(bytes);
        maker_deinit(&maker);
    }
}

TEST(an_unknown_page_header_is_refused)
{
    struct kymo_page_layout layout;
    assert_error(kymo_page_layout_parse("", &layout), "unknown form");
}

TEST(buffers_come_from_a_total_budget)
{
    static const size_t rows[][2] = {
        { 1, 4096 }, { 2, 4096 }, { 16, 4096 }, { 64, 1024 }, { 256, 256 }, { 4096, 128 },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++)
        assert_int_equal(kymo_instance_cpu_bytes(64 * KYMO_MIB, 4 * KYMO_MIB, rows[i][0]),
                         rows[i][1] * KYMO_KIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kind_of_entry_is_read_in_every_layout),
        cmocka_unit_test(damage_is_counted_and_skipped),
        cmocka_unit_test(random_damage_never_yields_a_record_outside_the_page),
        cmocka_unit_test(an_unknown_page_header_is_refused),
        cmocka_unit_test(buffers_come_from_a_total_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
