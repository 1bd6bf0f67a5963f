/*
 * The linker sends the command's own allocations here (--wrap), so that no caller can forget to
 * count one that failed. Of the shared libraries, only libevent can be told to do the same.
 */
#include <event2/event.h>

#include "base/shortage.h"

#define WRAP(name, parameters, arguments)                  \
    void *real_##name parameters __asm__("__real_" #name); \
    void *wrap_##name parameters __asm__("__wrap_" #name); \
    void *wrap_##name parameters                           \
    {                                                      \
        void *memory = real_##name arguments;              \
        if (!memory)                                       \
            kymo_shortage_note(ENOMEM);                    \
        return memory;                                     \
    }

/* CMakeLists.txt takes the names from these lines. */
WRAP(malloc, (size_t size), (size))
WRAP(calloc, (size_t count, size_t size), (count, size))
WRAP(realloc, (void *old, size_t size), (old, size))
WRAP(reallocarray, (void *old, size_t count, size_t size), (old, count, size))
WRAP(aligned_alloc, (size_t alignment, size_t size), (alignment, size))
WRAP(strdup, (const char *text), (text))
WRAP(strndup, (const char *text, size_t size), (text, size))

__attribute__((constructor)) static void wrap_libevent(void)
{
    event_set_mem_functions(wrap_malloc, wrap_realloc, free);
}
