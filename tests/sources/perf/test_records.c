/* The way of a record: out of a ring, through the queue and the parser. */
#include <sys/mman.h>
#include <sys/sysmacros.h>

#include "sources/perf/queue.h"
#include "sources/perf/ring.h"
#include "unit.h"

#define PAIR(low, high) ((uint64_t)(high) << 32 | (low))
#define COMMON (PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_CPU)

struct raw {
    uint64_t words[128];
    size_t size;
};

/* A record whose body is these words. */
#define RECORD(type, misc, ...) \
    make_record(type, misc, (uint64_t[]){ __VA_ARGS__ }, sizeof((uint64_t[]){ __VA_ARGS__ }))

static struct raw make_record(uint32_t type, uint16_t misc, const uint64_t *body, size_t size)
{
    struct raw raw = { .size = sizeof(struct perf_event_header) + size };
    struct perf_event_header header = { type, misc, (uint16_t)raw.size };
    memcpy(raw.words, &header, sizeof(header));
    memcpy(raw.words + 1, body, size);
    return raw;
}

static uint64_t text(const char *up_to_seven)
{
    uint64_t word = 0;
    memcpy(&word, up_to_seven, strlen(up_to_seven) + 1);
    return word;
}

static struct kymo_perf_record parse(const struct perf_event_attr *attr, const struct raw *raw)
{
    struct kymo_perf_record record;
    assert_true(kymo_perf_record_parse(attr, raw->words, raw->size, &record));
    return record;
}

static const struct perf_event_attr everything = {
    .sample_type = COMMON | PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_IP | PERF_SAMPLE_ADDR |
                   PERF_SAMPLE_ID | PERF_SAMPLE_STREAM_ID | PERF_SAMPLE_PERIOD | PERF_SAMPLE_READ |
                   PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_RAW | PERF_SAMPLE_BRANCH_STACK |
                   PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER,
    .read_format = PERF_FORMAT_GROUP | PERF_FORMAT_ID | PERF_FORMAT_TOTAL_TIME_ENABLED,
    .branch_sample_type = PERF_SAMPLE_BRANCH_HW_INDEX,
    .sample_regs_user = 0x180,
    .sample_id_all = true,
};

static struct raw full_sample(void)
{
    return RECORD(PERF_RECORD_SAMPLE, PERF_RECORD_MISC_KERNEL, 9, 0xa1, PAIR(10, 11), 1234, 0xadd,
                  9, 8, 3, 1000,                                               /* to the period */
                  2, 77, 1, 9, 2, 19,                                          /* counts */
                  5, PERF_CONTEXT_KERNEL, 0xa1, 0xa2, PERF_CONTEXT_USER, 0xb1, /* call chain */
                  PAIR(4, 0xfeed),                                             /* raw */
                  1, 0, 1, 2, 3,                                               /* branches */
                  PERF_SAMPLE_REGS_ABI_64, 0x51, 0x52,                         /* registers */
                  32, 0x61, 0x62, 0x63, 0x64, 12);                             /* stack */
}

static void check_full_sample(struct kymo_perf_record record)
{
    assert_true(record.pid == 10 && record.tid == 11 && record.time_ns == 1234 && record.cpu == 3);
    assert_true(record.event_id == 9 && record.sample.ip == 0xa1 && record.sample.period == 1000);
    assert_int_equal(kymo_cursor_u32(&record.sample.raw), 0xfeed);
    assert_int_equal(kymo_cursor_left(&record.sample.registers), 16);
    assert_int_equal(kymo_cursor_u64(&record.sample.registers), 0x51);
    assert_int_equal(kymo_cursor_left(&record.sample.stack), 12);
    assert_int_equal(kymo_cursor_u64(&record.sample.stack), 0x61);
    assert_int_equal(kymo_cursor_u32(&record.sample.stack), 0x62);

    struct kymo_cursor chain = record.sample.callchain;
    struct kymo_cursor kernel = kymo_perf_callchain_part(chain, PERF_CONTEXT_KERNEL);
    struct kymo_cursor user = kymo_perf_callchain_part(chain, PERF_CONTEXT_USER);
    struct kymo_cursor guest = kymo_perf_callchain_part(chain, PERF_CONTEXT_GUEST);
    assert_true(kymo_cursor_left(&kernel) == 16 && kymo_cursor_u64(&kernel) == 0xa1);
    assert_true(kymo_cursor_left(&user) == 8 && kymo_cursor_u64(&user) == 0xb1);
    assert_int_equal(kymo_cursor_left(&guest), 0);
}

