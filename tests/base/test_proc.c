#include "unit.h"

#include "base/cgroup.h"
#include "base/clock.h"
#include "base/proc.h"

#define AFTER_NAME                                                                           \
    " S 41 7 7 0 -1 4194308 0 0 0 0 0 0 0 0 20 0 1 0 1234 0 0 0 0 0 0 0 0 0 0 0 0 0 0 0 17 " \
    "0 0 0 0 0 0 0 0 0 0 0 0 0 139\n"

TEST(stat_is_read_whatever_the_name_holds)
{
    static const struct {
        const char *text, *name; /* the name is NULL if the text is bad */
    } rows[] = {
        { "7 (sh)" AFTER_NAME, "sh" },
        { "7 (a) R 1 (b\n)" AFTER_NAME, "a) R 1 (b\n" },
        { "7 (kworker/0:1-events_unbound)" AFTER_NAME, "kworker/0:1" },
        { "7 (kworker/R-kvfree_rcu_reclaim)" AFTER_NAME, "kworker/R-kvfre" },
        { "7 ()" AFTER_NAME, "" },
        { "7 (sh) S 41 7", NULL },
        { "7 (sh)", NULL },
        { "7 )sh(" AFTER_NAME, NULL },
        { "", NULL },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        struct kymo_task_stat stat;
        assert_int_equal(kymo_task_stat_parse(rows[i].text, &stat), rows[i].name != NULL);
        if (!rows[i].name)
            continue;
        assert_string_equal(stat.name, rows[i].name);
        assert_int_equal(stat.parent_pid, 41);
        assert_int_equal(stat.start_ns, 1234 * kymo_proc_tick_ns());
        assert_true(stat.is_exiting);
        assert_int_equal(stat.wait_status, 139);
    }
}

TEST(status_gives_the_innermost_id)
{
    static const struct {
        const char *ids;
        pid_t inner_tid;
    } rows[] = { { "NSpid:\t901\n", 0 }, { "NSpid:\t901\t30\t2\nNSpgid:\t5\t6\n", 2 }, { "", 0 } };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        char text[256];
        snprintf(text, sizeof(text), "Name:\t\\nTgid:\t1\nTgid:\t900\nUid:\t1000\t0\t0\t0\n%s",
                 rows[i].ids);
        struct kymo_task_status status;
        assert_true(kymo_task_status_parse(text, &status));
        assert_int_equal(status.pid, 900);
        assert_int_equal(status.user, 1000);
        assert_int_equal(status.inner_tid, rows[i].inner_tid);
    }
}

TEST(this_process_agrees_with_its_system_calls)
{
    struct kymo_task_stat stat;
    assert_true(kymo_task_stat_read(getpid(), gettid(), &stat));
    assert_int_equal(stat.parent_pid, getppid());
    assert_false(stat.is_exiting);
    assert_in_range(kymo_clock_now() - stat.start_ns, 0, 600 * KYMO_SECOND);

    struct kymo_pids tids = { 0 };
    assert_true(kymo_proc_list(getpid(), &tids));
    assert_int_equal(tids.items[0], gettid());
    free(tids.items);
}

TEST(a_cgroup_contains_only_what_is_below_it)
{
    static const struct {
        const char *outer, *inner;
        bool contains;
    } rows[] = {
        { "/a", "/a", true },   { "/a", "/a/b", true },  { "/", "/a", true },
        { "/a", "/ab", false }, { "/a/b", "/a", false }, { "/", "/../a", false },
        { "/", "/..a", true },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++)
        if (kymo_cgroup_contains(rows[i].outer, rows[i].inner) != rows[i].contains)
            fail_msg("%s and %s", rows[i].outer, rows[i].inner);
    char *name = NULL;
    assert_error(kymo_cgroup_name("/proc", &name), "not a cgroup");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stat_is_read_whatever_the_name_holds),
        cmocka_unit_test(status_gives_the_innermost_id),
        cmocka_unit_test(this_process_agrees_with_its_system_calls),
        cmocka_unit_test(a_cgroup_contains_only_what_is_below_it),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
