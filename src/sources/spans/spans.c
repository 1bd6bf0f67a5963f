#include "sources/spans/spans.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "recorder/clocks.h"
#include "recorder/foreign.h"
#include "recorder/recorder.h"
#include "sources/spans/finder.h"
#include "sources/spans/reduce.h"
#include "sources/spans/sockets.h"

#define POLL_MIN_NS (2 * KYMO_MILLISECOND)
#define POLL_TARGET_BYTES (512 * KYMO_KIB)
#define SCAN_PERIOD_NS (450 * KYMO_MILLISECOND)

/* Each costs a descriptor and a mapping, which all users share. */
#define PRODUCERS_PER_USER 16384

/* In a fork storm, those that have ended are let go after this many more, without a tick. */
#define NEWCOMERS_MAX 16

TAILQ_HEAD(producers, kymo_producer);

struct spans {
    struct kymo_source source;
    struct kymo_terms terms;
    char environment[sizeof(KYMO_ENVIRONMENT_NAME) + KYMO_INVITATION_SIZE];
    int bell, resume_alarm;

    /* The loop thread's. */
    struct kymo_finder *finder;
    struct producers attached;
    struct kymo_map inodes; /* of their memfds */
    struct kymo_map users;  /* how many each has attached */
    struct kymo_reducer reducer;
    uint64_t scanned_ns;
    unsigned newcomers; /* since the last look at which have ended */

    /* The drain thread's. */
    struct producers draining;
    struct kymo_span_drain drain;
    uint64_t poll_ns;

    pthread_mutex_t lock;
    struct producers arriving;
    struct kymo_span_block *ready, **last_ready;
};

static struct spans *spans_of(struct kymo_source *source)
{
    return KYMO_CONTAINER_OF(source, struct spans, source);
}

static bool knows(void *context, ino_t inode)
{
    const struct spans *spans = context;
    return kymo_map_get_number(&spans->inodes, inode);
}

static bool admits(void *context, uid_t user)
{
    const struct spans *spans = context;
    return kymo_map_get_number(&spans->users, user) < PRODUCERS_PER_USER;
}

static void count_for_user(struct spans *spans, uid_t user, int change)
{
    uint64_t count = kymo_map_get_number(&spans->users, user) + (uint64_t)change;
    if ((int64_t)count > 0)
        kymo_map_put_number(&spans->users, user, count);
    else
        kymo_map_remove(&spans->users, user);
}

/* Each gets two looks. A nested one waits for the tick, which tells its threads' outer ids. */
static void doubt_newcomers(struct spans *spans)
{
    struct kymo_producer *producer = TAILQ_LAST(&spans->attached, producers);
    for (int left = 2 * NEWCOMERS_MAX; producer && left; left--) {
        if (!kymo_process_is_nested(producer->process))
            producer->may_be_gone = true;
        producer = TAILQ_PREV(producer, producers, loop_link);
    }
    spans->newcomers = 0;
}

static void adopt(void *context, struct kymo_producer *producer)
{
    struct spans *spans = context;
    if (!kymo_map_put_number(&spans->inodes, producer->inode, 1)) {
        kymo_producer_destroy(producer);
        return;
    }
    count_for_user(spans, producer->user, 1);
    /* After an exec, the old program's last block must come before the new one's first. */
    struct kymo_producer *other;
    TAILQ_FOREACH(other, &spans->attached, loop_link)
        if (other->pid == producer->pid)
            other->may_be_gone = true;
    TAILQ_INSERT_TAIL(&spans->attached, producer, loop_link);
    if (++spans->newcomers == NEWCOMERS_MAX)
        doubt_newcomers(spans);

    pthread_mutex_lock(&spans->lock);
    TAILQ_INSERT_TAIL(&spans->arriving, producer, drain_link);
    pthread_mutex_unlock(&spans->lock);
    kymo_socket_ring(spans->terms.settings.recorder);
}

