#include "base/units.h"
#include "sources/perf/event.h"
#include "sources/perf/feed.h"
#include "sources/perf/stacks.h"
#include "unit.h"

#define HYBRID KYMO_TESTS_DIR "/sources/perf/hybrid"

TEST(names_become_attributes)
{
    static const struct {
        const char *name;
        uint64_t config;
        uint32_t type;
        bool exclude_user, exclude_kernel;
    } rows[] = {
        { "cs", PERF_COUNT_SW_CONTEXT_SWITCHES, PERF_TYPE_SOFTWARE, false, false },
        { "instructions:u", PERF_COUNT_HW_INSTRUCTIONS, PERF_TYPE_HARDWARE, false, true },
        { "LLC-load-misses", 0x10002, PERF_TYPE_HW_CACHE, false, false },
        { "r1a8:k", 0x1a8, PERF_TYPE_RAW, true, false },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        struct kymo_perf_events events = { 0 };
        assert_ok(kymo_perf_events_parse(rows[i].name, "/nonexistent", &events));
        struct perf_event_attr attr = events.items[0].attr;
        if (events.count != 1 || attr.type != rows[i].type || attr.config != rows[i].config ||
            attr.exclude_user != rows[i].exclude_user ||
            attr.exclude_kernel != rows[i].exclude_kernel)
            fail_msg("%s: type %u, config %llx", rows[i].name, attr.type, attr.config);
        assert_string_equal(events.items[0].name, rows[i].name);
        free(events.items);
    }
}

TEST(bad_lists_are_explained)
{
    struct kymo_perf_events events = { 0 };
    assert_error(kymo_perf_events_parse("cs,page-fault", HYBRID, &events), "mean page-faults?");
    assert_error(kymo_perf_events_parse("", HYBRID, &events), "no event \"\"");
    assert_error(kymo_perf_events_parse("r12345678901234567", HYBRID, &events), "no event");
    struct kymo_error *err = NULL;
    while (!err)
        err = kymo_perf_events_parse("cs", HYBRID, &events);
    assert_error(err, "at most 32");
    free(events.items);
}

TEST(a_hardware_event_is_opened_on_each_kind_of_core)
{
    struct kymo_perf_events events = { 0 };
    assert_ok(kymo_perf_events_parse("instructions,cpu-clock,r3c", HYBRID, &events));
    assert_int_equal(events.count, 5);
    const struct kymo_perf_event *atom = &events.items[0], *core = &events.items[1];
    assert_string_equal(atom->name, "cpu_atom/instructions/");
    assert_int_equal(atom->attr.config, UINT64_C(10) << 32 | PERF_COUNT_HW_INSTRUCTIONS);
    assert_int_equal(core->attr.config, UINT64_C(4) << 32 | PERF_COUNT_HW_INSTRUCTIONS);
    assert_true(kymo_cpus_has(&atom->cpus, 12) && !kymo_cpus_has(&core->cpus, 12));
    assert_int_equal(events.items[2].cpus.count, 0);
    assert_true(events.items[3].attr.type == 10 && events.items[3].attr.config == 0x3c);
    free(events.items);
}

TEST(rings_fit_the_machine_and_the_limit_on_locked_memory)
{
    static const struct {
        const char *name;
        size_t frequency, asked, cpus, allowance, stack, ring_kib, safe_frequency;
    } rows[] = {
        { "root", 999, 0, 2, SIZE_MAX, KYMO_STACKS_MAX_COPY, 4096, 999 },
        { "a flight recorder", 49, 0, 2, SIZE_MAX, KYMO_STACKS_MAX_COPY, 512, 49 },
        { "64 CPUs", 999, 0, 64, SIZE_MAX, 32768, 1024, 999 },
        { "256 CPUs", 999, 0, 256, SIZE_MAX, 32768, 512, 499 },
        { "64 KiB of memlock", 999, 0, 4, 532 * KYMO_KIB, 32768, 256, 249 },
        { "a chosen stack size", 999, 8189, 2, SIZE_MAX, 8192, 1024, 999 },
        { "the largest one", 999, 65536, 2, SIZE_MAX, KYMO_STACKS_MAX_COPY, 4096, 999 },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        struct kymo_stacks_sizes sizes =
            kymo_stacks_plan(rows[i].frequency, rows[i].asked, rows[i].cpus, rows[i].allowance);
        if (sizes.stack != rows[i].stack || sizes.ring != rows[i].ring_kib * KYMO_KIB ||
            sizes.frequency != rows[i].safe_frequency || sizes.ring_limit <= sizes.ring)
            fail_msg("%s: stack %zu, ring %zu", rows[i].name, sizes.stack, sizes.ring);
    }
}

static void a_flight_recorders_queue_holds_a_second_and_little_more(void **state)
{
    (void)state;
    size_t second = 49 * KYMO_STACKS_MAX_COPY;
    for (size_t cpus = 1; cpus <= 16; cpus++)
        assert_in_range(kymo_perf_feed_queue_limit(true, cpus), cpus * second, 2 * cpus * second);
    assert_int_equal(kymo_perf_feed_queue_limit(true, 256), 64 * KYMO_MIB);
    assert_int_equal(kymo_perf_feed_queue_limit(false, 1), 64 * KYMO_MIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names_become_attributes),
        cmocka_unit_test(bad_lists_are_explained),
        cmocka_unit_test(a_hardware_event_is_opened_on_each_kind_of_core),
        cmocka_unit_test(rings_fit_the_machine_and_the_limit_on_locked_memory),
        cmocka_unit_test(a_flight_recorders_queue_holds_a_second_and_little_more),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
