/* The ids of sections, and their shared mappings. */
#include <inttypes.h>

#include "base/guard.h"
#include "image/internal.h"

/* A section at a load address, or the extent of the file that such sections share. */
struct kymo_section_node {
    struct kymo_section section;      /* an extent's address is 0 */
    struct kymo_section_node *extent; /* NULL in an extent */
    struct kymo_resident *mapping;    /* of an extent */
    struct kymo_section_node *next;   /* with the same hash */
    uint32_t id, references;
};

struct mapping {
    struct kymo_resident resident;
    struct kymo_guard *guard;
    const uint8_t *bytes;
};

static uint64_t hash_of(const struct kymo_section *section)
{
    return kymo_hash_bytes(section, sizeof(*section));
}

static struct kymo_section_node *find_node(const struct kymo_map *map,
                                           const struct kymo_section *section)
{
    struct kymo_section_node *node = kymo_map_get(map, hash_of(section));
    while (node && memcmp(&node->section, section, sizeof(*section)) != 0)
        node = node->next;
    return node;
}

/* Takes a reference to the equal node, which is made if there is none. NULL when out of memory. */
static struct kymo_section_node *hold_node(struct kymo_map *map, const struct kymo_section *section)
{
    struct kymo_section_node *node = find_node(map, section);
    if (node)
        return node->references < UINT32_MAX && ++node->references ? node : NULL;

    uint64_t hash = hash_of(section);
    node = malloc(sizeof(*node));
    if (!node)
        return NULL;
    *node = (struct kymo_section_node){ .section = *section,
                                        .next = kymo_map_get(map, hash),
                                        .references = 1 };
    if (kymo_map_put(map, hash, node))
        return node;
    free(node);
    return NULL;
}

static void remove_node(struct kymo_map *map, struct kymo_section_node *node)
{
    struct kymo_map_entry *entry = kymo_map_slot(map, hash_of(&node->section));
    struct kymo_section_node *first = entry->pointer, **link = &first;
    while (*link != node)
        link = &(*link)->next;
    *link = node->next;
    if (first)
        entry->pointer = first;
    else
        kymo_map_remove(map, entry->key);
    free(node);
}

static struct kymo_section clipped(const struct kymo_section *section)
{
    uint64_t file_size = (uint64_t)kymo_image_of(section->binary)->info.st_size;
    uint64_t left = section->offset < file_size ? file_size - section->offset : 0;
    struct kymo_section result = *section;
    result.size = KYMO_MIN(section->size, left);
    return result;
}

static uint32_t add_locked(struct kymo_sections *sections, const struct kymo_section *section)
{
    /* Reserved now, so that neither this function's end nor a release can fail. */
    size_t may_be_freed = sections->by_id.count + 1 - sections->free_ids.count;
    if (sections->by_id.count == UINT32_MAX || !KYMO_ARRAY_RESERVE(&sections->by_id, 1) ||
        !KYMO_ARRAY_RESERVE(&sections->free_ids, may_be_freed))
        return 0;

    struct kymo_section_node *node = hold_node(&sections->placed, section);
    if (!node || node->id)
        return node ? node->id : 0;

    struct kymo_section extent = { section->binary, section->offset, section->size, 0 };
    node->extent = hold_node(&sections->extents, &extent);
    if (!node->extent) {
        remove_node(&sections->placed, node);
        return 0;
    }
    node->id = sections->free_ids.count ? sections->free_ids.items[--sections->free_ids.count]
                                        : (uint32_t)++sections->by_id.count;
    sections->by_id.items[node->id - 1] = node;
    kymo_binary_ref(section->binary);
    return node->id;
}

struct kymo_error *kymo_section_add(struct kymo_image_cache *cache,
                                    const struct kymo_section *section, uint32_t *id)
{
    struct kymo_section kept = clipped(section);
    if (!kept.size)
        return kymo_error_format(KYMO_ERROR_INVALID, "%s has no bytes at offset %#" PRIx64,
                                 section->binary->path, section->offset);

    kymo_residents_lock_write(&cache->residents);
    *id = add_locked(&cache->sections, &kept);
    kymo_residents_unlock_write(&cache->residents);
    return *id ? NULL : kymo_error_no_memory();
}

