/*
 * What the image cache keeps in memory, mappings and tables alike, and the lock over it.
 *
 * The lock is striped: a reader takes its thread's stripe, and a writer takes them all. A use is
 * stamped in a word that belongs to the stripe, so readers share nothing. Eviction follows the
 * exact order of one thread's uses, and orders those of different threads to within one write.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

#include "base/array.h"

#define KYMO_STRIPES 8
#define KYMO_CACHE_LINE 64

/* The first member of whatever is kept. The cache holds one reference until it evicts. */
struct kymo_resident {
    struct {
        _Alignas(KYMO_CACHE_LINE) uint64_t tick;
    } used[KYMO_STRIPES];
    struct kymo_resident **slot; /* where its owner finds it; NULL once evicted */
    void (*deinit)(struct kymo_resident *resident);
    uint64_t queued_tick; /* its place in the queue, which may be before its last use */
    size_t queue_index, bytes;
    atomic_uint references;
    bool is_mapping;
};

struct kymo_stripe {
    _Alignas(KYMO_CACHE_LINE) pthread_mutex_t lock;
    uint64_t tick;
    unsigned index;
};

struct kymo_residents {
    struct kymo_stripe stripes[KYMO_STRIPES];
    KYMO_ARRAY(struct kymo_resident *) queue; /* a min-heap by queued_tick */
    size_t bytes, limit, mappings;
    uint64_t evictions;
};

void kymo_residents_init(struct kymo_residents *residents, size_t limit);
void kymo_residents_deinit(struct kymo_residents *residents);

struct kymo_stripe *kymo_residents_lock_read(struct kymo_residents *residents);
void kymo_residents_lock_write(struct kymo_residents *residents);
void kymo_residents_unlock_write(struct kymo_residents *residents);

static inline void kymo_residents_unlock_read(struct kymo_stripe *stripe)
{
    pthread_mutex_unlock(&stripe->lock);
}

/* `size` zeroed bytes that start with a resident, which the caller has a reference to; or NULL. */
void *kymo_resident_create(size_t size, void (*deinit)(struct kymo_resident *resident));
void kymo_resident_unref(struct kymo_resident *resident);

/* Under either lock: */

static inline void kymo_resident_touch(struct kymo_resident *resident, struct kymo_stripe *stripe)
{
    resident->used[stripe->index].tick = ++stripe->tick;
}

/* Touches what is in `*slot` and returns a reference to it, or NULL. */
void *kymo_resident_use(struct kymo_resident **slot, struct kymo_stripe *stripe);

/* Under the write lock: */

/* Keeps `resident` in the empty `*slot`, and evicts others to fit. False when out of memory. */
bool kymo_residents_admit(struct kymo_residents *residents, struct kymo_resident *resident,
                          struct kymo_resident **slot);
void kymo_residents_resize(struct kymo_residents *residents, struct kymo_resident *resident,
                           size_t bytes);

/* `resident` may be NULL. */
void kymo_residents_drop(struct kymo_residents *residents, struct kymo_resident *resident);
