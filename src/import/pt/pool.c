#include "import/pt/pool.h"

#include <stdbool.h>

#include "recorder/thread.h"

#define RESULTS_PER_THREAD 3

struct slot {
    void *result;
    bool is_done;
};

struct pool {
    const struct kymo_pt_jobs *jobs;
    pthread_mutex_t lock; /* guards all below; takes no other */
    pthread_cond_t changed;
    struct slot *slots; /* job N uses slot N % slot_count */
    size_t slot_count, started, taken;
    unsigned workers;
    bool is_over;
};

/* Called with the lock. False if no job can start now. */
static bool work_once(struct pool *pool, unsigned worker)
{
    if (pool->started == KYMO_MIN(pool->jobs->count, pool->taken + pool->slot_count))
        return false;
    size_t index = pool->started++;
    pthread_mutex_unlock(&pool->lock);
    void *result = pool->jobs->work(pool->jobs->context, worker, index);
    pthread_mutex_lock(&pool->lock);
    pool->slots[index % pool->slot_count] = (struct slot){ result, true };
    pthread_cond_broadcast(&pool->changed);
    return true;
}

static void *help(void *argument)
{
    struct pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    unsigned worker = ++pool->workers;
    while (!pool->is_over)
        if (!work_once(pool, worker))
            pthread_cond_wait(&pool->changed, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

/* Takes each result as soon as it can, and works while it cannot. */
static struct kymo_error *lead(struct pool *pool, struct kymo_error *err)
{
    const struct kymo_pt_jobs *jobs = pool->jobs;
    pthread_mutex_lock(&pool->lock);
    while (!err && pool->taken < jobs->count) {
        struct slot *slot = &pool->slots[pool->taken % pool->slot_count];
        if (!slot->is_done) {
            if (!work_once(pool, 0))
                pthread_cond_wait(&pool->changed, &pool->lock);
            continue;
        }
        void *result = slot->result;
        *slot = (struct slot){ 0 };
        size_t index = pool->taken++;
        pthread_cond_broadcast(&pool->changed);
        pthread_mutex_unlock(&pool->lock);
        err = result ? jobs->take(jobs->context, index, result) : kymo_error_no_memory();
        pthread_mutex_lock(&pool->lock);
    }
    pool->is_over = true;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    return err;
}

struct kymo_error *kymo_pt_jobs_run(const struct kymo_pt_jobs *jobs)
{
    size_t slot_count = (size_t)jobs->threads * RESULTS_PER_THREAD;
    KYMO_AUTO_FREE struct slot *slots = calloc(slot_count, sizeof(*slots));
    KYMO_AUTO_FREE pthread_t *helpers = calloc(jobs->threads, sizeof(*helpers));
    if (!slots || !helpers)
        return kymo_error_no_memory();
    struct pool pool = { jobs, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, slots,
                         .slot_count = slot_count };

    struct kymo_error *err = NULL;
    size_t helper_count = 0;
    while (!err && helper_count + 1 < KYMO_MIN(jobs->threads, jobs->count)) {
        err = kymo_thread_start("kymo-import", help, &pool, &helpers[helper_count]);
        helper_count += !err;
    }
    err = lead(&pool, err);
    for (size_t i = 0; i < helper_count; i++)
        pthread_join(helpers[i], NULL);
    for (size_t i = 0; i < slot_count; i++)
        if (slots[i].result)
            jobs->discard(slots[i].result);
    return err;
}
