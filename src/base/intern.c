#include "base/intern.h"

#include <assert.h>

void kymo_intern_deinit(struct kymo_intern *table)
{
    kymo_map_deinit(&table->ids);
    free(table->starts.items);
    kymo_buffer_deinit(&table->bytes);
    *table = (struct kymo_intern){ 0 };
}

const char *kymo_intern_get(const struct kymo_intern *table, uint32_t id, size_t *size)
{
    assert(id && id <= table->starts.count);
    size_t start = table->starts.items[id - 1];
    if (size)
        *size =
            (id < table->starts.count ? table->starts.items[id] : table->bytes.size) - start - 1;
    return (const char *)table->bytes.data + start;
}

/* Entries with equal hashes take consecutive keys. On a miss, `*key` is the first free one. */
static uint32_t find(const struct kymo_intern *table, const void *bytes, size_t size, uint64_t *key)
{
    for (*key = kymo_hash_bytes(bytes, size);; ++*key) {
        uint32_t id = (uint32_t)kymo_map_get_number(&table->ids, *key);
        if (!id)
            return 0;
        size_t found_size;
        const char *found = kymo_intern_get(table, id, &found_size);
        if (found_size == size && (!size || memcmp(found, bytes, size) == 0))
            return id;
    }
}

uint32_t kymo_intern_find(const struct kymo_intern *table, const void *bytes, size_t size)
{
    uint64_t key;
    return find(table, bytes, size, &key);
}

uint32_t kymo_intern_add(struct kymo_intern *table, const void *bytes, size_t size, bool *added)
{
    uint64_t key;
    uint32_t id = find(table, bytes, size, &key);
    bool is_new = !id && table->starts.count < UINT32_MAX &&
                  KYMO_ARRAY_RESERVE(&table->starts, 1) &&
                  kymo_buffer_reserve(&table->bytes, size + 1) &&
                  kymo_map_put_number(&table->ids, key, table->starts.count + 1);
    if (is_new) {
        table->starts.items[table->starts.count++] = table->bytes.size;
        kymo_buffer_append(&table->bytes, bytes, size);
        kymo_buffer_append(&table->bytes, "", 1);
        id = (uint32_t)table->starts.count;
    }
    if (added)
        *added = is_new;
    return id;
}
