#include "import/replay.h"

#include <zstd.h>

#include "base/units.h"

#define HEADER_SIZE sizeof(struct perf_event_header)
#define INFLATE_STEP (256 * KYMO_KIB)
/* Past this, unpacked records that wait for the end of a round are given out early. */
#define COPIES_LIMIT (1024 * KYMO_MIB)

struct waiting {
    uint64_t time_ns, serial;
    const uint8_t *bytes;
    uint32_t event;
    uint16_t size;
    bool is_copy;
};

struct replay {
    struct kymo_perf_file *file;
    kymo_replay_visit *visit;
    void *context;
    size_t offset; /* in the file, of the record at hand */
    KYMO_ARRAY(struct waiting) queue;
    uint64_t serial, latest_ns, settled_ns;
    size_t copied;
    ZSTD_DStream *zstd;
    struct kymo_buffer inflated; /* a record may go on in the next compressed one */
};

static struct kymo_error *damaged(const struct replay *replay, const char *fault)
{
    return kymo_error_format(KYMO_ERROR_INVALID,
                             "the file is damaged: the record at byte %zu %s; to import what "
                             "comes before, cut a copy there with `head -c %zu`",
                             replay->offset, fault, replay->offset);
}

static int by_time(const void *left, const void *right)
{
    const struct waiting *a = left, *b = right;
    return a->time_ns != b->time_ns ? KYMO_COMPARE(a->time_ns, b->time_ns)
                                    : KYMO_COMPARE(a->serial, b->serial);
}

static void forget(struct replay *replay, size_t count)
{
    struct waiting *items = replay->queue.items;
    for (size_t i = 0; i < count; i++) {
        if (items[i].is_copy) {
            replay->copied -= items[i].size + sizeof(*items);
            free((void *)items[i].bytes);
        }
    }
    replay->queue.count -= count;
    if (count)
        memmove(items, items + count, replay->queue.count * sizeof(*items));
}

static struct kymo_error *deliver(struct replay *replay, uint64_t until_ns)
{
    KYMO_ARRAY_SORT(&replay->queue, by_time);
    struct kymo_error *err = NULL;
    size_t done = 0;
    while (!err && done < replay->queue.count && replay->queue.items[done].time_ns <= until_ns) {
        const struct waiting *next = &replay->queue.items[done++];
        struct kymo_perf_record record;
        kymo_perf_record_parse(&replay->file->events.items[next->event].attr, next->bytes,
                               next->size, &record);
        err = replay->visit(replay->context, next->event, &record);
    }
    forget(replay, done);
    return err;
}

/* Events may differ in layout, but perf has them all put their id in the same place. */
static size_t find_event(const struct kymo_perf_file *file, uint32_t type, struct kymo_cursor in)
{
    const struct perf_event_attr *first = &file->events.items[0].attr;
    bool is_sample = type == PERF_RECORD_SAMPLE;
    if (file->events.count == 1 || (!is_sample && !first->sample_id_all))
        return 0;
    struct kymo_perf_record record;
    if (first->sample_type & PERF_SAMPLE_IDENTIFIER) {
        kymo_cursor_bytes(&in, is_sample ? HEADER_SIZE : kymo_cursor_left(&in) - sizeof(uint64_t));
        record.event_id = kymo_cursor_u64(&in);
    } else {
        kymo_perf_record_parse(first, in.at, kymo_cursor_left(&in), &record);
    }
    /* The records that perf makes up for what was already running have an id of 0. */
    size_t event = record.event_id ? kymo_perf_file_event(file, record.event_id) : 0;
    return event == SIZE_MAX && !is_sample ? 0 : event;
}

static struct kymo_error *take_kernel_record(struct replay *replay, uint32_t type,
                                             struct kymo_cursor in, bool must_copy)
{
    if (!replay->file->events.count)
        return damaged(replay, "comes before any event is described");
    size_t event = find_event(replay->file, type, in), size = kymo_cursor_left(&in);
    struct kymo_perf_record record = { .type = type };
    if (event != SIZE_MAX &&
        !kymo_perf_record_parse(&replay->file->events.items[event].attr, in.at, size, &record))
        return damaged(replay, "has a bad size in its fields");
    /* A fork or exit always has a time, which would set it far apart from samples that have none.
     */
    bool is_untimed = event != SIZE_MAX && !replay->file->has_intel_pt &&
                      !(replay->file->events.items[event].attr.sample_type & PERF_SAMPLE_TIME);
    if (is_untimed || record.time_ns > INT64_MAX)
        record.time_ns = 0;
    if (!record.time_ns)
        return replay->visit(replay->context, event, &record);

    if (!KYMO_ARRAY_RESERVE(&replay->queue, 1))
        return kymo_error_no_memory();
    if (must_copy) {
        void *copy = malloc(size);
        if (!copy)
            return kymo_error_no_memory();
        in.at = memcpy(copy, in.at, size);
        replay->copied += size + sizeof(struct waiting);
    }
    replay->queue.items[replay->queue.count++] = (struct waiting){
        record.time_ns, replay->serial++, in.at, (uint32_t)event, (uint16_t)size, must_copy,
    };
    replay->latest_ns = KYMO_MAX(replay->latest_ns, record.time_ns);
    return replay->copied > COPIES_LIMIT ? deliver(replay, UINT64_MAX) : NULL;
}

