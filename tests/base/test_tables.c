#include "base/intern.h"
#include "unit.h"

enum {
    KEYS = 300
};

static bool drop_multiples(struct kymo_map_entry *entry, void *divisor)
{
    return entry->number % *(uint64_t *)divisor == 0;
}

TEST(map_agrees_with_an_array)
{
    uint64_t seed = 1, model[KEYS] = { 0 };
    struct kymo_map map = { 0 };
    for (int step = 0; step < 20000; step++) {
        uint64_t key = random_below(&seed, KEYS), action = random_below(&seed, 100);
        if (action < 55) {
            model[key] = 1 + random_below(&seed, 1000);
            assert_true(kymo_map_put_number(&map, key << 32, model[key]));
        } else if (action < 99) {
            assert_int_equal((uintptr_t)kymo_map_remove(&map, key << 32), model[key]);
            model[key] = 0;
        } else {
            uint64_t divisor = 1 + key % 4;
            kymo_map_remove_if(&map, drop_multiples, &divisor);
            for (size_t i = 0; i < KEYS; i++)
                model[i] = model[i] % divisor ? model[i] : 0;
        }

        size_t present = 0, visited = 0;
        for (uint64_t i = 0; i < KEYS; i++) {
            assert_int_equal(kymo_map_get_number(&map, i << 32), model[i]);
            present += model[i] != 0;
        }
        KYMO_MAP_FOREACH(entry, &map)
            visited++;
        assert_int_equal(visited, present);
        assert_int_equal(map.count, present);
    }
    kymo_map_deinit(&map);
}

TEST(a_map_with_room_reserved_does_not_move)
{
    struct kymo_map map = { 0 };
    assert_true(kymo_map_put_number(&map, 0, 1) && kymo_map_reserve(&map, 1024));
    const struct kymo_map_entry *slots = map.slots;
    for (uint64_t key = 1; key < 1024; key++)
        assert_true(kymo_map_put_number(&map, key, key + 1));
    assert_true(kymo_map_reserve(&map, 1));
    assert_ptr_equal(map.slots, slots);
    for (uint64_t key = 0; key < 1024; key++)
        assert_int_equal(kymo_map_get_number(&map, key), key + 1);
    kymo_map_deinit(&map);
}

TEST(equal_bytes_get_one_dense_id)
{
    static const char zeros[KEYS]; /* entries that differ only in length */
    uint64_t seed = 2;
    uint32_t ids[KEYS] = { 0 }, highest = 0;
    struct kymo_intern table = { 0 };
    for (int step = 0; step < 2000; step++) {
        size_t length = random_below(&seed, KEYS), size;
        assert_int_equal(kymo_intern_find(&table, zeros, length), ids[length]);
        bool added;
        uint32_t id = kymo_intern_add(&table, zeros, length, &added);
        assert_int_equal(added, !ids[length]);
        assert_int_equal(id, added ? ++highest : ids[length]);
        ids[length] = id;
        assert_memory_equal(kymo_intern_get(&table, id, &size), zeros, length + 1);
        assert_int_equal(size, length);
    }
    kymo_intern_deinit(&table);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(map_agrees_with_an_array),
        cmocka_unit_test(a_map_with_room_reserved_does_not_move),
        cmocka_unit_test(equal_bytes_get_one_dense_id),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
