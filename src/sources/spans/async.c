/*
 * Follows async spans, so that slow= rules see them and a window can show one that began before it.
 * Past the limit they are still recorded, but not followed.
 */
#include "sources/spans/reduce.h"

#define ASYNC_SPANS_MAX 65536

/* An end can be drained a round before its begin, which another thread wrote. It waits so long. */
#define EARLY_END_KEPT_NS KYMO_SECOND

static bool is_begin(const uint64_t *record)
{
    return kymo_record_kind(*record) == KYMO_EVENT_ASYNC_BEGIN;
}

static int compare_events(const void *left, const void *right)
{
    const struct kymo_async_event *a = left, *b = right;
    return a->time_ns != b->time_ns ? KYMO_COMPARE(a->time_ns, b->time_ns)
                                    : KYMO_COMPARE(a->record, b->record);
}

static void carry(struct kymo_span_block *block, struct kymo_open_span *span)
{
    if (KYMO_ARRAY_PUSH(&block->carried, span))
        kymo_open_span_ref(span);
}

static void follow(struct kymo_reducer *reducer, struct kymo_span_block *block,
                   const struct kymo_async_event *event)
{
    struct kymo_producer *producer = block->producer;
    struct kymo_parsed_event parsed;
    if (!kymo_record_parse(event->record, producer->sites, &parsed))
        return;
    uint64_t key = kymo_async_key(&parsed);
    struct kymo_open_span *other = kymo_map_remove(&producer->async_spans, key);
    bool ends = other && is_begin(other->record) && !is_begin(event->record);
    bool had_ended = other && !is_begin(other->record) && other->began_ns >= event->time_ns;
    if (ends) {
        kymo_slow_check(reducer, producer, 0, other->rule, other->began_ns, event->time_ns);
        if (other->serial != block->serial)
            carry(block, other);
    }
    if (other)
        kymo_open_span_close(producer, other);
    if (ends || had_ended || producer->async_spans.count >= ASYNC_SPANS_MAX)
        return;

    struct kymo_open_span *span =
        kymo_open_span_create(reducer, block, event->record, event->time_ns, NULL);
    if (span && !kymo_map_put(&producer->async_spans, key, span))
        kymo_open_span_close(producer, span);
}

void kymo_async_reduce(struct kymo_reducer *reducer, struct kymo_span_block *block)
{
    if (!reducer->async_events.count)
        return;
    qsort(reducer->async_events.items, reducer->async_events.count, sizeof(struct kymo_async_event),
          compare_events);
    KYMO_ARRAY_FOREACH(event, &reducer->async_events)
        follow(reducer, block, event);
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
                            check->until_ns))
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
