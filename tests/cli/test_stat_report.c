/* What only hardware counters produce: ratios, multiplexing, and a counter that never ran. */
#include "cli/stat_report.h"
#include "unit.h"

static char output[2048];

static void print(bool json)
{
    struct kymo_perf_events events = { 0 };
    assert_ok(kymo_perf_events_parse("cycles,instructions,branches", "/nonexistent", &events));
    struct kymo_stat_report report = {
        .target = &(struct kymo_target){ .kind = KYMO_TARGET_MACHINE },
        .elapsed_ns = 2000000000,
        .events = &events,
        .totals = { { 4000, 100, 100, 0 }, { 1500, 100, 25, 0 }, { 0, 100, 0, 0 } },
    };
    FILE *out = fmemopen(output, sizeof(output), "w");
    if (json)
        assert_ok(kymo_stat_report_json(&report, out));
    else
        kymo_stat_report_text(&report, out);
    fclose(out);
    free(events.items);
}

TEST(text_is_scaled_and_says_so)
{
    print(false);
    assert_string_equal(output,
                        "\nCounts for the machine:\n\n"
                        "               4,000  cycles        2,000/s\n"
                        "               6,000  instructions  1.50 per cycle  (scaled from 25.0% of "
                        "the time)\n"
                        "         not counted  branches      its counter was never free\n"
                        "          2000.00 ms  elapsed\n");
}

TEST(json_has_no_value_for_a_counter_that_never_ran)
{
    print(true);
    assert_non_null(
        strstr(output, "\"instructions\",\"value\":6000,\"unit\":\"count\",\"raw\":1500"));
    assert_non_null(strstr(output, "\"branches\",\"unit\""));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_is_scaled_and_says_so),
        cmocka_unit_test(json_has_no_value_for_a_counter_that_never_ran),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
