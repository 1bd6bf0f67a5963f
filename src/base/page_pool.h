/*
 * Carries pages from a thread that must never wait to one that may fall behind.
 *
 * The writer fills pages that are bump-allocated from blocks, and commits them in batches. The
 * reader takes all that is ready and gives it back. The pool grows for a burst, drops pages at its
 * limit, and returns the memory afterwards. A batch costs each side a lock or two, a page none, and
 * a steady flow allocates nothing.
 *
 * Threads: one writer and one reader. Destroy when neither runs and the reader holds nothing.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

#define KYMO_POOL_BLOCK_PAGES ((size_t)64)

/* What the writer says about a page; the pool only carries it. */
struct kymo_page_label {
    uint32_t stream;
    bool after_gap;
    uint64_t lost;
};

struct kymo_page_block {
    struct kymo_page_block *next;
    uint8_t *pages;
    size_t count;
    bool in_heap; /* private */
    struct kymo_page_label labels[KYMO_POOL_BLOCK_PAGES];
};

/* Free pages that lie side by side, with a label for each. */
struct kymo_page_run {
    uint8_t *pages;
    struct kymo_page_label *labels;
    size_t count;
};

struct kymo_page_pool_stats {
    size_t bytes; /* held now, within the limit */
    uint64_t lost_pages, allocations, locks;
};

struct kymo_page_pool;

/* The limit is rounded down to whole blocks, and is at least one. */
struct kymo_error *kymo_page_pool_create(size_t page_size, size_t limit_bytes,
                                         struct kymo_page_pool **out);
void kymo_page_pool_destroy(struct kymo_page_pool *pool);

/* For the writer: */

/* Takes further blocks from malloc, for a program whose heap has memory in reserve. */
void kymo_page_pool_use_heap(struct kymo_page_pool *pool);

/* At least one page. Pages that are not then filled are offered again. */
struct kymo_page_run kymo_page_pool_reserve(struct kymo_page_pool *pool);

/*
 * Keeps the first `count` pages of the run. False if the pool was at its limit: they are counted
 * as lost, and stay readable until the next reserve.
 */
bool kymo_page_pool_fill(struct kymo_page_pool *pool, size_t count);

/* Makes the filled pages ready; false if there were none. */
bool kymo_page_pool_commit(struct kymo_page_pool *pool);

/* Call at intervals, after a commit: frees the blocks that no batch has needed since last time. */
void kymo_page_pool_trim(struct kymo_page_pool *pool);

struct kymo_page_pool_stats kymo_page_pool_stats(const struct kymo_page_pool *pool);

/* For the reader: */

/* Every ready block, oldest first, or NULL. */
struct kymo_page_block *kymo_page_pool_take(struct kymo_page_pool *pool);

/* Gives back a whole list that was taken. */
void kymo_page_pool_release(struct kymo_page_pool *pool, struct kymo_page_block *blocks);
