/*
 * Gives back the memory of a producer's idle pages.
 *
 * Punching a hole waits for the memfd's lock, which the program can hold for ever, by writing to
 * the file from memory that a FUSE server never supplies. So a thread of its own does that.
 */
#include "recorder/thread.h"
#include "sources/spans/producer.h"

enum {
    SWEEPS_UNTIL_IDLE = 2,
    /* With this many at work, or stuck, other producers wait for a later sweep. */
    SWEEPERS_MAX = 64,
    /* A program that wakes meanwhile cannot use these, and must still have room. */
    TAKEN_MAX = KYMO_SHM_BACKLOG_PAGES / 4,
};

struct sweeper {
    struct kymo_guard *guard; /* a reference, which keeps `pages` mapped */
    struct kymo_pages pages;
    size_t count;
    uint16_t taken[TAKEN_MAX];
};

static atomic_int sweepers;

static void destroy(struct sweeper *sweeper)
{
    kymo_guard_unmap(sweeper->guard);
    free(sweeper);
    sweepers--;
}

static void *discard_pages(void *argument)
{
    struct sweeper *sweeper = argument;
    for (size_t i = 0; i < sweeper->count; i++)
        kymo_page_end_discard(&sweeper->pages, sweeper->taken[i]);
    destroy(sweeper);
    return NULL;
}

static void start(struct sweeper *sweeper)
{
    pthread_t thread;
    struct kymo_error *err = kymo_thread_start("kymo-sweep", discard_pages, sweeper, &thread);
    if (!err) {
        pthread_detach(thread);
        return;
    }
    kymo_error_destroy(err);
    for (size_t i = 0; i < sweeper->count; i++)
        kymo_page_end_read(&sweeper->pages, sweeper->taken[i]);
    destroy(sweeper);
}

static void take_idle_pages(struct kymo_producer *producer)
{
    struct sweeper *sweeper = sweepers < SWEEPERS_MAX ? malloc(sizeof(*sweeper)) : NULL;
    if (!sweeper)
        return;
    sweepers++;
    sweeper->guard = kymo_guard_ref(producer->memory.guard);
    sweeper->pages = producer->pages;
    sweeper->count = 0;
    for (uint32_t page = 0; page < KYMO_SHM_PAGES && sweeper->count < TAKEN_MAX; page++) {
        if (producer->page_age[page] <= SWEEPS_UNTIL_IDLE + 1)
            continue;
        producer->page_age[page] = 0;
        if (!kymo_moved(kymo_page_begin_discard(&producer->pages, page)))
            continue;
        sweeper->taken[sweeper->count++] = (uint16_t)page;
        kymo_foreign_forget(&producer->memory,
                            kymo_page_start(&producer->pages, page) + KYMO_FOREIGN_UNIT,
                            KYMO_SHM_PAGE_SIZE - KYMO_FOREIGN_UNIT);
    }
    if (sweeper->count)
        start(sweeper);
    else
        destroy(sweeper);
}

void kymo_producer_sweep(struct kymo_producer *producer, uint64_t now_ns)
{
    if (now_ns < producer->swept_ns + KYMO_SECOND)
        return;
    producer->swept_ns = now_ns;
    bool has_idle = false;
    for (uint8_t *age = producer->page_age; age < producer->page_age + KYMO_SHM_PAGES; age++) {
        *age += *age && *age <= SWEEPS_UNTIL_IDLE + 1;
        has_idle |= *age > SWEEPS_UNTIL_IDLE + 1;
    }
    if (has_idle)
        take_idle_pages(producer);
}
