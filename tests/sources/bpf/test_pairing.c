#include "sources/bpf/waits/pairing.h"
#include "unit.h"

#define THREADS 8

struct outcome {
    uint64_t blocked_ns;
    bool with_stack;
};

/* What each thread's completed waits should be, oldest first, and how many have come. */
struct model {
    struct outcome expected[THREADS][4096];
    size_t planned[THREADS], seen[THREADS];
};

static void complete(void *context, const struct kymo_bpf_wait *woken,
                     const struct kymo_bpf_wait *stack)
{
    struct model *model = context;
    assert_true(model->seen[woken->tid] < model->planned[woken->tid]);
    const struct outcome *outcome = &model->expected[woken->tid][model->seen[woken->tid]++];
    assert_int_equal(woken->kind, KYMO_BPF_WOKEN);
    assert_int_equal(woken->blocked_ns, outcome->blocked_ns);
    assert_memory_equal(woken->copy, &woken->blocked_ns, sizeof(uint64_t));
    assert_int_equal(stack != NULL, outcome->with_stack);
    if (stack) {
        assert_int_not_equal(stack->kind, KYMO_BPF_WOKEN);
        assert_memory_equal(stack->copy, &woken->blocked_ns, sizeof(uint64_t));
    }
}

/* The copy holds the wait's start, so that a stack given to the wrong wait shows. */
static void add(struct kymo_wait_pairing *pairing, enum kymo_bpf_wait_kind kind, int tid,
                uint64_t blocked_ns)
{
    struct kymo_bpf_wait *record = malloc(sizeof(*record) + sizeof(blocked_ns));
    assert_non_null(record);
    *record = (struct kymo_bpf_wait){ .kind = kind, .tid = tid, .blocked_ns = blocked_ns };
    record->woken_ns = blocked_ns + 1;
    record->copy_size = sizeof(blocked_ns);
    memcpy(record->copy, &blocked_ns, sizeof(blocked_ns));
    kymo_wait_pairing_add(pairing, record);
    free(record);
}

/* Any record may be lost. Every end that arrives completes once, with its own stack or none. */
static void check_random_losses(bool stack_follows, uint64_t seed)
{
    static struct model model;
    model = (struct model){ 0 };
    struct kymo_wait_pairing pairing = { stack_follows, complete, &model, { 0 } };
    for (uint64_t time_ns = 1; time_ns < KYMO_COUNT(model.expected[0]); time_ns++) {
        int tid = (int)random_below(&seed, THREADS);
        bool has_end = random_below(&seed, 3), has_stack = random_below(&seed, 3);
        if (has_end)
            model.expected[tid][model.planned[tid]++] = (struct outcome){ time_ns, has_stack };
        if (has_stack && !stack_follows)
            add(&pairing, time_ns % 2 ? KYMO_BPF_BLOCKING : KYMO_BPF_BLOCKED, tid, time_ns);
        if (has_end)
            add(&pairing, KYMO_BPF_WOKEN, tid, time_ns);
        kymo_wait_pairing_expire(&pairing, time_ns - random_below(&seed, 2));
        if (has_stack && stack_follows)
            add(&pairing, KYMO_BPF_RESUMED, tid, time_ns);
    }
    kymo_wait_pairing_expire(&pairing, UINT64_MAX);
    assert_memory_equal(model.seen, model.planned, sizeof(model.seen));

    for (int tid = 0; tid < THREADS; tid++)
        add(&pairing, KYMO_BPF_GONE, tid, 0);
    assert_int_equal(pairing.held.count, 0);
    kymo_wait_pairing_deinit(&pairing);
}

TEST(test_stack_before_the_end)
{
    for (uint64_t seed = 1; seed <= 10; seed++)
        check_random_losses(false, seed);
}

TEST(test_stack_after_the_end)
{
    for (uint64_t seed = 1; seed <= 10; seed++)
        check_random_losses(true, seed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_stack_before_the_end),
        cmocka_unit_test(test_stack_after_the_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
