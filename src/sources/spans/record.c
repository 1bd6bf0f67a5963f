#include "sources/spans/record.h"

#include <pthread.h>

#include "base/map.h"

/* libkymo writes nothing longer. */
#define DESCRIPTION_SIZE_MAX ((size_t)4096)

struct site {
    size_t size;
    uint8_t bytes[];
};

struct kymo_sites {
    atomic_uint references;
    pthread_mutex_t lock; /* of the map; a site never changes */
    struct kymo_map by_id;
    size_t bytes;
};

struct kymo_sites *kymo_sites_create(void)
{
    struct kymo_sites *sites = calloc(1, sizeof(*sites));
    if (sites) {
        atomic_init(&sites->references, 1);
        pthread_mutex_init(&sites->lock, NULL);
    }
    return sites;
}

struct kymo_sites *kymo_sites_ref(struct kymo_sites *sites)
{
    atomic_fetch_add_explicit(&sites->references, 1, memory_order_relaxed);
    return sites;
}

void kymo_sites_unref(struct kymo_sites *sites)
{
    /* Pairs with itself: the last holder sees every other holder's reads finished. */
    if (!sites || atomic_fetch_sub_explicit(&sites->references, 1, memory_order_acq_rel) != 1)
        return;
    KYMO_MAP_FOREACH(entry, &sites->by_id)
        free(entry->pointer);
    kymo_map_deinit(&sites->by_id);
    pthread_mutex_destroy(&sites->lock);
    free(sites);
}

size_t kymo_sites_bytes(const struct kymo_sites *sites)
{
    return sizeof(*sites) + sites->bytes + sites->by_id.count * sizeof(struct site) +
           sites->by_id.capacity * sizeof(struct kymo_map_entry);
}

static bool read_description(struct kymo_cursor *cursor, struct kymo_parsed_event *out)
{
    out->category = kymo_text_read(cursor);
    out->name = kymo_text_read(cursor);
    out->count = kymo_cursor_u8(cursor);
    if (out->count > KYMO_ARGS_MAX)
        return false;
    for (size_t i = 0; i < out->count; i++) {
        out->args[i].type = kymo_cursor_u8(cursor);
        out->args[i].name = kymo_text_read(cursor);
    }
    return !cursor->failed;
}

bool kymo_sites_add(struct kymo_sites *sites, const uint64_t *area, uint32_t id)
{
    if (id >= KYMO_SITE_WORDS)
        return false;
    /* Only the size comes from this reading. The copy is checked whenever it is parsed. */
    size_t room = KYMO_MIN((KYMO_SITE_WORDS - id) * sizeof(*area), DESCRIPTION_SIZE_MAX);
    struct kymo_cursor cursor = kymo_cursor_over(area + id, room);
    struct kymo_parsed_event event;
    if (!read_description(&cursor, &event))
        return false;
    size_t size = room - kymo_cursor_left(&cursor);
    /* Descriptions that do not overlap cannot add up to more than their area. */
    if (sites->bytes + size > KYMO_SITE_WORDS * sizeof(*area))
        return false;

    struct site *site = malloc(sizeof(*site) + size);
    if (!site)
        return false;
    site->size = size;
    memcpy(site->bytes, area + id, size);
    sites->bytes += size;
    pthread_mutex_lock(&sites->lock);
    bool added = kymo_map_put(&sites->by_id, id, site);
    pthread_mutex_unlock(&sites->lock);
    if (!added)
        free(site);
    return added;
}

static bool read_site(struct kymo_sites *sites, uint32_t id, struct kymo_parsed_event *out)
{
    pthread_mutex_lock(&sites->lock);
    const struct site *site = kymo_map_get(&sites->by_id, id);
    pthread_mutex_unlock(&sites->lock);
    if (!site)
        return false;
    struct kymo_cursor cursor = kymo_cursor_over(site->bytes, site->size);
    return read_description(&cursor, out);
}

bool kymo_record_parse(const uint64_t *record, struct kymo_sites *sites,
                       struct kymo_parsed_event *out)
{
    struct kymo_cursor payload = kymo_record_payload(record);
    uint32_t site = kymo_record_site(*record);
    out->async_id = out->name_hash = 0;
    out->has_own_name = !site;
    return (site ? read_site(sites, site, out) : read_description(&payload, out)) &&
           kymo_values_read(payload, out);
}

struct kymo_text kymo_note_text(const uint64_t *record)
{
    struct kymo_cursor payload = kymo_record_payload(record);
    return kymo_text_read(&payload);
}
