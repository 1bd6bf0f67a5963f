/*
 * Follows async spans, so that slow= rules see them and a window can show one that began before it.
 * Past the limit they are still recorded, but not followed.
 */
#include "sources/spans/reduce.h"

#define ASYNC_SPANS_MAX 65536

/* An end can be drained a round before its begin, which another thread wrote. It waits so long. */
#define EARLY_END_KEPT_NS KYMO_SECOND

/* The last event of some sites, which makes parsing their next quick. */
#define PARSED_SITES 32
struct parsed_sites {
    uint32_t sites[PARSED_SITES];
    struct kymo_parsed_event events[PARSED_SITES];
};

/* Begins of the block at hand. Most end in it too, and so need never become open spans. */
#define YOUNG_SPANS 256
struct young_span {
    uint64_t key;
    const struct kymo_timed_record *begin; /* NULL in a free slot */
};

static bool is_begin(const uint64_t *record)
{
    return kymo_record_kind(*record) == KYMO_EVENT_ASYNC_BEGIN;
}

static int compare_events(const void *left, const void *right)
{
    const struct kymo_timed_record *a = left, *b = right;
    return a->ticks != b->ticks ? KYMO_COMPARE(a->ticks, b->ticks)
                                : KYMO_COMPARE(a->record, b->record);
}

static void carry(struct kymo_span_block *block, struct kymo_open_span *span)
{
    if (KYMO_ARRAY_PUSH(&block->carried, span))
        kymo_open_span_ref(span);
}

/* NULL if the record is malformed. */
static struct kymo_parsed_event *parse(struct parsed_sites *parsed, struct kymo_sites *sites,
                                       const uint64_t *record)
{
    uint32_t site = kymo_record_site(*record), slot = kymo_head_slot(site, PARSED_SITES);
    struct kymo_parsed_event *event = &parsed->events[slot];
    bool is_sound = site && parsed->sites[slot] == site ? kymo_record_reparse(record, event)
                                                        : kymo_record_parse(record, sites, event);
    parsed->sites[slot] = is_sound ? site : 0;
    return is_sound ? event : NULL;
}

static void follow(struct kymo_reducer *reducer, struct kymo_span_block *block,
                   const struct kymo_timed_record *event, uint64_t key)
{
    struct kymo_producer *producer = block->producer;
    uint64_t time_ns = kymo_span_block_time(block, event->ticks);
    struct kymo_open_span *other = kymo_map_remove(&producer->async_spans, key);
    bool ends = other && is_begin(other->record) && !is_begin(event->record);
    bool had_ended = other && !is_begin(other->record) && other->began_ns >= time_ns;
    if (ends) {
        kymo_slow_check(reducer, producer, 0, other->rule, other->began_ns, time_ns, false);
        if (other->serial != block->serial)
            carry(block, other);
        else
            block->block.bytes -= kymo_open_span_size(other->record[0]);
    }
    if (other)
        kymo_open_span_close(producer, other);
    if (ends || had_ended || producer->async_spans.count >= ASYNC_SPANS_MAX)
        return;

    struct kymo_open_span *span =
        kymo_open_span_create(reducer, block, event->record, time_ns, NULL);
    if (span && !kymo_map_put(&producer->async_spans, key, span))
        kymo_open_span_close(producer, span);
}

static void grow_up(struct kymo_reducer *reducer, struct kymo_span_block *block,
                    struct young_span *young)
{
    if (young->begin)
        follow(reducer, block, KYMO_TAKE_PTR(young->begin), young->key);
}

static void take(struct kymo_reducer *reducer, struct kymo_span_block *block,
                 struct young_span *young, const struct kymo_timed_record *event, uint64_t key)
{
    if (young->begin && young->key == key && !is_begin(event->record) &&
        event->ticks - young->begin->ticks < reducer->slow_ticks) {
        young->begin = NULL;
        return;
    }
    grow_up(reducer, block, young);
    const struct kymo_map *older = &block->producer->async_spans;
    if (is_begin(event->record) && !(older->count && kymo_map_get(older, key)))
        *young = (struct young_span){ key, event };
    else
        follow(reducer, block, event, key);
}

void kymo_async_reduce(struct kymo_reducer *reducer, struct kymo_span_block *block)
{
    struct kymo_timed_record *events = reducer->async_events.items;
    size_t count = reducer->async_events.count, sorted = 1;
    if (!count)
        return;
    while (sorted < count && events[sorted - 1].ticks <= events[sorted].ticks)
        sorted++;
    if (sorted < count)
        qsort(events, count, sizeof(*events), compare_events);

    struct parsed_sites parsed;
    memset(parsed.sites, 0, sizeof(parsed.sites));
    struct young_span young[YOUNG_SPANS] = { 0 };
    KYMO_ARRAY_FOREACH(event, &reducer->async_events) {
        struct kymo_parsed_event *values = parse(&parsed, block->producer->sites, event->record);
        if (!values)
            continue;
        uint64_t key = kymo_async_key(values);
        take(reducer, block, &young[kymo_head_slot((uint32_t)key, YOUNG_SPANS)], event, key);
    }
    for (size_t i = 0; i < YOUNG_SPANS; i++)
        grow_up(reducer, block, &young[i]);
    reducer->async_events.count = 0;
}

struct check {
    struct kymo_reducer *reducer;
    struct kymo_producer *producer;
    uint64_t until_ns;
};

static bool check_span(struct kymo_map_entry *entry, void *context)
{
    const struct check *check = context;
    struct kymo_open_span *span = entry->pointer;
    if (is_begin(span->record)) {
        if (kymo_slow_check(check->reducer, check->producer, 0, span->rule, span->began_ns,
                            check->until_ns, true))
            span->rule = NULL;
        return false;
    }
    if (span->began_ns + EARLY_END_KEPT_NS > check->until_ns)
        return false;
    kymo_open_span_close(check->producer, span);
    return true;
}

void kymo_async_check(struct kymo_reducer *reducer, struct kymo_producer *producer,
                      uint64_t until_ns)
{
    kymo_map_remove_if(&producer->async_spans, check_span,
                       &(struct check){ reducer, producer, until_ns });
}

void kymo_async_carry_all(const struct kymo_producer *producer, struct kymo_span_block *block)
{
    KYMO_MAP_FOREACH(entry, &producer->async_spans) {
        struct kymo_open_span *span = entry->pointer;
        if (is_begin(span->record) && span->serial != block->serial)
            carry(block, span);
    }
}

void kymo_async_forget(struct kymo_producer *producer)
{
    KYMO_MAP_FOREACH(entry, &producer->async_spans)
        kymo_open_span_close(producer, entry->pointer);
    kymo_map_deinit(&producer->async_spans);
}
