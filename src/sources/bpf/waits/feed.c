#include "sources/bpf/waits/feed.h"

#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <pthread.h>
#include <sys/uio.h>

#include "base/map.h"
#include "recorder/target.h"

/* Past this, records stay in the kernel's ring, which counts those it has no room for. */
#define BACKLOG_LIMIT (8 * KYMO_MIB)
#define KEPT_CAPACITY KYMO_MIB
#define RETRY_NS (5 * KYMO_MILLISECOND)

struct kymo_wait_feed {
    struct kymo_probe *probe;
    struct kymo_source *source; /* once it is woken by the ring */
    struct kymo_buffer taken;
    struct kymo_bpf_target target; /* as the programs have it */

    pthread_mutex_t lock;
    struct ring_buffer *ring;
    struct kymo_buffer drained;
    size_t limit;
    uint64_t dropped; /* waits that there was no memory for */
};

static int keep_record(void *context, void *data, size_t size)
{
    struct kymo_wait_feed *feed = context;
    const struct kymo_bpf_wait *record = data;
    uint8_t *room = kymo_buffer_reserve(&feed->drained, kymo_wait_size(record));
    if (room) {
        memcpy(room, record, size);
        feed->drained.size += kymo_wait_size(record);
    } else {
        feed->dropped += record->kind == KYMO_BPF_WOKEN;
    }
    return feed->drained.size < feed->limit ? 0 : -ENOSPC;
}

struct kymo_error *kymo_wait_feed_create(struct kymo_probe *probe, struct kymo_wait_feed **out)
{
    KYMO_AUTO_FREE struct kymo_wait_feed *feed = malloc(sizeof(*feed));
    if (!feed)
        return kymo_error_no_memory();
    *feed = (struct kymo_wait_feed){ .probe = probe, .lock = PTHREAD_MUTEX_INITIALIZER };
    feed->ring = ring_buffer__new(kymo_probe_map(probe, "waits"), keep_record, feed, NULL);
    if (!feed->ring)
        return kymo_error_from_errno(errno, "cannot map the BPF ring");
    *out = KYMO_TAKE_PTR(feed);
    return NULL;
}

void kymo_wait_feed_destroy(struct kymo_wait_feed *feed)
{
    if (!feed)
        return;
    if (feed->source)
        kymo_source_unwatch(feed->source, kymo_probe_map(feed->probe, "waits"));
    ring_buffer__free(feed->ring);
    kymo_buffer_deinit(&feed->drained);
    kymo_buffer_deinit(&feed->taken);
    pthread_mutex_destroy(&feed->lock);
    free(feed);
}

static bool send_target(struct kymo_wait_feed *feed)
{
    int map = kymo_probe_map(feed->probe, ".data.target");
    return bpf_map_update_elem(map, &(int){ 0 }, &feed->target, 0) == 0;
}

static struct kymo_error *set_target(struct kymo_wait_feed *feed, const struct kymo_target *target,
                                     uint64_t min_wait_ns)
{
    feed->target = (struct kymo_bpf_target){
        .min_wait_ns = min_wait_ns,
        .cgroup_id = kymo_target_cgroup_id(target),
        .own_pid = getpid(),
        .is_command = target->kind == KYMO_TARGET_COMMAND,
    };
    if (target->kind == KYMO_TARGET_COMMAND || target->kind == KYMO_TARGET_PROCESS)
        feed->target.root_pid = target->pid;
    if (target->kind == KYMO_TARGET_CGROUP && !feed->target.cgroup_id)
        return kymo_error_from_errno(errno, "cannot find %s", target->cgroup);
    return send_target(feed) ? NULL
                             : kymo_error_from_errno(errno, "cannot set up the BPF programs");
}

void kymo_wait_feed_follow_cgroup(struct kymo_wait_feed *feed)
{
    uint64_t id = kymo_target_cgroup_id(kymo_recorder_target(feed->source->recorder));
    if (id && id != feed->target.cgroup_id) {
        feed->target.cgroup_id = id;
        send_target(feed);
    }
}

struct kymo_error *kymo_wait_feed_start(struct kymo_wait_feed *feed, struct kymo_source *source,
                                        uint64_t min_wait_ns)
{
    feed->source = source;
    struct kymo_error *err = set_target(feed, kymo_recorder_target(source->recorder), min_wait_ns);
    err = err ?: kymo_source_watch(source, kymo_probe_map(feed->probe, "waits"));
    err = err ?: kymo_probe_attach(feed->probe, KYMO_PROBE_WAITS);

    /* A pass can meet a child before its parent. Those born from here on follow their parents. */
    KYMO_AUTO_BUFFER struct kymo_buffer adopted = { 0 };
    do
        err = err ?: kymo_probe_iterate(feed->probe, "kymo_adopt", &adopted);
    while (!err && adopted.size);
    return err;
}

