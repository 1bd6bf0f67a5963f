#include "sources/ftrace/memory.h"

#include "base/map.h"
#include "sources/ftrace/feed.h"
#include "sources/ftrace/memory_block.h"
#include "sources/ftrace/tripwire.h"

/*
 * rss_stat fires at every page fault, so a flight recorder has the kernel thin it. A filter sees
 * one size and no history, and a size grows by small pages or by huge ones. This passes each whole
 * MiB, for the first; and for the second, windows of 2 MiB that lie further apart as the size
 * grows.
 */
#define THINNING                                                                     \
    "curr == 1 && size >= 0x100000 && (!(size & 0xff000) || !(size & 0x7e00000) || " \
    "(size < 0x20000000 && !(size & 0xe00000)) || (size < 0x4000000 && size & 0x200000))"

/* Of what passes, a size is kept once it is this far from the last one kept. */
#define MIN_STEP (512 * KYMO_KIB)
#define STEP_SHARE 64

/* Where a thread begins or ends a stall. It may move to another CPU in between. */
struct edge {
    uint64_t time_ns;
    pid_t tid;
    uint8_t kind;
    bool is_end;
};

struct edge_source {
    struct memory *memory;
    const struct kymo_format *format;
    struct edge edge;
};

struct size {
    uint64_t time_ns, bytes;
    uint64_t kept_bytes; /* of the sample before, which this one may be too near to */
    pid_t tid;
    uint32_t cpu;
    uint8_t member;
};

struct memory {
    struct kymo_source source;
    struct kymo_feed *feed;
    struct edge_source edge_sources[2 * KYMO_STALL_KINDS];
    const struct kymo_field *tid, *member, *bytes, *is_own;

    KYMO_ARRAY(struct edge) edges;
    struct kymo_map open; /* a thread and kind, to when its stall began */
    uint64_t gap_ns;      /* a stall that began earlier may have lost its end */
    KYMO_ARRAY(struct size) sizes;
    struct kymo_map latest; /* a thread and member, to 1 + its last place in `sizes` */
    KYMO_ARRAY(struct kymo_memory_entry) entries;
    _Atomic uint64_t released_ns; /* the first reduce's time, by when a command has made its exec */
};

static uint64_t key_of(pid_t tid, uint8_t kind)
{
    return (uint64_t)tid << 8 | kind;
}

static void on_edge(void *context, const struct kymo_record *record)
{
    const struct edge_source *source = context;
    struct edge edge = source->edge;
    edge.time_ns = record->time_ns;
    edge.tid = (pid_t)kymo_field_integer(&source->format->pid, record);
    if (!KYMO_ARRAY_PUSH(&source->memory->edges, edge))
        kymo_source_lose(&source->memory->source, 1);
}

static void on_size(void *context, const struct kymo_record *record)
{
    struct memory *memory = context;
    int64_t bytes = kymo_field_integer(memory->bytes, record);
    if (bytes < 0 || !kymo_field_integer(memory->is_own, record))
        return;
    struct size size = { .time_ns = record->time_ns,
                         .bytes = (uint64_t)bytes,
                         .kept_bytes = UINT64_MAX,
                         .tid = (pid_t)kymo_field_integer(memory->tid, record),
                         .cpu = record->cpu,
                         .member = (uint8_t)kymo_field_integer(memory->member, record) };
    uint64_t key = key_of(size.tid, size.member), place = kymo_map_get_number(&memory->latest, key);
    if (place) {
        struct size *last = &memory->sizes.items[place - 1];
        uint64_t step = (uint64_t)llabs((int64_t)(last->bytes - last->kept_bytes));
        bool is_near = step < KYMO_MAX(MIN_STEP, last->bytes / STEP_SHARE);
        size.kept_bytes = is_near ? last->kept_bytes : last->bytes;
        if (is_near) {
            *last = size.time_ns >= last->time_ns ? size : *last;
            return;
        }
    }
    if (!KYMO_ARRAY_PUSH(&memory->sizes, size) ||
        !kymo_map_put_number(&memory->latest, key, memory->sizes.count))
        kymo_source_lose(&memory->source, 1);
}

