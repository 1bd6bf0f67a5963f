/* A growable array of any type. A zeroed one is empty; free `items` when done. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>

#define KYMO_ARRAY(type)        \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }

/* Makes room for `extra` more items; false when out of memory. */
#define KYMO_ARRAY_RESERVE(array, extra)                                            \
    ((array)->capacity - (array)->count >= (extra) ||                               \
     kymo_array_grow(&(array)->items, &(array)->capacity, (array)->count + (extra), \
                     sizeof(__typeof__(*(array)->items))))

/* Appends an item; false when out of memory. */
#define KYMO_ARRAY_PUSH(array, ...)  \
    (KYMO_ARRAY_RESERVE(array, 1) && \
     ((array)->items[(array)->count] = (__VA_ARGS__), ++(array)->count))

/* For an array that is filled again and again: gives back half of what only a burst needed. */
#define KYMO_ARRAY_TRIM(array)                                           \
    kymo_array_trim(&(array)->items, &(array)->capacity, (array)->count, \
                    sizeof(__typeof__(*(array)->items)))

/* qsort() must not be given an empty array's NULL. */
#define KYMO_ARRAY_SORT(array, compare)                                                        \
    ((array)->count                                                                            \
         ? qsort((array)->items, (array)->count, sizeof(__typeof__(*(array)->items)), compare) \
         : (void)0)

/* `item` points at each item in turn. */
#define KYMO_ARRAY_FOREACH(item, array)                        \
    for (__typeof__(*(array)->items) *(item) = (array)->items; \
         (item) && (item) < (array)->items + (array)->count; (item)++)

/* `item` points at each of the first `limit` items. */
/* NOLINTBEGIN(bugprone-macro-parentheses): it declares `item` */
#define KYMO_ARRAY_FOREACH_FIRST(item, array, limit)         \
    for (__typeof__(&*(array)->items) item = (array)->items; \
         (item) && (item) < (array)->items + KYMO_MIN((array)->count, limit); (item)++)
/* NOLINTEND(bugprone-macro-parentheses) */

bool kymo_array_grow(void *items_pointer, size_t *capacity, size_t needed, size_t item_size);
void kymo_array_trim(void *items_pointer, size_t *capacity, size_t count, size_t item_size);
