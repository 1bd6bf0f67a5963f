#include "sources/perf/feed.h"

#include <pthread.h>
#include <sys/queue.h>

#include "base/kernel_clock.h"
#include "sources/perf/output.h"
#include "sources/perf/queue.h"

#define QUEUE_LIMIT (64 * KYMO_MIB)
/* At a flight recorder's frequency, over a second of the largest samples. */
#define WATCH_QUEUE_PER_CPU (4 * KYMO_MIB)
/* A batch that is reduced while it is still in the CPU's cache. */
#define QUEUE_BATCH (256 * KYMO_KIB)
#define REDIRECT_SLICE_NS (20 * KYMO_MILLISECOND)
#define PROMPT_INTERVAL_NS (5 * KYMO_MILLISECOND)

struct ring {
    struct kymo_perf_output output;
    SLIST_ENTRY(ring) link;
    /* Under the lock. */
    bool overflowed;
    bool abandoned;           /* nothing writes to it any more */
    bool spent;               /* abandoned, and read to its end */
    uint64_t polled_until_ns; /* while it is not watched; else 0 */
    /* On the loop thread. */
    uint64_t replaced; /* the generation of output that took over, or 0 */
};

/* What a run of drains yields. */
struct batch {
    struct kymo_perf_queue queue;
    uint64_t complete_ns;
    uint64_t dropped; /* records that the queue had no room for */
    bool overflowed;  /* a ring was full */
};

struct kymo_perf_feed {
    struct kymo_monitor *monitor;
    struct kymo_source *source;
    struct perf_event_attr attr;
    size_t event_count, ring_limit, queue_limit;
    bool prompt, polls_bursts;

    pthread_mutex_t lock;
    SLIST_HEAD(, ring) rings; /* the loop thread changes the list, so it may read it unlocked */
    struct batch drained;
    uint64_t next_prompt_ns;
    uint64_t clock_offset_ns; /* from the time in a record to kymo's */
    struct kymo_perf_scratch scratch;

    struct batch claimed;
    size_t replaced_rings;
    /* The kernel's loss, as rings have told it and as it has been passed on. */
    uint64_t lost_in_records, lost_reported;
};

static void remove_ring(struct kymo_perf_feed *feed, struct ring *ring)
{
    pthread_mutex_lock(&feed->lock);
    SLIST_REMOVE(&feed->rings, ring, ring, link);
    pthread_mutex_unlock(&feed->lock);
    if (feed->source)
        kymo_source_unwatch(feed->source, ring->output.fd);
    kymo_perf_output_deinit(&ring->output);
    free(ring);
}

static void remove_rings(struct kymo_perf_feed *feed)
{
    while (!SLIST_EMPTY(&feed->rings))
        remove_ring(feed, SLIST_FIRST(&feed->rings));
}

static struct kymo_error *add_ring(struct kymo_perf_feed *feed, unsigned cpu, size_t size)
{
    KYMO_AUTO_FREE struct ring *ring = calloc(1, sizeof(*ring));
    if (!ring)
        return kymo_error_no_memory();
    struct kymo_error *err =
        kymo_perf_output_init(&ring->output, cpu, size, feed->prompt ? 1 : size / 4);
    if (err)
        return err;
    struct ring *added = KYMO_TAKE_PTR(ring);
    pthread_mutex_lock(&feed->lock);
    SLIST_INSERT_HEAD(&feed->rings, added, link);
    pthread_mutex_unlock(&feed->lock);
    return NULL;
}

/* Other programs of this user share the allowance, so it may hold less than it seems to. */
static struct kymo_error *add_first_rings(struct kymo_perf_feed *feed, size_t size)
{
    const struct kymo_cpus *cpus = kymo_monitor_cpus(feed->monitor);
    size_t least = kymo_perf_output_size(4 * (size_t)feed->attr.sample_stack_user);
    for (;; size /= 2) {
        struct kymo_error *err = NULL;
        for (unsigned cpu = 0; !err && cpu < cpus->limit; cpu++)
            if (kymo_cpus_has(cpus, cpu))
                err = add_ring(feed, cpu, size);
        if (!err || err->code != KYMO_ERROR_LIMIT || size <= least)
            return err;
        kymo_error_destroy(err);
        remove_rings(feed);
    }
}

