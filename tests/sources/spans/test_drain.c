#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/file.h"
#include "sources/spans/producer.h"
#include "unit.h"

enum {
    RECORDING = 2,
    WORDS = 3000,
};

/* The program's own mapping. */
static struct kymo_control *control;
static struct kymo_pages pages;

static void write_chunk(uint32_t sequence)
{
    struct kymo_chunk chunk;
    assert_true(kymo_moved(kymo_chunk_begin_write(&pages, sequence, KYMO_LAYOUT_1, &chunk)));
    memset(chunk.bytes, 1, sizeof(struct kymo_chunk_header) + WORDS * sizeof(uint64_t));
    *kymo_chunk_header(&chunk) = (struct kymo_chunk_header){ .recording = RECORDING,
                                                             .sequence = sequence,
                                                             .committed = WORDS };
    assert_true(kymo_moved(kymo_chunk_end_write(&pages, &chunk)));
    control->pages_touched = sequence + 1;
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

static struct kymo_producer *set_up(struct kymo_span_drain *drain)
{
    KYMO_AUTO_CLOSE int fd = kymo_pages_create_file("test", KYMO_SHM_SIZE);
    uint8_t *memory = mmap(NULL, KYMO_SHM_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    assert_true(kymo_pages_init(&pages, memory + KYMO_PAGES_OFFSET,
                                KYMO_SHM_SIZE - KYMO_PAGES_OFFSET, KYMO_SHM_PAGE_SIZE));
    control = (void *)memory;
    *control = (struct kymo_control){ .recording = RECORDING, .version = KYMO_PROTOCOL_VERSION };

    struct stat status;
    assert_int_equal(fstat(fd, &status), 0);
    struct kymo_terms terms = { .memfd_device = status.st_dev };
    struct kymo_producer *producer;
    assert_int_equal(kymo_producer_open(fd, &terms, &producer), KYMO_ATTACH_DONE);
    assert_int_equal(kymo_producer_attach(producer, &terms), KYMO_ATTACH_DONE);
    *drain = (struct kymo_span_drain){ .tick_source = KYMO_TICKS_BOOTTIME };
    kymo_timeline_add(&drain->timeline, (struct kymo_clock_pair){ 1, 1, 0 });
    return producer;
}

static void tear_down(struct kymo_producer *producer, struct kymo_span_drain *drain)
{
    kymo_producer_destroy(producer);
    free(drain->pieces.items);
    munmap(control, KYMO_SHM_SIZE);
}

static long allocated_bytes(const struct kymo_producer *producer)
{
    struct stat status;
    assert_int_equal(fstat(producer->fd, &status), 0);
    return status.st_blocks * 512;
}

static void test_chunks_wait_while_the_recorder_has_no_memory(KYMO_UNUSED void **state)
{
    struct kymo_span_drain drain;
    struct kymo_producer *producer = set_up(&drain);

    write_chunk(0);
    assert_int_equal(drain_words(producer, &drain), WORDS);
    write_chunk(1);
    write_chunk(2);
    /* A sanitizer's allocator dies rather than fail. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    assert_int_equal(drain_without_memory(producer, &drain), 0);
#else
    (void)drain_without_memory;
#endif
    assert_int_equal(drain_words(producer, &drain), 2 * WORDS);
    assert_false(producer->is_damaged);
    tear_down(producer, &drain);
}

static void test_old_records_are_not_taken_for_a_header(KYMO_UNUSED void **state)
{
    struct kymo_span_drain drain;
    struct kymo_producer *producer = set_up(&drain);
    memset(pages.start + 64, 1, KYMO_SHM_PAGE_SIZE - 64);
    write_chunk(0);
    assert_int_equal(drain_words(producer, &drain), WORDS);

    /* Each writer stops just after it has taken its chunk. */
    struct kymo_chunk chunk;
    for (int i = 0; i < 14; i++)
        assert_true(kymo_moved(kymo_chunk_begin_write(&pages, 0, KYMO_LAYOUT_14, &chunk)));
    assert_int_equal(drain_words(producer, &drain), 0);
    assert_int_equal(producer->pages_in_use, 1);
    assert_false(producer->is_damaged);
    tear_down(producer, &drain);
}

static void test_pages_that_the_program_left_alone_stay_unallocated(KYMO_UNUSED void **state)
{
    struct kymo_span_drain drain;
    struct kymo_producer *producer = set_up(&drain);
    write_chunk(0);
    struct kymo_chunk chunk;
    for (int i = 0; i < 14; i++)
        assert_true(kymo_moved(kymo_chunk_begin_write(&pages, 1, KYMO_LAYOUT_14, &chunk)));
    control->pages_touched = 50;

    long before = allocated_bytes(producer);
    assert_int_equal(drain_words(producer, &drain), WORDS);
    assert_int_equal(allocated_bytes(producer), before);
    assert_false(producer->is_damaged);

    control->pages_touched = KYMO_SHM_PAGES;
    drain_words(producer, &drain);
    assert_int_equal(allocated_bytes(producer), before);
    assert_true(producer->is_damaged);
    tear_down(producer, &drain);
}

static void test_records_in_a_hole_cut_the_program_off(void **state)
{
    if (getpagesize() >= KYMO_SHM_PAGE_SIZE / 2)
        skip();
    /* Neither this nor a limit on memory may keep the recorder from its repair. */
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    struct kymo_span_drain drain;
    struct kymo_producer *producer = set_up(&drain);
    write_chunk(0);
    assert_int_equal(madvise(pages.start + getpagesize(), getpagesize(), MADV_REMOVE), 0);

    long before = allocated_bytes(producer);
    int resource = *(int *)*state;
    struct rlimit limit;
    getrlimit(resource, &limit);
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
    /* Room for what is in use, but not for another mapping. */
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    assert_ok(kymo_file_read(AT_FDCWD, "/proc/self/status", KYMO_MIB, &text));
    const char *line = strstr(kymo_buffer_text(&text), resource == RLIMIT_AS ? "VmSize" : "VmData");
    rlim_t bytes = strtoul(strchr(line, ':') + 1, NULL, 10) * KYMO_KIB + KYMO_SHM_SIZE / 2;
    setrlimit(resource, &(struct rlimit){ bytes, limit.rlim_max });
#endif
    drain_words(producer, &drain);
    setrlimit(resource, &limit);
    assert_int_equal(allocated_bytes(producer), before);
    assert_true(producer->is_damaged);
    tear_down(producer, &drain);
}

static void test_a_sweep_leaves_the_program_room(KYMO_UNUSED void **state)
{
    struct kymo_span_drain drain;
    struct kymo_producer *producer = set_up(&drain);
    memset(pages.start, 0, (size_t)KYMO_SHM_BACKLOG_PAGES * KYMO_SHM_PAGE_SIZE);
    memset(producer->page_age, 1, KYMO_SHM_BACKLOG_PAGES);
    uint64_t now_ns = 0;
    while (producer->page_age[0])
        kymo_producer_sweep(producer, now_ns += KYMO_SECOND);
    assert_null(
        memchr(producer->page_age + KYMO_SHM_BACKLOG_PAGES / 4, 0, KYMO_SHM_BACKLOG_PAGES / 4 * 3));
    for (int i = 0; i < 3; i++)
        kymo_producer_sweep(producer, now_ns += KYMO_SECOND);
    assert_int_equal(producer->page_age[KYMO_SHM_BACKLOG_PAGES - 1], 0);
    while (producer->memory.guard->references > 1)
        usleep(1000);
    for (uint32_t page = 0; page < KYMO_SHM_BACKLOG_PAGES; page++)
        assert_int_equal(kymo_page_word(&pages, page), 0);
    tear_down(producer, &drain);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_chunks_wait_while_the_recorder_has_no_memory),
        cmocka_unit_test(test_old_records_are_not_taken_for_a_header),
        cmocka_unit_test(test_pages_that_the_program_left_alone_stay_unallocated),
        cmocka_unit_test(test_a_sweep_leaves_the_program_room),
        cmocka_unit_test_prestate(test_records_in_a_hole_cut_the_program_off,
                                  &(int){ RLIMIT_DATA }),
        cmocka_unit_test_prestate(test_records_in_a_hole_cut_the_program_off, &(int){ RLIMIT_AS }),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
