#include "sources/perf/family.h"
#include "unit.h"

#define EXPECT(verdict, call) assert_int_equal(call, KYMO_FAMILY_##verdict)

static const struct kymo_count nothing;

static size_t join(struct kymo_family *family)
{
    size_t id = SIZE_MAX;
    EXPECT(OK, kymo_family_join(family, &id));
    return id;
}

static void retire(struct kymo_family *family, size_t id, uint64_t value)
{
    EXPECT(OK, kymo_family_disable(family, id));
    EXPECT(OK, kymo_family_drained(family, id));
    EXPECT(OK, kymo_family_retire(family, id, &(struct kymo_count){ .value = value }, 1));
}

TEST(a_member_gets_the_current_intent_and_output_even_before_there_is_one)
{
    struct kymo_family family;
    kymo_family_init(&family, 3, false);
    assert_int_equal(join(&family), KYMO_FAMILY_ROOT);
    assert_false(family.members.items[0].enabled);

    EXPECT(OK, kymo_family_set_enabled(&family, true));
    join(&family);
    assert_true(family.members.items[0].enabled && family.members.items[1].enabled);
    assert_int_equal(family.members.items[1].output, 0);

    EXPECT(OK, kymo_family_set_output(&family, 7));
    EXPECT(OK, kymo_family_set_enabled(&family, false));
    join(&family);
    assert_false(family.members.items[2].enabled);
    assert_int_equal(family.members.items[2].output, 7);
    kymo_family_deinit(&family);
}

TEST(a_join_at_capacity_is_refused_and_reported_until_one_retires)
{
    struct kymo_family family;
    kymo_family_init(&family, 2, true);
    join(&family);
    size_t id = join(&family), unused;
    EXPECT(FULL, kymo_family_join(&family, &unused));
    assert_int_equal(family.refused, 1);
    assert_int_equal(family.live, 2);
    retire(&family, id, 0);
    assert_int_equal(join(&family), 2);
    kymo_family_deinit(&family);
}

TEST(the_output_only_rises_and_an_old_one_lasts_until_its_last_member_moves)
{
    struct kymo_family family;
    kymo_family_init(&family, 3, true);
    EXPECT(OLD_OUTPUT, kymo_family_set_output(&family, 0));
    EXPECT(OK, kymo_family_set_output(&family, 2));
    size_t root = join(&family), other = join(&family);
    EXPECT(OLD_OUTPUT, kymo_family_set_output(&family, 2));
    EXPECT(OLD_OUTPUT, kymo_family_set_output(&family, 1));
    EXPECT(OK, kymo_family_set_output(&family, 3));
    EXPECT(OK, kymo_family_redirect(&family, root));
    assert_int_equal(kymo_family_oldest_output(&family), 2);
    retire(&family, other, 0);
    assert_int_equal(kymo_family_oldest_output(&family), 3);
    kymo_family_deinit(&family);
}

TEST(a_member_retires_only_once_disabled_and_drained)
{
    struct kymo_family family;
    kymo_family_init(&family, 2, true);
    join(&family);
    size_t id = join(&family);
    EXPECT(ACTIVE, kymo_family_retire(&family, id, &nothing, 1));
    EXPECT(ACTIVE, kymo_family_drained(&family, id));
    EXPECT(OK, kymo_family_disable(&family, id));
    EXPECT(ACTIVE, kymo_family_retire(&family, id, &nothing, 1));
    EXPECT(OK, kymo_family_drained(&family, id));

    /* It may have written again. */
    EXPECT(OK, kymo_family_set_enabled(&family, true));
    EXPECT(OK, kymo_family_set_enabled(&family, false));
    EXPECT(ACTIVE, kymo_family_retire(&family, id, &nothing, 1));
    retire(&family, id, 0);
    kymo_family_deinit(&family);
}

TEST(counts_stay_in_the_total_and_neither_the_root_nor_a_retired_member_can_retire)
{
    struct kymo_family family;
    kymo_family_init(&family, 3, false);
    size_t root = join(&family), first = join(&family), second = join(&family);
    retire(&family, first, 40);
    retire(&family, second, 2);
    const struct kymo_count more = { .value = 100 };
    EXPECT(RETIRED, kymo_family_retire(&family, first, &more, 1));
    EXPECT(OK, kymo_family_drained(&family, root));
    EXPECT(IS_ROOT, kymo_family_retire(&family, root, &more, 1));
    assert_int_equal(family.retired[0].value, 42);
    assert_int_equal(family.live, 1);
    kymo_family_deinit(&family);
}

TEST(closing_is_final)
{
    struct kymo_family family;
    kymo_family_init(&family, 3, true);
    size_t id = join(&family);
    kymo_family_close(&family);
    assert_false(family.enabled || family.members.items[id].enabled);
    EXPECT(CLOSED, kymo_family_join(&family, &id));
    EXPECT(CLOSED, kymo_family_set_enabled(&family, true));
    EXPECT(CLOSED, kymo_family_set_output(&family, 1));
    EXPECT(OK, kymo_family_set_enabled(&family, false));
    assert_true(family.closed && !family.enabled && !family.output && family.live == 1);
    kymo_family_deinit(&family);
}

