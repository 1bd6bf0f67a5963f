/*
 * Read-only file mappings that survive truncation.
 *
 * Touching a page past the end of a file raises SIGBUS. The handler here puts zeros in its place
 * and marks the mapping; any other SIGBUS goes to the action that was set before.
 *
 * Threads: safe from many.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* For the whole process: half the kernel's default limit on mappings. */
#define KYMO_GUARD_CAPACITY 32768

struct kymo_guard {
    uint8_t *_Atomic start;
    _Atomic size_t size;
    atomic_bool truncated;
    struct kymo_guard *next_free;
};

/* `offset` and `size` are whole pages. */
struct kymo_error *kymo_guard_map(int fd, uint64_t offset, size_t size, struct kymo_guard **out);
void kymo_guard_unmap(struct kymo_guard *guard);
