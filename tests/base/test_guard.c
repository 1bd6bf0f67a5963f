#include <sys/mman.h>

#include "base/guard.h"
#include "unit.h"

TEST(a_mapping_past_the_capacity_fails_until_another_ends)
{
    static struct kymo_guard *guards[32768];
    size_t page = (size_t)getpagesize();
    int fd = memfd_create("guarded", MFD_CLOEXEC);
    assert_int_equal(ftruncate(fd, (off_t)page), 0);
    for (size_t i = 0; i < KYMO_COUNT(guards); i++)
        assert_non_null(guards[i] =
                            i % 2 ? kymo_guard_map(fd, 0, page) : kymo_guard_map_shared(fd, page));
    errno = 0;
    assert_null(kymo_guard_map_shared(fd, page));
    assert_int_equal(errno, ENOMEM);
    assert_null(kymo_guard_map(fd, 0, page));

    kymo_guard_unmap(guards[7]);
    assert_non_null(guards[7] = kymo_guard_map_shared(fd, page));
    assert_null(kymo_guard_map_shared(fd, page));
    for (size_t i = 0; i < KYMO_COUNT(guards); i++)
        kymo_guard_unmap(guards[i]);
    close(fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_mapping_past_the_capacity_fails_until_another_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
