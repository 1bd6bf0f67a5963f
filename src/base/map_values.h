/* For maps whose values are allocated structs. */
#pragma once

#include "base/macros.h"
#include "base/map.h"

/* The value of `key`, first adding `size` zeroed bytes if it has none. NULL when out of memory. */
static inline void *kymo_map_get_or_add(struct kymo_map *map, uint64_t key, size_t size)
{
    void *value = kymo_map_get(map, key);
    if (value)
        return value;
    KYMO_AUTO_FREE void *added = calloc(1, size);
    return added && kymo_map_put(map, key, added) ? KYMO_TAKE_PTR(added) : NULL;
}
