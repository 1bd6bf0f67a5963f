#include "sources/perf/tracker.h"

#include <sys/queue.h>

#include "base/proc.h"
#include "sources/perf/feed.h"
#include "sources/perf/mappings.h"
#include "sources/perf/notes.h"
#include "sources/perf/output.h"

#define RING_SIZE (256 * KYMO_KIB)
#define RING_LIMIT (4 * KYMO_MIB)
#define KEPT_NS KYMO_SECOND
#define SWEEP_INTERVAL_NS (10 * KYMO_SECOND)

/* Symbols and unwind tables: a flight recorder would rather load one again than hold it. */
#define WATCH_CACHE_LIMIT (64 * KYMO_MIB)

struct kymo_tracker {
    LIST_ENTRY(kymo_tracker) link;
    struct kymo_recorder *recorder;
    unsigned users;
    struct kymo_image_cache *cache;
    struct kymo_mappings *mappings;
    struct kymo_perf_feed *feed;
    struct kymo_source *starter; /* the source that its rings wake */
    uint64_t pruned_ns, swept_ns;
};

/* One for each recorder. Only the loop thread uses the list. */
static LIST_HEAD(, kymo_tracker) trackers;

static struct kymo_error *open_feed(struct kymo_tracker *tracker)
{
    struct kymo_perf_event event = kymo_perf_event_dummy();
    event.attr.mmap = event.attr.mmap2 = true;
    event.attr.comm = event.attr.comm_exec = event.attr.task = true;
    struct kymo_perf_feed_config config = {
        .target = kymo_recorder_target(tracker->recorder),
        .events = &event,
        .event_count = 1,
        .ring_size = KYMO_MIN(RING_SIZE, kymo_perf_output_allowance() / 8),
        .ring_limit = RING_LIMIT,
        /* A file is opened when its mapping is applied, which must be while the process lives. */
        .prompt = true,
    };
    struct kymo_error *err = kymo_perf_event_check(&event, config.target->kind);
    return err ? err : kymo_perf_feed_create(&config, &tracker->feed);
}

static struct kymo_error *tracker_init(struct kymo_tracker *tracker)
{
    bool watching = kymo_recorder_is_watching(tracker->recorder);
    struct kymo_image_options options = { .memory_limit = watching ? WATCH_CACHE_LIMIT : 0 };
    struct kymo_error *err = open_feed(tracker);
    if (!err)
        err = kymo_image_cache_create(&options, &tracker->cache);
    if (err)
        return err;
    tracker->mappings =
        kymo_mappings_create(tracker->cache, kymo_recorder_catalog(tracker->recorder));
    return tracker->mappings ? NULL : kymo_error_no_memory();
}

struct kymo_error *kymo_tracker_create(struct kymo_recorder *recorder, struct kymo_tracker **out)
{
    struct kymo_tracker *tracker;
    LIST_FOREACH(tracker, &trackers, link) {
        if (tracker->recorder == recorder) {
            tracker->users++;
            *out = tracker;
            return NULL;
        }
    }
    tracker = calloc(1, sizeof(*tracker));
    if (!tracker)
        return kymo_error_no_memory();
    *tracker = (struct kymo_tracker){ .recorder = recorder, .users = 1 };
    LIST_INSERT_HEAD(&trackers, tracker, link);
    struct kymo_error *err = tracker_init(tracker);
    if (err)
        kymo_tracker_destroy(tracker, NULL);
    else
        *out = tracker;
    return err;
}

static void close_feed(struct kymo_tracker *tracker)
{
    kymo_perf_feed_destroy(KYMO_TAKE_PTR(tracker->feed));
    tracker->starter = NULL;
}

void kymo_tracker_destroy(struct kymo_tracker *tracker, struct kymo_source *source)
{
    if (!tracker)
        return;
    /* If the source failed to start, the next one to start opens a feed of its own. */
    if (--tracker->users == 0 || (source && source == tracker->starter))
        close_feed(tracker);
    if (tracker->users)
        return;
    LIST_REMOVE(tracker, link);
    kymo_mappings_destroy(tracker->mappings);
    kymo_image_cache_destroy(tracker->cache);
    free(tracker);
}

