#include "unit.h"

#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "shm/protocol.h"

enum {
    PAGE = 32768,
    PAGES = 4,
    SIZE = PAGES * PAGE,
    WRITERS = 3,
    CHUNKS_EACH = 3000,
};

static int fd;
static struct kymo_pages pages;

static int map_pages(KYMO_UNUSED void **state)
{
    fd = kymo_pages_create_file("test", SIZE);
    void *start = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return start == MAP_FAILED || !kymo_pages_init(&pages, start, SIZE, PAGE);
}

static int unmap_pages(KYMO_UNUSED void **state)
{
    return munmap(pages.start, SIZE) || close(fd);
}

static struct kymo_chunk begin_write(enum kymo_layout layout)
{
    struct kymo_chunk chunk = { 0 };
    assert_int_equal(kymo_chunk_begin_write(&pages, 0, layout, &chunk), KYMO_MOVE_DONE);
    return chunk;
}

TEST(bad_geometry_and_unsealed_files_are_refused)
{
    static const size_t rows[][2] = { { SIZE, 0 },    { 0, PAGE },     { SIZE, 2048 },
                                      { SIZE, SIZE }, { 12288, 8192 }, { 12000, 6000 } };
    struct kymo_pages other;
    for (size_t i = 0; i < KYMO_COUNT(rows); i++)
        assert_false(kymo_pages_init(&other, pages.start, rows[i][0], rows[i][1]));
    assert_false(kymo_pages_init(&other, pages.start + 8, PAGE, PAGE));

    assert_int_equal(kymo_pages_file_size(fd), SIZE);
    assert_int_equal(ftruncate(fd, PAGE), -1);
    int unsealed = memfd_create("test", MFD_ALLOW_SEALING);
    assert_int_equal(ftruncate(unsealed, SIZE), 0);
    assert_int_equal(kymo_pages_file_size(unsealed), 0);
    close(unsealed);
}

TEST(each_layout_is_perfettos_and_makes_the_round)
{
    static const uint32_t counts[] = { 1, 2, 4, 7, 14 }, sizes[] = { 4088, 2044, 1020, 584, 292 };
    assert_true(kymo_pages_init(&pages, pages.start, SIZE, 4096));
    for (uint32_t row = 0; row < KYMO_COUNT(counts); row++) {
        struct kymo_chunk chunks[14], spare;
        for (uint32_t i = 0; i < counts[row]; i++) {
            chunks[i] = begin_write(row + 1);
            assert_int_equal(chunks[i].size, sizes[row]);
            assert_int_equal(chunks[i].bytes - pages.start, 8 + i * sizes[row]);
            chunks[i].bytes[0] = 1;
        }
        uint32_t all = (1U << 2 * counts[row]) - 1;
        assert_int_equal(kymo_page_word(&pages, 0), (row + 1) << 28 | (0x5555555 & all));
        assert_int_equal(kymo_chunk_begin_write(&pages, 0, row + 1, &spare), KYMO_MOVE_ILLEGAL);
        for (uint32_t i = 0; i < counts[row]; i++)
            assert_int_equal(kymo_chunk_end_write(&pages, &chunks[i]),
                             i + 1 < counts[row] ? KYMO_MOVE_DONE : KYMO_MOVE_PAGE_DONE);
        assert_int_equal(kymo_page_word(&pages, 0), (row + 1) << 28 | all);
        for (uint32_t i = 0; i < counts[row]; i++) {
            assert_true(kymo_moved(kymo_chunk_begin_read(&pages, &chunks[i])));
            assert_true(kymo_moved(kymo_chunk_end_read(&pages, &chunks[i])));
            assert_int_equal(chunks[i].bytes[0], 0);
        }
        assert_int_equal(kymo_page_word(&pages, 0), 0);
    }
}

TEST(illegal_moves_fail_and_change_nothing)
{
    struct kymo_chunk chunk = begin_write(KYMO_LAYOUT_2), spare;
    uint32_t word = kymo_page_word(&pages, 0), seen;
    assert_int_equal(kymo_chunk_begin_write(&pages, 0, KYMO_LAYOUT_4, &spare), KYMO_MOVE_ILLEGAL);
    assert_int_equal(kymo_chunk_begin_read(&pages, &chunk), KYMO_MOVE_ILLEGAL);
    assert_int_equal(kymo_chunk_end_read(&pages, &chunk), KYMO_MOVE_ILLEGAL);
    assert_int_equal(kymo_page_begin_read(&pages, 0, &seen), KYMO_MOVE_ILLEGAL);
    assert_int_equal(kymo_page_end_read(&pages, 0), KYMO_MOVE_ILLEGAL);
    assert_int_equal(kymo_page_begin_discard(&pages, 0), KYMO_MOVE_ILLEGAL);
    assert_int_equal(kymo_page_word(&pages, 0), word);

    memset(pages.start, 0x75, 4); /* a layout that does not exist */
    assert_int_equal(kymo_chunk_end_write(&pages, &chunk), KYMO_MOVE_ILLEGAL);
    assert_int_equal(kymo_chunk_begin_write(&pages, 0, 7, &spare), KYMO_MOVE_ILLEGAL);
}

