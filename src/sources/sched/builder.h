/*
 * What every back end of `sched` shares: it takes switches, wakings and loss, publishes them as
 * compact blocks, and watches the rules of wait_rules.h.
 *
 * Each CPU's events must come in time order; CPUs may be interleaved in any way. A back end that
 * sees only some threads reports a switch to or from any other as one to or from the idle task.
 *
 * Ownership: the source is borrowed. Threads: the loop thread only.
 */
#pragma once

#include "sources/sched/lane.h"
#include "sources/sched/wait_rules.h"

/* Where threads' names come from and blocks go: a source's recorder, or an importer. */
struct kymo_sched_outlet {
    struct kymo_catalog *catalog;
    void (*publish)(void *context, struct kymo_block *block);
    void (*lose)(void *context, uint64_t events); /* for want of memory */
    void *context;
};

/* Private, but for the inline functions below. */
struct kymo_sched_builder {
    struct kymo_sched_outlet outlet;
    struct kymo_recorder *recorder;     /* NULL when offline */
    KYMO_ARRAY(struct kymo_lane) lanes; /* by CPU */
    struct kymo_wait_rules *waits;      /* NULL when no rule is about them */
};

/* Without `sees_wakings`, a sleep lasts until the thread runs, and only preemption is runnable. */
struct kymo_error *kymo_sched_builder_create(struct kymo_source *source, bool sees_wakings,
                                             struct kymo_sched_builder **out);

/* For the events of an earlier recording. It watches no rules. NULL when out of memory. */
struct kymo_sched_builder *kymo_sched_builder_create_offline(struct kymo_sched_outlet outlet);
void kymo_sched_builder_destroy(struct kymo_sched_builder *builder);

/* Call once events flow. Marks the rules as watched and finds the threads that already wait. */
void kymo_sched_builder_start(struct kymo_sched_builder *builder);

/* A gap in this CPU's events, which ends at about `time_ns`. `events` may be 0 if unknown. */
void kymo_sched_builder_lose(struct kymo_sched_builder *builder, unsigned cpu, uint64_t time_ns,
                             uint64_t events);

/*
 * Call at the end of every reduce. Every CPU's events up to `complete_ns` have been given: it is
 * the `now_ns` of the latest drain that emptied all buffers and whose records have been reduced.
 */
void kymo_sched_builder_flush(struct kymo_sched_builder *builder, enum kymo_flush flush,
                              uint64_t complete_ns);

/* The rare paths of what follows. Out of memory, the first counts `events` as lost. */
struct kymo_lane *kymo_sched_builder_add_lane(struct kymo_sched_builder *builder, unsigned cpu,
                                              uint64_t events);
void kymo_sched_builder_publish(struct kymo_sched_builder *builder, struct kymo_lane *lane,
                                uint64_t time_ns);

static inline struct kymo_lane *kymo_sched_builder_lane(struct kymo_sched_builder *builder,
                                                        unsigned cpu, uint64_t events)
{
    return cpu < builder->lanes.count ? &builder->lanes.items[cpu]
                                      : kymo_sched_builder_add_lane(builder, cpu, events);
}

/* These two are inline, and lend out only copies, so that an event can stay in registers. */
KYMO_ALWAYS_INLINE void kymo_sched_builder_switch(struct kymo_sched_builder *builder, unsigned cpu,
                                                  const struct kymo_switch *event)
{
    struct kymo_lane *lane = kymo_sched_builder_lane(builder, cpu, 1);
    if (!lane)
        return;
    if (KYMO_UNLIKELY(builder->waits)) {
        struct kymo_switch copy = *event;
        kymo_wait_rules_switch(builder->waits, cpu, &copy);
    }
    kymo_lane_switch(lane, event);
    if (KYMO_UNLIKELY(kymo_lane_is_full(lane)))
        kymo_sched_builder_publish(builder, lane, 0);
}

KYMO_ALWAYS_INLINE void kymo_sched_builder_waking(struct kymo_sched_builder *builder, unsigned cpu,
                                                  const struct kymo_waking *event)
{
    struct kymo_lane *lane = kymo_sched_builder_lane(builder, cpu, 1);
    if (!lane)
        return;
    if (KYMO_UNLIKELY(builder->waits)) {
        struct kymo_waking copy = *event;
        kymo_wait_rules_waking(builder->waits, cpu, &copy);
    }
    kymo_lane_waking(lane, event);
    if (KYMO_UNLIKELY(kymo_lane_is_full(lane)))
        kymo_sched_builder_publish(builder, lane, 0);
}
