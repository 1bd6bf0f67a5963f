#include <limits.h>
#include <sys/stat.h>

#include "sources/ftrace/stall.h"
#include "unit.h"

static char top[] = "/tmp/kymo-stall-XXXXXX";

static const char *path_of(int cgroup, const char *file)
{
    static char path[PATH_MAX];
    (void)snprintf(path, sizeof(path), "%s/%d%s", top, cgroup, file);
    return path;
}

static void set_total(int cgroup, int stalled_us)
{
    FILE *file = fopen(path_of(cgroup, "/memory.pressure"), "we");
    assert_non_null(file);
    (void)fprintf(file, "some avg10=0.00 total=%d\n", stalled_us);
    assert_int_equal(fclose(file), 0);
}

TEST(cgroups_past_the_limit_wait_for_the_next_measurement)
{
    struct kymo_stall stall = { 0 };
    double percent;
    assert_non_null(mkdtemp(top));
    for (int cgroup = 1; cgroup <= 17; cgroup++) {
        assert_int_equal(mkdir(path_of(cgroup, ""), 0700), 0);
        set_total(cgroup, 0);
        assert_int_equal(kymo_stall_add_cgroup(&stall, path_of(cgroup, ""), cgroup), cgroup <= 16);
    }
    set_total(17, 1000);
    assert_null(kymo_stall_worst(&stall, &percent));
    set_total(16, 1000);
    assert_int_equal(kymo_stall_worst(&stall, &percent)->tid, 16);

    kymo_stall_clear(&stall);
    assert_true(kymo_stall_add_cgroup(&stall, path_of(17, ""), 17));
    kymo_stall_clear(&stall);
    for (int cgroup = 1; cgroup <= 17; cgroup++) {
        unlink(path_of(cgroup, "/memory.pressure"));
        rmdir(path_of(cgroup, ""));
    }
    rmdir(top);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cgroups_past_the_limit_wait_for_the_next_measurement),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