TEST(a_page_is_read_and_freed_in_one_move_each)
{
    struct kymo_chunk chunk = begin_write(KYMO_LAYOUT_4), spare;
    kymo_chunk_end_write(&pages, &chunk);
    uint32_t word;
    assert_int_equal(kymo_page_begin_read(&pages, 0, &word), KYMO_MOVE_PAGE_DONE);
    assert_int_equal(kymo_word_state(word, 0), KYMO_CHUNK_COMPLETE);
    assert_int_equal(kymo_word_state(word, 1), KYMO_CHUNK_FREE);
    assert_int_equal(kymo_chunk_begin_write(&pages, 0, KYMO_LAYOUT_4, &spare), KYMO_MOVE_ILLEGAL);
    assert_int_equal(kymo_page_end_read(&pages, 0), KYMO_MOVE_PAGE_DONE);
    assert_int_equal(kymo_page_word(&pages, 0), 0);
}

TEST(a_discarded_page_goes_back_to_the_kernel)
{
    struct stat status;
    memset(pages.start + 8, 1, PAGE - 8);
    assert_int_equal(fstat(fd, &status), 0);
    assert_true(status.st_blocks * 512 >= PAGE);
    blkcnt_t before = status.st_blocks;
    assert_int_equal(kymo_page_begin_discard(&pages, 0), KYMO_MOVE_PAGE_DONE);
    assert_int_equal(kymo_page_end_discard(&pages, 0), KYMO_MOVE_PAGE_DONE);
    assert_int_equal(fstat(fd, &status), 0);
    assert_int_equal((before - status.st_blocks) * 512, PAGE - KYMO_MIN(getpagesize(), PAGE));
    begin_write(KYMO_LAYOUT_1);
}

static void *write_chunks(void *seed)
{
    for (uint32_t value = 1; value <= CHUNKS_EACH;) {
        struct kymo_chunk chunk;
        if (!kymo_moved(kymo_chunk_begin_write(&pages, (uint32_t)random_below(seed, PAGES),
                                               1 + random_below(seed, 5), &chunk))) {
            sched_yield();
            continue;
        }
        memcpy(chunk.bytes, &value, sizeof(value));
        while (kymo_chunk_end_write(&pages, &chunk) == KYMO_MOVE_CONTENDED) {
        }
        value++;
    }
    return NULL;
}

TEST(every_chunk_of_racing_writers_is_read_once)
{
    pthread_t threads[WRITERS];
    uint64_t seeds[WRITERS] = { 1, 2, 3 }, sum = 0;
    for (size_t i = 0; i < WRITERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, write_chunks, &seeds[i]), 0);
    for (uint32_t turn = 0, read = 0; read < WRITERS * CHUNKS_EACH; turn++) {
        uint32_t page = turn % PAGES, word = kymo_page_word(&pages, page), value;
        for (uint32_t index = 0; index < kymo_word_chunks(word); index++) {
            struct kymo_chunk chunk = kymo_page_chunk(&pages, page, word, index);
            if (!kymo_moved(kymo_chunk_begin_read(&pages, &chunk)))
                continue;
            memcpy(&value, chunk.bytes, sizeof(value));
            sum += value;
            read++;
            assert_true(kymo_moved(kymo_chunk_end_read(&pages, &chunk)));
        }
        if (!page)
            sched_yield();
    }
    for (size_t i = 0; i < WRITERS; i++)
        pthread_join(threads[i], NULL);
    assert_int_equal(sum, (uint64_t)WRITERS * CHUNKS_EACH * (CHUNKS_EACH + 1) / 2);
}

TEST(lists_select_categories)
{
    static const struct {
        char list[KYMO_CATEGORIES_SIZE];
        const char *category;
        bool selected;
    } rows[] = {
        { "", "db", true },       { "db", "db", true },     { "db", "dbx", false },
        { "dbx", "db", false },   { "d*", "db", true },     { "-db", "net", true },
        { "-db", "db", false },   { "*,-db", "db", false }, { "-*,db", "db", true },
        { "db,net", "db", true }, { ",,-", "db", true },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++)
        if (kymo_categories_select(rows[i].list, rows[i].category) != rows[i].selected)
            fail_msg("%s in \"%s\"", rows[i].category, rows[i].list);
}

#define WITH_PAGES(test) cmocka_unit_test_setup_teardown(test, map_pages, unmap_pages)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_PAGES(bad_geometry_and_unsealed_files_are_refused),
        WITH_PAGES(each_layout_is_perfettos_and_makes_the_round),
        WITH_PAGES(illegal_moves_fail_and_change_nothing),
        WITH_PAGES(a_page_is_read_and_freed_in_one_move_each),
        WITH_PAGES(a_discarded_page_goes_back_to_the_kernel),
        WITH_PAGES(every_chunk_of_racing_writers_is_read_once),
        cmocka_unit_test(lists_select_categories),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
