/* Small macros and scope guards that every folder uses. */
#pragma once

#include <errno.h>
#include <stddef.h>
#include <stdlib.h>
#include <unistd.h>

#define KYMO_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define KYMO_MIN(a, b) ((a) < (b) ? (a) : (b))
#define KYMO_MAX(a, b) ((a) > (b) ? (a) : (b))
/* -1, 0 or 1, for qsort. */
#define KYMO_COMPARE(a, b) (((a) > (b)) - ((a) < (b)))
#define KYMO_CONTAINER_OF(pointer, type, member) \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))
#define KYMO_LIKELY(condition) __builtin_expect(!!(condition), 1)
#define KYMO_UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define KYMO_PRINTF(text, first) __attribute__((format(printf, text, first)))
#define KYMO_UNUSED __attribute__((unused))
#define KYMO_ALWAYS_INLINE static inline __attribute__((always_inline))

/* Calls `function(&variable)` when the variable leaves scope. */
#define KYMO_AUTO(function) __attribute__((cleanup(function)))
#define KYMO_AUTO_FREE KYMO_AUTO(kymo_free_pointer)
#define KYMO_AUTO_CLOSE KYMO_AUTO(kymo_close_fd)

/* Moves ownership out of a guarded variable. */
#define KYMO_TAKE_PTR(pointer)          \
    __extension__({                     \
        __auto_type taken_ = (pointer); \
        (pointer) = NULL;               \
        taken_;                         \
    })

static inline void kymo_free_pointer(void *pointer)
{
    free(*(void **)pointer);
}

/* Closes `*fd` if it is open and sets it to -1. Keeps errno. */
static inline void kymo_close_fd(int *fd)
{
    if (*fd >= 0) {
        int saved = errno;
        close(*fd);
        errno = saved;
        *fd = -1;
    }
}

static inline int kymo_take_fd(int *fd)
{
    int taken = *fd;
    *fd = -1;
    return taken;
}
