#include "sources/bpf/waits/source.h"

#include "base/proc.h"
#include "sources/bpf/waits/block.h"
#include "sources/bpf/waits/feed.h"
#include "sources/bpf/waits/frames.h"
#include "sources/bpf/waits/pairing.h"

#define RECORD_TABLE_LIMIT (32 * KYMO_MIB)
#define WATCH_TABLE_LIMIT (2 * KYMO_MIB)

/* How long a woken thread may wait for a CPU and still deliver its stack. */
#define RESUME_PATIENCE_NS (750 * KYMO_MILLISECOND)

struct waits {
    struct kymo_source source;
    uint64_t min_wait_ns;
    uint64_t offset_ns; /* from the kernel's clock to ours */
    struct kymo_probe *probe;
    struct kymo_wait_feed *feed;
    struct kymo_wait_pairing pairing;
    struct kymo_stack_table *table;
    KYMO_ARRAY(struct kymo_wait) unpublished;
    uint64_t lost, lost_in_kernel;
    uint64_t without_stack;
    struct kymo_wait_frames frames;
};

static void add_wait(void *context, const struct kymo_bpf_wait *record,
                     const struct kymo_bpf_wait *stack)
{
    struct waits *waits = context;
    struct kymo_wait wait = {
        .blocked_ns = record->blocked_ns + waits->offset_ns,
        .woken_ns = record->woken_ns ? record->woken_ns + waits->offset_ns : 0,
        .waker_pid = record->waker_pid,
        .waker_tid = record->waker_tid,
        .uninterruptible = record->uninterruptible,
    };
    uint64_t time_ns = wait.woken_ns ?: kymo_clock_now();
    wait.thread = kymo_catalog_thread(kymo_recorder_catalog(waits->source.recorder), record->pid,
                                      record->tid, time_ns);
    if (!wait.thread || !KYMO_ARRAY_RESERVE(&waits->unpublished, 1)) {
        waits->lost++;
        return;
    }
    kymo_thread_ref(wait.thread);
    struct kymo_wait_site sleeper = { &record->place, stack, record->pid, time_ns, false };
    struct kymo_wait_site waker = { &record->waker_place, record, record->waker_pid, time_ns,
                                    true };
    wait.stack = kymo_wait_frames_name(&waits->frames, waits->table, &sleeper);
    wait.waker_stack = kymo_wait_frames_name(&waits->frames, waits->table, &waker);
    waits->without_stack += !stack;
    waits->unpublished.items[waits->unpublished.count++] = wait;
}

static int by_process_then_time(const void *left, const void *right)
{
    const struct kymo_wait *a = left, *b = right;
    return KYMO_COMPARE(a->thread->pid, b->thread->pid) ?: KYMO_COMPARE(a->woken_ns, b->woken_ns);
}

static void publish_process(struct waits *waits, const struct kymo_wait *first, size_t count)
{
    struct kymo_block *block = kymo_wait_block_create(first, count, waits->table, kymo_clock_now());
    if (!block) {
        for (size_t i = 0; i < count; i++)
            kymo_thread_unref(first[i].thread);
        waits->lost += count;
        return;
    }
    block->snapshot_only = !first->woken_ns;
    if (!block->snapshot_only) {
        block->bytes += kymo_stack_table_take_growth(waits->table);
        for (size_t i = 0; i < count; i++)
            block->bytes += kymo_thread_charge(first[i].thread, waits->source.index);
    }
    kymo_source_publish(&waits->source, block);
}

/* A block for each process, so that a busy one pushes only itself out of history. */
static void publish(struct waits *waits)
{
    struct kymo_wait *items = waits->unpublished.items;
    size_t count = waits->unpublished.count;
    if (!count)
        return;
    qsort(items, count, sizeof(*items), by_process_then_time);
    for (size_t first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && items[end].thread->pid == items[first].thread->pid;)
            end++;
        publish_process(waits, items + first, end - first);
    }
    waits->unpublished.count = 0;
    bool watching = kymo_recorder_is_watching(waits->source.recorder);
    kymo_stack_table_renew(&waits->table, watching ? WATCH_TABLE_LIMIT : RECORD_TABLE_LIMIT);
}

/* `records` were taken after the listing, and may tell that some of its waits have ended. */
static void publish_blocked(struct waits *waits, const struct kymo_buffer *blocked,
                            const struct kymo_buffer *records)
{
    KYMO_AUTO(kymo_map_deinit) struct kymo_map ended = { 0 };
    for (const struct kymo_bpf_wait *record = NULL; kymo_wait_next(records, &record);)
        if (record->kind == KYMO_BPF_WOKEN)
            kymo_map_put_number(&ended, (uint64_t)record->tid, record->blocked_ns);
    for (const struct kymo_bpf_wait *record = NULL; kymo_wait_next(blocked, &record);)
        if (kymo_map_get_number(&ended, (uint64_t)record->tid) < record->blocked_ns)
            add_wait(waits, record, record->copy_size ? record : NULL);
    publish(waits);
}

static void report_loss(struct waits *waits)
{
    uint64_t counters[KYMO_BPF_COUNTERS];
    kymo_wait_feed_counters(waits->feed, counters);
    uint64_t total = KYMO_MAX(counters[KYMO_BPF_LOST_WAITS], waits->lost_in_kernel);
    kymo_source_lose(&waits->source, waits->lost + total - waits->lost_in_kernel);
    waits->lost = 0;
    waits->lost_in_kernel = total;
    if (counters[KYMO_BPF_LOST_THREADS])
        kymo_recorder_note(
            waits->source.recorder,
            "the kernel could not follow some new threads, so their waits are missing");
}

