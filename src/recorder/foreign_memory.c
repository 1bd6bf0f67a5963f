#include "recorder/foreign_memory.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "base/shortage.h"

/* One for the process, which turns a touch of a hole into SIGBUS. -1 with errno set. */
static int open_tripwire(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static int tripwire = -1;
    pthread_mutex_lock(&lock);
    if (tripwire < 0) {
        /* The flag spares the need for root, but came with Linux 5.11. */
        KYMO_AUTO_CLOSE int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);
        if (fd < 0 && errno == EINVAL)
            fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC);
        struct uffdio_api api = { .api = UFFD_API, .features = UFFD_FEATURE_SIGBUS };
        if (fd >= 0 && ioctl(fd, UFFDIO_API, &api) == 0)
            tripwire = kymo_take_fd(&fd);
    }
    int fd = tripwire;
    pthread_mutex_unlock(&lock);
    return fd;
}

/* False only for want of memory or descriptors, which another process could bring about. */
static bool forbid_holes(const uint8_t *start, size_t size)
{
    int tripwire = open_tripwire();
    struct uffdio_register range = { .range = { (uintptr_t)start, size },
                                     .mode = UFFDIO_REGISTER_MODE_MISSING };
    return (tripwire >= 0 && ioctl(tripwire, UFFDIO_REGISTER, &range) == 0) ||
           (errno != ENOMEM && errno != EMFILE && errno != ENFILE);
}

bool kymo_foreign_map(struct kymo_foreign_memory *memory, int fd, size_t size)
{
    *memory = (struct kymo_foreign_memory){ .fd = fd };
    size_t page = (size_t)getpagesize(), mapped = (size + page - 1) & -page;
    memory->filled = calloc(size / KYMO_FOREIGN_UNIT / 64 + 1, sizeof(*memory->filled));
    memory->guard = memory->filled ? kymo_guard_map_shared(fd, mapped) : NULL;
    if (!memory->guard || !forbid_holes(memory->guard->start, mapped)) {
        int cause = errno;
        kymo_shortage_note(cause);
        kymo_foreign_unmap(memory);
        errno = cause;
        return false;
    }
    memory->start = memory->guard->start;
    /* A child that held the mapping would hold the descriptor's locks, and a dump would fill it. */
    madvise(memory->start, mapped, MADV_DONTFORK);
    madvise(memory->start, mapped, MADV_DONTDUMP);
    return true;
}

void kymo_foreign_unmap(struct kymo_foreign_memory *memory)
{
    kymo_guard_unmap(memory->guard);
    free(memory->filled);
    *memory = (struct kymo_foreign_memory){ 0 };
}

static bool is_known(const struct kymo_foreign_memory *memory, size_t offset)
{
    size_t unit = offset / KYMO_FOREIGN_UNIT;
    return memory->filled[unit / 64] >> unit % 64 & 1;
}

static size_t next_unit(size_t offset)
{
    return (offset | (KYMO_FOREIGN_UNIT - 1)) + 1;
}

/* Reading through the descriptor gives zeros for a hole, and leaves it one. */
static void copy_and_learn(struct kymo_foreign_memory *memory, size_t from, size_t to,
                           uint8_t *copy)
{
    if (kymo_foreign_is_cut_off(memory) ||
        pread(memory->fd, copy, to - from, (off_t)from) != (ssize_t)(to - from))
        memset(copy, 0, to - from);
    for (size_t at = from; at < to; at = next_unit(at)) {
        const uint8_t *part = copy + (at - from);
        size_t unit = at / KYMO_FOREIGN_UNIT, size = KYMO_MIN(next_unit(at), to) - at;
        if (part[0] || memcmp(part, part + 1, size - 1) != 0)
            memory->filled[unit / 64] |= UINT64_C(1) << unit % 64;
    }
}

const uint8_t *kymo_foreign_read(struct kymo_foreign_memory *memory, const uint8_t *bytes,
                                 size_t size, uint8_t *spare)
{
    size_t from = (size_t)(bytes - memory->start), at = from;
    while (at < from + size && is_known(memory, at))
        at = next_unit(at);
    if (at >= from + size)
        return bytes;
    copy_and_learn(memory, from, from + size, spare);
    return spare;
}

bool kymo_foreign_is_filled(struct kymo_foreign_memory *memory, const void *bytes, size_t size)
{
    uint8_t copy[KYMO_FOREIGN_PEEK_MAX];
    size_t from = (size_t)((const uint8_t *)bytes - memory->start);
    if (!is_known(memory, from))
        copy_and_learn(memory, from, from + size, copy);
    return is_known(memory, from);
}

void kymo_foreign_forget(struct kymo_foreign_memory *memory, const uint8_t *bytes, size_t size)
{
    size_t first = (size_t)(bytes - memory->start) / KYMO_FOREIGN_UNIT;
    for (size_t unit = first; unit < first + size / KYMO_FOREIGN_UNIT; unit++)
        memory->filled[unit / 64] &= ~(UINT64_C(1) << unit % 64);
}
