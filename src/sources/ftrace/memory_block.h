/* The blocks of stalls and resident sizes. */
#pragma once

#include "recorder/block.h"
#include "recorder/catalog.h"

struct kymo_memory_entry {
    struct kymo_thread *thread; /* a reference, which the block takes */
    uint64_t time_ns;
    uint64_t value; /* a size in bytes; or when a stall ended, 0 if it has not */
    uint32_t cpu;
    uint8_t kind; /* the kernel's `member` of a size, or an index into kymo_stall_kinds */
    bool is_stall;
};

/* NULL when out of memory; the references are taken either way. */
struct kymo_block *kymo_memory_block_create(const struct kymo_memory_entry *entries, size_t count);
