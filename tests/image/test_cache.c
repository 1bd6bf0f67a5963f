#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "fixtures.h"

#define PAGE ((size_t)getpagesize())

static struct kymo_image_usage usage(void)
{
    return kymo_image_cache_usage(cache);
}

static uint32_t add(struct kymo_binary *binary, uint64_t offset, uint64_t size, uint64_t address)
{
    uint32_t id = 0;
    assert_ok(
        kymo_section_add(cache, &(struct kymo_section){ binary, offset, size, address }, &id));
    return id;
}

static struct kymo_error *read_byte(uint32_t id, uint64_t address, uint8_t *byte)
{
    return kymo_section_read(cache, id, address, byte, &(size_t){ 1 });
}

static void assert_reads(uint32_t id, uint64_t address, uint64_t file_offset)
{
    uint8_t byte = 0;
    assert_ok(read_byte(id, address, &byte));
    assert_int_equal(byte, pattern_at(file_offset));
}

TEST(a_section_at_an_address_has_one_small_id)
{
    struct kymo_binary *file = patterned_binary("a", 1000), *other = patterned_binary("b", 1000);
    struct kymo_section section = { file, 10, 100, 0x5000 }, found;
    assert_int_equal(kymo_section_find(cache, &section), 0);
    assert_int_equal(usage().ids, 0);

    assert_int_equal(add(file, 10, 100, 0x5000), 1);
    assert_int_equal(add(file, 10, 100, 0x5000), 1);
    assert_int_equal(add(file, 10, 100, 0x6000), 2);
    assert_int_equal(add(file, 10, 101, 0x5000), 3);
    assert_int_equal(add(file, 11, 100, 0x5000), 4);
    assert_int_equal(add(other, 10, 100, 0x5000), 5);
    assert_int_equal(kymo_section_find(cache, &section), 1);
    assert_ok(kymo_section_lookup(cache, 1, &found));
    assert_memory_equal(&found, &section, sizeof(section));
    kymo_binary_unref(file);
    kymo_binary_unref(other);
}

TEST(an_unknown_id_is_an_error)
{
    struct kymo_binary *file = patterned_binary("a", 1000);
    add(file, 0, 10, 0);
    assert_ok(kymo_section_release(cache, add(file, 0, 20, 0)));

    static const uint32_t unknown[] = { 0, 2, 3, UINT32_MAX };
    for (size_t i = 0; i < KYMO_COUNT(unknown); i++) {
        uint32_t id = unknown[i];
        assert_error(kymo_section_lookup(cache, id, &(struct kymo_section){ 0 }), "no section");
        assert_error(kymo_section_pin(cache, id, &(struct kymo_pin){ 0 }), "no section");
        assert_error(read_byte(id, 0, &(uint8_t){ 0 }), "no section");
        assert_error(kymo_section_release(cache, id), "no section");
    }
    kymo_binary_unref(file);
}

TEST(release_undoes_one_add_and_clear_undoes_all)
{
    struct kymo_binary *file = patterned_binary("a", 1000);
    struct kymo_section section = { file, 0, 10, 0 };
    uint32_t id = add(file, 0, 10, 0);
    add(file, 0, 10, 0);
    assert_ok(kymo_section_release(cache, id));
    assert_reads(id, 3, 3);
    assert_ok(kymo_section_release(cache, id));
    assert_int_equal(kymo_section_find(cache, &section), 0);
    assert_int_equal(usage().bytes, 0);

    assert_int_equal(add(file, 5, 10, 0), id);
    assert_reads(add(file, 5, 10, 100), 100, 5);
    kymo_image_cache_clear(cache);
    assert_int_equal(usage().ids + usage().bytes + usage().mappings, 0);
    assert_error(read_byte(id, 0, &(uint8_t){ 0 }), "no section");
    assert_int_equal(add(file, 7, 10, 0), 1);
    kymo_binary_unref(file);
}

TEST(reads_stay_inside_the_section_and_the_file)
{
    struct kymo_binary *file = patterned_binary("a", 3 * PAGE);
    uint32_t id = add(file, 2 * PAGE + 1, UINT64_MAX, 0x1000);
    uint8_t bytes[16];
    size_t size = sizeof(bytes);
    assert_ok(kymo_section_read(cache, id, 0x1000 + PAGE - 4, bytes, &size));
    assert_int_equal(size, 3);
    assert_int_equal(bytes[2], pattern_at(3 * PAGE - 1));
    assert_error(read_byte(id, 0xfff, bytes), "outside the section");
    assert_error(read_byte(id, 0x1000 + PAGE - 1, bytes), "outside the section");
    assert_error(kymo_section_add(cache, &(struct kymo_section){ file, 3 * PAGE, 1, 0 }, &id),
                 "has no bytes");
    kymo_binary_unref(file);
}