static void retire(struct spans *spans, struct kymo_producer *producer)
{
    if (producer->is_damaged)
        kymo_recorder_note(spans->source.recorder, "later spans of %s (pid %d) are missing: %s",
                           kymo_process_name(producer->process), producer->pid,
                           producer->was_starved ? "kymo ran out of memory"
                           : producer->hoards    ? "its open spans take over 32 MiB"
                                                 : "it damaged its shared memory");
    /* A damaged one stays known, so that no scan takes it again. */
    if (!producer->is_damaged || producer->was_starved)
        kymo_map_remove(&spans->inodes, producer->inode);
    count_for_user(spans, producer->user, -1);
    TAILQ_REMOVE(&spans->attached, producer, loop_link);
    kymo_reduce_forget(producer);
    kymo_producer_destroy(producer);
}

static bool is_over(const struct spans *spans, struct kymo_producer *producer,
                    enum kymo_flush flush)
{
    if (flush == KYMO_FLUSH_FINAL || producer->is_damaged)
        return true;
    if (!flush && !(producer->may_be_gone && atomic_exchange(&producer->may_be_gone, false)))
        return false;
    return !kymo_lock_is_held(producer->fd, KYMO_LOCK_PRODUCER) ||
           (spans->terms.is_machine_wide && kymo_lock_is_held(producer->fd, KYMO_LOCK_CLAIM));
}

static bool is_urgent(struct kymo_producer *producer)
{
    /* Pairs with kymo_sdk_wake(): what the producer wrote before it is seen. */
    _Atomic uint32_t *urgent = &producer->control->urgent;
    return atomic_load_explicit(urgent, memory_order_relaxed) &&
           atomic_exchange_explicit(urgent, 0, memory_order_acquire);
}

/* Aims to find POLL_TARGET_BYTES waiting. A sudden burst need not wait: libkymo rings the bell. */
static uint64_t next_poll_ns(const struct spans *spans)
{
    size_t waiting = KYMO_MAX(spans->drain.complete_bytes, POLL_TARGET_BYTES / 2);
    uint64_t poll_ns = spans->poll_ns * POLL_TARGET_BYTES / waiting;
    return KYMO_MIN(KYMO_MAX(poll_ns, POLL_MIN_NS), KYMO_TICK_NS);
}

static void drain(struct kymo_source *source, struct kymo_drain *call)
{
    struct spans *spans = spans_of(source);
    char ring;
    for (int i = 0;
         i < 1024 && kymo_foreign_receive(spans->bell, KYMO_FOREIGN_ANYONE, &ring, 1, NULL) >= 0;
         i++)
        spans->poll_ns = POLL_MIN_NS;
    pthread_mutex_lock(&spans->lock);
    TAILQ_CONCAT(&spans->draining, &spans->arriving, drain_link);
    pthread_mutex_unlock(&spans->lock);

    struct kymo_span_drain *state = &spans->drain;
    kymo_timeline_add(&state->timeline, kymo_clock_pair_read(state->tick_source));
    state->blocks = NULL;
    state->last_block = &state->blocks;
    state->complete_bytes = 0;
    for (struct kymo_producer *producer = TAILQ_FIRST(&spans->draining), *next; producer;
         producer = next) {
        next = TAILQ_NEXT(producer, drain_link);
        bool everything = is_urgent(producer) || call->flush;
        if (kymo_producer_drain(producer, state, everything, is_over(spans, producer, call->flush)))
            TAILQ_REMOVE(&spans->draining, producer, drain_link);
        else if (call->flush)
            kymo_producer_sweep(producer, call->now_ns);
    }
    spans->poll_ns = next_poll_ns(spans);
    if (!TAILQ_EMPTY(&spans->draining))
        call->wait_ns = KYMO_MIN(call->wait_ns, spans->poll_ns);
    if (!state->blocks)
        return;

    pthread_mutex_lock(&spans->lock);
    *spans->last_ready = state->blocks;
    spans->last_ready = state->last_block;
    pthread_mutex_unlock(&spans->lock);
    call->reduce = true;
}

