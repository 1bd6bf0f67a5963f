/*
 * Brings the records of an event family from every CPU's ring to the loop thread, in time order.
 *
 * Rings start within the limit on locked memory. When one loses records, a larger one takes over
 * while recording goes on.
 *
 * Ownership: the target is borrowed. Threads: kymo_perf_feed_drain() on the drain thread, the
 * rest on the loop thread, which holds the feed's one lock only to swap pointers.
 */
#pragma once

#include "recorder/source.h"
#include "sources/perf/monitor.h"
#include "sources/perf/record.h"

struct kymo_perf_feed;

struct kymo_perf_feed_config {
    const struct kymo_target *target;
    /* They share a sample_type. The feed adds the thread, time and CPU to every record. */
    const struct kymo_perf_event *events;
    size_t event_count;
    bool paused;
    size_t ring_size;  /* at first, for each CPU; less if that cannot be locked */
    size_t ring_limit; /* as large as one may grow */
    bool prompt;       /* have each record reduced at once, not in batches */
    bool never_polled; /* with `prompt`: wake for every record, even in a burst */
};

typedef void kymo_perf_feed_visit(void *context, const struct kymo_perf_record *record);

struct kymo_error *kymo_perf_feed_create(const struct kymo_perf_feed_config *config,
                                         struct kymo_perf_feed **out);
void kymo_perf_feed_destroy(struct kymo_perf_feed *feed);

/* Opens the events and has `source` drained as the rings fill. The monitor's caveat is noted. */
struct kymo_error *kymo_perf_feed_start(struct kymo_perf_feed *feed, struct kymo_source *source);

/* How many bytes of records may wait for the loop thread. Further ones are counted as lost. */
size_t kymo_perf_feed_queue_limit(bool watching, size_t cpus);

/* Takes the records up to `drain->now_ns` out of the rings. */
void kymo_perf_feed_drain(struct kymo_perf_feed *feed, struct kymo_drain *drain);

/*
 * Claims what has been drained, and returns the time up to which that is complete. A record that
 * caused another, on any CPU, is never claimed after it.
 */
uint64_t kymo_perf_feed_claim(struct kymo_perf_feed *feed);

/*
 * Visits the claimed records in time order. Loss of any kind comes as a PERF_RECORD_LOST on its
 * CPU, or on KYMO_PERF_SOME_CPU. Call it in every reduce: it also keeps the family up.
 */
void kymo_perf_feed_reduce(struct kymo_perf_feed *feed, enum kymo_flush flush,
                           kymo_perf_feed_visit *visit, void *context);

#define KYMO_PERF_SOME_CPU UINT32_MAX

/* To pause, close or ask after the family. */
struct kymo_monitor *kymo_perf_feed_monitor(struct kymo_perf_feed *feed);
