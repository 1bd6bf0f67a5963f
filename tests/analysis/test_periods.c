/* The packed list of periods against a plain array. */
#include "analysis/why/periods.h"
#include "unit.h"

#define MOST 300

struct model {
    struct kymo_periods packed;
    struct kymo_period periods[MOST];
    uint64_t values[MOST];
};

/* Their ends are in order, and they may touch, overlap, lie apart or have no length. */
static void fill(struct model *model, size_t count, uint64_t *seed)
{
    uint64_t end_ns = 100;
    for (size_t i = 0; i < count; i++) {
        uint64_t step_ns = random_below(seed, 4);
        end_ns += step_ns;
        uint64_t length_ns = random_below(seed, 2) ? step_ns : random_below(seed, 9);
        model->periods[i] = (struct kymo_period){ end_ns - length_ns, end_ns };
        model->values[i] = UINT64_MAX >> random_below(seed, 64);
        assert_true(kymo_periods_add(&model->packed, model->periods[i], model->values[i]));
    }
}

static void assert_at(const struct kymo_periods_reader *reader, const struct model *model, size_t i)
{
    assert_memory_equal(&reader->period, &model->periods[i], sizeof(reader->period));
    assert_int_equal(reader->value, model->values[i]);
}

TEST(test_periods_come_back_in_order_and_by_time)
{
    uint64_t seed = 1;
    for (size_t count = 0; count <= MOST; count++) {
        struct model model = { 0 };
        fill(&model, count, &seed);
        size_t seen = 0;
        KYMO_PERIODS_FOREACH(entry, &model.packed)
            assert_at(&entry, &model, seen++);
        assert_int_equal(seen, count);

        struct kymo_periods_reader reader = { .periods = &model.packed };
        uint64_t time_ns = 0;
        for (size_t step = 0; step < 200; step++) {
            time_ns = step % 8 ? time_ns + random_below(&seed, 7) - 2
                               : 90 + random_below(&seed, 2 * count + 20);
            size_t wanted = 0;
            while (wanted < count && model.periods[wanted].end_ns <= time_ns)
                wanted++;
            assert_int_equal(kymo_periods_seek(&reader, time_ns), wanted < count);
            if (wanted < count)
                assert_at(&reader, &model, wanted);
        }
        kymo_periods_deinit(&model.packed);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_periods_come_back_in_order_and_by_time),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
