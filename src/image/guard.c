#include "image/guard.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>

/* A fixed table, so that the handler can search it with no lock. */
static struct kymo_guard guards[KYMO_GUARD_CAPACITY];
static _Atomic size_t guards_used;
static struct kymo_guard *free_guards;
static struct sigaction previous_action;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static bool repair(uintptr_t address)
{
    for (struct kymo_guard *guard = guards; guard < guards + guards_used; guard++) {
        uint8_t *start = guard->start;
        size_t size = guard->size;
        if (!start || address - (uintptr_t)start >= size || guard->start != start)
            continue;
        size_t kept = (address - (uintptr_t)start) & -(size_t)getpagesize();
        guard->truncated = true;
        /* The bare system call: a sanitizer would count mmap() as a write to the pages. */
        return syscall(SYS_mmap, start + kept, size - kept, PROT_READ,
                       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != -1;
    }
    return false;
}

static void on_bus_error(int number, siginfo_t *info, KYMO_UNUSED void *context)
{
    int saved = errno;
    if (info->si_code != BUS_ADRERR || !repair((uintptr_t)info->si_addr)) {
        sigaction(number, &previous_action, NULL);
        (void)raise(number);
    }
    errno = saved;
}

static struct kymo_guard *take_guard(void)
{
    pthread_mutex_lock(&lock);
    struct sigaction ours = { .sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO }, found;
    if (sigaction(SIGBUS, &ours, &found) == 0 && found.sa_sigaction != on_bus_error)
        previous_action = found;

    struct kymo_guard *guard = free_guards;
    if (guard)
        free_guards = guard->next_free;
    else if (guards_used < KYMO_GUARD_CAPACITY)
        guard = &guards[guards_used++];
    pthread_mutex_unlock(&lock);
    return guard;
}

struct kymo_error *kymo_guard_map(int fd, uint64_t offset, size_t size, struct kymo_guard **out)
{
    void *start = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, (off_t)offset);
    if (start == MAP_FAILED)
        return kymo_error_from_errno(errno, "cannot map %zu bytes", size);

    struct kymo_guard *guard = take_guard();
    if (!guard) {
        munmap(start, size);
        return kymo_error_format(KYMO_ERROR_LIMIT, "%d sections are mapped or pinned; unpin some",
                                 KYMO_GUARD_CAPACITY);
    }
    guard->truncated = false;
    guard->size = size;
    guard->start = start;
    *out = guard;
    return NULL;
}

void kymo_guard_unmap(struct kymo_guard *guard)
{
    if (!guard)
        return;
    munmap(atomic_exchange(&guard->start, NULL), guard->size);
    pthread_mutex_lock(&lock);
    guard->next_free = free_guards;
    free_guards = guard;
    pthread_mutex_unlock(&lock);
}