TEST(equal_sections_share_a_mapping_made_on_first_use)
{
    struct kymo_binary *file = patterned_binary("a", 2 * PAGE);
    assert_int_equal(link("a", "same"), 0);
    struct kymo_binary *same = open_binary("same");
    assert_ptr_equal(file, same);

    uint32_t low = add(file, 5, PAGE, 0x10000), high = add(same, 5, PAGE, 0x90000);
    assert_int_equal(usage().mappings, 0);
    assert_reads(low, 0x10001, 6);
    assert_reads(high, 0x90002, 7);
    assert_int_equal(usage().mappings, 1);
    assert_int_equal(usage().bytes, 2 * PAGE);
    kymo_binary_unref(file);
    kymo_binary_unref(same);
}

TEST(a_pin_outlives_eviction_release_and_clear)
{
    remake_cache((struct kymo_image_options){ .memory_limit = PAGE });
    struct kymo_binary *file = patterned_binary("a", 2 * PAGE);
    uint32_t id = add(file, 0, PAGE, 0);
    struct kymo_pin pin;
    assert_ok(kymo_section_pin(cache, id, &pin));
    assert_reads(add(file, PAGE, PAGE, 0), 0, PAGE);
    assert_int_equal(usage().evictions, 1);
    assert_ok(kymo_section_release(cache, id));
    kymo_image_cache_clear(cache);

    assert_int_equal(pin.size, PAGE);
    assert_int_equal(pin.bytes[PAGE - 1], pattern_at(PAGE - 1));
    void *pages = (void *)pin.bytes;
    kymo_section_unpin(&pin);
    assert_int_equal(msync(pages, PAGE, MS_ASYNC), -1);
    kymo_binary_unref(file);
}

TEST(tables_count_against_the_limit)
{
    remake_cache((struct kymo_image_options){ .memory_limit = 4 * PAGE });
    struct kymo_binary *file = patterned_binary("a", 4 * PAGE);
    struct kymo_binary *program = open_binary(PROGRAM("static"));
    uint32_t id = add(file, 0, 4 * PAGE, 0);
    uint64_t address = address_of(PROGRAM("static"), "outer");

    for (uint64_t round = 0; round < 2; round++) {
        assert_reads(id, 0, 0);
        assert_int_equal(usage().tables, 0);
        assert_string_equal(name_at(program, address), "outer");
        assert_int_equal(usage().mappings, 0);
        assert_int_equal(usage().evictions, 2 * round + 1);
    }
    kymo_binary_unref(file);
    kymo_binary_unref(program);
}

enum {
    EXTENTS = 12,
    PLACES = 2
};

/* The plainest LRU: a time of last use for each extent, 0 while it is not mapped. */
struct model {
    uint64_t now, last_use[EXTENTS], evictions;
    unsigned adds[EXTENTS][PLACES];
    uint32_t ids[EXTENTS][PLACES];
    size_t limit;
};

static size_t extent_size(size_t extent)
{
    return (extent % 4 + 1) * PAGE;
}

static size_t model_bytes(const struct model *model)
{
    size_t bytes = 0;
    for (size_t i = 0; i < EXTENTS; i++)
        bytes += model->last_use[i] ? extent_size(i) : 0;
    return bytes;
}

static void model_use(struct model *model, size_t extent)
{
    model->last_use[extent] = ++model->now;
    while (model_bytes(model) > KYMO_MAX(model->limit, extent_size(extent))) {
        size_t oldest = extent;
        for (size_t i = 0; i < EXTENTS; i++)
            if (model->last_use[i] && model->last_use[i] < model->last_use[oldest])
                oldest = i;
        model->last_use[oldest] = 0;
        model->evictions++;
    }
}

static void random_step(struct model *model, struct kymo_binary *file, uint64_t *seed)
{
    size_t extent = random_below(seed, EXTENTS), place = random_below(seed, PLACES);
    uint64_t action = random_below(seed, 300), address = place << 32;
    unsigned *adds = model->adds[extent];
    uint32_t *id = &model->ids[extent][place];

    if (action == 0) {
        kymo_image_cache_clear(cache);
        *model = (struct model){ .limit = model->limit, .evictions = model->evictions };
    } else if (action < 30 || !adds[place]) {
        uint32_t given = add(file, extent * PAGE, extent_size(extent), address);
        assert_true(!adds[place]++ || given == *id);
        assert_in_range(*id = given, 1, EXTENTS * PLACES);
    } else if (action < 80) {
        assert_ok(kymo_section_release(cache, *id));
        if (--adds[place] + adds[!place] == 0)
            model->last_use[extent] = 0;
    } else {
        assert_reads(*id, address + 9, extent * PAGE + 9);
        model_use(model, extent);
    }
}

TEST(eviction_matches_a_model)
{
    for (uint64_t run = 1; run <= 20; run++) {
        struct model model = { .limit = run * PAGE };
        remake_cache((struct kymo_image_options){ .memory_limit = model.limit });
        struct kymo_binary *file = patterned_binary("a", (EXTENTS + 4) * PAGE);
        uint64_t seed = run;
        for (int step = 0; step < 2000; step++) {
            random_step(&model, file, &seed);
            if (usage().bytes != model_bytes(&model) || usage().evictions != model.evictions)
                fail_msg("seed %" PRIu64 ", step %d: the cache and the model differ", run, step);
        }
        assert_true(model.evictions > 0);
        kymo_binary_unref(file);
    }
}

