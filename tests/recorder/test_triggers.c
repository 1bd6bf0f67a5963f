#include "recorder/cooldown.h"
#include "unit.h"

TEST(rules_parse)
{
    static const struct {
        const char *text;
        enum kymo_rule_kind kind;
        const char *subject;
        uint64_t duration_ns;
        double percent;
    } rows[] = {
        { "memory", KYMO_RULE_MEMORY, NULL, 0, 20 },
        { "memory=0", KYMO_RULE_MEMORY, NULL, 0, 0 },
        { "memory=7.5%", KYMO_RULE_MEMORY, NULL, 0, 7.5 },
        { "oom", KYMO_RULE_OOM, NULL, 0, 0 },
        { "slow=db::query:50ms", KYMO_RULE_SLOW, "db::query", 50000000, 0 },
        { "runnable=1ms", KYMO_RULE_RUNNABLE, NULL, 1000000, 0 },
        { "blocked=a=b:1s", KYMO_RULE_BLOCKED, "a=b", 1000000000, 0 },
        { "event=oom/mark_victim", KYMO_RULE_EVENT, "oom/mark_victim", 0, 0 },
    };
    struct kymo_rules rules = { 0 };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        assert_ok(kymo_rules_add(&rules, rows[i].text));
        const struct kymo_rule *rule = &rules.items[i];
        assert_int_equal(rule->kind, rows[i].kind);
        assert_string_equal(rule->subject ? rule->subject : "",
                            rows[i].subject ? rows[i].subject : "");
        assert_int_equal(rule->duration_ns, rows[i].duration_ns);
        assert_true(rule->percent == rows[i].percent);
    }
    assert_ok(kymo_rules_add(&rules, "oom"));
    assert_int_equal(rules.count, KYMO_COUNT(rows));
    assert_ptr_equal(kymo_rules_find(&rules, KYMO_RULE_OOM), &rules.items[3]);
    assert_null(kymo_rules_find(&rules, KYMO_RULE_APP));
    kymo_rules_deinit(&rules);
}

TEST(bad_rules_say_how_to_write_them)
{
    static const char *const rows[][2] = {
        { "crahs", "did you mean 'crash'" },  { "oom=1", "as oom" },
        { "memory=101%", "memory=20%" },      { "memory=nan", "memory=20%" },
        { "slow=request", "slow=SPAN:50ms" }, { "slow=:5ms", "slow=SPAN:50ms" },
        { "slow=a:soon", "not a duration" },  { "runnable", "runnable=50ms" },
        { "event=", "event=GROUP/NAME" },
    };
    struct kymo_rules rules = { 0 };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++)
        assert_error(kymo_rules_add(&rules, rows[i][0]), rows[i][1]);
    assert_int_equal(rules.count, 0);
    kymo_rules_deinit(&rules);
}

TEST(each_rule_and_user_cools_down_alone)
{
    static const struct kymo_rule rules[] = {
        { .kind = KYMO_RULE_MEMORY },
        { .kind = KYMO_RULE_OOM },
        { .kind = KYMO_RULE_SNAP },
    };
    static const struct {
        const char *name;
        size_t rule;
        uint64_t time_ns, dump, suppressed;
        uid_t user;
        enum kymo_verdict verdict;
        bool gathering;
    } rows[] = {
        { "first", 0, 10, 1, 0, 0, KYMO_VERDICT_DUMP, false },
        { "again in its window", 0, 11, 1, 0, 0, KYMO_VERDICT_MARK, true },
        { "again after it", 0, 20, 2, 0, 0, KYMO_VERDICT_SUPPRESS, false },
        { "another rule", 1, 21, 2, 0, 0, KYMO_VERDICT_DUMP, false },
        { "another user", 0, 30, 3, 0, 7, KYMO_VERDICT_DUMP, false },
        { "just too soon", 0, 109, 4, 0, 0, KYMO_VERDICT_SUPPRESS, false },
        { "cooled", 0, 110, 4, 2, 0, KYMO_VERDICT_DUMP, false },
        { "snap", 2, 111, 5, 0, 0, KYMO_VERDICT_DUMP, false },
        { "snap never cools", 2, 112, 6, 0, 0, KYMO_VERDICT_DUMP, false },
    };
    struct kymo_cooldowns cooldowns = { .duration_ns = 100 };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        struct kymo_trigger trigger = { .rule = &rules[rows[i].rule],
                                        .time_ns = rows[i].time_ns,
                                        .user = rows[i].user };
        uint64_t suppressed = 0;
        enum kymo_verdict verdict = kymo_cooldowns_judge(
            &cooldowns, rows[i].rule, &trigger, rows[i].dump, rows[i].gathering, &suppressed);
        if (verdict != rows[i].verdict || suppressed != rows[i].suppressed)
            fail_msg("%s: verdict %d, %" PRIu64 " suppressed", rows[i].name, verdict, suppressed);
    }
    kymo_cooldowns_deinit(&cooldowns);
}

TEST(marks_and_users_are_bounded)
{
    static const struct kymo_rule rule = { .kind = KYMO_RULE_APP };
    struct kymo_cooldowns cooldowns = { 0 };
    struct kymo_trigger trigger = { .rule = &rule };
    uint64_t suppressed, shown = 0;
    for (int i = 0; i < 1000; i++)
        shown += kymo_cooldowns_judge(&cooldowns, 0, &trigger, 1, i > 0, &suppressed) !=
                 KYMO_VERDICT_SUPPRESS;
    assert_int_equal(shown, KYMO_MARKS_PER_DUMP);
    kymo_cooldowns_judge(&cooldowns, 0, &trigger, 2, false, &suppressed);
    assert_int_equal(suppressed, 1000 - KYMO_MARKS_PER_DUMP);

    for (trigger.user = 1; trigger.user < 3 * KYMO_COOLDOWNS_MAX; trigger.user++)
        kymo_cooldowns_judge(&cooldowns, 0, &trigger, 2, true, &suppressed);
    assert_int_equal(cooldowns.entries.count, KYMO_COOLDOWNS_MAX + 1);
    kymo_cooldowns_deinit(&cooldowns);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rules_parse),
        cmocka_unit_test(bad_rules_say_how_to_write_them),
        cmocka_unit_test(each_rule_and_user_cools_down_alone),
        cmocka_unit_test(marks_and_users_are_bounded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