static struct kymo_error *feed_init(struct kymo_perf_feed *feed,
                                    const struct kymo_perf_feed_config *config)
{
    KYMO_AUTO_FREE struct kymo_perf_event *events = calloc(config->event_count, sizeof(*events));
    if (!events)
        return kymo_error_no_memory();
    for (size_t i = 0; i < config->event_count; i++) {
        events[i] = config->events[i];
        events[i].attr.sample_type |= PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_CPU;
        events[i].attr.sample_id_all = events[i].attr.use_clockid = true;
        events[i].attr.clockid = KYMO_PERF_CLOCK;
    }
    feed->attr = events[0].attr;
    feed->event_count = config->event_count;
    feed->ring_limit = config->ring_limit;
    feed->prompt = config->prompt;
    feed->polls_bursts = config->prompt && !config->never_polled;

    struct kymo_monitor_config monitored = { config->target, events, config->event_count,
                                             .writes_records = true, .paused = config->paused };
    struct kymo_error *err = kymo_monitor_create(&monitored, &feed->monitor);
    return err ? err : add_first_rings(feed, kymo_perf_output_size(config->ring_size));
}

struct kymo_error *kymo_perf_feed_create(const struct kymo_perf_feed_config *config,
                                         struct kymo_perf_feed **out)
{
    struct kymo_perf_feed *feed = calloc(1, sizeof(*feed));
    if (!feed)
        return kymo_error_no_memory();
    pthread_mutex_init(&feed->lock, NULL);
    struct kymo_error *err = feed_init(feed, config);
    if (err)
        kymo_perf_feed_destroy(feed);
    else
        *out = feed;
    return err;
}

void kymo_perf_feed_destroy(struct kymo_perf_feed *feed)
{
    if (!feed)
        return;
    kymo_monitor_destroy(feed->monitor);
    remove_rings(feed);
    kymo_perf_queue_deinit(&feed->drained.queue);
    kymo_perf_queue_deinit(&feed->claimed.queue);
    pthread_mutex_destroy(&feed->lock);
    free(feed);
}

struct kymo_monitor *kymo_perf_feed_monitor(struct kymo_perf_feed *feed)
{
    return feed->monitor;
}

static struct kymo_error *use_ring(struct kymo_perf_feed *feed, struct ring *ring)
{
    struct kymo_error *err = kymo_source_watch(feed->source, ring->output.fd);
    if (!err)
        kymo_monitor_set_output(feed->monitor, ring->output.cpu, ring->output.fd);
    return err;
}

size_t kymo_perf_feed_queue_limit(bool watching, size_t cpus)
{
    return watching ? KYMO_MIN(cpus * WATCH_QUEUE_PER_CPU, QUEUE_LIMIT) : QUEUE_LIMIT;
}

struct kymo_error *kymo_perf_feed_start(struct kymo_perf_feed *feed, struct kymo_source *source)
{
    feed->source = source;
    feed->queue_limit = kymo_perf_feed_queue_limit(kymo_recorder_is_watching(source->recorder),
                                                   kymo_monitor_cpus(feed->monitor)->count);
    struct kymo_error *err = NULL;
    for (struct ring *ring = SLIST_FIRST(&feed->rings); ring && !err; ring = SLIST_NEXT(ring, link))
        err = use_ring(feed, ring);
    if (!err)
        err = kymo_monitor_start(feed->monitor);
    const char *caveat = err ? NULL : kymo_monitor_caveat(feed->monitor);
    if (caveat)
        kymo_recorder_note(source->recorder, "%s", caveat);
    return err;
}

/*
 * Records after `now_ns` stay, because what caused one may be in a ring that has been read
 * already. A record is complete before its effects, so the causes of earlier ones are all there.
 */
static bool is_for_later(const struct kymo_perf_record *record, const struct kymo_drain *drain)
{
    return record->time_ns > drain->now_ns && drain->flush != KYMO_FLUSH_FINAL;
}

