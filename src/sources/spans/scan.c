#include "sources/spans/scan.h"

#include "base/shortage.h"

/* Stands for a begin that was dropped. No program writes a hidden begin with a site. */
static const uint64_t lost_begin = 1 << 3 | KYMO_HIDDEN_BEGIN_;

struct scan {
    struct kymo_reducer *reducer;
    struct kymo_span_block *block;
    struct kymo_producer *producer;
    struct kymo_lane *lane;
    struct kymo_segment segment; /* the one being scanned */
    uint32_t depth;              /* of the reducer's frames, which lie on the lane's stack */
    uint32_t hidden_depth;       /* no frame from this one up is hidden */
};

pid_t kymo_lane_tid(const struct kymo_lane *lane)
{
    return lane->thread ? lane->thread->tid : 0;
}

static uint64_t time_of(const struct scan *scan)
{
    return kymo_span_block_time(scan->block, scan->lane->ticks);
}

static void blank(uint64_t *record)
{
    *record =
        kymo_record_head(KYMO_RECORD_NOTE, KYMO_NOTE_NOTHING, kymo_record_payload_words(*record));
}

struct kymo_segment kymo_lane_segment(const struct kymo_lane *lane, uint32_t begin,
                                      uint64_t first_ns)
{
    return (struct kymo_segment){
        .lane = lane->id,
        .thread = lane->thread,
        .inner_tid = lane->inner_tid,
        .begin = begin,
        .end = begin,
        .base = lane->base,
        .first_ns = first_ns,
        .before = kymo_open_span_ref(lane->top),
    };
}

bool kymo_lane_add_segment(struct kymo_span_block *block, struct kymo_segment segment,
                           const struct kymo_lane *lane, uint64_t last_ns)
{
    if (!segment.lane || !KYMO_ARRAY_RESERVE(&block->segments, 1)) {
        kymo_open_span_unref(segment.before);
        return !segment.lane;
    }
    block->block.first_ns = KYMO_MIN(block->block.first_ns, segment.first_ns);
    block->block.last_ns = KYMO_MAX(block->block.last_ns, last_ns);
    if (segment.thread)
        kymo_thread_ref(segment.thread);
    segment.after = kymo_open_span_ref(lane->top);
    block->segments.items[block->segments.count++] = segment;
    return true;
}

void kymo_lane_clear(struct kymo_producer *producer, struct kymo_lane *lane)
{
    while (lane->top)
        lane->top = kymo_open_span_close(producer, lane->top);
    if (lane->thread)
        kymo_thread_unref(lane->thread);
    *lane = (struct kymo_lane){ .base = lane->base, .ticks = lane->ticks };
}

static void open_segment(struct scan *scan, const uint64_t *at, const uint64_t *end)
{
    struct kymo_lane *lane = scan->lane;
    const uint64_t *first = at < end && kymo_record_is_note(*at, KYMO_NOTE_OPENED) ? at + 1 : at;
    if (end - first >= 2 && kymo_record_is_note(*first, KYMO_NOTE_BASE))
        lane->ticks = first[1];
    else if (first < end && !kymo_record_is_note(*first, KYMO_NOTE_CLOSED))
        lane->ticks = lane->base + (*first >> 32);
    scan->segment = kymo_lane_segment(lane, (uint32_t)(at - scan->block->words), time_of(scan));
}

/* Moves the spans that are still open from the frames to the lane. */
static bool close_segment(struct scan *scan, const uint64_t *at, enum kymo_segment_end ending)
{
    struct kymo_lane *lane = scan->lane;
    bool kept = true;
    for (uint32_t i = 0; i < scan->depth; i++) {
        const struct kymo_timed_record *frame = &scan->reducer->frames[i];
        struct kymo_open_span *span =
            kymo_open_span_create(scan->reducer, scan->block, frame->record,
                                  kymo_span_block_time(scan->block, frame->ticks), lane->top);
        lane->top = span ? span : lane->top;
        kept = kept && span;
    }
    lane->height += scan->depth;
    scan->depth = scan->hidden_depth = 0;
    scan->segment.end = (uint32_t)(at - scan->block->words);
    scan->segment.ending = ending;
    kept = kymo_lane_add_segment(scan->block, scan->segment, lane, time_of(scan)) && kept;
    if (ending != KYMO_SEGMENT_GOES_ON)
        kymo_lane_clear(scan->producer, lane);
    return kept;
}

