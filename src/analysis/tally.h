/* Keeping running totals in a KYMO_ARRAY: by index or by key, each starting at zero. */
#pragma once

#include "base/array.h"
#include "base/error.h"
#include "base/map.h"

/* Points at item `index`, after growing the array with zeroed items if need be; or NULL. */
#define KYMO_ARRAY_SLOT(array, index)                                                       \
    __extension__({                                                                         \
        size_t index_ = (index);                                                            \
        __auto_type slot_ = KYMO_LIKELY(index_ < (array)->count)                            \
                                ? &(array)->items[index_]                                   \
                                : (__typeof__((array)->items))kymo_tally_extend(            \
                                      &(array)->items, &(array)->count, &(array)->capacity, \
                                      index_, sizeof(__typeof__(*(array)->items)));         \
        slot_;                                                                              \
    })

/* Points at the item that `places` has for `key`, appending a zeroed one if need be; or NULL. */
#define KYMO_ARRAY_BY_KEY(array, places, key)                          \
    __extension__({                                                    \
        size_t place_ = kymo_tally_place(places, key, (array)->count); \
        place_ ? KYMO_ARRAY_SLOT(array, place_ - 1) : NULL;            \
    })

/* The same for a key that is a dense id, which is quicker. */
typedef KYMO_ARRAY(uint32_t) kymo_places; /* by id: an index plus one, or 0 */
#define KYMO_ARRAY_BY_ID(array, places, id)                  \
    __extension__({                                          \
        uint32_t *place_ = KYMO_ARRAY_SLOT(places, id);      \
        if (place_ && !*place_)                              \
            *place_ = (uint32_t)(array)->count + 1;          \
        place_ ? KYMO_ARRAY_SLOT(array, *place_ - 1) : NULL; \
    })

void *kymo_tally_extend(void *items_pointer, size_t *count, size_t *capacity, size_t index,
                        size_t item_size);

/* The key's index plus one, which is `count` plus one for a new key; 0 when out of memory. */
static inline size_t kymo_tally_place(struct kymo_map *places, uint64_t key, size_t count)
{
    size_t place = kymo_map_get_number(places, key);
    return place ? place : kymo_map_put_number(places, key, count + 1) ? count + 1 : 0;
}

static inline struct kymo_error *kymo_error_unless(bool allocated)
{
    return KYMO_LIKELY(allocated) ? NULL : kymo_error_no_memory();
}
