/*
 * Where the functions of an ELF file start and end, by its unwind index, which stripping leaves.
 *
 * A zeroed list is empty; free its items. Threads: any, once it has been read.
 */
#pragma once

#include "base/array.h"
#include "image/binary.h"

struct kymo_bounds {
    KYMO_ARRAY(struct kymo_range) functions; /* in order */
};

/* A file with no index, or one of an unusual form, has no functions. False when out of memory. */
bool kymo_bounds_read(int fd, struct kymo_bounds *out);

/* Sets `*range` to the function that holds `address`; if none does, to the hole, and gives false.
 */
bool kymo_bounds_find(const struct kymo_bounds *bounds, uint64_t address, struct kymo_range *range);