/* Ends the innermost span, and returns whether it was shown. `is_seen` if its end was recorded. */
static bool pop(struct scan *scan, bool is_seen)
{
    struct kymo_lane *lane = scan->lane;
    const uint64_t *record;
    const struct kymo_rule *rule = NULL;
    uint64_t began_ns = 0;
    if (lane->excess) {
        lane->excess--;
        record = &lost_begin;
    } else if (scan->depth) {
        const struct kymo_timed_record *frame = &scan->reducer->frames[--scan->depth];
        scan->hidden_depth = KYMO_MIN(scan->hidden_depth, scan->depth);
        record = frame->record;
        if (scan->lane->ticks - frame->ticks >= scan->reducer->slow_ticks) {
            rule = kymo_slow_rule(scan->reducer, scan->producer->sites, record);
            began_ns = kymo_span_block_time(scan->block, frame->ticks);
        }
    } else if (lane->top) {
        record = lane->top->record;
        rule = lane->top->rule;
        began_ns = lane->top->began_ns;
    } else {
        return false; /* it began before the recording did, or in the parent of a fork */
    }
    bool is_shown = kymo_record_kind(*record) == KYMO_EVENT_BEGIN;
    scan->block->block.events += is_seen && is_shown;
    scan->block->block.lost += is_seen && *record == lost_begin;
    if (rule && is_seen)
        kymo_slow_check(scan->reducer, scan->producer, kymo_lane_tid(lane), rule, began_ns,
                        time_of(scan), false);
    if (lane->top && record == lane->top->record) {
        lane->top = kymo_open_span_close(scan->producer, lane->top);
        lane->height--;
    }
    return is_shown;
}

static bool know_site(struct kymo_producer *producer, uint32_t site)
{
    size_t count = producer->known_sites.count;
    if (site >= count) {
        if (site > atomic_load_explicit(&producer->control->sites_used, memory_order_relaxed))
            return false;
        if (!KYMO_ARRAY_RESERVE(&producer->known_sites, site + 1 - count))
            return false;
        memset(producer->known_sites.items + count, 0, site + 1 - count);
        producer->known_sites.count = site + 1;
    }
    const uint64_t *area = (const uint64_t *)producer->control + KYMO_SITES_OFFSET / sizeof(*area);
    uint8_t *known = &producer->known_sites.items[site];
    *known = *known || !site || kymo_sites_add(producer->sites, area, site);
    return *known;
}

/* Returns whether there was room on the stack. */
static bool push(struct scan *scan, const uint64_t *record)
{
    if (scan->lane->height + scan->depth >= KYMO_SPAN_DEPTH_MAX) {
        scan->lane->excess++;
        return false;
    }
    scan->reducer->frames[scan->depth++] = (struct kymo_timed_record){ record, scan->lane->ticks };
    if (kymo_record_kind(*record) == KYMO_HIDDEN_BEGIN_)
        scan->hidden_depth = scan->depth;
    return true;
}

static void take_opened(struct scan *scan, uint64_t count)
{
    for (; count && !scan->lane->excess; count--)
        push(scan, &lost_begin);
    scan->lane->excess += count;
}

/* Leaves the count of shown spans in the note, for the encoder. */
static void take_closed(struct scan *scan, uint64_t *record)
{
    uint64_t count = *record >> 32, beyond = KYMO_MIN(count, scan->lane->excess), shown = 0;
    scan->lane->excess -= beyond;
    for (count = KYMO_MIN(count - beyond, KYMO_SPAN_DEPTH_MAX); count; count--)
        shown += pop(scan, false);
    *record = kymo_note_with_count(KYMO_NOTE_CLOSED, shown);
}

