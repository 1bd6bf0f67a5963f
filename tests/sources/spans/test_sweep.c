#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "sources/spans/producer.h"
#include "unit.h"

static pthread_rwlock_t file_lock = PTHREAD_RWLOCK_INITIALIZER;

/* Takes the place of libc's. Punching a hole waits while a program holds its file's lock. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved */
int madvise(void *start, size_t size, int advice)
{
    if (advice == MADV_REMOVE && pthread_rwlock_rdlock(&file_lock) == 0)
        pthread_rwlock_unlock(&file_lock);
    return (int)syscall(SYS_madvise, start, size, advice);
}

/* Returns whether the next sweep takes this idle page. */
static bool sweeps(struct kymo_producer *producer, uint32_t page)
{
    producer->page_age[page] = UINT8_MAX;
    kymo_producer_sweep(producer, producer->swept_ns + KYMO_SECOND);
    return !producer->page_age[page];
}

TEST(a_sweep_waits_while_too_many_are_stuck)
{
    static struct kymo_producer producer;
    size_t size = (size_t)65 * KYMO_SHM_PAGE_SIZE;
    int fd = kymo_pages_create_file("test", size);
    assert_true(kymo_foreign_map(&producer.memory, fd, size));
    assert_true(kymo_pages_init(&producer.pages, producer.memory.start, size, KYMO_SHM_PAGE_SIZE));

    pthread_rwlock_wrlock(&file_lock);
    for (uint32_t page = 0; page < 65; page++)
        assert_int_equal(sweeps(&producer, page), page < 64);
    assert_int_equal(kymo_page_word(&producer.pages, 64), 0);
    pthread_rwlock_unlock(&file_lock);

    while (!sweeps(&producer, 64))
        sched_yield();
    while (producer.memory.guard->references > 1)
        sched_yield();
    for (uint32_t page = 0; page < 65; page++)
        assert_int_equal(kymo_page_word(&producer.pages, page), 0);
    kymo_foreign_unmap(&producer.memory);
    close(fd);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sweep_waits_while_too_many_are_stuck),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
