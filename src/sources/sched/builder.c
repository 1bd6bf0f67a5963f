#include "sources/sched/builder.h"

#include <stdio.h>

#include "recorder/catalog.h"

struct kymo_sched_builder *kymo_sched_builder_create_offline(struct kymo_sched_outlet outlet)
{
    struct kymo_sched_builder *builder = calloc(1, sizeof(*builder));
    if (builder)
        builder->outlet = outlet;
    return builder;
}

static void publish_live(void *source, struct kymo_block *block)
{
    kymo_source_publish(source, block);
}

static void lose_live(void *source, uint64_t events)
{
    kymo_source_lose(source, events);
}

struct kymo_error *kymo_sched_builder_create(struct kymo_source *source, bool sees_wakings,
                                             struct kymo_sched_builder **out)
{
    struct kymo_sched_outlet outlet = { kymo_recorder_catalog(source->recorder), publish_live,
                                        lose_live, source };
    KYMO_AUTO_FREE struct kymo_sched_builder *builder = kymo_sched_builder_create_offline(outlet);
    if (!builder)
        return kymo_error_no_memory();
    builder->recorder = source->recorder;
    struct kymo_error *err =
        kymo_wait_rules_create(source->recorder, sees_wakings, &builder->waits);
    if (!err)
        *out = KYMO_TAKE_PTR(builder);
    return err;
}

void kymo_sched_builder_destroy(struct kymo_sched_builder *builder)
{
    if (!builder)
        return;
    KYMO_ARRAY_FOREACH(lane, &builder->lanes)
        kymo_lane_deinit(lane);
    free(builder->lanes.items);
    kymo_wait_rules_destroy(builder->waits);
    free(builder);
}

void kymo_sched_builder_start(struct kymo_sched_builder *builder)
{
    if (builder->waits)
        kymo_wait_rules_start(builder->waits);
}

struct kymo_lane *kymo_sched_builder_add_lane(struct kymo_sched_builder *builder, unsigned cpu,
                                              uint64_t events)
{
    while (cpu >= builder->lanes.count) {
        struct kymo_lane lane = { .cpu = (unsigned)builder->lanes.count };
        if (!KYMO_ARRAY_PUSH(&builder->lanes, lane)) {
            builder->outlet.lose(builder->outlet.context, events);
            return NULL;
        }
    }
    return &builder->lanes.items[cpu];
}

static void name_tasks(struct kymo_catalog *catalog, struct kymo_sched_block *block)
{
    for (size_t i = 0; i < block->task_count; i++) {
        struct kymo_sched_task *task = &block->tasks[i];
        if (*task->name)
            continue;
        struct kymo_thread *thread =
            task->tid ? kymo_catalog_thread(catalog, 0, task->tid, block->header.last_ns) : NULL;
        snprintf(task->name, sizeof(task->name), "%s",
                 thread      ? kymo_thread_name(thread)
                 : task->tid ? ""
                             : "swapper");
    }
}

void kymo_sched_builder_publish(struct kymo_sched_builder *builder, struct kymo_lane *lane,
                                uint64_t time_ns)
{
    struct kymo_block *block = kymo_lane_seal(lane, time_ns);
    if (!block)
        return;
    name_tasks(builder->outlet.catalog, (struct kymo_sched_block *)block);
    builder->outlet.publish(builder->outlet.context, block);
}

void kymo_sched_builder_lose(struct kymo_sched_builder *builder, unsigned cpu, uint64_t time_ns,
                             uint64_t events)
{
    struct kymo_lane *lane = kymo_sched_builder_lane(builder, cpu, events);
    if (!lane)
        return;
    if (builder->waits)
        kymo_wait_rules_lose(builder->waits, cpu, time_ns);
    if (lane->events)
        kymo_sched_builder_publish(builder, lane, 0);
    kymo_lane_lose(lane, events);
}

static void note_breaks(const struct kymo_sched_builder *builder)
{
    uint64_t breaks = 0;
    KYMO_ARRAY_FOREACH(lane, &builder->lanes)
        breaks += lane->breaks;
    if (breaks)
        kymo_recorder_note(builder->recorder,
                           "the kernel did not report how a thread got its CPU in %s of the "
                           "switches; the time before those is shown as idle",
                           kymo_count_format(breaks).text);
}

void kymo_sched_builder_flush(struct kymo_sched_builder *builder, enum kymo_flush flush,
                              uint64_t complete_ns)
{
    if (builder->waits)
        kymo_wait_rules_check(builder->waits, complete_ns);
    if (flush == KYMO_FLUSH_NONE)
        return;
    if (flush == KYMO_FLUSH_FINAL && builder->recorder)
        note_breaks(builder);
    KYMO_ARRAY_FOREACH(lane, &builder->lanes) {
        /* A thread may have had its CPU for the whole of a window, with no event to show it. */
        bool busy = flush == KYMO_FLUSH_SNAPSHOT && lane->running_since_ns && lane->running_tid;
        if (lane->events || lane->after_gap || busy)
            kymo_sched_builder_publish(builder, lane, complete_ns);
    }
}
