#include "recorder/block.h"

void *kymo_block_create(const struct kymo_block_type *type, size_t size)
{
    struct kymo_block *block = malloc(size);
    if (block)
        *block = (struct kymo_block){
            .type = type, .bytes = size, .source = KYMO_SOURCE_OWN, .references = 1
        };
    return block;
}

struct kymo_block *kymo_block_ref(struct kymo_block *block)
{
    atomic_fetch_add_explicit(&block->references, 1, memory_order_relaxed);
    return block;
}

void kymo_block_unref(struct kymo_block *block)
{
    /* Pairs with itself: the last holder sees every other holder's reads finished. */
    if (!block || atomic_fetch_sub_explicit(&block->references, 1, memory_order_acq_rel) != 1)
        return;
    if (block->type->release)
        block->type->release(block);
    free(block);
}
