#include "image/resident.h"

#include <string.h>

#include "base/guard.h"
#include "base/macros.h"

/* Leaves the other half of the process's guarded mappings to pins and to producers. */
#define MAX_MAPPINGS (KYMO_GUARD_CAPACITY / 2)

void kymo_residents_init(struct kymo_residents *residents, size_t limit)
{
    *residents = (struct kymo_residents){ .limit = limit };
    for (unsigned i = 0; i < KYMO_STRIPES; i++) {
        pthread_mutex_init(&residents->stripes[i].lock, NULL);
        residents->stripes[i].index = i;
    }
}

void kymo_residents_deinit(struct kymo_residents *residents)
{
    free(residents->queue.items);
}

struct kymo_stripe *kymo_residents_lock_read(struct kymo_residents *residents)
{
    static atomic_uint threads;
    static _Thread_local unsigned number;

    if (KYMO_UNLIKELY(!number))
        number = ++threads;
    struct kymo_stripe *stripe = &residents->stripes[number % KYMO_STRIPES];
    pthread_mutex_lock(&stripe->lock);
    return stripe;
}

static void agree_on_tick(struct kymo_residents *residents)
{
    uint64_t latest = 0;
    for (unsigned i = 0; i < KYMO_STRIPES; i++)
        latest = KYMO_MAX(latest, residents->stripes[i].tick);
    for (unsigned i = 0; i < KYMO_STRIPES; i++)
        residents->stripes[i].tick = latest;
}

void kymo_residents_lock_write(struct kymo_residents *residents)
{
    for (unsigned i = 0; i < KYMO_STRIPES; i++)
        pthread_mutex_lock(&residents->stripes[i].lock);
    agree_on_tick(residents);
}

void kymo_residents_unlock_write(struct kymo_residents *residents)
{
    agree_on_tick(residents);
    for (unsigned i = KYMO_STRIPES; i--;)
        pthread_mutex_unlock(&residents->stripes[i].lock);
}

void *kymo_resident_create(size_t size, void (*deinit)(struct kymo_resident *resident))
{
    struct kymo_resident *resident = aligned_alloc(KYMO_CACHE_LINE, size);
    if (resident) {
        memset(resident, 0, size);
        resident->deinit = deinit;
        resident->references = 1;
    }
    return resident;
}

void kymo_resident_unref(struct kymo_resident *resident)
{
    if (resident && --resident->references == 0) {
        resident->deinit(resident);
        free(resident);
    }
}

void *kymo_resident_use(struct kymo_resident **slot, struct kymo_stripe *stripe)
{
    struct kymo_resident *resident = *slot;
    if (resident) {
        kymo_resident_touch(resident, stripe);
        resident->references++;
    }
    return resident;
}

/* Moves `resident` from the hole at `index` to where its tick belongs. */
static void settle(struct kymo_residents *residents, struct kymo_resident *resident, size_t index)
{
    struct kymo_resident **queue = residents->queue.items;
    for (;;) {
        size_t next = index * 2 + 1;
        if (next + 1 < residents->queue.count &&
            queue[next + 1]->queued_tick < queue[next]->queued_tick)
            next++;
        if (index && queue[(index - 1) / 2]->queued_tick > resident->queued_tick)
            next = (index - 1) / 2;
        else if (next >= residents->queue.count ||
                 queue[next]->queued_tick >= resident->queued_tick)
            break;
        queue[index] = queue[next];
        queue[index]->queue_index = index;
        index = next;
    }
    queue[index] = resident;
    resident->queue_index = index;
}

void kymo_residents_drop(struct kymo_residents *residents, struct kymo_resident *resident)
{
    if (!resident)
        return;
    struct kymo_resident *last = residents->queue.items[--residents->queue.count];
    if (last != resident)
        settle(residents, last, resident->queue_index);
    residents->bytes -= resident->bytes;
    residents->mappings -= resident->is_mapping;
    *KYMO_TAKE_PTR(resident->slot) = NULL;
    kymo_resident_unref(resident);
}

static struct kymo_resident *least_recently_used(struct kymo_residents *residents)
{
    for (;;) {
        struct kymo_resident *first = residents->queue.items[0];
        uint64_t last_use = 0;
        for (unsigned i = 0; i < KYMO_STRIPES; i++)
            last_use = KYMO_MAX(last_use, first->used[i].tick);
        if (last_use == first->queued_tick)
            return first;
        first->queued_tick = last_use;
        settle(residents, first, 0);
    }
}

static void make_room_for(struct kymo_residents *residents, struct kymo_resident *resident)
{
    kymo_resident_touch(resident, &residents->stripes[0]);
    while (residents->queue.count > 1 &&
           (residents->bytes > residents->limit || residents->mappings > MAX_MAPPINGS)) {
        kymo_residents_drop(residents, least_recently_used(residents));
        residents->evictions++;
    }
}

bool kymo_residents_admit(struct kymo_residents *residents, struct kymo_resident *resident,
                          struct kymo_resident **slot)
{
    if (!KYMO_ARRAY_PUSH(&residents->queue, resident))
        return false;
    resident->references++;
    resident->slot = slot;
    *slot = resident;
    resident->queued_tick = residents->stripes[0].tick;
    settle(residents, resident, residents->queue.count - 1);
    residents->bytes += resident->bytes;
    residents->mappings += resident->is_mapping;
    make_room_for(residents, resident);
    return true;
}

void kymo_residents_resize(struct kymo_residents *residents, struct kymo_resident *resident,
                           size_t bytes)
{
    if (!resident->slot)
        return;
    residents->bytes += bytes - resident->bytes;
    resident->bytes = bytes;
    make_room_for(residents, resident);
}
