#include "base/page_pool.h"

#include <pthread.h>
#include <sys/mman.h>

struct block_list {
    struct kymo_page_block *first, *last;
    size_t count;
};

struct kymo_page_pool {
    size_t page_size, block_size, limit_bytes;

    /* The writer's. */
    bool uses_heap;
    struct block_list filled, spare;
    size_t fewest_spare;              /* since the last trim */
    struct kymo_page_block *current;  /* of the last reserve */
    struct kymo_page_block *overflow; /* offered at the limit, and never kept */
    struct kymo_page_pool_stats stats;

    pthread_mutex_t lock; /* guards what follows */
    struct block_list ready, returned;
};

static void list_push(struct block_list *list, struct kymo_page_block *block)
{
    block->next = NULL;
    *(list->last ? &list->last->next : &list->first) = block;
    list->last = block;
    list->count++;
}

static struct kymo_page_block *list_pop(struct block_list *list)
{
    struct kymo_page_block *block = list->first;
    if (block) {
        list->first = block->next;
        list->last = list->first ? list->last : NULL;
        list->count--;
    }
    return block;
}

/* Moves all of `from` to the end of `to`. */
static void list_splice(struct block_list *to, struct block_list *from)
{
    if (!from->first)
        return;
    *(to->last ? &to->last->next : &to->first) = from->first;
    to->last = from->last;
    to->count += from->count;
    *from = (struct block_list){ 0 };
}

/* Pages are mapped by default, since malloc would not give a burst's memory back to the kernel. */
static struct kymo_page_block *block_create(size_t size, bool in_heap)
{
    KYMO_AUTO_FREE struct kymo_page_block *block = calloc(1, sizeof(*block));
    if (!block)
        return NULL;
    block->in_heap = in_heap;
    block->pages =
        in_heap ? malloc(size)
                : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return !block->pages || block->pages == MAP_FAILED ? NULL : KYMO_TAKE_PTR(block);
}

static void block_destroy(struct kymo_page_block *block, size_t size)
{
    if (block && block->in_heap)
        free(block->pages);
    else if (block)
        munmap(block->pages, size);
    free(block);
}

struct kymo_error *kymo_page_pool_create(size_t page_size, size_t limit_bytes,
                                         struct kymo_page_pool **out)
{
    KYMO_AUTO_FREE struct kymo_page_pool *pool = malloc(sizeof(*pool));
    if (!pool)
        return kymo_error_no_memory();
    size_t block_size = page_size * KYMO_POOL_BLOCK_PAGES;
    *pool = (struct kymo_page_pool){
        .page_size = page_size,
        .block_size = block_size,
        .limit_bytes = KYMO_MAX(limit_bytes, block_size),
        .overflow = block_create(block_size, false),
        .lock = PTHREAD_MUTEX_INITIALIZER,
    };
    if (!pool->overflow)
        return kymo_error_no_memory();
    *out = KYMO_TAKE_PTR(pool);
    return NULL;
}

void kymo_page_pool_destroy(struct kymo_page_pool *pool)
{
    if (!pool)
        return;
    list_splice(&pool->spare, &pool->filled);
    list_splice(&pool->spare, &pool->ready);
    list_splice(&pool->spare, &pool->returned);
    while (pool->spare.first)
        block_destroy(list_pop(&pool->spare), pool->block_size);
    block_destroy(pool->overflow, pool->block_size);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

void kymo_page_pool_use_heap(struct kymo_page_pool *pool)
{
    pool->uses_heap = true;
}

/* The writer's only lock: collects what the reader has returned, and hands over `batch`. */
static void exchange(struct kymo_page_pool *pool, struct block_list *batch)
{
    pool->stats.locks++;
    pthread_mutex_lock(&pool->lock);
    list_splice(&pool->ready, batch);
    /* The blocks used last come first, as they are still in the cache. */
    list_splice(&pool->returned, &pool->spare);
    list_splice(&pool->spare, &pool->returned);
    pthread_mutex_unlock(&pool->lock);
}

static struct kymo_page_block *next_block(struct kymo_page_pool *pool)
{
    bool at_limit = pool->stats.bytes + pool->block_size > pool->limit_bytes;
    if (!pool->filled.first || (at_limit && !pool->spare.first))
        exchange(pool, &(struct block_list){ 0 });

    struct kymo_page_block *block = list_pop(&pool->spare);
    pool->fewest_spare = KYMO_MIN(pool->fewest_spare, pool->spare.count);
    if (!block && !at_limit && (block = block_create(pool->block_size, pool->uses_heap))) {
        pool->stats.bytes += pool->block_size;
        pool->stats.allocations++;
    }
    if (!block)
        return pool->overflow;
    block->count = 0;
    list_push(&pool->filled, block);
    return block;
}

struct kymo_page_run kymo_page_pool_reserve(struct kymo_page_pool *pool)
{
    struct kymo_page_block *block = pool->filled.last;
    if (!block || block->count == KYMO_POOL_BLOCK_PAGES)
        block = next_block(pool);
    pool->current = block;
    return (struct kymo_page_run){ block->pages + block->count * pool->page_size,
                                   block->labels + block->count,
                                   KYMO_POOL_BLOCK_PAGES - block->count };
}

bool kymo_page_pool_fill(struct kymo_page_pool *pool, size_t count)
{
    if (pool->current == pool->overflow) {
        pool->stats.lost_pages += count;
        return false;
    }
    pool->current->count += count;
    return true;
}

bool kymo_page_pool_commit(struct kymo_page_pool *pool)
{
    if (!pool->filled.first || !pool->filled.first->count)
        return false;
    exchange(pool, &pool->filled);
    return true;
}

void kymo_page_pool_trim(struct kymo_page_pool *pool)
{
    for (; pool->fewest_spare; pool->fewest_spare--) {
        block_destroy(list_pop(&pool->spare), pool->block_size);
        pool->stats.bytes -= pool->block_size;
    }
    exchange(pool, &(struct block_list){ 0 });
    pool->fewest_spare = pool->spare.count;
}

struct kymo_page_pool_stats kymo_page_pool_stats(const struct kymo_page_pool *pool)
{
    return pool->stats;
}

struct kymo_page_block *kymo_page_pool_take(struct kymo_page_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    struct kymo_page_block *blocks = pool->ready.first;
    pool->ready = (struct block_list){ 0 };
    pthread_mutex_unlock(&pool->lock);
    return blocks;
}

void kymo_page_pool_release(struct kymo_page_pool *pool, struct kymo_page_block *blocks)
{
    if (!blocks)
        return;
    struct block_list list = { blocks, blocks, 1 };
    for (; list.last->next; list.count++)
        list.last = list.last->next;
    pthread_mutex_lock(&pool->lock);
    list_splice(&pool->returned, &list);
    pthread_mutex_unlock(&pool->lock);
}
