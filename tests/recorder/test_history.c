#include "recorder/history.h"
#include "unit.h"

enum {
    BLOCK_BYTES = 10000,
    LIMIT = 100 * BLOCK_BYTES
};

static uint64_t released_events;

static void release(struct kymo_block *block)
{
    released_events += block->events;
}

static void add(struct kymo_history *history, uid_t user, unsigned source, uint64_t stream,
                uint64_t time_ns, size_t bytes)
{
    static const struct kymo_block_type type = { .release = release };
    struct kymo_block *block = kymo_block_create(&type, sizeof(*block));
    assert_non_null(block);
    block->bytes = bytes;
    block->first_ns = block->last_ns = time_ns;
    block->events = 1;
    block->user = user;
    block->source = source;
    block->stream = stream;
    kymo_history_add(history, block, time_ns);
}

static size_t count(const struct kymo_history *history, uid_t user, unsigned source,
                    uint64_t stream)
{
    size_t found = 0;
    const struct kymo_history_entry *entry;
    TAILQ_FOREACH(entry, &history->entries, link)
        found += entry->block->user == user && entry->block->source == source &&
                 entry->block->stream == stream;
    return found;
}

TEST(a_flood_evicts_only_itself)
{
    static const struct {
        const char *name;
        uid_t user;
        unsigned source;
        uint64_t streams;
        size_t bytes;
    } floods[] = {
        { "another stream", 0, 0, 1, BLOCK_BYTES },
        { "another source", 0, 1, 1, BLOCK_BYTES },
        { "another user, with many streams", 7, 0, 100, BLOCK_BYTES },
        { "a fork storm of the same user", 0, 0, 100000, 200 },
    };
    for (size_t i = 0; i < KYMO_COUNT(floods); i++) {
        struct kymo_history history;
        kymo_history_init(&history, LIMIT);
        for (uint64_t time = 1; time <= 20; time++)
            add(&history, 0, 0, 0, time, BLOCK_BYTES);
        for (uint64_t time = 21; time < 20000; time++)
            add(&history, floods[i].user, floods[i].source, 1 + time % floods[i].streams, time,
                floods[i].bytes);
        if (count(&history, 0, 0, 0) != 20 || !history.evicted[floods[i].source].events)
            fail_msg("%s: %zu quiet blocks are left", floods[i].name, count(&history, 0, 0, 0));
        kymo_history_deinit(&history);
    }
}

TEST(eviction_takes_the_oldest_and_says_how_far)
{
    struct kymo_history history;
    kymo_history_init(&history, LIMIT);
    for (uint64_t time = 1; time <= 500; time++)
        add(&history, 0, 3, 0, time, BLOCK_BYTES);
    size_t kept = count(&history, 0, 3, 0);
    assert_in_range(kept, 98, 100);
    assert_int_equal(history.evicted[3].events, 500 - kept);
    assert_int_equal(history.evicted[3].until_ns, 500 - kept);
    assert_int_equal(kymo_history_bytes(&history, 3), history.all.bytes);

    kymo_history_expire(&history, 491);
    assert_int_equal(count(&history, 0, 3, 0), 10);
    assert_int_equal(history.evicted[3].events, 500 - kept);
    kymo_history_deinit(&history);
}

TEST(every_block_is_taken_in_order_or_counted)
{
    for (uint64_t seed = 1; seed <= 20; seed++) {
        uint64_t random = seed, added = 0, taken = 0, last_taken = 0, watermark_ns;
        released_events = 0;
        struct kymo_history history;
        kymo_history_init(&history, LIMIT);
        for (int step = 0; step < 3000 || !TAILQ_EMPTY(&history.entries); step++) {
            if (step < 3000 && random_below(&random, 4)) {
                uid_t user = (uid_t)random_below(&random, 2);
                unsigned source = (unsigned)random_below(&random, 2);
                uint64_t stream = random_below(&random, 1000);
                add(&history, user, source, stream, ++added, random_below(&random, seed * 300));
                assert_true(history.all.bytes <= LIMIT);
                continue;
            }
            struct kymo_block *block = kymo_history_take(&history, &watermark_ns);
            if (!block)
                continue;
            assert_true(block->first_ns > last_taken);
            assert_int_equal(watermark_ns, block->first_ns);
            last_taken = block->first_ns;
            taken++;
            kymo_block_unref(block);
        }
        assert_int_equal(taken + history.evicted[0].events + history.evicted[1].events, added);
        assert_int_equal(released_events, added);
        assert_int_equal(history.all.bytes, 0);
        assert_int_equal(history.all.children.count, 0);
        kymo_history_deinit(&history);
    }
}

TEST(streams_past_the_limit_share_one_part)
{
    /* The last quiet stream and then a flood: only if both are past the limit do they meet. */
    for (uint64_t quiet = 256; quiet <= 257; quiet++) {
        struct kymo_history history;
        kymo_history_init(&history, LIMIT);
        for (uint64_t stream = 1; stream <= quiet; stream++)
            add(&history, 0, 0, stream, stream, 200);
        for (uint64_t time = 300; time < 500; time++)
            add(&history, 0, 0, 300, time, BLOCK_BYTES);
        for (uint64_t stream = 1; stream <= quiet; stream++)
            assert_int_equal(count(&history, 0, 0, stream), stream <= 256);
        kymo_history_deinit(&history);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_flood_evicts_only_itself),
        cmocka_unit_test(eviction_takes_the_oldest_and_says_how_far),
        cmocka_unit_test(every_block_is_taken_in_order_or_counted),
        cmocka_unit_test(streams_past_the_limit_share_one_part),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
