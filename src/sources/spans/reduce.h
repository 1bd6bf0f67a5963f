/*
 * Finishes drained blocks: checks and counts their records, follows each thread's open spans,
 * names threads, and acts on slow= rules and on what programs ask for.
 *
 * Threads: the loop.
 */
#pragma once

#include "sources/spans/producer.h"

/* A record of the block being reduced, and when it was written. */
struct kymo_timed_record {
    const uint64_t *record;
    uint64_t ticks;
};

struct kymo_reducer {
    struct kymo_source *source;
    uint64_t slow_ns;     /* the shortest duration of a slow= rule, or UINT64_MAX */
    uint64_t last_serial; /* of lanes and blocks */
    uint64_t slow_ticks;  /* in the block being reduced, a shorter span fires no rule */
    struct kymo_timed_record frames[KYMO_SPAN_DEPTH_MAX]; /* spans open in the run at hand */
    KYMO_ARRAY(struct kymo_timed_record) async_events;    /* of the block being reduced */
};

/* Marks the rules that it watches. */
void kymo_reducer_start(struct kymo_reducer *reducer, struct kymo_source *source);

/* Consumes the block, and publishes it unless it is empty. */
void kymo_reduce_block(struct kymo_reducer *reducer, struct kymo_span_block *block);

/* Fires the rules of spans that had been open for too long when the producer was last drained. */
void kymo_reduce_overdue(struct kymo_reducer *reducer, struct kymo_producer *producer,
                         uint64_t drained_ns);

/* Publishes the spans that are open now, for a trace that may have none of their blocks. */
void kymo_reduce_snapshot(struct kymo_reducer *reducer, struct kymo_producer *producer);

/* Frees what reducing keeps in a producer. */
void kymo_reduce_forget(struct kymo_producer *producer);

/* In open_spans.c, for the rest of reducing: */

/* Takes over the reference to `parent`, unless it fails for want of memory or at the limit. */
struct kymo_open_span *kymo_open_span_create(struct kymo_reducer *reducer,
                                             struct kymo_span_block *block, const uint64_t *record,
                                             uint64_t began_ns, struct kymo_open_span *parent);

/* Drops the reference that kymo_open_span_create() gave, and returns one to the parent. */
struct kymo_open_span *kymo_open_span_close(struct kymo_producer *producer,
                                            struct kymo_open_span *span);

/* The slow= rule with the shortest duration for the span that `record` begins, or NULL. */
const struct kymo_rule *kymo_slow_rule(struct kymo_reducer *reducer, struct kymo_sites *sites,
                                       const uint64_t *record);

/*
 * Fires `rule`, which may be NULL, if the span lasted to `until_ns`. True unless it `goes_on` and
 * is to be checked again.
 */
bool kymo_slow_check(struct kymo_reducer *reducer, const struct kymo_producer *producer, pid_t tid,
                     const struct kymo_rule *rule, uint64_t began_ns, uint64_t until_ns,
                     bool goes_on);

/* In async.c, for the rest of reducing: pairs up `async_events`, whose threads a block holds in no
 * order. */
void kymo_async_reduce(struct kymo_reducer *reducer, struct kymo_span_block *block);
void kymo_async_check(struct kymo_reducer *reducer, struct kymo_producer *producer,
                      uint64_t until_ns);
void kymo_async_carry_all(const struct kymo_producer *producer, struct kymo_span_block *block);
void kymo_async_forget(struct kymo_producer *producer);