/* Opens their files now, since any of them may exit before its first stack is unwound. */
static void load_running_processes(struct kymo_tracker *tracker)
{
    struct kymo_monitor *monitor = kymo_perf_feed_monitor(tracker->feed);
    struct kymo_catalog *catalog = kymo_recorder_catalog(tracker->recorder);
    for (size_t id = 0; id < kymo_monitor_family(monitor)->members.count; id++) {
        pid_t tid = kymo_monitor_thread(monitor, id);
        uint64_t now_ns = kymo_clock_now();
        struct kymo_thread *thread = tid ? kymo_catalog_thread(catalog, 0, tid, now_ns) : NULL;
        if (thread)
            kymo_mappings_space(tracker->mappings, thread->pid, now_ns);
    }

    struct kymo_pids pids = { 0 };
    if (!kymo_perf_follows_threads(kymo_recorder_target(tracker->recorder)->kind))
        kymo_proc_list(0, &pids);
    KYMO_ARRAY_FOREACH(pid, &pids) {
        uint64_t now_ns = kymo_clock_now();
        const struct kymo_process *process = kymo_catalog_process(catalog, *pid, now_ns);
        if (process && process->in_target)
            kymo_mappings_space(tracker->mappings, *pid, now_ns);
    }
    free(pids.items);
}

struct kymo_error *kymo_tracker_start(struct kymo_tracker *tracker, struct kymo_source *source)
{
    if (tracker->starter)
        return NULL;
    tracker->starter = source;
    struct kymo_error *err = tracker->feed ? NULL : open_feed(tracker);
    if (!err)
        err = kymo_perf_feed_start(tracker->feed, source);
    if (!err)
        load_running_processes(tracker);
    return err;
}

void kymo_tracker_drain(struct kymo_tracker *tracker, struct kymo_drain *drain)
{
    kymo_perf_feed_drain(tracker->feed, drain);
}

static void apply(void *context, const struct kymo_perf_record *record)
{
    struct kymo_tracker *tracker = context;
    kymo_perf_record_note(record, kymo_recorder_catalog(tracker->recorder));
    kymo_mappings_apply(tracker->mappings, record);
    if (record->type == PERF_RECORD_LOST && record->lost)
        kymo_recorder_note(tracker->recorder, "some records of mappings were lost, so frames of "
                                              "short-lived processes may have no names");
}

void kymo_tracker_reduce(struct kymo_tracker *tracker, enum kymo_flush flush)
{
    uint64_t now_ns = kymo_perf_feed_claim(tracker->feed);
    /* Each source comes here at every tick, and the work of a tick is done for the first. */
    bool tick = flush && now_ns - tracker->pruned_ns >= KYMO_TICK_NS / 2;
    kymo_perf_feed_reduce(tracker->feed, tick ? KYMO_FLUSH_TICK : KYMO_FLUSH_NONE, apply, tracker);
    if (!tick)
        return;

    /* Every source has dealt with its stacks from before the previous tick. */
    bool sweep = now_ns - tracker->swept_ns >= SWEEP_INTERVAL_NS;
    kymo_mappings_prune(tracker->mappings, kymo_clock_before(tracker->pruned_ns, KEPT_NS), sweep);
    tracker->pruned_ns = now_ns;
    if (sweep) {
        kymo_image_cache_trim(tracker->cache);
        tracker->swept_ns = now_ns;
    }
}

struct kymo_space *kymo_tracker_space(struct kymo_tracker *tracker, pid_t pid, uint64_t time_ns)
{
    return kymo_mappings_space(tracker->mappings, pid, time_ns);
}

struct kymo_image_cache *kymo_tracker_cache(struct kymo_tracker *tracker)
{
    return tracker->cache;
}