TEST(a_sample_has_the_fields_that_its_event_asked_for)
{
    struct raw raw = full_sample();
    check_full_sample(parse(&everything, &raw));
}

TEST(a_kernel_threads_sample_has_no_registers_or_stack)
{
    struct perf_event_attr attr = { .sample_type = PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER,
                                    .sample_regs_user = 0xff };
    struct raw raw = RECORD(PERF_RECORD_SAMPLE, 0, PERF_SAMPLE_REGS_ABI_NONE, 0);
    struct kymo_perf_record record = parse(&attr, &raw);
    assert_int_equal(kymo_cursor_left(&record.sample.registers), 0);
    assert_int_equal(kymo_cursor_left(&record.sample.stack), 0);
}

TEST(other_records_have_their_own_fields_and_a_trailer)
{
    struct perf_event_attr attr = { .sample_type = COMMON | PERF_SAMPLE_IP, .sample_id_all = true };
    struct raw raw = RECORD(PERF_RECORD_MMAP2, 0, PAIR(5, 6), 0x1000, 0x2000, 0x300, PAIR(8, 1), 42,
                            7, PAIR(PROT_READ | PROT_EXEC, 0), text("/bin/x"), PAIR(5, 6), 99, 1);
    struct kymo_perf_record record = parse(&attr, &raw);
    assert_true(record.pid == 5 && record.tid == 6 && record.time_ns == 99 && record.cpu == 1);
    assert_true(record.mmap.start == 0x1000 && record.mmap.size == 0x2000);
    assert_true(record.mmap.offset == 0x300 && record.mmap.device == makedev(8, 1));
    assert_true(record.mmap.inode == 42 && record.mmap.inode_generation == 7);
    assert_true(record.mmap.executable);
    assert_string_equal(record.mmap.path, "/bin/x");

    /* The trailer names the parent, which wrote the record. */
    raw = RECORD(PERF_RECORD_FORK, 0, PAIR(20, 5), PAIR(21, 6), 98, PAIR(5, 6), 99, 0);
    record = parse(&attr, &raw);
    assert_true(record.pid == 20 && record.tid == 21 && record.time_ns == 99);
    assert_true(record.other.pid == 5 && record.other.tid == 6);

    raw = RECORD(PERF_RECORD_COMM, 0, PAIR(5, 6), text("make"), PAIR(5, 6), 99, 0);
    assert_string_equal(parse(&attr, &raw).comm, "make");
    raw = RECORD(PERF_RECORD_LOST, 0, 3, 17, PAIR(5, 6), 99, 0);
    assert_int_equal(parse(&attr, &raw).lost, 17);
    raw = RECORD(PERF_RECORD_SWITCH, 0, PAIR(5, 6), 99, 1);
    assert_int_equal(parse(&attr, &raw).tid, 6);
}

