#include "base/map.h"
#include "unit.h"

TEST(every_bit_and_length_changes_the_hash)
{
    struct kymo_map seen = { 0 };
    uint8_t bytes[70] = { 0 };
    size_t count = 0;
    for (size_t size = 0; size < sizeof(bytes); size++) {
        /* The last of these lies outside, so it hashes zeros. */
        for (size_t bit = 0; bit <= 8 * size; bit++, count++) {
            bytes[bit / 8] = 1 << bit % 8;
            assert_true(kymo_map_put_number(&seen, kymo_hash_bytes(bytes, size), 1));
            bytes[bit / 8] = 0;
        }
    }
    assert_int_equal(seen.count, count);
    kymo_map_deinit(&seen);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_bit_and_length_changes_the_hash),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
