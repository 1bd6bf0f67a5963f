#include "recorder/history.h"

#include <assert.h>

#define SHARED_STREAM UINT64_MAX

static size_t cost_of(const struct kymo_block *block)
{
    enum {
        ALLOCATOR_OVERHEAD = 32
    }; /* for the block and its entry */
    return block->bytes + sizeof(struct kymo_history_entry) + ALLOCATOR_OVERHEAD;
}

void kymo_history_init(struct kymo_history *history, size_t limit)
{
    *history = (struct kymo_history){ .limit = limit };
    TAILQ_INIT(&history->entries);
}

void kymo_history_deinit(struct kymo_history *history)
{
    uint64_t watermark_ns;
    for (struct kymo_block *block; (block = kymo_history_take(history, &watermark_ns));)
        kymo_block_unref(block);
    free(history->all.children.items);
}

/* Frees a share that holds nothing, and each ancestor that this leaves empty. */
static void prune(struct kymo_share *share)
{
    while (share->parent && !share->bytes && !share->children.count) {
        struct kymo_share *parent = share->parent;
        size_t index = 0;
        while (parent->children.items[index] != share)
            index++;
        parent->children.items[index] = parent->children.items[--parent->children.count];
        free(share->children.items);
        free(share);
        share = parent;
    }
}

static struct kymo_share *find_child(const struct kymo_share *parent, uint64_t key)
{
    KYMO_ARRAY_FOREACH(child, &parent->children)
        if ((*child)->key == key)
            return *child;
    return NULL;
}

static struct kymo_share *find_or_add_child(struct kymo_share *parent, uint64_t key)
{
    struct kymo_share *child = find_child(parent, key);
    if (child)
        return child;

    child = KYMO_ARRAY_RESERVE(&parent->children, 1) ? calloc(1, sizeof(*child)) : NULL;
    if (!child) {
        prune(parent);
        return NULL;
    }
    child->key = key;
    child->parent = parent;
    parent->children.items[parent->children.count++] = child;
    return child;
}

static struct kymo_share *share_of(struct kymo_history *history, const struct kymo_block *block)
{
    struct kymo_share *user = find_or_add_child(&history->all, block->user);
    struct kymo_share *source = user ? find_or_add_child(user, block->source) : NULL;
    if (!source)
        return NULL;
    /* Without this bound, a fork storm's many small streams would outlast a quiet program's. */
    bool crowded =
        source->children.count >= KYMO_HISTORY_STREAMS && !find_child(source, block->stream);
    return find_or_add_child(source, crowded ? SHARED_STREAM : block->stream);
}

static struct kymo_block *remove_oldest(struct kymo_history *history, struct kymo_share *stream)
{
    struct kymo_history_entry *entry = stream->oldest;
    struct kymo_block *block = entry->block;
    stream->oldest = entry->next_in_stream;
    TAILQ_REMOVE(&history->entries, entry, link);
    free(entry);

    for (struct kymo_share *share = stream; share; share = share->parent)
        share->bytes -= cost_of(block);
    prune(stream);
    return block;
}

static void evict(struct kymo_history *history, struct kymo_block *block)
{
    struct kymo_evicted *evicted = &history->evicted[block->source];
    evicted->events += block->events + block->lost;
    evicted->until_ns = KYMO_MAX(evicted->until_ns, block->last_ns);
    kymo_block_unref(block);
}

static struct kymo_share *largest_stream(struct kymo_share *share)
{
    while (share->children.count) {
        struct kymo_share *largest = share->children.items[0];
        KYMO_ARRAY_FOREACH(child, &share->children)
            if ((*child)->bytes > largest->bytes)
                largest = *child;
        share = largest;
    }
    assert(share->oldest);
    return share;
}

void kymo_history_add(struct kymo_history *history, struct kymo_block *block, uint64_t watermark_ns)
{
    struct kymo_history_entry *entry = malloc(sizeof(*entry));
    struct kymo_share *stream = entry ? share_of(history, block) : NULL;
    if (!stream) {
        free(entry);
        evict(history, block);
        return;
    }

    *entry = (struct kymo_history_entry){
        .block = block,
        .watermark_ns = watermark_ns,
        .share = stream,
    };
    TAILQ_INSERT_TAIL(&history->entries, entry, link);
    *(stream->oldest ? &stream->newest->next_in_stream : &stream->oldest) = entry;
    stream->newest = entry;
    for (struct kymo_share *share = stream; share; share = share->parent)
        share->bytes += cost_of(block);

    while (history->all.bytes > history->limit)
        evict(history, remove_oldest(history, largest_stream(&history->all)));
}

struct kymo_block *kymo_history_take(struct kymo_history *history, uint64_t *watermark_ns)
{
    struct kymo_history_entry *entry = TAILQ_FIRST(&history->entries);
    if (!entry)
        return NULL;
    *watermark_ns = entry->watermark_ns;
    return remove_oldest(history, entry->share);
}

void kymo_history_expire(struct kymo_history *history, uint64_t time_ns)
{
    struct kymo_history_entry *entry;
    while ((entry = TAILQ_FIRST(&history->entries)) && entry->block->last_ns < time_ns)
        kymo_block_unref(remove_oldest(history, entry->share));
}

size_t kymo_history_bytes(const struct kymo_history *history, unsigned source)
{
    size_t bytes = 0;
    KYMO_ARRAY_FOREACH(user, &history->all.children) {
        const struct kymo_share *share = find_child(*user, source);
        bytes += share ? share->bytes : 0;
    }
    return bytes;
}