TEST(there_may_be_more_sections_than_the_kernel_allows_mappings)
{
    remake_cache((struct kymo_image_options){ .memory_limit = SIZE_MAX });
    struct kymo_binary *file = patterned_binary("a", 70000);
    for (uint64_t i = 0; i < 70000; i++)
        assert_reads(add(file, i, 1, 0), 0, i);
    assert_int_equal(usage().ids, 70000);
    assert_int_equal(usage().mappings, 16384);
    kymo_binary_unref(file);
}

TEST(truncation_while_mapped_is_an_error)
{
    struct kymo_binary *file = patterned_binary("a", 8 * PAGE);
    uint32_t read = add(file, 0, 4 * PAGE, 0), pinned = add(file, 4 * PAGE, 4 * PAGE, 0);
    uint32_t unmapped = add(file, 1, 1, 0);
    struct kymo_pin pin;
    assert_reads(read, 0, 0);
    assert_ok(kymo_section_pin(cache, pinned, &pin));

    assert_int_equal(truncate("a", 10), 0);
    assert_error(read_byte(read, 2 * PAGE, &(uint8_t){ 0 }), "was truncated");
    assert_error(read_byte(unmapped, 0, &(uint8_t){ 0 }), "has changed");
    assert_int_equal(pin.bytes[3 * PAGE] + pin.bytes[1], 0);
    kymo_section_unpin(&pin);
    kymo_binary_unref(file);
}

TEST(other_bus_errors_still_kill)
{
    struct kymo_binary *file = patterned_binary("a", PAGE);
    pid_t child = fork();
    if (child == 0) {
        (void)signal(SIGBUS, SIG_DFL);
        assert_reads(add(file, 0, PAGE, 0), 0, 0);
        volatile uint8_t *own = mmap(NULL, 2 * PAGE, PROT_READ, MAP_SHARED, open("a", O_RDONLY), 0);
        _exit(own[PAGE]);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGBUS);
    kymo_binary_unref(file);
}

TEST(descriptors_are_bounded_and_deleted_files_keep_theirs)
{
    remake_cache((struct kymo_image_options){ .descriptor_limit = 8 });
    struct kymo_binary *files[40];
    for (size_t i = 0; i < KYMO_COUNT(files); i++) {
        char path[8];
        (void)snprintf(path, sizeof(path), "f%zu", i);
        files[i] = patterned_binary(path, 100);
        if (i < 3)
            assert_int_equal(unlink(path), 0);
        assert_in_range(usage().descriptors, 1, 8);
    }
    for (size_t i = 0; i < KYMO_COUNT(files); i++) {
        assert_reads(add(files[i], i, 1, 0), 0, i);
        kymo_binary_unref(files[i]);
    }
}

TEST(trimming_closes_what_stayed_idle)
{
    struct kymo_binary *kept = patterned_binary("a", 10);
    kymo_binary_unref(patterned_binary("b", 10));
    kymo_image_cache_trim(cache);
    assert_int_equal(usage().binaries, 2);
    kymo_image_cache_trim(cache);
    assert_int_equal(usage().binaries, 1);
    assert_int_equal(usage().descriptors, 1);
    kymo_binary_unref(kept);
}

TEST(bad_paths_are_named)
{
    struct kymo_binary *binary;
    struct kymo_image_cache *other;
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_error(kymo_binary_open(cache, "absent", &binary), "cannot open absent");
    assert_error(kymo_binary_open(cache, "pipe", &binary), "pipe is not a regular file");
    assert_error(kymo_image_cache_create(&(struct kymo_image_options){ .root = "absent" }, &other),
                 "cannot open folder absent");
    struct kymo_image_options options = { .folders = (const char *[]){ ".", "absent", NULL } };
    assert_error(kymo_image_cache_create(&options, &other), "cannot look for symbols in absent");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CACHE_TEST(a_section_at_an_address_has_one_small_id),
        CACHE_TEST(an_unknown_id_is_an_error),
        CACHE_TEST(release_undoes_one_add_and_clear_undoes_all),
        CACHE_TEST(reads_stay_inside_the_section_and_the_file),
        CACHE_TEST(equal_sections_share_a_mapping_made_on_first_use),
        CACHE_TEST(a_pin_outlives_eviction_release_and_clear),
        CACHE_TEST(tables_count_against_the_limit),
        CACHE_TEST(eviction_matches_a_model),
        CACHE_TEST(there_may_be_more_sections_than_the_kernel_allows_mappings),
        CACHE_TEST(truncation_while_mapped_is_an_error),
        CACHE_TEST(other_bus_errors_still_kill),
        CACHE_TEST(descriptors_are_bounded_and_deleted_files_keep_theirs),
        CACHE_TEST(trimming_closes_what_stayed_idle),
        CACHE_TEST(bad_paths_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