static void on_loss(void *context, KYMO_UNUSED unsigned cpu, uint64_t time_ns, uint64_t events)
{
    struct memory *memory = context;
    memory->gap_ns = KYMO_MAX(memory->gap_ns, time_ns);
    kymo_source_lose(&memory->source, events);
}

/*
 * Until its exec, a command is a copy of kymo. Without `procs` the catalog never hears of the exec,
 * so the time decides.
 */
static bool is_targets_size(const struct memory *memory, struct kymo_thread *thread,
                            uint64_t time_ns)
{
    struct kymo_recorder *recorder = memory->source.recorder;
    const struct kymo_target *target = kymo_recorder_target(recorder);
    if (target->kind != KYMO_TARGET_COMMAND || thread->pid != target->pid ||
        time_ns >= memory->released_ns)
        return kymo_thread_process(thread)->in_target;
    const struct kymo_process *then =
        kymo_catalog_process(kymo_recorder_catalog(recorder), thread->pid, time_ns);
    return then && then->exec_count;
}

/* Stalls are kept for every thread, as scheduling is; sizes only for the target. */
static void add_entry(struct memory *memory, pid_t tid, struct kymo_memory_entry entry)
{
    struct kymo_thread *thread =
        kymo_catalog_thread(kymo_recorder_catalog(memory->source.recorder), 0, tid, entry.time_ns);
    if (thread && !entry.is_stall && !is_targets_size(memory, thread, entry.time_ns))
        return;
    if (!thread || !KYMO_ARRAY_RESERVE(&memory->entries, 1)) {
        kymo_source_lose(&memory->source, 1);
        return;
    }
    entry.thread = kymo_thread_ref(thread);
    memory->entries.items[memory->entries.count++] = entry;
}

static void add_stall(struct memory *memory, uint64_t key, uint64_t begin_ns, uint64_t end_ns)
{
    add_entry(memory, (pid_t)(key >> 8),
              (struct kymo_memory_entry){
                  .time_ns = begin_ns, .value = end_ns, .kind = (uint8_t)key, .is_stall = true });
}

static void publish(struct memory *memory, uint64_t stream, bool snapshot_only)
{
    size_t count = memory->entries.count;
    memory->entries.count = 0;
    struct kymo_block *block =
        count ? kymo_memory_block_create(memory->entries.items, count) : NULL;
    if (!block) {
        kymo_source_lose(&memory->source, count);
        return;
    }
    block->stream = stream;
    block->snapshot_only = snapshot_only;
    for (size_t i = 0; i < count && !snapshot_only; i++)
        block->bytes += kymo_thread_charge(memory->entries.items[i].thread, memory->source.index);
    kymo_source_publish(&memory->source, block);
}

static int compare_edges(const void *a, const void *b)
{
    return KYMO_COMPARE(((const struct edge *)a)->time_ns, ((const struct edge *)b)->time_ns);
}

static void pair_edges(struct memory *memory, uint64_t complete_ns)
{
    if (!memory->edges.count)
        return;
    qsort(memory->edges.items, memory->edges.count, sizeof(struct edge), compare_edges);
    size_t later = 0;
    KYMO_ARRAY_FOREACH(edge, &memory->edges) {
        uint64_t key = key_of(edge->tid, edge->kind);
        uint64_t begin_ns = kymo_map_get_number(&memory->open, key);
        if (edge->time_ns > complete_ns) {
            memory->edges.items[later++] = *edge;
        } else if (!edge->is_end) {
            if (!kymo_map_put_number(&memory->open, key, KYMO_MAX(edge->time_ns, 1)))
                kymo_source_lose(&memory->source, 1);
        } else if (begin_ns) {
            kymo_map_remove(&memory->open, key);
            if (begin_ns >= memory->gap_ns)
                add_stall(memory, key, begin_ns, edge->time_ns);
            else
                kymo_source_lose(&memory->source, 1);
        }
    }
    memory->edges.count = later;
}