static bool take_thread(struct scan *scan, const uint64_t *record, bool is_new)
{
    struct kymo_lane *lane = scan->lane;
    struct kymo_thread_note note;
    if (kymo_record_payload_words(*record) * sizeof(*record) != sizeof(note) || is_new != !lane->id)
        return false;
    memcpy(&note, record + 1, sizeof(note));
    note.name[sizeof(note.name) - 1] = '\0';
    if (note.tid <= 0 || note.tid > INT32_MAX)
        return false;

    struct kymo_catalog *catalog = kymo_recorder_catalog(scan->reducer->source->recorder);
    pid_t pid = scan->producer->pid;
    uint64_t time_ns = time_of(scan);
    if (is_new) {
        pid_t tid = note.tid == scan->producer->inner_pid
                        ? pid
                        : kymo_catalog_outer_tid(catalog, pid, (pid_t)note.tid, time_ns);
        struct kymo_thread *thread = tid ? kymo_catalog_thread(catalog, pid, tid, time_ns) : NULL;
        scan->segment.thread = lane->thread = thread ? kymo_thread_ref(thread) : NULL;
        scan->segment.inner_tid = lane->inner_tid = (pid_t)note.tid;
        scan->segment.lane = lane->id = ++scan->reducer->last_serial;
    }
    if (lane->thread)
        kymo_catalog_note_name(catalog, pid, lane->thread->tid, note.name, time_ns);
    return true;
}

static void take_trigger(struct scan *scan, const uint64_t *record)
{
    struct kymo_text reason = kymo_note_text(record);
    scan->block->block.events++;
    kymo_producer_fire(scan->producer, scan->reducer->source->recorder, kymo_lane_tid(scan->lane),
                       time_of(scan), (const char *)reason.bytes, reason.size);
}

/* A wider target holds programs that are no family of this one. */
static void take_pause(struct scan *scan, bool paused)
{
    struct kymo_recorder *recorder = scan->reducer->source->recorder;
    enum kymo_target_kind kind = kymo_recorder_target(recorder)->kind;
    if (kind == KYMO_TARGET_COMMAND || kind == KYMO_TARGET_PROCESS)
        kymo_recorder_pause(recorder, paused, time_of(scan));
}

static bool take_note(struct scan *scan, uint64_t *record, const uint64_t *end)
{
    enum kymo_note note = kymo_record_site(*record);
    const uint64_t *next = record + kymo_record_words(*record);
    if (note < KYMO_NOTE_OPENED)
        scan->lane->ticks = scan->lane->base + (*record >> 32);
    else if (next != record + 1)
        return false;

    switch (note) {
    case KYMO_NOTE_BASE:
        scan->lane->base = scan->lane->ticks = next[-1];
        return next == record + 2;
    case KYMO_NOTE_THREAD:
        return take_thread(scan, record, true);
    case KYMO_NOTE_EXIT: {
        if (!take_thread(scan, record, false))
            return false;
        bool kept = close_segment(scan, record, KYMO_SEGMENT_THREAD_ENDS);
        open_segment(scan, next, end);
        return kept;
    }
    case KYMO_NOTE_TRIGGER:
        take_trigger(scan, record);
        return true;
    case KYMO_NOTE_PAUSE:
    case KYMO_NOTE_RESUME:
        take_pause(scan, note == KYMO_NOTE_PAUSE);
        return true;
    case KYMO_NOTE_OPENED:
        take_opened(scan, *record >> 32);
        return true;
    case KYMO_NOTE_CLOSED:
        take_closed(scan, record);
        return true;
    default:
        return false;
    }
}

/* False when out of memory. */
static inline bool note_async(struct scan *scan, const uint64_t *record, uint64_t ticks)
{
    return KYMO_ARRAY_PUSH(&scan->reducer->async_events,
                           (struct kymo_timed_record){ record, ticks });
}

/* False if the record is garbage. */
static bool take_record(struct scan *scan, uint64_t *record, const uint64_t *end)
{
    struct kymo_block *counts = &scan->block->block;
    uint32_t kind = kymo_record_kind(*record);
    if (kymo_record_words(*record) > (size_t)(end - record))
        return false;
    if (kind == KYMO_RECORD_NOTE)
        return take_note(scan, record, end);
    bool is_bare = kind == KYMO_EVENT_END || kind == KYMO_HIDDEN_BEGIN_;
    if (!scan->lane->id || !(is_bare ? (uint32_t)*record == kind
                                     : know_site(scan->producer, kymo_record_site(*record))))
        return false;

    scan->lane->ticks = scan->lane->base + (*record >> 32);
    if (kind == KYMO_EVENT_END) {
        if (!pop(scan, true))
            blank(record);
    } else if ((kind == KYMO_EVENT_BEGIN || is_bare) && !push(scan, record)) {
        counts->lost++;
        blank(record);
    } else {
        counts->events += !is_bare;
    }
    return !kymo_kind_is_async(kind) || note_async(scan, record, scan->lane->ticks);
}

