#include <sys/mman.h>
#include <sys/resource.h>

#include "sources/spans/producer.h"
#include "unit.h"

enum {
    RECORDING = 2,
    WORDS = 3000,
};

static void write_chunk(struct kymo_producer *producer, uint32_t sequence)
{
    struct kymo_chunk chunk;
    assert_true(
        kymo_moved(kymo_chunk_begin_write(&producer->pages, sequence, KYMO_LAYOUT_1, &chunk)));
    *kymo_chunk_header(&chunk) = (struct kymo_chunk_header){ .recording = RECORDING,
                                                             .sequence = sequence,
                                                             .committed = WORDS };
    assert_true(kymo_moved(kymo_chunk_end_write(&producer->pages, &chunk)));
    producer->control->pages_touched = sequence + 1;
}

/* Returns the words that were drained. */
static size_t drain_words(struct kymo_producer *producer, struct kymo_span_drain *drain)
{
    drain->blocks = NULL;
    drain->last_block = &drain->blocks;
    kymo_producer_drain(producer, drain, true, false);
    if (!drain->blocks)
        return 0;
    size_t words = drain->blocks->runs[0].words;
    kymo_block_unref(&drain->blocks->block);
    return words;
}

static size_t drain_without_memory(struct kymo_producer *producer, struct kymo_span_drain *drain)
{
    struct rlimit before;
    getrlimit(RLIMIT_AS, &before);
    setrlimit(RLIMIT_AS, &(struct rlimit){ 0, before.rlim_max });
    void **held = NULL;
    /* qemu-user ignores the limit, and there this must not take the machine's memory. */
    size_t left = (64 << 20) / WORDS;
    for (void **more; left-- && (more = malloc(WORDS)); held = more)
        *more = held;
    size_t words = drain_words(producer, drain);
    setrlimit(RLIMIT_AS, &before);
    for (void **next; held; held = next) {
        next = *held;
        free(held);
    }
    return words;
}

static void set_up(struct kymo_producer *producer, struct kymo_span_drain *drain)
{
    uint8_t *memory =
        mmap(NULL, KYMO_SHM_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *producer = (struct kymo_producer){ .recording = RECORDING,
                                        .is_ours_from_birth = true,
                                        .control = (void *)memory };
    assert_true(kymo_pages_init(&producer->pages, memory + KYMO_PAGES_OFFSET,
                                KYMO_SHM_SIZE - KYMO_PAGES_OFFSET, KYMO_SHM_PAGE_SIZE));
    *drain = (struct kymo_span_drain){ .tick_source = KYMO_TICKS_BOOTTIME };
    kymo_timeline_add(&drain->timeline, (struct kymo_clock_pair){ 1, 1, 0 });
}

static void tear_down(struct kymo_producer *producer, struct kymo_span_drain *drain)
{
    kymo_map_deinit(&producer->writers);
    free(drain->pieces.items);
    munmap(producer->control, KYMO_SHM_SIZE);
}

static void test_chunks_wait_while_the_recorder_has_no_memory(KYMO_UNUSED void **state)
{
    struct kymo_producer producer;
    struct kymo_span_drain drain;
    set_up(&producer, &drain);

    write_chunk(&producer, 0);
    assert_int_equal(drain_words(&producer, &drain), WORDS);
    write_chunk(&producer, 1);
    write_chunk(&producer, 2);
    /* A sanitizer's allocator dies rather than fail. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    assert_int_equal(drain_without_memory(&producer, &drain), 0);
#else
    (void)drain_without_memory;
#endif
    assert_int_equal(drain_words(&producer, &drain), 2 * WORDS);
    assert_false(producer.is_damaged);
    tear_down(&producer, &drain);
}

static void test_old_records_are_not_taken_for_a_header(KYMO_UNUSED void **state)
{
    struct kymo_producer producer;
    struct kymo_span_drain drain;
    set_up(&producer, &drain);
    memset(producer.pages.start + 64, 1, KYMO_SHM_PAGE_SIZE - 64);
    write_chunk(&producer, 0);
    assert_int_equal(drain_words(&producer, &drain), WORDS);

    /* Each writer stops just after it has taken its chunk. */
    struct kymo_chunk chunk;
    for (int i = 0; i < 14; i++)
        assert_true(kymo_moved(kymo_chunk_begin_write(&producer.pages, 0, KYMO_LAYOUT_14, &chunk)));
    assert_int_equal(drain_words(&producer, &drain), 0);
    assert_int_equal(producer.pages_in_use, 1);
    assert_false(producer.is_damaged);
    tear_down(&producer, &drain);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_chunks_wait_while_the_recorder_has_no_memory),
        cmocka_unit_test(test_old_records_are_not_taken_for_a_header),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