/* Waking this thread for each record would slow the program that writes them, so poll a burst. */
static void poll_in_bursts(struct kymo_perf_feed *feed, struct ring *ring, bool has_records,
                           struct kymo_drain *drain)
{
    if (has_records) {
        if (!ring->polled_until_ns)
            kymo_source_unwatch(feed->source, ring->output.fd);
        ring->polled_until_ns = drain->now_ns + PROMPT_INTERVAL_NS;
    } else if (ring->polled_until_ns && ring->polled_until_ns <= drain->now_ns) {
        struct kymo_error *err = kymo_source_watch(feed->source, ring->output.fd);
        if (!err)
            ring->polled_until_ns = 0;
        kymo_error_destroy(err);
    }
    if (ring->polled_until_ns)
        drain->wait_ns = KYMO_MIN(drain->wait_ns, PROMPT_INTERVAL_NS);
}

static void drain_ring(struct kymo_perf_feed *feed, struct ring *ring, struct kymo_drain *drain)
{
    struct kymo_perf_ring *reader = &ring->output.ring;
    struct batch *batch = &feed->drained;
    size_t unread = kymo_perf_ring_refresh(reader);
    if (feed->polls_bursts)
        poll_in_bursts(feed, ring, unread > 0, drain);
    struct kymo_cursor bytes;
    while ((bytes = kymo_perf_ring_peek(reader, &feed->scratch)).at) {
        struct kymo_perf_record record;
        size_t size = kymo_cursor_left(&bytes);
        bool valid = kymo_perf_record_parse(&feed->attr, bytes.at, size, &record);
        record.time_ns += feed->clock_offset_ns;
        if (valid && is_for_later(&record, drain)) {
            drain->wait_ns = KYMO_MIN(drain->wait_ns, PROMPT_INTERVAL_NS);
            return;
        }
        bool tells_loss = valid && record.type == PERF_RECORD_LOST;
        if (tells_loss)
            ring->overflowed = batch->overflowed = true;
        if (!valid || (batch->queue.bytes.size > feed->queue_limit && !tells_loss) ||
            !kymo_perf_queue_push(&batch->queue, bytes, &record))
            batch->dropped++;
        kymo_perf_ring_pop(reader, size);
    }
    batch->dropped += bytes.failed;
    ring->spent = ring->abandoned;
}

/* The first record of a burst is reduced at once, and the rest a few at a time. */
static void ask_promptly(struct kymo_perf_feed *feed, struct kymo_drain *drain)
{
    if (drain->now_ns < feed->next_prompt_ns) {
        drain->wait_ns = KYMO_MIN(drain->wait_ns, feed->next_prompt_ns - drain->now_ns);
        return;
    }
    drain->reduce = true;
    feed->next_prompt_ns = drain->now_ns + PROMPT_INTERVAL_NS;
}

void kymo_perf_feed_drain(struct kymo_perf_feed *feed, struct kymo_drain *drain)
{
    pthread_mutex_lock(&feed->lock);
    feed->clock_offset_ns = kymo_kernel_clock_offset_ns();
    for (struct ring *ring = SLIST_FIRST(&feed->rings); ring; ring = SLIST_NEXT(ring, link))
        drain_ring(feed, ring, drain);
    struct batch *batch = &feed->drained;
    batch->complete_ns = drain->now_ns;
    if (batch->queue.bytes.size >= QUEUE_BATCH || batch->overflowed)
        drain->reduce = true;
    else if (feed->prompt && batch->queue.entries.count)
        ask_promptly(feed, drain);
    pthread_mutex_unlock(&feed->lock);
}

uint64_t kymo_perf_feed_claim(struct kymo_perf_feed *feed)
{
    struct batch empty = { .queue = feed->claimed.queue };
    pthread_mutex_lock(&feed->lock);
    feed->claimed = feed->drained;
    empty.complete_ns = feed->drained.complete_ns;
    feed->drained = empty;
    pthread_mutex_unlock(&feed->lock);
    return feed->claimed.complete_ns;
}

