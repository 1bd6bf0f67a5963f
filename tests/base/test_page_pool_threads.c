#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "base/page_pool.h"
#include "unit.h"

#define PAGE ((size_t)4096)
#define BLOCK (PAGE * KYMO_POOL_BLOCK_PAGES)

static struct kymo_page_pool *pool_of(size_t blocks)
{
    struct kymo_page_pool *pool = NULL;
    assert_ok(kymo_page_pool_create(PAGE, blocks * BLOCK, &pool));
    return pool;
}

/* Writes pages numbered from `*next`. Returns how many were kept. */
static size_t write_pages(struct kymo_page_pool *pool, size_t count, uint32_t *next)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++, ++*next) {
        struct kymo_page_run run = kymo_page_pool_reserve(pool);
        memcpy(run.pages, next, sizeof(*next));
        run.labels[0].stream = *next;
        kept += kymo_page_pool_fill(pool, 1);
    }
    return kept;
}

/* Takes and returns all that is ready, which must be in order from `*next` on. */
static size_t read_pages(struct kymo_page_pool *pool, uint32_t *next)
{
    size_t count = 0;
    struct kymo_page_block *blocks = kymo_page_pool_take(pool);
    for (const struct kymo_page_block *block = blocks; block; block = block->next) {
        for (size_t i = 0; i < block->count; i++, count++) {
            assert_true(block->labels[i].stream >= *next);
            assert_memory_equal(block->pages + i * PAGE, &block->labels[i].stream, sizeof(*next));
            *next = block->labels[i].stream + 1;
        }
    }
    kymo_page_pool_release(pool, blocks);
    return count;
}

TEST(pages_are_bump_allocated_and_an_unfilled_one_is_reused)
{
    struct kymo_page_pool *pool = pool_of(4);
    struct kymo_page_run first = kymo_page_pool_reserve(pool);
    assert_int_equal(first.count, KYMO_POOL_BLOCK_PAGES);
    assert_true(kymo_page_pool_fill(pool, 0));
    assert_false(kymo_page_pool_commit(pool));
    assert_ptr_equal(kymo_page_pool_reserve(pool).pages, first.pages);

    assert_true(kymo_page_pool_fill(pool, 3));
    struct kymo_page_run rest = kymo_page_pool_reserve(pool);
    assert_ptr_equal(rest.pages, first.pages + 3 * PAGE);
    assert_int_equal(rest.count, KYMO_POOL_BLOCK_PAGES - 3);
    kymo_page_pool_destroy(pool);
}

TEST(the_reader_takes_all_that_was_committed_and_no_more)
{
    struct kymo_page_pool *pool = pool_of(8);
    uint32_t written = 0, read = 0;
    write_pages(pool, 100, &written);
    assert_null(kymo_page_pool_take(pool));
    assert_true(kymo_page_pool_commit(pool));
    write_pages(pool, 5, &written);
    assert_true(kymo_page_pool_commit(pool));
    write_pages(pool, 7, &written);
    assert_int_equal(read_pages(pool, &read), 105);
    assert_null(kymo_page_pool_take(pool));
    kymo_page_pool_destroy(pool);
}

TEST(a_steady_flow_allocates_nothing_and_locks_by_the_batch)
{
    struct kymo_page_pool *pool = pool_of(16);
    uint32_t written = 0, read = 0;
    for (size_t batch = 1; batch <= 100; batch++) {
        uint64_t locks = kymo_page_pool_stats(pool).locks;
        write_pages(pool, 4 * KYMO_POOL_BLOCK_PAGES, &written);
        kymo_page_pool_commit(pool);
        assert_true(kymo_page_pool_stats(pool).locks - locks <= 2);
        assert_int_equal(read_pages(pool, &read), 4 * KYMO_POOL_BLOCK_PAGES);
        if (batch % 10 == 0)
            kymo_page_pool_trim(pool);
        assert_int_equal(kymo_page_pool_stats(pool).allocations, 4);
    }
    kymo_page_pool_destroy(pool);
}

TEST(a_burst_grows_it_to_its_limit_and_the_memory_goes_back)
{
    struct kymo_page_pool *pool = pool_of(8);
    uint32_t written = 0, read = 0;
    uint8_t *page = kymo_page_pool_reserve(pool).pages, resident;
    assert_int_equal(write_pages(pool, 8 * KYMO_POOL_BLOCK_PAGES + 9, &written),
                     8 * KYMO_POOL_BLOCK_PAGES);
    assert_int_equal(kymo_page_pool_stats(pool).lost_pages, 9);
    assert_int_equal(kymo_page_pool_stats(pool).bytes, 8 * BLOCK);
    kymo_page_pool_commit(pool);
    assert_int_equal(read_pages(pool, &read), 8 * KYMO_POOL_BLOCK_PAGES);

    kymo_page_pool_trim(pool);
    assert_int_equal(mincore(page, 1, &resident), 0);
    kymo_page_pool_trim(pool);
    assert_int_equal(kymo_page_pool_stats(pool).bytes, 0);
    assert_int_equal(mincore(page, 1, &resident), -1);
    assert_int_equal(write_pages(pool, 1, &written), 1);
    kymo_page_pool_destroy(pool);
}

TEST(blocks_from_the_heap_carry_pages_and_go_back_too)
{
    struct kymo_page_pool *pool = pool_of(8);
    uint32_t written = 0, read = 0;
    assert_int_equal(write_pages(pool, 1, &written), 1);
    kymo_page_pool_use_heap(pool);
    write_pages(pool, 3 * KYMO_POOL_BLOCK_PAGES, &written);
    kymo_page_pool_commit(pool);
    assert_int_equal(read_pages(pool, &read), 3 * KYMO_POOL_BLOCK_PAGES + 1);
    kymo_page_pool_trim(pool);
    kymo_page_pool_trim(pool);
    assert_int_equal(kymo_page_pool_stats(pool).bytes, 0);
    kymo_page_pool_destroy(pool);
}

#define RACED_PAGES 100000

static atomic_bool writer_done;

static void *write_in_batches(void *pool)
{
    uint64_t seed = 1;
    for (uint32_t next = 0; next < RACED_PAGES;) {
        size_t count = random_below(&seed, 200);
        write_pages(pool, KYMO_MIN(count, RACED_PAGES - next), &next);
        kymo_page_pool_commit(pool);
        if (!random_below(&seed, 20))
            kymo_page_pool_trim(pool);
    }
    writer_done = true;
    return NULL;
}

TEST(every_page_is_read_in_order_or_counted_as_lost)
{
    struct kymo_page_pool *pool = pool_of(6);
    pthread_t writer;
    assert_int_equal(pthread_create(&writer, NULL, write_in_batches, pool), 0);
    size_t count = 0;
    uint32_t next = 0;
    while (!writer_done)
        count += read_pages(pool, &next);
    pthread_join(writer, NULL);
    count += read_pages(pool, &next);
    assert_int_equal(count + kymo_page_pool_stats(pool).lost_pages, RACED_PAGES);
    kymo_page_pool_destroy(pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pages_are_bump_allocated_and_an_unfilled_one_is_reused),
        cmocka_unit_test(the_reader_takes_all_that_was_committed_and_no_more),
        cmocka_unit_test(a_steady_flow_allocates_nothing_and_locks_by_the_batch),
        cmocka_unit_test(a_burst_grows_it_to_its_limit_and_the_memory_goes_back),
        cmocka_unit_test(blocks_from_the_heap_carry_pages_and_go_back_too),
        cmocka_unit_test(every_page_is_read_in_order_or_counted_as_lost),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
