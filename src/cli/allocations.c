/*
 * The linker sends the command's own allocations here (--wrap), so that no caller can forget to
 * count one that failed. Those inside shared libraries do not come here.
 */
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

/* This fails for bad input too. */
void *real_unpack(const void *type, void *allocator, size_t size,
                  const void *bytes) __asm__("__real_protobuf_c_message_unpack");
void *wrap_unpack(const void *type, void *allocator, size_t size,
                  const void *bytes) __asm__("__wrap_protobuf_c_message_unpack");
void *wrap_unpack(const void *type, void *allocator, size_t size, const void *bytes)
{
    errno = 0;
    void *message = real_unpack(type, allocator, size, bytes);
    if (!message)
        kymo_shortage_note(errno);
    return message;
}