/* Takes the events that need nothing special, which are nearly all, up to any other record. */
static uint64_t *take_plain(struct scan *scan, uint64_t *start, const uint64_t *end)
{
    if (scan->lane->excess || !scan->lane->id)
        return start;
    struct kymo_timed_record *frames = scan->reducer->frames, *top = frames + scan->depth;
    const struct kymo_timed_record *floor = frames + scan->hidden_depth;
    const struct kymo_timed_record *ceiling = frames + KYMO_SPAN_DEPTH_MAX - scan->lane->height;
    const uint8_t *known = scan->producer->known_sites.items;
    const size_t site_count = scan->producer->known_sites.count;
    const uint64_t base = scan->lane->base, slow_ticks = scan->reducer->slow_ticks;

    uint64_t *at = start, last_ticks = scan->lane->ticks, payload_words = 0;
    for (; at < end; at++) {
        uint32_t head = (uint32_t)*at, kind = kymo_record_kind(head), site = kymo_record_site(head);
        uint64_t ticks = base + (*at >> 32);
        if (head == KYMO_EVENT_END) {
            if (top == floor || ticks - top[-1].ticks >= slow_ticks)
                break;
            top--;
        } else {
            uint32_t payload = kymo_record_payload_words(head);
            if (site >= site_count || !known[site] || payload >= end - at)
                break;
            if (kind == KYMO_EVENT_BEGIN && top < ceiling)
                *top++ = (struct kymo_timed_record){ at, ticks };
            else if (kind != KYMO_EVENT_INSTANT && kind != KYMO_EVENT_COUNTER &&
                     !(kymo_kind_is_async(kind) && note_async(scan, at, ticks)))
                break;
            /* A branch, so that reading the next record need not wait for this one. */
            if (KYMO_UNLIKELY(payload)) {
                at += payload;
                payload_words += payload;
            }
        }
        last_ticks = ticks;
    }
    scan->lane->ticks = last_ticks;
    scan->depth = (uint32_t)(top - frames);
    scan->block->block.events += (uint64_t)(at - start) - payload_words;
    return at;
}

static bool scan_run(struct scan *scan, const struct kymo_run *run, uint64_t *at)
{
    struct kymo_map *lanes = &scan->producer->lanes;
    scan->lane = kymo_map_get(lanes, run->writer);
    if (!scan->lane) {
        scan->lane = calloc(1, sizeof(*scan->lane));
        if (!scan->lane || !kymo_map_put(lanes, run->writer, scan->lane)) {
            free(scan->lane);
            return false;
        }
    }
    const uint64_t *end = at + run->words;
    open_segment(scan, at, end);
    while ((at = take_plain(scan, at, end)) < end && take_record(scan, at, end))
        at += kymo_record_words(*at);
    bool kept =
        close_segment(scan, at, run->is_last ? KYMO_SEGMENT_THREAD_ENDS : KYMO_SEGMENT_GOES_ON);
    if (run->is_last)
        free(kymo_map_remove(lanes, run->writer));
    return kept && at == end;
}

void kymo_scan_block(struct kymo_reducer *reducer, struct kymo_span_block *block)
{
    struct kymo_producer *producer = block->producer;
    struct scan scan = { reducer, block, .producer = producer };
    reducer->slow_ticks = UINT64_MAX;
    if (reducer->slow_ns != UINT64_MAX) {
        /* Only a filter, so it errs low. */
        uint64_t slope = block->lines[block->line_count - 1].slope;
        reducer->slow_ticks = (uint64_t)(((unsigned __int128)reducer->slow_ns << 31) / (slope + 1));
    }
    uint64_t *at = block->words;
    uint64_t shortages = kymo_shortage_count();
    for (size_t i = 0; i < block->run_count; at += block->runs[i++].words) {
        if (scan_run(&scan, &block->runs[i], at))
            continue;
        producer->was_starved |= kymo_shortage_count() != shortages;
        producer->is_damaged = true;
    }
}
