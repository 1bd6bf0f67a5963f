/*
 * Brings the records of the BPF programs to the loop thread, and reads the stacks of threads that
 * are still blocked. Records come packed in a buffer, in the order of their causes.
 *
 * Ownership: the probe is borrowed. Threads: drain on the drain thread, which never waits for the
 * feed's one lock; the rest on the loop thread.
 */
#pragma once

#include "sources/bpf/probe.h"

struct kymo_wait_feed;

static inline size_t kymo_wait_size(const struct kymo_bpf_wait *record)
{
    return sizeof(*record) + ((size_t)record->copy_size + 7) / 8 * 8;
}

/* Steps `*record`, which starts as NULL, to the next one in `records`; false after the last. */
static inline bool kymo_wait_next(const struct kymo_buffer *records,
                                  const struct kymo_bpf_wait **record)
{
    size_t at =
        *record ? (size_t)((const uint8_t *)*record - records->data) + kymo_wait_size(*record) : 0;
    *record = at < records->size ? (const struct kymo_bpf_wait *)(records->data + at) : NULL;
    return *record;
}

struct kymo_error *kymo_wait_feed_create(struct kymo_probe *probe, struct kymo_wait_feed **out);
void kymo_wait_feed_destroy(struct kymo_wait_feed *feed);

/* Attaches the programs, follows the target's threads, and has `source` drained as records come. */
struct kymo_error *kymo_wait_feed_start(struct kymo_wait_feed *feed, struct kymo_source *source,
                                        uint64_t min_wait_ns);

/* Call at each tick, in case the target is a cgroup that has been made again. */
void kymo_wait_feed_follow_cgroup(struct kymo_wait_feed *feed);

void kymo_wait_feed_drain(struct kymo_wait_feed *feed, struct kymo_drain *drain);

/* What has been drained, or with `up_to_now` all there is. Borrowed until the next call. */
const struct kymo_buffer *kymo_wait_feed_take(struct kymo_wait_feed *feed, bool up_to_now);

/*
 * Fills the empty `out` with a KYMO_BPF_BLOCKED, and its copy, for each thread blocked since
 * `before_ns` on the kernel's clock. No thread is stopped; one that wakes meanwhile is left out.
 */
struct kymo_error *kymo_wait_feed_list(struct kymo_wait_feed *feed, uint64_t before_ns,
                                       struct kymo_buffer *out);

/* Totals so far, by enum kymo_bpf_counter. */
void kymo_wait_feed_counters(struct kymo_wait_feed *feed, uint64_t counters[KYMO_BPF_COUNTERS]);