uint32_t kymo_section_find(struct kymo_image_cache *cache, const struct kymo_section *section)
{
    struct kymo_section kept = clipped(section);
    struct kymo_stripe *stripe = kymo_residents_lock_read(&cache->residents);
    const struct kymo_section_node *node = find_node(&cache->sections.placed, &kept);
    uint32_t id = node ? node->id : 0;
    kymo_residents_unlock_read(stripe);
    return id;
}

static struct kymo_section_node *node_of(const struct kymo_sections *sections, uint32_t id)
{
    return id && id <= sections->by_id.count ? sections->by_id.items[id - 1] : NULL;
}

static struct kymo_error *unknown_id(uint32_t id)
{
    return kymo_error_format(KYMO_ERROR_NOT_FOUND, "no section has id %" PRIu32, id);
}

struct kymo_error *kymo_section_lookup(struct kymo_image_cache *cache, uint32_t id,
                                       struct kymo_section *out)
{
    struct kymo_stripe *stripe = kymo_residents_lock_read(&cache->residents);
    const struct kymo_section_node *node = node_of(&cache->sections, id);
    if (node)
        *out = node->section;
    kymo_residents_unlock_read(stripe);
    return node ? NULL : unknown_id(id);
}

struct kymo_error *kymo_section_release(struct kymo_image_cache *cache, uint32_t id)
{
    struct kymo_sections *sections = &cache->sections;
    struct kymo_binary *binary = NULL;

    kymo_residents_lock_write(&cache->residents);
    struct kymo_section_node *node = node_of(sections, id);
    bool known = node;
    if (node && --node->references == 0) {
        if (--node->extent->references == 0) {
            kymo_residents_drop(&cache->residents, node->extent->mapping);
            remove_node(&sections->extents, node->extent);
        }
        binary = node->section.binary;
        remove_node(&sections->placed, node);
        sections->by_id.items[id - 1] = NULL;
        sections->free_ids.items[sections->free_ids.count++] = id;
    }
    kymo_residents_unlock_write(&cache->residents);

    kymo_binary_unref(binary);
    return known ? NULL : unknown_id(id);
}

void kymo_image_cache_clear(struct kymo_image_cache *cache)
{
    kymo_residents_lock_write(&cache->residents);
    struct kymo_sections old = cache->sections;
    cache->sections = (struct kymo_sections){ 0 };
    KYMO_ARRAY_FOREACH(node, &old.by_id)
        if (*node)
            kymo_residents_drop(&cache->residents, (*node)->extent->mapping);
    kymo_residents_unlock_write(&cache->residents);

    KYMO_ARRAY_FOREACH(node, &old.by_id) {
        if (!*node)
            continue;
        kymo_binary_unref((*node)->section.binary);
        if (--(*node)->extent->references == 0)
            free((*node)->extent);
        free(*node);
    }
    free(old.by_id.items);
    free(old.free_ids.items);
    kymo_map_deinit(&old.placed);
    kymo_map_deinit(&old.extents);
}

static void deinit_mapping(struct kymo_resident *resident)
{
    kymo_guard_unmap(((struct mapping *)resident)->guard);
}

static struct kymo_error *map_section(const struct kymo_section *section, struct mapping *mapping)
{
    KYMO_AUTO_CLOSE int fd = kymo_binary_descriptor(section->binary);
    if (fd < 0)
        return kymo_error_format(KYMO_ERROR_NOT_FOUND, "%s has changed or is gone",
                                 section->binary->path);

    size_t page = (size_t)getpagesize(), skipped = section->offset % page;
    size_t size = (skipped + section->size + page - 1) & -page;
    mapping->guard = kymo_guard_map(fd, section->offset - skipped, size);
    if (!mapping->guard)
        return kymo_error_from_errno(errno, "cannot map %zu bytes of %s", size,
                                     section->binary->path);
    mapping->bytes = mapping->guard->start + skipped;
    mapping->resident.bytes = size;
    mapping->resident.is_mapping = true;
    return NULL;
}

