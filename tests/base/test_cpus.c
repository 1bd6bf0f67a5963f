#include "base/cpus.h"
#include "unit.h"

TEST(lists_are_parsed)
{
    static const struct {
        const char *text;
        bool valid;
        unsigned count, limit;
        uint64_t first_word;
    } rows[] = {
        { "0\n", true, 1, 1, 0x1 }, { "0-3,8,62-65\n", true, 9, 66, 0xc00000000000010f },
        { "\n", true, 0, 0, 0 },    { "8191", true, 1, 8192, 0 },
        { .text = "8192" },         { .text = "3-1" },
        { .text = "0-3,2" },        { .text = "0-" },
        { .text = "one" },          { .text = "99999999999999999999" },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        struct kymo_cpus cpus;
        bool valid = kymo_cpus_parse(rows[i].text, &cpus);
        if (valid != rows[i].valid ||
            (valid && (cpus.count != rows[i].count || cpus.limit != rows[i].limit ||
                       cpus.bits[0] != rows[i].first_word)))
            fail_msg("\"%s\": valid=%d count=%u", rows[i].text, valid, cpus.count);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lists_are_parsed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
