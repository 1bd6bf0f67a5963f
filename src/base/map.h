/* A hash map from any 64-bit key to a nonzero number or pointer. A zeroed map is empty. */
#pragma once

#include <stdbool.h>

#include "base/hash.h"

struct kymo_map_entry {
    uint64_t key;
    union {
        uint64_t number; /* 0 in a free slot */
        void *pointer;
    };
};

struct kymo_map {
    struct kymo_map_entry *slots;
    size_t count, capacity;
};

/* `entry` points at each entry, in an order that differs between runs. Do not put or remove. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `entry` is being declared. */
#define KYMO_MAP_FOREACH(entry, map)                                     \
    for (struct kymo_map_entry *entry = kymo_map_next(map, NULL); entry; \
         (entry) = kymo_map_next(map, entry))
/* NOLINTEND(bugprone-macro-parentheses) */

void kymo_map_deinit(struct kymo_map *map);

/* The slot that holds `key`, or the free one where it belongs. The map must have slots. */
static inline struct kymo_map_entry *kymo_map_slot(const struct kymo_map *map, uint64_t key)
{
    for (size_t i = kymo_hash_u64(key);; i++) {
        struct kymo_map_entry *slot = &map->slots[i & (map->capacity - 1)];
        if (slot->key == key || !slot->number)
            return slot;
    }
}

/* 0 or NULL when absent. */
static inline uint64_t kymo_map_get_number(const struct kymo_map *map, uint64_t key)
{
    return map->slots ? kymo_map_slot(map, key)->number : 0;
}

static inline void *kymo_map_get(const struct kymo_map *map, uint64_t key)
{
    return map->slots ? kymo_map_slot(map, key)->pointer : NULL;
}

/* Makes room for `count` entries in all; false when out of memory. */
bool kymo_map_reserve(struct kymo_map *map, size_t count);

/* Adds or replaces; false when out of memory. */
bool kymo_map_put_number(struct kymo_map *map, uint64_t key, uint64_t number);
bool kymo_map_put(struct kymo_map *map, uint64_t key, void *pointer);

/* Returns what was there, or NULL. */
void *kymo_map_remove(struct kymo_map *map, uint64_t key);

/* Removes each entry for which `drop` returns true. It may see a kept entry twice. */
void kymo_map_remove_if(struct kymo_map *map, bool (*drop)(struct kymo_map_entry *, void *context),
                        void *context);

struct kymo_map_entry *kymo_map_next(const struct kymo_map *map, struct kymo_map_entry *previous);