static struct kymo_span_block *take_ready(struct spans *spans)
{
    pthread_mutex_lock(&spans->lock);
    struct kymo_span_block *blocks = KYMO_TAKE_PTR(spans->ready);
    spans->last_ready = &spans->ready;
    pthread_mutex_unlock(&spans->lock);
    return blocks;
}

static void reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct spans *spans = spans_of(source);
    for (struct kymo_span_block *block = take_ready(spans), *next; block; block = next) {
        next = block->next;
        struct kymo_producer *ended = block->is_last ? block->producer : NULL;
        kymo_reduce_block(&spans->reducer, block);
        if (ended)
            retire(spans, ended);
    }
    if (!flush || flush == KYMO_FLUSH_FINAL)
        return;

    spans->newcomers = 0;
    struct kymo_producer *producer;
    TAILQ_FOREACH(producer, &spans->attached, loop_link) {
        /* In this order: with nothing queued, all that was drained by then has been reduced. */
        uint64_t drained_ns = producer->drained_ns;
        if (!producer->queued_bytes)
            kymo_reduce_overdue(&spans->reducer, producer, drained_ns);
        if (flush == KYMO_FLUSH_SNAPSHOT)
            kymo_reduce_snapshot(&spans->reducer, producer);
    }
    uint64_t now_ns = kymo_clock_now();
    if (spans->finder && now_ns >= spans->scanned_ns + SCAN_PERIOD_NS) {
        spans->scanned_ns = now_ns;
        kymo_finder_scan(spans->finder);
    }
}

static struct kymo_error *start(struct kymo_source *source)
{
    struct spans *spans = spans_of(source);
    kymo_reducer_start(&spans->reducer, source);
    spans->scanned_ns = kymo_clock_now();
    kymo_finder_scan(spans->finder);
    spans->resume_alarm = kymo_resume_alarm_create();
    if (spans->resume_alarm < 0)
        return kymo_error_from_errno(errno, "cannot watch the clock");
    struct kymo_error *err = kymo_source_watch(source, spans->resume_alarm);
    return err ? err : kymo_source_watch(source, spans->bell);
}

static void catch_up(struct kymo_source *source)
{
    struct spans *spans = spans_of(source);
    if (spans->finder)
        kymo_finder_listen(spans->finder);
}

static bool any_lives(const struct spans *spans)
{
    const struct kymo_producer *producer;
    TAILQ_FOREACH(producer, &spans->attached, loop_link)
        if (kymo_lock_is_held(producer->fd, KYMO_LOCK_PRODUCER))
            return true;
    return false;
}

static bool busy(struct kymo_source *source)
{
    /* A child says hello before it lets go of its parent's lock, so it cannot slip between. */
    struct spans *spans = spans_of(source);
    for (size_t known = SIZE_MAX; spans->finder && known != spans->inodes.count;) {
        if (any_lives(spans))
            return true;
        known = spans->inodes.count;
        kymo_finder_listen(spans->finder);
    }
    return false;
}

static void stop(struct kymo_source *source)
{
    struct spans *spans = spans_of(source);
    kymo_finder_listen(spans->finder);
    kymo_finder_destroy(KYMO_TAKE_PTR(spans->finder));
    struct kymo_producer *producer;
    TAILQ_FOREACH(producer, &spans->attached, loop_link)
        kymo_producer_shut(producer);
}

static void destroy(struct kymo_source *source)
{
    struct spans *spans = spans_of(source);
    for (struct kymo_span_block *block = take_ready(spans), *next; block; block = next) {
        next = block->next;
        kymo_block_unref(&block->block);
    }
    while (!TAILQ_EMPTY(&spans->attached))
        retire(spans, TAILQ_FIRST(&spans->attached));
    kymo_finder_destroy(spans->finder);
    kymo_foreign_hang_up(&spans->bell);
    kymo_close_fd(&spans->resume_alarm);
    kymo_map_deinit(&spans->inodes);
    kymo_map_deinit(&spans->users);
    free(spans->reducer.async_events.items);
    free(spans->drain.pieces.items);
    pthread_mutex_destroy(&spans->lock);
    free(spans);
}