static void memory_reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct memory *memory = (struct memory *)source;
    if (!memory->released_ns)
        memory->released_ns = kymo_clock_now();
    uint64_t complete_ns = kymo_feed_reduce(memory->feed);
    if (flush == KYMO_FLUSH_NONE)
        return;
    KYMO_ARRAY_FOREACH(size, &memory->sizes)
        add_entry(memory, size->tid,
                  (struct kymo_memory_entry){ .time_ns = size->time_ns,
                                              .value = size->bytes,
                                              .cpu = size->cpu,
                                              .kind = size->member });
    memory->sizes.count = 0;
    kymo_map_deinit(&memory->latest);
    publish(memory, 0, false);

    pair_edges(memory, complete_ns);
    publish(memory, 1, false);
    if (flush < KYMO_FLUSH_SNAPSHOT)
        return;
    KYMO_MAP_FOREACH(stall, &memory->open) {
        if (stall->number >= memory->gap_ns)
            add_stall(memory, stall->key, stall->number, 0);
    }
    publish(memory, 1, true);
}

static struct kymo_error *memory_start(struct kymo_source *source)
{
    return kymo_feed_start(((struct memory *)source)->feed);
}

static void memory_drain(struct kymo_source *source, struct kymo_drain *drain)
{
    struct memory *memory = (struct memory *)source;
    kymo_feed_drain(memory->feed, drain);
    drain->reduce |= !memory->released_ns;
}

static void memory_stop(struct kymo_source *source)
{
    kymo_feed_stop(((struct memory *)source)->feed);
}

static void memory_destroy(struct kymo_source *source)
{
    struct memory *memory = (struct memory *)source;
    kymo_feed_destroy(memory->feed);
    kymo_map_deinit(&memory->open);
    kymo_map_deinit(&memory->latest);
    free(memory->edges.items);
    free(memory->sizes.items);
    free(memory->entries.items);
    free(memory);
}

static const struct kymo_source_type memory_type = {
    .name = "memory",
    .start = memory_start,
    .drain = memory_drain,
    .reduce = memory_reduce,
    .stop = memory_stop,
    .destroy = memory_destroy,
};

static struct kymo_error *subscribe(struct memory *memory)
{
    /* Removing a filter waits for RCU once more, which a short recording would notice. */
    const char *filter = kymo_recorder_is_watching(memory->source.recorder) ? THINNING : NULL;
    const struct kymo_format *format;
    struct kymo_error *err =
        kymo_feed_subscribe(memory->feed, "kmem/rss_stat", filter, on_size, memory, &format);
    if (err)
        return err;
    memory->tid = &format->pid;
    memory->member = kymo_format_field(format, "member");
    memory->bytes = kymo_format_field(format, "size");
    memory->is_own = kymo_format_field(format, "curr");
    if (!memory->member || !memory->bytes || !memory->is_own)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED, "rss_stat has unknown fields");

    for (size_t i = 0; !err && i < KYMO_COUNT(memory->edge_sources); i++) {
        struct edge_source *source = &memory->edge_sources[i];
        *source =
            (struct edge_source){ memory, NULL, { .kind = (uint8_t)(i / 2), .is_end = i % 2 } };
        const struct kymo_stall_kind *kind = &kymo_stall_kinds[i / 2];
        err = kymo_feed_subscribe(memory->feed, i % 2 ? kind->end : kind->begin, NULL, on_edge,
                                  source, &source->format);
        /* A kernel may be built without cgroups or without compaction. */
        if (err && err->code == KYMO_ERROR_NOT_FOUND)
            kymo_error_destroy(KYMO_TAKE_PTR(err));
    }
    return err;
}

struct kymo_error *kymo_memory_create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    struct memory *memory = calloc(1, sizeof(*memory));
    if (!memory)
        return kymo_error_no_memory();
    memory->source = (struct kymo_source){ .type = &memory_type, .recorder = recorder };
    const struct kymo_feed_config config = { KYMO_FEED_SHARED, on_loss, memory, false };
    struct kymo_error *err = kymo_feed_create(&memory->source, &config, &memory->feed);
    if (!err && (err = subscribe(memory)))
        kymo_recorder_note(recorder, "system has no reclaim times: %s", err->message);
    if (err)
        memory_destroy(&memory->source);
    else
        *out = &memory->source;
    kymo_error_destroy(err);
    return NULL;
}
