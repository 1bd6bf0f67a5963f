/*
 * Preloaded, makes calls of one process fail. Its children are left alone.
 *
 *   FAULT=memory:N   the allocation at the Nth place fails, once
 *   FAULT=famine:N   that and every later allocation fails
 *   FAULT=space:N    the Nth write to the disk is short, and every later one has no space
 *   FAULT=stutter:0  writes are interrupted and short by turns
 *
 * A place is a call stack that has not been seen before, so a sweep of N tries each once, however
 * often a loop comes by. The stack of the first failure goes to the file FAULT_LOG, as addresses
 * in the program for addr2line; if N is never reached, the number of places does.
 */
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define NEXT(name)                                               \
    __extension__({                                              \
        static __typeof__(name) *next_;                          \
        if (!next_)                                              \
            next_ = (__typeof__(name) *)dlsym(RTLD_NEXT, #name); \
        next_;                                                   \
    })

enum {
    STACK_DEPTH = 24,
    PLACE_DEPTH = 3,
    SLOTS = 1 << 15
};

static enum {
    NONE,
    MEMORY,
    FAMINE,
    SPACE,
    STUTTER
} fault;
static long chosen;
static atomic_long count;
static pid_t victim;
static dev_t disk; /* the log's: other files are the kernel's, whose writes are never short */
static char *program;
static char *log_text; /* mapped, so that it needs no descriptor and survives a crash */

__attribute__((constructor)) static void start(void)
{
    static const char *const names[] = {
        [MEMORY] = "memory:", [FAMINE] = "famine:", [SPACE] = "space:", [STUTTER] = "stutter:"
    };
    const char *order = getenv("FAULT"), *path = getenv("FAULT_LOG");
    int fd = order && path ? open(path, O_RDWR | O_CREAT | O_TRUNC, 0600) : -1;
    Dl_info info;
    struct stat status;
    void *frame;
    if (fd < 0 || fstat(fd, &status) || ftruncate(fd, 4096) ||
        !dladdr((void *)getauxval(AT_PHDR), &info) ||
        (log_text = mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED)
        abort();
    close(fd);
    backtrace(&frame, 1); /* the first call loads a library */
    program = info.dli_fbase;
    disk = status.st_dev;
    victim = getpid();
    chosen = strtol(strchr(order, ':') + 1, NULL, 10);
    for (unsigned i = MEMORY; i <= STUTTER; i++)
        if (strncmp(order, names[i], strlen(names[i])) == 0)
            fault = i;
    unsetenv("LD_PRELOAD");
}

__attribute__((destructor)) static void finish(void)
{
    if (!*log_text && getpid() == victim)
        sprintf(log_text, "places %ld", atomic_load(&count));
}

/* The calls in the program itself that led here, innermost first. */
static int own_stack(uintptr_t *calls)
{
    void *frames[STACK_DEPTH];
    int own = 0;
    for (int i = 0, depth = backtrace(frames, STACK_DEPTH); i < depth; i++)
        if ((uintptr_t)frames[i] - (uintptr_t)program < 1 << 26)
            calls[own++] = (uintptr_t)frames[i] - (uintptr_t)program - 1;
    return own;
}

static void log_stack(void)
{
    uintptr_t calls[STACK_DEPTH];
    char *at = stpcpy(log_text, "failed");
    for (int i = 0, depth = own_stack(calls); i < depth; i++)
        at += sprintf(at, " %#lx", calls[i]);
}

static bool is_new_place(const uintptr_t *calls, int depth)
{
    static _Atomic uint64_t seen[SLOTS];
    uint64_t place = 1;
    for (int i = 0; i < depth && i < PLACE_DEPTH; i++)
        place = (place + calls[i]) * 0x9e3779b97f4a7c15;
    for (size_t slot = place >> 49;; slot = (slot + 1) % SLOTS) {
        uint64_t found = 0;
        if (atomic_compare_exchange_strong(&seen[slot], &found, place) || found == place)
            return !found;
    }
}

static bool allocation_fails(void)
{
    if ((fault != MEMORY && fault != FAMINE) || getpid() != victim)
        return false;
    bool fails = count >= chosen && fault == FAMINE;
    uintptr_t calls[STACK_DEPTH];
    int depth = count < chosen || fails ? own_stack(calls) : 0;
    if (!depth) /* a sanitizer is starting a thread */
        return false;
    if (count < chosen && is_new_place(calls, depth) && ++count == chosen) {
        log_stack();
        fails = true;
    }
    if (fails)
        errno = ENOMEM;
    return fails;
}

EXPORT void *malloc(size_t size)
{
    return allocation_fails() ? NULL : NEXT(malloc)(size);
}

EXPORT void *calloc(size_t nmemb, size_t size)
{
    return allocation_fails() ? NULL : NEXT(calloc)(nmemb, size);
}

EXPORT void *realloc(void *ptr, size_t size)
{
    return size && allocation_fails() ? NULL : NEXT(realloc)(ptr, size);
}

EXPORT void *aligned_alloc(size_t alignment, size_t size)
{
    return allocation_fails() ? NULL : NEXT(aligned_alloc)(alignment, size);
}

EXPORT void *mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset)
{
    return allocation_fails() ? MAP_FAILED : NEXT(mmap)(addr, len, prot, flags, fd, offset);
}

/* How much of a write to let through; -1, with errno set, for none. */
static ssize_t writable(int fd, size_t size)
{
    struct stat status;
    if ((fault != SPACE && fault != STUTTER) || fd == STDERR_FILENO || getpid() != victim ||
        fstat(fd, &status) || status.st_dev != disk || !size)
        return (ssize_t)size;
    long number = ++count;
    if (fault == SPACE && number < chosen)
        return (ssize_t)size;
    if (!*log_text)
        log_stack();
    errno = fault == SPACE ? ENOSPC : EINTR;
    return (fault == SPACE ? number > chosen : number % 2) ? -1 : (ssize_t)(size + 1) / 2;
}

EXPORT ssize_t write(int fd, const void *buf, size_t n)
{
    ssize_t size = writable(fd, n);
    return size < 0 ? -1 : NEXT(write)(fd, buf, (size_t)size);
}

EXPORT ssize_t pwrite64(int fd, const void *buf, size_t n, off64_t offset)
{
    ssize_t size = writable(fd, n);
    return size < 0 ? -1 : NEXT(pwrite64)(fd, buf, (size_t)size, offset);
}

/* A stream socket takes half of the first piece. */
EXPORT ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    int type = 0;
    if (fault != STUTTER || getpid() != victim || !message->msg_iovlen ||
        getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){ sizeof(type) }) ||
        type != SOCK_STREAM)
        return NEXT(sendmsg)(fd, message, flags);
    if (!*log_text)
        log_stack();
    struct msghdr half = *message;
    half.msg_iov = &(struct iovec){ half.msg_iov->iov_base, (half.msg_iov->iov_len + 1) / 2 };
    half.msg_iovlen = 1;
    return NEXT(sendmsg)(fd, &half, flags);
}