TEST(a_mapping_may_have_a_build_id_in_place_of_its_inode)
{
    struct perf_event_attr attr = { 0 };
    struct raw raw = RECORD(PERF_RECORD_MMAP2, 1 << 14, PAIR(5, 6), 0x1000, 0x2000, 0,
                            PAIR(4, 0xabcd), 0, 0, PAIR(PROT_READ, 0), text("/x"));
    struct kymo_perf_record record = parse(&attr, &raw);
    assert_int_equal(kymo_cursor_left(&record.mmap.build_id), 4);
    assert_int_equal(kymo_cursor_u32(&record.mmap.build_id), 0xabcd);
    assert_false(record.mmap.inode || record.mmap.executable);

    raw.words[5] = PAIR(21, 0);
    assert_false(kymo_perf_record_parse(&attr, raw.words, raw.size, &record));
}

TEST(malformed_records_are_refused)
{
    const struct {
        const char *name;
        uint64_t fields;
        struct raw raw;
    } rows[] = {
        { "a huge chain", PERF_SAMPLE_CALLCHAIN, RECORD(PERF_RECORD_SAMPLE, 0, 1ULL << 61, 1) },
        { "an overfilled stack", PERF_SAMPLE_STACK_USER, RECORD(PERF_RECORD_SAMPLE, 0, 8, 1, 9) },
        { "a name with no end", 0, RECORD(PERF_RECORD_COMM, 0, 1, UINT64_MAX) },
        { "half a trailer", COMMON, RECORD(PERF_RECORD_SWITCH, 0, 1) },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        struct perf_event_attr attr = { .sample_type = rows[i].fields, .sample_id_all = true };
        struct kymo_perf_record record;
        if (kymo_perf_record_parse(&attr, rows[i].raw.words, rows[i].raw.size, &record))
            fail_msg("%s was accepted", rows[i].name);
    }
}

TEST(a_damaged_sample_never_points_outside_itself)
{
    uint64_t seed = 1, accepted = 0;
    for (int run = 0; run < 20000; run++) {
        struct raw raw = full_sample();
        ((uint8_t *)raw.words)[8 + random_below(&seed, raw.size - 8)] = random_below(&seed, 256);
        uint8_t *copy = memcpy(test_malloc(raw.size), raw.words, raw.size);
        struct kymo_perf_record record;
        if (kymo_perf_record_parse(&everything, copy, raw.size, &record)) {
            accepted++;
            assert_true(record.sample.stack.end <= copy + raw.size);
            assert_true(record.sample.callchain.end <= copy + raw.size);
        }
        test_free(copy);
    }
    assert_in_range(accepted, 1, 19999);
}

static void push(struct kymo_perf_queue *queue, const struct perf_event_attr *attr, struct raw raw)
{
    struct kymo_perf_record record = parse(attr, &raw);
    assert_true(kymo_perf_queue_push(queue, kymo_cursor_over(raw.words, raw.size), &record));
}

TEST(the_queue_keeps_only_the_filled_part_of_a_stack)
{
    struct kymo_perf_queue queue = { 0 };
    struct kymo_perf_record record;
    push(&queue, &everything, full_sample());
    assert_int_equal(queue.bytes.size, full_sample().size - 16);
    kymo_perf_queue_get(&queue, 0, &everything, &record);
    check_full_sample(record);

    struct perf_event_attr attr = { .sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_STACK_USER };
    push(&queue, &attr, RECORD(PERF_RECORD_SAMPLE, 0, 0xa1, 16, 1, 2, 0));
    kymo_perf_queue_get(&queue, 1, &attr, &record);
    assert_true(record.sample.ip == 0xa1 && !kymo_cursor_left(&record.sample.stack));
    kymo_perf_queue_deinit(&queue);
}

TEST(the_queue_merges_rings_by_time_and_keeps_the_order_of_ties)
{
    struct perf_event_attr attr = { .sample_type = COMMON, .sample_id_all = true };
    struct kymo_perf_queue queue = { 0 };
    uint64_t seed = 2;
    for (uint64_t tid = 1; tid <= 1000; tid++)
        push(&queue, &attr,
             RECORD(PERF_RECORD_SWITCH, 0, PAIR(1, tid), random_below(&seed, 99), 0));
    kymo_perf_queue_sort(&queue);
    struct kymo_perf_record before = { 0 }, record;
    for (size_t i = 0; i < 1000; i++, before = record) {
        kymo_perf_queue_get(&queue, i, &attr, &record);
        assert_true(record.time_ns > before.time_ns ||
                    (record.time_ns == before.time_ns && record.tid > before.tid));
    }
    kymo_perf_queue_deinit(&queue);
}