TEST(a_multiplexed_count_is_scaled)
{
    static const struct {
        const char *name;
        struct kymo_count count;
        uint64_t scaled;
    } rows[] = {
        { "always running", { 10, 50, 50, 0 }, 10 },
        { "a quarter of the time", { 10, 100, 25, 0 }, 40 },
        { "never running", { 0, 100, 0, 0 }, 0 },
        { "a product past 64 bits", { 1ULL << 50, 3ULL << 40, 1ULL << 40, 0 }, 3ULL << 50 },
        { "a result past 64 bits", { 1ULL << 63, 4, 1, 0 }, UINT64_MAX },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++)
        if (kymo_count_scaled(&rows[i].count) != rows[i].scaled)
            fail_msg("%s: %" PRIu64, rows[i].name, kymo_count_scaled(&rows[i].count));
}

/* The family again, with a bit for each member. */
struct model {
    uint64_t live, enabled, drained;
    uint64_t outputs[64], output, total, refused;
    size_t joined, capacity;
    bool intent, closed;
};

static void step_join(struct kymo_family *family, struct model *model)
{
    size_t id;
    bool full = (size_t)__builtin_popcountll(model->live) == model->capacity;
    bool allowed = !model->closed && !full;
    assert_int_equal(kymo_family_join(family, &id) == KYMO_FAMILY_OK, allowed);
    model->refused += full && !model->closed;
    if (!allowed)
        return;
    assert_int_equal(id, model->joined++);
    model->live |= UINT64_C(1) << id;
    model->enabled |= (uint64_t)model->intent << id;
    model->outputs[id] = model->output;
}

static void step_family(struct kymo_family *family, struct model *model, uint64_t *seed)
{
    bool intent = random_below(seed, 2);
    uint64_t output = model->output + random_below(seed, 4) - KYMO_MIN(model->output, 2);
    if (random_below(seed, 60) == 0) {
        kymo_family_close(family);
        model->closed = true;
        model->intent = false;
        model->enabled = 0;
    } else if (random_below(seed, 2)) {
        bool allowed = !model->closed && output > model->output;
        assert_int_equal(kymo_family_set_output(family, output) == KYMO_FAMILY_OK, allowed);
        model->output = allowed ? output : model->output;
    } else if (model->closed && intent) {
        EXPECT(CLOSED, kymo_family_set_enabled(family, intent));
    } else {
        EXPECT(OK, kymo_family_set_enabled(family, intent));
        model->intent = intent;
        model->enabled = intent ? model->live : 0;
        model->drained &= ~model->enabled;
    }
}

static void step_member(struct kymo_family *family, struct model *model, uint64_t *seed)
{
    size_t id = random_below(seed, model->joined);
    uint64_t bit = model->live & UINT64_C(1) << id;
    struct kymo_count count = { .value = random_below(seed, 1000) };
    switch (random_below(seed, 4)) {
    case 0:
        assert_int_equal(kymo_family_redirect(family, id) == KYMO_FAMILY_OK, bit != 0);
        model->outputs[id] = model->output;
        break;
    case 1:
        assert_int_equal(kymo_family_disable(family, id) == KYMO_FAMILY_OK, bit != 0);
        model->enabled &= ~bit;
        break;
    case 2:
        bit &= ~model->enabled;
        assert_int_equal(kymo_family_drained(family, id) == KYMO_FAMILY_OK, bit != 0);
        model->drained |= bit;
        break;
    default:
        bit &= model->drained & ~UINT64_C(1);
        assert_int_equal(kymo_family_retire(family, id, &count, 1) == KYMO_FAMILY_OK, bit != 0);
        model->live &= ~bit;
        model->total += bit ? count.value : 0;
    }
}

static void compare(const struct kymo_family *family, const struct model *model)
{
    uint64_t oldest = model->output;
    for (size_t id = 0; id < model->joined; id++) {
        const struct kymo_family_member *member = &family->members.items[id];
        assert_int_equal(member->live, model->live >> id & 1);
        assert_int_equal(member->enabled, model->enabled >> id & 1);
        if (member->live) {
            assert_int_equal(member->output, model->outputs[id]);
            oldest = KYMO_MIN(oldest, model->outputs[id]);
        }
    }
    assert_int_equal(kymo_family_oldest_output(family), oldest);
    assert_int_equal(family->live, __builtin_popcountll(model->live));
    assert_int_equal(family->retired[0].value, model->total);
    assert_int_equal(family->refused, model->refused);
    assert_int_equal(family->enabled, model->intent);
}

TEST(random_steps_agree_with_a_model)
{
    uint64_t retired = 0;
    for (uint64_t run = 0; run < 500; run++) {
        uint64_t seed = run;
        struct model model = { .capacity = 1 + random_below(&seed, 5), .intent = run % 2 };
        struct kymo_family family;
        kymo_family_init(&family, model.capacity, model.intent);
        for (int step = 0; step < 400 && model.joined < 64; step++) {
            uint64_t choice = model.joined ? random_below(&seed, 10) : 0;
            if (choice == 0)
                step_join(&family, &model);
            else if (choice == 1)
                step_family(&family, &model, &seed);
            else
                step_member(&family, &model, &seed);
            compare(&family, &model);
        }
        retired += model.joined - family.live;
        kymo_family_deinit(&family);
    }
    assert_true(retired > 1000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_member_gets_the_current_intent_and_output_even_before_there_is_one),
        cmocka_unit_test(a_join_at_capacity_is_refused_and_reported_until_one_retires),
        cmocka_unit_test(the_output_only_rises_and_an_old_one_lasts_until_its_last_member_moves),
        cmocka_unit_test(a_member_retires_only_once_disabled_and_drained),
        cmocka_unit_test(
            counts_stay_in_the_total_and_neither_the_root_nor_a_retired_member_can_retire),
        cmocka_unit_test(closing_is_final),
        cmocka_unit_test(a_multiplexed_count_is_scaled),
        cmocka_unit_test(random_steps_agree_with_a_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
