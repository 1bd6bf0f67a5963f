#include <dlfcn.h>

#include "import/pt/functions.h"
#include "unit.h"

/* The C library's exported functions have symbols, and may be told by its unwind index as well. */
TEST(test_the_unwind_index_agrees_with_the_symbols)
{
    Dl_info library;
    assert_true(dladdr(dlsym(RTLD_DEFAULT, "argz_count"), &library));
    struct kymo_image_cache *cache;
    struct kymo_binary *binary;
    assert_ok(kymo_image_cache_create(NULL, &cache));
    assert_ok(kymo_binary_open(cache, library.dli_fname, &binary));
    struct kymo_pt_files files = { 0 };
    struct kymo_pt_file *file = kymo_pt_files_add(&files, binary);
    struct kymo_bounds bounds = { 0 };
    assert_true(kymo_bounds_read(kymo_pt_file_descriptor(file), &bounds));

    uint64_t start = (uintptr_t)library.dli_saddr - (uintptr_t)library.dli_fbase;
    struct kymo_range range, named = kymo_binary_symbol_range(binary, start + 1);
    assert_true(kymo_bounds_find(&bounds, start + 1, &range));
    assert_int_equal(range.start, start);
    assert_memory_equal(&range, &named, sizeof(range));

    /* Whether named or not, a place has its identity all through the bytes that it claims. */
    uint64_t seed = 1;
    for (int i = 0; i < 5000; i++) {
        range = bounds.functions.items[random_below(&seed, bounds.functions.count)];
        uint64_t address = range.start + random_below(&seed, range.end - range.start + 8);
        struct kymo_pt_place place, first, last;
        assert_true(kymo_pt_file_place(file, address, &place) && place.after);
        assert_true(kymo_pt_file_place(file, address - place.before, &first));
        assert_true(kymo_pt_file_place(file, address + place.after - 1, &last));
        assert_ptr_equal(first.function->identity, place.function->identity);
        assert_ptr_equal(last.function->identity, place.function->identity);
        assert_true(address >= range.end || place.function->role != KYMO_PT_UNNAMED);
    }
    free(bounds.functions.items);
    kymo_pt_files_deinit(&files);
    kymo_binary_unref(binary);
    kymo_image_cache_destroy(cache);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_unwind_index_agrees_with_the_symbols),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