static void conclude(struct waits *waits)
{
    kymo_probe_detach(waits->probe, KYMO_PROBE_WAITS);
    if (waits->without_stack)
        kymo_recorder_note(waits->source.recorder,
                           "the user stack is missing from %s of the waits: %s",
                           kymo_count_format(waits->without_stack).text,
                           waits->pairing.stack_follows
                               ? "their threads had not run again yet, or a buffer was nearly full"
                               : "without sched_exit_tp, a thread that blocks very often has only "
                                 "some of its stacks copied");
}

static void waits_reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct waits *waits = (struct waits *)source;
    bool trace_ends = flush >= KYMO_FLUSH_SNAPSHOT;
    uint64_t kernel_now_ns = kymo_clock_now() - waits->offset_ns;
    KYMO_AUTO_BUFFER struct kymo_buffer blocked = { 0 };
    if (trace_ends) {
        uint64_t before_ns = kymo_clock_before(kernel_now_ns, waits->min_wait_ns);
        struct kymo_error *err = kymo_wait_feed_list(waits->feed, before_ns, &blocked);
        if (err)
            kymo_recorder_note(source->recorder, "blocked threads are missing: %s", err->message);
        kymo_error_destroy(err);
    }

    const struct kymo_buffer *records = kymo_wait_feed_take(waits->feed, trace_ends);
    kymo_tracker_reduce(waits->frames.tracker, flush);
    for (const struct kymo_bpf_wait *record = NULL; kymo_wait_next(records, &record);)
        kymo_wait_pairing_add(&waits->pairing, record);
    if (!flush)
        return;

    kymo_wait_feed_follow_cgroup(waits->feed);
    kymo_wait_pairing_expire(&waits->pairing,
                             trace_ends ? UINT64_MAX
                                        : kymo_clock_before(kernel_now_ns, RESUME_PATIENCE_NS));
    publish(waits);
    if (blocked.size)
        publish_blocked(waits, &blocked, records);
    report_loss(waits);
    if (trace_ends)
        kymo_probe_note_new_cpus(waits->probe);
    if (flush == KYMO_FLUSH_FINAL)
        conclude(waits);
}

static void waits_drain(struct kymo_source *source, struct kymo_drain *drain)
{
    struct waits *waits = (struct waits *)source;
    kymo_tracker_drain(waits->frames.tracker, drain);
    kymo_wait_feed_drain(waits->feed, drain);
}

static struct kymo_error *waits_start(struct kymo_source *source)
{
    struct waits *waits = (struct waits *)source;
    struct kymo_error *err = kymo_tracker_start(waits->frames.tracker, source);
    err = err ?: kymo_wait_feed_start(waits->feed, source, waits->min_wait_ns);
    if (err || waits->pairing.stack_follows)
        return err;

    /* The threads that are already blocked had no chance to send their stacks. */
    KYMO_AUTO_BUFFER struct kymo_buffer blocked = { 0 };
    err = kymo_wait_feed_list(waits->feed, UINT64_MAX, &blocked);
    for (const struct kymo_bpf_wait *record = NULL; kymo_wait_next(&blocked, &record);)
        kymo_wait_pairing_add(&waits->pairing, record);
    return err;
}

static void waits_destroy(struct kymo_source *source)
{
    struct waits *waits = (struct waits *)source;
    KYMO_ARRAY_FOREACH(wait, &waits->unpublished)
        kymo_thread_unref(wait->thread);
    free(waits->unpublished.items);
    kymo_stack_table_unref(waits->table);
    kymo_wait_pairing_deinit(&waits->pairing);
    kymo_wait_frames_deinit(&waits->frames);
    kymo_tracker_destroy(waits->frames.tracker, source);
    kymo_wait_feed_destroy(waits->feed);
    kymo_probe_destroy(waits->probe, KYMO_PROBE_WAITS);
    free(waits);
}

/* It has no stop: the last reduce lists the blocked threads, which needs the programs attached. */
static const struct kymo_source_type waits_type = {
    .name = "waits",
    .start = waits_start,
    .drain = waits_drain,
    .reduce = waits_reduce,
    .destroy = waits_destroy,
};

struct kymo_error *kymo_waits_create(struct kymo_recorder *recorder, uint64_t min_wait_ns,
                                     struct kymo_source **out)
{
    struct waits *waits = calloc(1, sizeof(*waits));
    if (!waits)
        return kymo_error_no_memory();
    waits->source = (struct kymo_source){ .type = &waits_type, .recorder = recorder };
    waits->min_wait_ns = min_wait_ns;
    waits->offset_ns = (uint64_t)kymo_namespaces()->boottime_offset_ns;
    waits->table = kymo_stack_table_create();

    struct kymo_error *err = waits->table ? NULL : kymo_error_no_memory();
    err = err ?: kymo_probe_create(recorder, KYMO_PROBE_WAITS, 0, &waits->probe);
    err = err ?: kymo_wait_feed_create(waits->probe, &waits->feed);
    err = err ?: kymo_tracker_create(recorder, &waits->frames.tracker);
    if (err) {
        waits_destroy(&waits->source);
        return err;
    }
    waits->pairing = (struct kymo_wait_pairing){
        .stack_follows = kymo_probe_settings(waits->probe)->has_resume,
        .complete = add_wait,
        .context = waits,
    };
    *out = &waits->source;
    return NULL;
}