/* With the lock held. False if it stopped at `limit`. */
static bool consume(struct kymo_wait_feed *feed, size_t limit)
{
    feed->limit = limit;
    return feed->drained.size < limit && ring_buffer__consume(feed->ring) >= 0;
}

void kymo_wait_feed_drain(struct kymo_wait_feed *feed, struct kymo_drain *drain)
{
    bool emptied = false;
    if (pthread_mutex_trylock(&feed->lock) == 0) {
        emptied = consume(feed, BACKLOG_LIMIT);
        drain->reduce |= feed->drained.size > KEPT_CAPACITY / 4;
        pthread_mutex_unlock(&feed->lock);
    }
    if (!emptied)
        drain->wait_ns = KYMO_MIN(drain->wait_ns, RETRY_NS);
}

const struct kymo_buffer *kymo_wait_feed_take(struct kymo_wait_feed *feed, bool up_to_now)
{
    struct kymo_buffer spare = feed->taken;
    if (spare.capacity > KEPT_CAPACITY || spare.size < spare.capacity / 8 || spare.failed) {
        kymo_buffer_deinit(&spare);
        spare = (struct kymo_buffer){ 0 };
    }
    spare.size = 0;

    pthread_mutex_lock(&feed->lock);
    if (up_to_now)
        consume(feed, feed->drained.size + KYMO_BPF_WAITS_RING_SIZE);
    feed->taken = feed->drained;
    feed->drained = spare;
    pthread_mutex_unlock(&feed->lock);
    return &feed->taken;
}

/* Appends the record with as much of its thread's stack as can be read. */
static void append_with_copy(struct kymo_buffer *out, const struct kymo_bpf_wait *listed)
{
    struct kymo_bpf_wait *record = (void *)kymo_buffer_reserve(out, kymo_wait_size(listed));
    if (!record)
        return;
    *record = *listed;
    struct iovec local = { record->copy, record->copy_size };
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): an address in another process */
    struct iovec remote = { (void *)(uintptr_t)record->place.sp, record->copy_size };
    ssize_t got = process_vm_readv(record->tid, &local, 1, &remote, 1, 0);
    record->copy_size = (uint32_t)KYMO_MAX(got, 0);
    out->size += kymo_wait_size(record);
}

/* Keeps the records whose wait is still in `listing`: the others may have been read in motion. */
static bool keep_unmoved(struct kymo_buffer *records, const struct kymo_buffer *listing)
{
    KYMO_AUTO(kymo_map_deinit) struct kymo_map since = { 0 };
    const struct kymo_bpf_wait *listed = (const void *)listing->data;
    for (size_t i = 0; i < listing->size / sizeof(*listed); i++)
        if (!kymo_map_put_number(&since, (uint64_t)listed[i].tid, listed[i].blocked_ns))
            return false;

    size_t kept = 0;
    for (size_t at = 0, size; at < records->size; at += size) {
        const struct kymo_bpf_wait *record = (const void *)(records->data + at);
        size = kymo_wait_size(record);
        if (kymo_map_get_number(&since, (uint64_t)record->tid) == record->blocked_ns) {
            memmove(records->data + kept, record, size);
            kept += size;
        }
    }
    records->size = kept;
    return true;
}

struct kymo_error *kymo_wait_feed_list(struct kymo_wait_feed *feed, uint64_t before_ns,
                                       struct kymo_buffer *out)
{
    KYMO_AUTO_BUFFER struct kymo_buffer listing = { 0 };
    struct kymo_error *err = kymo_probe_iterate(feed->probe, "kymo_list", &listing);
    const struct kymo_bpf_wait *listed = (const void *)listing.data;
    for (size_t i = 0; !err && i < listing.size / sizeof(*listed); i++)
        if (listed[i].blocked_ns <= before_ns)
            append_with_copy(out, &listed[i]);
    if (!err && out->size)
        err = kymo_probe_iterate(feed->probe, "kymo_list", &listing);
    if (!err && (out->failed || !keep_unmoved(out, &listing)))
        err = kymo_error_no_memory();
    if (err)
        out->size = 0;
    return err;
}

void kymo_wait_feed_counters(struct kymo_wait_feed *feed, uint64_t counters[KYMO_BPF_COUNTERS])
{
    memset(counters, 0, KYMO_BPF_COUNTERS * sizeof(*counters));
    bpf_map_lookup_elem(kymo_probe_map(feed->probe, ".data.counters"), &(int){ 0 }, counters);
    counters[KYMO_BPF_LOST_THREADS] += kymo_probe_skips(feed->probe, "kymo_fork");
    pthread_mutex_lock(&feed->lock);
    counters[KYMO_BPF_LOST_WAITS] += feed->dropped;
    pthread_mutex_unlock(&feed->lock);
}
