#include "base/guard.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "base/error.h"

/* A fixed table, so that the handler can search it with no lock. */
static struct kymo_guard guards[KYMO_GUARD_CAPACITY];
static _Atomic size_t guards_used;
static struct kymo_guard *free_guards;
static struct sigaction previous_action;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int protection(bool is_shared)
{
    return is_shared ? PROT_READ | PROT_WRITE : PROT_READ;
}

/*
 * Shared zeros, unlike private ones that can be written, do not count against `ulimit -d`. These
 * are bare system calls because a sanitizer would count mmap() as a write to the pages.
 */
static long map_zeros(uint8_t *start, size_t size, bool is_shared)
{
    int flags = MAP_ANONYMOUS | MAP_NORESERVE | (is_shared ? MAP_SHARED : MAP_PRIVATE);
    return syscall(SYS_mmap, start, size, protection(is_shared), flags | (start ? MAP_FIXED : 0),
                   -1, 0);
}

/* A kernel may refuse this much, so the zeros are made elsewhere first. */
static bool replace_all(uint8_t *start, size_t size)
{
    long zeros = map_zeros(NULL, size, true);
    return zeros != -1 &&
           syscall(SYS_mremap, zeros, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start) != -1;
}

static bool repair(uintptr_t address)
{
    for (struct kymo_guard *guard = guards; guard < guards + guards_used; guard++) {
        uint8_t *start = guard->start;
        size_t size = guard->size, page = (size_t)getpagesize();
        if (!start || address - (uintptr_t)start >= size || guard->start != start)
            continue;
        size_t kept = (address - (uintptr_t)start) & -page;
        guard->is_zeroed = true;
        if (guard->is_shared)
            return replace_all(start, size) || map_zeros(start + kept, page, true) != -1;
        return map_zeros(start + kept, size - kept, false) != -1;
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
    /* It may have been inherited as blocked, and would then kill. */
    sigset_t bus_error;
    sigemptyset(&bus_error);
    sigaddset(&bus_error, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &bus_error, NULL);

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

static struct kymo_guard *map(int fd, uint64_t offset, size_t size, bool is_shared)
{
    void *start = mmap(NULL, size, protection(is_shared), is_shared ? MAP_SHARED : MAP_PRIVATE, fd,
                       (off_t)offset);
    if (start == MAP_FAILED)
        return NULL;
    struct kymo_guard *guard = take_guard();
    if (!guard) {
        munmap(start, size);
        errno = ENOMEM; /* as the kernel says at its own limit */
        return NULL;
    }
    guard->references = 1;
    guard->is_shared = is_shared;
    guard->is_zeroed = false;
    guard->size = size;
    guard->start = start;
    return guard;
}

struct kymo_guard *kymo_guard_map(int fd, uint64_t offset, size_t size)
{
    return map(fd, offset, size, false);
}

struct kymo_guard *kymo_guard_map_shared(int fd, size_t size)
{
    return map(fd, 0, size, true);
}

struct kymo_guard *kymo_guard_ref(struct kymo_guard *guard)
{
    guard->references++;
    return guard;
}

void kymo_guard_unmap(struct kymo_guard *guard)
{
    if (!guard || --guard->references)
        return;
    munmap(atomic_exchange(&guard->start, NULL), guard->size);
    pthread_mutex_lock(&lock);
    guard->next_free = free_guards;
    free_guards = guard;
    pthread_mutex_unlock(&lock);
}