/* Tries four times the size, then twice. Where neither can be had, the loss goes on. */
static void grow_ring(struct kymo_perf_feed *feed, struct ring *ring)
{
    size_t size = ring->output.ring.size;
    for (size_t wanted = 4 * size; wanted > size && !ring->replaced; wanted /= 2) {
        if (wanted > feed->ring_limit)
            continue;
        struct kymo_error *err = add_ring(feed, ring->output.cpu, wanted);
        if (!err && (err = use_ring(feed, SLIST_FIRST(&feed->rings))))
            remove_ring(feed, SLIST_FIRST(&feed->rings));
        if (err) {
            kymo_recorder_note(feed->source->recorder, "a full ring could not grow: %s",
                               err->code == KYMO_ERROR_LIMIT ? "raise `ulimit -l`" : err->message);
        } else {
            ring->replaced = kymo_monitor_family(feed->monitor)->output;
            feed->replaced_rings++;
        }
        kymo_error_destroy(err);
    }
}

/* Returns whether a ring was removed, and with it any loss that it had yet to tell. */
static bool tend_rings(struct kymo_perf_feed *feed)
{
    uint64_t oldest = kymo_family_oldest_output(kymo_monitor_family(feed->monitor));
    bool removed = false;
    for (struct ring *ring = SLIST_FIRST(&feed->rings), *next; ring; ring = next) {
        next = SLIST_NEXT(ring, link);
        pthread_mutex_lock(&feed->lock);
        bool overflowed = ring->overflowed, spent = ring->spent;
        ring->overflowed = false;
        ring->abandoned = ring->replaced && ring->replaced <= oldest;
        pthread_mutex_unlock(&feed->lock);
        if (spent) {
            remove_ring(feed, ring);
            feed->replaced_rings--;
            removed = true;
        } else if (overflowed) {
            grow_ring(feed, ring);
        }
    }
    kymo_monitor_redirect(feed->monitor, kymo_clock_now() + REDIRECT_SLICE_NS);
    return removed;
}

/* A ring tells of loss only with its next record, which may never come. */
static void count_untold_loss(struct kymo_perf_feed *feed, uint64_t *lost)
{
    struct kymo_count totals[KYMO_FAMILY_MAX_EVENTS];
    kymo_monitor_read(feed->monitor, totals);
    uint64_t total = 0;
    for (size_t i = 0; i < feed->event_count; i++)
        total += totals[i].lost;
    if (total > feed->lost_reported) {
        *lost += total - feed->lost_reported;
        feed->lost_reported = total;
    }
}

/* Leaves out of a ring's report what count_untold_loss() has already counted. */
static void count_told_loss(struct kymo_perf_feed *feed, struct kymo_perf_record *record)
{
    uint64_t before = feed->lost_reported;
    feed->lost_in_records += record->lost;
    feed->lost_reported = KYMO_MAX(before, feed->lost_in_records);
    record->lost = feed->lost_reported - before;
}

void kymo_perf_feed_reduce(struct kymo_perf_feed *feed, enum kymo_flush flush,
                           kymo_perf_feed_visit *visit, void *context)
{
    struct batch *batch = &feed->claimed;
    kymo_perf_queue_sort(&batch->queue);
    for (size_t i = 0; i < batch->queue.entries.count; i++) {
        struct kymo_perf_record record;
        kymo_perf_queue_get(&batch->queue, i, &feed->attr, &record);
        if (record.type == PERF_RECORD_LOST)
            count_told_loss(feed, &record);
        visit(context, &record);
    }
    kymo_perf_queue_clear(&batch->queue);

    bool closed = kymo_monitor_family(feed->monitor)->closed;
    bool removed = !closed && (batch->overflowed || feed->replaced_rings) && tend_rings(feed);
    if (removed || batch->overflowed || flush >= KYMO_FLUSH_SNAPSHOT)
        count_untold_loss(feed, &batch->dropped);
    if (batch->dropped)
        visit(context, &(struct kymo_perf_record){ .type = PERF_RECORD_LOST,
                                                   .time_ns = batch->complete_ns,
                                                   .cpu = KYMO_PERF_SOME_CPU,
                                                   .lost = batch->dropped });
    batch->dropped = 0;
    batch->overflowed = false;
    if (flush == KYMO_FLUSH_TICK)
        kymo_monitor_tick(feed->monitor);
}