static struct kymo_error *take(struct replay *replay, uint32_t type, struct kymo_cursor record,
                               bool must_copy)
{
    if (type < KYMO_PERF_RECORD_ATTR)
        return take_kernel_record(replay, type, record, must_copy);
    if (type != KYMO_PERF_RECORD_FINISHED_ROUND)
        return kymo_perf_file_learn(replay->file, record);
    if (replay->settled_ns == replay->latest_ns && !replay->queue.count)
        return NULL;
    uint64_t until_ns = replay->settled_ns;
    replay->settled_ns = replay->latest_ns;
    return deliver(replay, until_ns);
}

enum framing {
    WHOLE,
    PARTIAL,
    TOO_SMALL
};

/* Steps over a whole record, and over the data that follows two kinds outside their size. */
static enum framing next_record(struct kymo_cursor *in, uint32_t *type, struct kymo_cursor *record)
{
    struct kymo_cursor fields = *in, rest = *in;
    *type = kymo_cursor_u32(&fields);
    kymo_cursor_u16(&fields);
    uint16_t size = kymo_cursor_u16(&fields);
    if (!fields.failed && size < HEADER_SIZE)
        return TOO_SMALL;
    *record = kymo_cursor_slice(&rest, size);
    if (*type == KYMO_PERF_RECORD_AUXTRACE)
        kymo_cursor_bytes(&rest, kymo_cursor_u64(&fields));
    else if (*type == KYMO_PERF_RECORD_TRACING_DATA)
        kymo_cursor_bytes(&rest, kymo_cursor_u32(&fields));
    if (fields.failed || rest.failed)
        return PARTIAL;
    *in = rest;
    return WHOLE;
}

static struct kymo_error *take_inflated(struct replay *replay)
{
    struct kymo_buffer *inflated = &replay->inflated;
    struct kymo_cursor in = kymo_cursor_over(inflated->data, inflated->size), record;
    uint32_t type;
    enum framing framing;
    while ((framing = next_record(&in, &type, &record)) == WHOLE) {
        struct kymo_error *err = take(replay, type, record, true);
        if (err)
            return err;
    }
    inflated->size = kymo_cursor_left(&in);
    memmove(inflated->data, in.at, inflated->size);
    bool is_bad = framing == TOO_SMALL || inflated->size > UINT16_MAX;
    return is_bad ? damaged(replay, "unpacks to one with a bad size") : NULL;
}

/* All the compressed records of a file make one zstd stream. */
static struct kymo_error *inflate(struct replay *replay, uint32_t type, struct kymo_cursor in)
{
    kymo_cursor_bytes(&in, HEADER_SIZE);
    if (type == KYMO_PERF_RECORD_COMPRESSED2)
        in = kymo_cursor_slice(&in, kymo_cursor_u64(&in));
    if (in.failed)
        return damaged(replay, "has a bad size in its fields");
    if (!replay->zstd && !(replay->zstd = ZSTD_createDStream()))
        return kymo_error_no_memory();

    ZSTD_inBuffer from = { in.at, kymo_cursor_left(&in), 0 };
    for (;;) {
        ZSTD_outBuffer to = { kymo_buffer_reserve(&replay->inflated, INFLATE_STEP), INFLATE_STEP,
                              0 };
        if (!to.dst)
            return kymo_error_no_memory();
        if (ZSTD_isError(ZSTD_decompressStream(replay->zstd, &to, &from)))
            return damaged(replay, "is not valid zstd");
        replay->inflated.size += to.pos;
        struct kymo_error *err = take_inflated(replay);
        if (err || (from.pos == from.size && to.pos < to.size))
            return err;
    }
}

static struct kymo_error *take_all(struct replay *replay)
{
    struct kymo_perf_file *file = replay->file;
    struct kymo_cursor in = file->records, record;
    while (kymo_cursor_left(&in)) {
        replay->offset = (size_t)(in.at - file->bytes.at);
        uint32_t type;
        enum framing framing = next_record(&in, &type, &record);
        if (framing != WHOLE && (framing != PARTIAL || !file->records_are_cut))
            return damaged(replay, "has a bad size");
        if (type == KYMO_PERF_RECORD_AUXTRACE) {
            const uint8_t *start = file->bytes.at + replay->offset;
            struct kymo_error *err = kymo_perf_file_add_aux(
                file, (struct kymo_cursor){ start, framing == WHOLE ? in.at : in.end, false });
            if (err)
                return err;
        }
        if (framing == PARTIAL)
            break;
        bool is_packed =
            type == KYMO_PERF_RECORD_COMPRESSED || type == KYMO_PERF_RECORD_COMPRESSED2;
        struct kymo_error *err =
            is_packed ? inflate(replay, type, record) : take(replay, type, record, false);
        if (err)
            return err;
    }
    file->is_truncated |= kymo_cursor_left(&in) || replay->inflated.size;
    return deliver(replay, UINT64_MAX);
}

struct kymo_error *kymo_replay(struct kymo_perf_file *file, kymo_replay_visit *visit, void *context)
{
    struct replay replay = { .file = file, .visit = visit, .context = context };
    struct kymo_error *err = take_all(&replay);
    forget(&replay, replay.queue.count);
    free(replay.queue.items);
    ZSTD_freeDStream(replay.zstd);
    kymo_buffer_deinit(&replay.inflated);
    return err;
}