static const struct kymo_source_type type = {
    .name = "spans",
    .start = start,
    .catch_up = catch_up,
    .drain = drain,
    .reduce = reduce,
    .busy = busy,
    .stop = stop,
    .destroy = destroy,
};

static struct kymo_error *make_terms(const struct kymo_target *target,
                                     const struct kymo_spans_options *options,
                                     struct kymo_terms *terms)
{
    uint64_t random[2];
    struct stat status;
    KYMO_AUTO_CLOSE int probe = kymo_pages_create_file("kymo-probe", 0);
    if (probe < 0 || fstat(probe, &status) || getrandom(random, sizeof(random), 0) < 0)
        return kymo_error_from_errno(errno, "cannot share memory with programs");
    *terms = (struct kymo_terms){
        /* 0 and 1 are the gates of a program that is off, and that has not started. */
        .settings = { random[1], (uint32_t)random[0] | 2,
                      options->avoid_counter ? KYMO_TICKS_BOOTTIME : kymo_tick_source_find() },
        .is_launcher = target->kind == KYMO_TARGET_COMMAND,
        .is_machine_wide = target->kind == KYMO_TARGET_MACHINE,
        .memfd_device = status.st_dev,
    };
    snprintf(terms->settings.categories, KYMO_CATEGORIES_SIZE, "%s",
             options->categories ? options->categories : "");
    return NULL;
}

static struct kymo_error *set_up(struct spans *spans, const struct kymo_spans_options *options)
{
    struct kymo_target *target = kymo_recorder_target(spans->source.recorder);
    const struct kymo_terms *terms = &spans->terms;
    struct kymo_error *err = make_terms(target, options, &spans->terms);
    if (err)
        return err;
    snprintf(spans->environment, sizeof(spans->environment), "%s=%x:%x:%" PRIx64 ":%x:%s",
             KYMO_ENVIRONMENT_NAME, KYMO_PROTOCOL_VERSION, terms->settings.recorder,
             terms->settings.token, terms->settings.tick_source, terms->settings.categories);
    spans->terms.invitation = spans->environment + sizeof(KYMO_ENVIRONMENT_NAME);
    spans->drain.tick_source = terms->settings.tick_source;
    spans->drain.start_ns = kymo_clock_now();
    kymo_timeline_add(&spans->drain.timeline, kymo_clock_pair_read(spans->drain.tick_source));

    spans->bell = kymo_socket_bind(KYMO_SOCKET_BELL, terms->settings.recorder);
    if (spans->bell < 0)
        return kymo_error_from_errno(errno, "cannot listen for programs");
    err = kymo_finder_create(spans->source.recorder, terms,
                             (struct kymo_finder_client){ knows, adopt, admits, spans },
                             &spans->finder);
    if (err || !terms->is_launcher)
        return err;
    return KYMO_ARRAY_PUSH(&target->environment, spans->environment) ? NULL
                                                                     : kymo_error_no_memory();
}

struct kymo_error *kymo_spans_create(struct kymo_recorder *recorder,
                                     const struct kymo_spans_options *options,
                                     struct kymo_source **out)
{
    struct spans *spans = calloc(1, sizeof(*spans));
    if (!spans)
        return kymo_error_no_memory();
    spans->source = (struct kymo_source){ .type = &type, .recorder = recorder };
    spans->bell = spans->resume_alarm = -1;
    spans->last_ready = &spans->ready;
    pthread_mutex_init(&spans->lock, NULL);
    TAILQ_INIT(&spans->attached);
    TAILQ_INIT(&spans->arriving);
    TAILQ_INIT(&spans->draining);

    struct kymo_error *err = set_up(spans, options);
    if (err)
        destroy(&spans->source);
    else
        *out = &spans->source;
    return err;
}
