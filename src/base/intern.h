/* Gives each distinct run of bytes a dense id, from 1. A zeroed table is empty. */
#pragma once

#include "base/array.h"
#include "base/buffer.h"
#include "base/map.h"

struct kymo_intern {
    struct kymo_map ids;       /* by hash */
    KYMO_ARRAY(size_t) starts; /* of each entry in `bytes`; its count is the highest id */
    struct kymo_buffer bytes;
};

/* Leaves the table empty and ready for use. */
void kymo_intern_deinit(struct kymo_intern *table);

/* The id of `bytes`, or 0 when out of memory. `added`, if given, tells whether the id is new. */
uint32_t kymo_intern_add(struct kymo_intern *table, const void *bytes, size_t size, bool *added);

/* The id of `bytes`, or 0 when absent. */
uint32_t kymo_intern_find(const struct kymo_intern *table, const void *bytes, size_t size);

/* The bytes of an id, unaligned and followed by a NUL, until the next add. `size` may be NULL. */
const char *kymo_intern_get(const struct kymo_intern *table, uint32_t id, size_t *size);