/* Maps with no lock held, so another thread may win, or the section go, meanwhile. */
static struct kymo_error *map_and_keep(struct kymo_image_cache *cache,
                                       const struct kymo_section *section, struct mapping **out)
{
    struct mapping *mapping = kymo_resident_create(sizeof(*mapping), deinit_mapping);
    struct kymo_error *err = mapping ? map_section(section, mapping) : kymo_error_no_memory();
    if (err) {
        kymo_resident_unref((struct kymo_resident *)mapping);
        return err;
    }

    struct kymo_residents *residents = &cache->residents;
    kymo_residents_lock_write(residents);
    struct kymo_section_node *node = find_node(&cache->sections.placed, section);
    if (node && node->extent->mapping) {
        kymo_resident_unref(&mapping->resident);
        mapping = kymo_resident_use(&node->extent->mapping, &residents->stripes[0]);
    } else if (node) {
        kymo_residents_admit(residents, &mapping->resident, &node->extent->mapping);
    }
    kymo_residents_unlock_write(residents);
    *out = mapping;
    return NULL;
}

/* Gives a reference to the mapping. `section->binary` may be gone on return. */
static struct kymo_error *hold_mapping(struct kymo_image_cache *cache, uint32_t id,
                                       struct kymo_section *section, struct mapping **out)
{
    struct kymo_stripe *stripe = kymo_residents_lock_read(&cache->residents);
    struct kymo_section_node *node = node_of(&cache->sections, id);
    if (node) {
        *section = node->section;
        *out = kymo_resident_use(&node->extent->mapping, stripe);
        kymo_binary_ref(section->binary);
    }
    kymo_residents_unlock_read(stripe);
    if (!node)
        return unknown_id(id);

    struct kymo_error *err = *out ? NULL : map_and_keep(cache, section, out);
    kymo_binary_unref(section->binary);
    return err;
}

struct kymo_error *kymo_section_pin(struct kymo_image_cache *cache, uint32_t id,
                                    struct kymo_pin *out)
{
    struct kymo_section section = { 0 };
    struct mapping *mapping = NULL;
    struct kymo_error *err = hold_mapping(cache, id, &section, &mapping);
    if (mapping)
        *out = (struct kymo_pin){ mapping->bytes, section.size, mapping };
    return err;
}

void kymo_section_unpin(struct kymo_pin *pin)
{
    kymo_resident_unref(pin->owner);
    *pin = (struct kymo_pin){ 0 };
}

static inline struct kymo_error *copy_out(const struct kymo_section *section,
                                          const struct mapping *mapping, uint64_t address,
                                          void *bytes, size_t *size)
{
    uint64_t skipped = address - section->address;
    if (KYMO_UNLIKELY(skipped >= section->size))
        return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                                 "address %#" PRIx64 " is outside the section at %#" PRIx64,
                                 address, section->address);
    *size = KYMO_MIN(*size, section->size - skipped);
    memcpy(bytes, mapping->bytes + skipped, *size);
    /* The copy may have run the guard's signal handler. */
    atomic_signal_fence(memory_order_seq_cst);
    if (KYMO_UNLIKELY(mapping->guard->is_zeroed))
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "the file of the section at %#" PRIx64 " was truncated",
                                 section->address);
    return NULL;
}

struct kymo_error *kymo_section_read(struct kymo_image_cache *cache, uint32_t id, uint64_t address,
                                     void *bytes, size_t *size)
{
    struct kymo_error *err;
    struct kymo_stripe *stripe = kymo_residents_lock_read(&cache->residents);
    const struct kymo_section_node *node = node_of(&cache->sections, id);
    struct mapping *mapping = node ? (struct mapping *)node->extent->mapping : NULL;
    if (KYMO_LIKELY(mapping)) {
        kymo_resident_touch(&mapping->resident, stripe);
        err = copy_out(&node->section, mapping, address, bytes, size);
        kymo_residents_unlock_read(stripe);
        return err;
    }
    kymo_residents_unlock_read(stripe);

    struct kymo_section section = { 0 };
    err = hold_mapping(cache, id, &section, &mapping);
    if (!mapping)
        return err;
    err = copy_out(&section, mapping, address, bytes, size);
    kymo_resident_unref(&mapping->resident);
    return err;
}
