#include "base/map.h"

#include <assert.h>
#include <stdlib.h>

void kymo_map_deinit(struct kymo_map *map)
{
    free(map->slots);
    *map = (struct kymo_map){ 0 };
}

static bool resize(struct kymo_map *map, size_t capacity)
{
    struct kymo_map resized = { .count = map->count, .capacity = capacity };
    resized.slots = calloc(capacity, sizeof(*resized.slots));
    if (!resized.slots)
        return false;
    KYMO_MAP_FOREACH(entry, map)
        *kymo_map_slot(&resized, entry->key) = *entry;
    free(map->slots);
    *map = resized;
    return true;
}

bool kymo_map_reserve(struct kymo_map *map, size_t count)
{
    size_t capacity = map->capacity ? map->capacity : 8;
    while (capacity < count * 2)
        capacity *= 2;
    return capacity == map->capacity || resize(map, capacity);
}

bool kymo_map_put_number(struct kymo_map *map, uint64_t key, uint64_t number)
{
    assert(number);
    if (map->count * 2 >= map->capacity && !kymo_map_reserve(map, map->count + 1))
        return false;
    struct kymo_map_entry *slot = kymo_map_slot(map, key);
    map->count += !slot->number;
    *slot = (struct kymo_map_entry){ .key = key, .number = number };
    return true;
}

bool kymo_map_put(struct kymo_map *map, uint64_t key, void *pointer)
{
    return kymo_map_put_number(map, key, (uintptr_t)pointer);
}

/* Frees a slot, and moves back the later entries that a search could no longer reach. */
static void vacate(struct kymo_map *map, size_t hole)
{
    size_t mask = map->capacity - 1;
    for (size_t i = (hole + 1) & mask; map->slots[i].number; i = (i + 1) & mask) {
        size_t home = kymo_hash_u64(map->slots[i].key);
        if (((i - home) & mask) >= ((i - hole) & mask)) {
            map->slots[hole] = map->slots[i];
            hole = i;
        }
    }
    map->slots[hole] = (struct kymo_map_entry){ 0 };
    map->count--;
}

void *kymo_map_remove(struct kymo_map *map, uint64_t key)
{
    if (!map->slots)
        return NULL;
    struct kymo_map_entry *slot = kymo_map_slot(map, key);
    void *pointer = slot->pointer;
    if (pointer)
        vacate(map, (size_t)(slot - map->slots));
    return pointer;
}

void kymo_map_remove_if(struct kymo_map *map, bool (*drop)(struct kymo_map_entry *, void *context),
                        void *context)
{
    for (size_t i = 0; i < map->capacity; i++)
        while (map->slots[i].number && drop(&map->slots[i], context))
            vacate(map, i);
}

struct kymo_map_entry *kymo_map_next(const struct kymo_map *map, struct kymo_map_entry *previous)
{
    for (size_t i = previous ? (size_t)(previous - map->slots) + 1 : 0; i < map->capacity; i++)
        if (map->slots[i].number)
            return &map->slots[i];
    return NULL;
}
