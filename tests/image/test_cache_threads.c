#include <pthread.h>
#include <stdatomic.h>

#include "tracee.h"

enum {
    THREADS = 4,
    SECTIONS = 500,
    ROUNDS = 3000
};

#define PAGE ((size_t)getpagesize())

/* cmocka's assertions are for the main thread alone. */
static atomic_int failures;
static pthread_barrier_t barrier;
static uint32_t ids[THREADS][SECTIONS];
static struct tracee tracee;
static size_t expected_depth;

static bool ok(struct kymo_error *err)
{
    bool fine = !err;
    kymo_error_destroy(err);
    return fine;
}

static void run_threads(void *(*body)(void *))
{
    pthread_t threads[THREADS];
    uint64_t numbers[THREADS];
    pthread_barrier_init(&barrier, NULL, THREADS);
    for (size_t i = 0; i < THREADS; i++) {
        numbers[i] = i;
        assert_int_equal(pthread_create(&threads[i], NULL, body, &numbers[i]), 0);
    }
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&barrier);
    assert_int_equal(atomic_exchange(&failures, 0), 0);
}

static void *add_all(void *number)
{
    struct kymo_binary *file = NULL;
    pthread_barrier_wait(&barrier);
    failures += !ok(kymo_binary_open(cache, "a", &file));
    for (size_t i = 0; i < SECTIONS; i++)
        failures += !ok(kymo_section_add(cache, &(struct kymo_section){ file, i, 1, 0 },
                                         &ids[*(uint64_t *)number][i]));
    kymo_binary_unref(file);
    return NULL;
}

TEST(racing_adds_give_one_id)
{
    kymo_binary_unref(patterned_binary("a", SECTIONS));
    remake_cache((struct kymo_image_options){ 0 });
    run_threads(add_all);
    for (size_t i = 1; i < THREADS; i++)
        assert_memory_equal(ids[i], ids[0], sizeof(ids[0]));
    assert_int_equal(kymo_image_cache_usage(cache).ids, SECTIONS);
    assert_int_equal(kymo_image_cache_usage(cache).binaries, 1);
}

static void *churn(void *number)
{
    pthread_barrier_wait(&barrier);
    for (int round = 0; round < ROUNDS; round++) {
        struct kymo_section section = { NULL, random_below(number, 8) * PAGE, PAGE, 0 };
        uint32_t id = 0;
        uint8_t byte = 0;
        struct kymo_pin pin = { 0 };
        failures += !ok(kymo_binary_open(cache, round % 2 ? "a" : "b", &section.binary));
        failures += !ok(kymo_section_add(cache, &section, &id));
        kymo_binary_unref(section.binary);
        failures += !ok(kymo_section_read(cache, id, 7, &byte, &(size_t){ 1 }));
        failures += !ok(kymo_section_pin(cache, id, &pin));
        failures += !ok(kymo_section_release(cache, id));
        kymo_image_cache_trim(cache);
        failures += byte != pattern_at(section.offset + 7) || !pin.bytes || pin.bytes[7] != byte;
        kymo_section_unpin(&pin);
    }
    return NULL;
}

TEST(reads_and_pins_race_with_eviction_and_release)
{
    remake_cache((struct kymo_image_options){ .memory_limit = 2 * PAGE, .descriptor_limit = 1 });
    kymo_binary_unref(patterned_binary("a", 8 * PAGE));
    kymo_binary_unref(patterned_binary("b", 8 * PAGE));
    run_threads(churn);
    struct kymo_image_usage usage = kymo_image_cache_usage(cache);
    assert_int_equal(usage.ids + usage.bytes, 0);
}

static void *unwind_and_name(KYMO_UNUSED void *number)
{
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    pthread_barrier_wait(&barrier);
    for (int round = 0; round < 40; round++) {
        struct kymo_space *space = kymo_space_fork(tracee.space, tracee.pid);
        failures += !ok(kymo_space_load(space));
        struct kymo_frame frames[32];
        enum kymo_stack_end end;
        size_t count = kymo_unwind(space, &tracee.sample, frames, KYMO_COUNT(frames), &end);
        kymo_binary_symbol(frames[count - 1].binary, frames[count - 1].address, &name, NULL);
        failures += count != expected_depth || strcmp(kymo_buffer_text(&name), "_start") != 0;
        kymo_space_destroy(space);
    }
    return NULL;
}

TEST(tables_are_shared_and_evicted_under_readers)
{
    remake_cache((struct kymo_image_options){ .memory_limit = 64 * KYMO_KIB });
    tracee_start(&tracee, (const char *[]){ PROGRAM("shared"), "5", NULL });
    tracee_sample(&tracee);
    expected_depth = occurrences(stack_text(tracee.space, &tracee.sample), " ") - 1;
    run_threads(unwind_and_name);
    assert_true(kymo_image_cache_usage(cache).evictions > 40);
    tracee_end(&tracee);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CACHE_TEST(racing_adds_give_one_id),
        CACHE_TEST(reads_and_pins_race_with_eviction_and_release),
        CACHE_TEST(tables_are_shared_and_evicted_under_readers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
