/*
 * Mappings of files that others can change, which survive SIGBUS.
 *
 * Touching a page past the end of a file raises it. The handler here puts zeros in the place of
 * that page and those after it, or of all of a shared mapping, and marks the mapping. Any other
 * SIGBUS goes to the action that was set before.
 *
 * Threads: safe from many.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* For the whole process: half the kernel's default limit on mappings. */
#define KYMO_GUARD_CAPACITY 32768

struct kymo_guard {
    uint8_t *_Atomic start;
    _Atomic size_t size;
    atomic_uint references;
    atomic_bool is_shared, is_zeroed;
    struct kymo_guard *next_free;
};

/* Both take whole pages, and return NULL with errno set. The first is only for reading. */
struct kymo_guard *kymo_guard_map(int fd, uint64_t offset, size_t size);
struct kymo_guard *kymo_guard_map_shared(int fd, size_t size);

/* A mapping stays until it has been unmapped once, and once more for each reference. */
struct kymo_guard *kymo_guard_ref(struct kymo_guard *guard);
void kymo_guard_unmap(struct kymo_guard *guard);
