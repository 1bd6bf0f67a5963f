/*
 * The linker sends the command's own allocations here (--wrap), so that no caller can forget to
 * count one that failed. Those inside shared libraries do not come here.
 */
#include <sys/mman.h>

#include "base/shortage.h"

/* A failure's errno tells whether memory was the cause. */
#define WRAP(name, failure, parameters, arguments)         \
    void *real_##name parameters __asm__("__real_" #name); \
    void *wrap_##name parameters __asm__("__wrap_" #name); \
    void *wrap_##name parameters                           \
    {                                                      \
        int saved = errno;                                 \
        errno = 0;                                         \
        void *memory = real_##name arguments;              \
        if (memory == (failure))                           \
            kymo_shortage_note(errno);                     \
        else                                               \
            errno = saved;                                 \
        return memory;                                     \
    }

/* CMakeLists.txt takes the names from these lines. */
WRAP(malloc, NULL, (size_t size), (size))
WRAP(calloc, NULL, (size_t count, size_t size), (count, size))
WRAP(realloc, NULL, (void *old, size_t size), (old, size))
WRAP(reallocarray, NULL, (void *old, size_t count, size_t size), (old, count, size))
WRAP(aligned_alloc, NULL, (size_t alignment, size_t size), (alignment, size))
WRAP(strdup, NULL, (const char *text), (text))
WRAP(strndup, NULL, (const char *text, size_t size), (text, size))
WRAP(mmap, MAP_FAILED, (void *at, size_t size, int access, int flags, int fd, off_t offset),
     (at, size, access, flags, fd, offset))
WRAP(protobuf_c_message_unpack, NULL,
     (const void *type, void *allocator, size_t size, const void *bytes),
     (type, allocator, size, bytes))
