#include "sources/spans/block.h"

struct kymo_open_span *kymo_open_span_ref(struct kymo_open_span *span)
{
    if (span)
        atomic_fetch_add_explicit(&span->references, 1, memory_order_relaxed);
    return span;
}

void kymo_open_span_unref(struct kymo_open_span *span)
{
    /* Pairs with itself: the last holder sees every other holder's reads finished. */
    while (span && atomic_fetch_sub_explicit(&span->references, 1, memory_order_acq_rel) == 1) {
        struct kymo_open_span *parent = span->parent;
        free(span);
        span = parent;
    }
}

struct kymo_span_block *kymo_span_block_create(size_t lines, size_t runs, size_t words)
{
    struct kymo_span_block *block;
    block = kymo_block_create(&kymo_span_block_type,
                              sizeof(*block) + lines * sizeof(*block->lines) +
                                  words * sizeof(*block->words) + runs * sizeof(*block->runs));
    if (!block)
        return NULL;
    memset(&block->block + 1, 0, sizeof(*block) - sizeof(block->block));
    block->line_count = lines;
    block->lines = (struct kymo_tick_line *)(block + 1);
    block->words = (uint64_t *)(block->lines + lines);
    block->runs = (struct kymo_run *)(block->words + words);
    return block;
}

void kymo_span_block_release(struct kymo_block *header)
{
    struct kymo_span_block *block = (struct kymo_span_block *)header;
    KYMO_ARRAY_FOREACH(segment, &block->segments) {
        if (segment->thread)
            kymo_thread_unref(segment->thread);
        kymo_open_span_unref(segment->before);
        kymo_open_span_unref(segment->after);
    }
    free(block->segments.items);
    KYMO_ARRAY_FOREACH(span, &block->carried)
        kymo_open_span_unref(*span);
    free(block->carried.items);
    if (block->process)
        kymo_process_unref(block->process);
    kymo_sites_unref(block->sites);
}