static struct {
    struct perf_event_mmap_page control;
    uint8_t data[256];
} memory;
static struct kymo_perf_scratch scratch;

static void start_ring(struct kymo_perf_ring *ring, uint64_t position)
{
    memory.control = (struct perf_event_mmap_page){ .data_head = position,
                                                    .data_tail = position,
                                                    .data_offset = sizeof(memory.control),
                                                    .data_size = sizeof(memory.data) };
    kymo_perf_ring_init(ring, &memory);
}

static bool write_to_ring(const struct raw *raw)
{
    if (memory.control.data_head - memory.control.data_tail + raw->size > sizeof(memory.data))
        return false;
    for (size_t i = 0; i < raw->size; i++)
        memory.data[memory.control.data_head++ % sizeof(memory.data)] = ((uint8_t *)raw->words)[i];
    return true;
}

static struct raw numbered_record(uint64_t number)
{
    uint64_t body[20];
    for (size_t i = 0; i < KYMO_COUNT(body); i++)
        body[i] = number * 100 + i;
    return make_record(PERF_RECORD_AUX, 0, body, number * 7 % KYMO_COUNT(body) * sizeof(*body));
}

TEST(a_ring_gives_every_record_whole_as_it_wraps)
{
    struct kymo_perf_ring ring;
    start_ring(&ring, UINT64_MAX - 4095);
    uint64_t seed = 3, written = 0, read = 0;
    while (read < 5000) {
        struct raw raw = numbered_record(written);
        if (random_below(&seed, 2)) {
            written += write_to_ring(&raw);
            continue;
        }
        kymo_perf_ring_refresh(&ring);
        struct kymo_cursor bytes = kymo_perf_ring_peek(&ring, &scratch);
        assert_int_equal(bytes.at != NULL, read < written);
        if (bytes.at) {
            raw = numbered_record(read++);
            assert_int_equal(kymo_cursor_left(&bytes), raw.size);
            assert_memory_equal(bytes.at, raw.words, raw.size);
            kymo_perf_ring_pop(&ring, raw.size);
        }
    }
}

TEST(a_record_of_impossible_size_empties_the_ring)
{
    static const uint16_t sizes[] = { 0, 4, 12, 24, 512 };
    for (size_t i = 0; i < KYMO_COUNT(sizes); i++) {
        struct kymo_perf_ring ring;
        start_ring(&ring, 0);
        write_to_ring(&(struct raw){ { (uint64_t)sizes[i] << 48 }, 16 });
        kymo_perf_ring_refresh(&ring);
        assert_true(kymo_perf_ring_peek(&ring, &scratch).failed);
        assert_int_equal(memory.control.data_tail, 16);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sample_has_the_fields_that_its_event_asked_for),
        cmocka_unit_test(a_kernel_threads_sample_has_no_registers_or_stack),
        cmocka_unit_test(other_records_have_their_own_fields_and_a_trailer),
        cmocka_unit_test(a_mapping_may_have_a_build_id_in_place_of_its_inode),
        cmocka_unit_test(malformed_records_are_refused),
        cmocka_unit_test(a_damaged_sample_never_points_outside_itself),
        cmocka_unit_test(the_queue_keeps_only_the_filled_part_of_a_stack),
        cmocka_unit_test(the_queue_merges_rings_by_time_and_keeps_the_order_of_ties),
        cmocka_unit_test(a_ring_gives_every_record_whole_as_it_wraps),
        cmocka_unit_test(a_record_of_impossible_size_empties_the_ring),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
