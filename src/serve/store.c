#include "serve/store.h"

struct kymo_error *kymo_store_init(struct kymo_store *store, const Kymo__Tc__TraceConfig *config)
{
    *store = (struct kymo_store){ .buffers = calloc(config->n_buffers, sizeof(*store->buffers)) };
    if (!store->buffers)
        return kymo_error_no_memory();
    store->count = config->n_buffers;
    for (size_t i = 0; i < store->count; i++) {
        const Kymo__Tc__Buffer *buffer = config->buffers[i];
        kymo_history_init(&store->buffers[i].history, buffer->size_kb * KYMO_KIB);
        store->buffers[i].discards = buffer->fill_policy == KYMO__TC__BUFFER__FILL__DISCARD;
    }
    return NULL;
}

void kymo_store_deinit(struct kymo_store *store)
{
    for (size_t i = 0; i < store->count; i++)
        kymo_history_deinit(&store->buffers[i].history);
    free(store->buffers);
}

void kymo_store_copy(struct kymo_store *store, const struct kymo_store *from)
{
    memcpy(store->discarded, from->discarded, sizeof(store->discarded));
    for (size_t i = 0; i < store->count; i++) {
        const struct kymo_store_buffer *old = &from->buffers[i];
        struct kymo_history *history = &store->buffers[i].history;
        store->buffers[i] = *old;
        kymo_history_init(history, old->history.limit);
        memcpy(history->evicted, old->history.evicted, sizeof(history->evicted));
        const struct kymo_history_entry *entry;
        TAILQ_FOREACH(entry, &old->history.entries, link)
            kymo_history_add(history, kymo_block_ref(entry->block), entry->watermark_ns);
    }
}

void kymo_store_add(struct kymo_store *store, size_t index, struct kymo_block *block,
                    uint64_t watermark_ns)
{
    enum {
        BOOKKEEPING = 256 /* more than a history adds to a block's cost */
    };
    struct kymo_store_buffer *buffer = &store->buffers[index];
    bool fits = buffer->history.all.bytes + block->bytes + BOOKKEEPING <= buffer->history.limit;
    /* Once full it stays so, as a trace with holes is worse than a short one. */
    if (buffer->discards && (buffer->blocks_discarded || !fits)) {
        buffer->blocks_discarded++;
        store->discarded[block->source] += block->events + block->lost;
        kymo_block_unref(block);
        return;
    }
    buffer->bytes_written += block->bytes;
    buffer->blocks_written++;
    kymo_history_add(&buffer->history, block, watermark_ns);
}

uint64_t kymo_store_bytes(const struct kymo_store *store)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < store->count; i++)
        bytes += store->buffers[i].history.all.bytes;
    return bytes;
}

static uint64_t watermark_of(const struct kymo_store_buffer *buffer)
{
    const struct kymo_history_entry *entry = TAILQ_FIRST(&buffer->history.entries);
    return entry ? entry->watermark_ns : UINT64_MAX;
}

static struct kymo_store_buffer *oldest(const struct kymo_store *store)
{
    struct kymo_store_buffer *best = store->buffers;
    for (size_t i = 1; i < store->count; i++)
        if (watermark_of(&store->buffers[i]) < watermark_of(best))
            best = &store->buffers[i];
    return best;
}

struct kymo_block *kymo_store_take(struct kymo_store *store, uint64_t *watermark_ns)
{
    struct kymo_store_buffer *buffer = oldest(store);
    struct kymo_block *block = kymo_history_take(&buffer->history, watermark_ns);
    buffer->blocks_taken += block != NULL;
    return block;
}

uint64_t kymo_store_watermark(const struct kymo_store *store)
{
    return watermark_of(oldest(store));
}

uint64_t kymo_store_wrapped_from_ns(const struct kymo_store *store)
{
    uint64_t first_ns = UINT64_MAX;
    bool wrapped = false;
    for (const struct kymo_store_buffer *buffer = store->buffers;
         buffer < store->buffers + store->count; buffer++) {
        wrapped |= kymo_store_blocks_overwritten(buffer) != 0;
        const struct kymo_history_entry *entry;
        TAILQ_FOREACH(entry, &buffer->history.entries, link)
            first_ns = KYMO_MIN(first_ns, entry->block->first_ns);
    }
    return wrapped && first_ns != UINT64_MAX ? first_ns : 0;
}

struct kymo_evicted kymo_store_take_evicted(struct kymo_store *store, unsigned source)
{
    struct kymo_evicted all = { 0 };
    for (size_t i = 0; i < store->count; i++) {
        struct kymo_evicted *evicted = &store->buffers[i].history.evicted[source];
        all.events += evicted->events;
        all.until_ns = KYMO_MAX(all.until_ns, evicted->until_ns);
        *evicted = (struct kymo_evicted){ 0 };
    }
    return all;
}

uint64_t kymo_store_blocks_held(const struct kymo_store_buffer *buffer)
{
    uint64_t count = 0;
    const struct kymo_history_entry *entry;
    TAILQ_FOREACH(entry, &buffer->history.entries, link)
        count++;
    return count;
}

uint64_t kymo_store_blocks_overwritten(const struct kymo_store_buffer *buffer)
{
    return buffer->blocks_written - buffer->blocks_taken - kymo_store_blocks_held(buffer);
}
