#include "base/units.h"
#include "unit.h"

TEST(parsing)
{
    static const struct {
        struct kymo_error *(*parse)(const char *, uint64_t *);
        const char *text;
        uint64_t value;
        const char *error;
    } rows[] = {
        { kymo_size_parse, "4096", 4096, NULL },
        { kymo_size_parse, "64M", 64 << 20, NULL },
        { kymo_size_parse, "64mb", 64 << 20, NULL },
        { kymo_size_parse, "1.5 GiB", 3 << 29, NULL },
        { kymo_size_parse, "", 0, "not a size" },
        { kymo_size_parse, "-1", 0, "not a size" },
        { kymo_size_parse, "1e3", 0, "not a size" },
        { kymo_size_parse, "0x10", 0, "not a size" },
        { kymo_size_parse, "1.2.3M", 0, "not a size" },
        { kymo_size_parse, "18446744073709551616", 0, "not a size" },
        { kymo_duration_parse, "50ms", 50000000, NULL },
        { kymo_duration_parse, "0.1s", 100000000, NULL },
        { kymo_duration_parse, "3", 3000000000, NULL },
        { kymo_duration_parse, "2m", 120000000000, NULL },
        { kymo_duration_parse, "7us", 7000, NULL },
        { kymo_duration_parse, "0", 0, NULL },
        { kymo_duration_parse, "ms", 0, "not a duration" },
        { kymo_duration_parse, "5 parsecs", 0, "not a duration" },
        { kymo_duration_parse, "99999999d", 0, "not a duration" },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        uint64_t value = 0;
        struct kymo_error *err = rows[i].parse(rows[i].text, &value);
        if (rows[i].error)
            assert_error(err, rows[i].error);
        else
            assert_ok(err);
        if (value != rows[i].value)
            fail_msg("'%s' gave %" PRIu64, rows[i].text, value);
    }
}

TEST(numbers_keep_to_their_range)
{
    uint64_t value = 0;
    assert_ok(kymo_number_parse("10", 1, 10, &value));
    assert_int_equal(value, 10);
    static const char *const bad[] = { "0", "11", "", "+5", " 5", "5x", "99999999999999999999" };
    for (size_t i = 0; i < KYMO_COUNT(bad); i++)
        assert_error(kymo_number_parse(bad[i], 1, 10, &value), "from 1 to 10");
}

TEST(formatting)
{
    assert_string_equal(kymo_size_format(1023).text, "1023 B");
    assert_string_equal(kymo_size_format(3 << 19).text, "1.50 MiB");
    assert_string_equal(kymo_duration_format(20149000).text, "20.1 ms");
    assert_string_equal(kymo_duration_format(9999).text, "10.0 us");
    assert_string_equal(kymo_duration_format(7200000000000).text, "7200 s");
    assert_string_equal(kymo_count_format(999).text, "999");
    assert_string_equal(kymo_count_format(UINT64_MAX).text, "18,446,744,073,709,551,615");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(parsing),
        cmocka_unit_test(numbers_keep_to_their_range),
        cmocka_unit_test(formatting),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
