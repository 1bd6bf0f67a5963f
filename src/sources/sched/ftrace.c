#include "sources/sched/ftrace.h"

#include "sources/ftrace/feed.h"
#include "sources/sched/builder.h"
#include "sources/sched/state.h"

#define FLAG_HARDIRQ 0x08
#define FLAG_SOFTIRQ 0x10

/* Where a record holds a thread. */
struct task_layout {
    uint32_t name, tid, priority;
};

struct waking_layout {
    struct sched *sched;
    struct task_layout task;
    uint32_t target_cpu, waker, flags;
};

struct sched {
    struct kymo_source source;
    struct kymo_feed *feed;
    struct kymo_sched_builder *builder;
    struct task_layout prev, next;
    const struct kymo_field *prev_state;
    struct kymo_state_map states;
    struct waking_layout wakings[2];
};

static inline int32_t load_int(const struct kymo_record *record, uint32_t offset)
{
    return (int32_t)kymo_integer_load(record->data + offset, 4, true);
}

static inline struct kymo_task load_task(const struct kymo_record *record,
                                         const struct task_layout *layout)
{
    return (struct kymo_task){ load_int(record, layout->tid), load_int(record, layout->priority),
                               (const char *)record->data + layout->name };
}

static void on_switch(void *context, const struct kymo_record *record)
{
    struct sched *sched = context;
    uint64_t state = (uint64_t)kymo_field_integer(sched->prev_state, record);
    kymo_sched_builder_switch(sched->builder, record->cpu,
                              &(struct kymo_switch){ record->time_ns,
                                                     load_task(record, &sched->prev),
                                                     load_task(record, &sched->next),
                                                     kymo_state_translate(&sched->states, state) });
}

static void on_waking(void *context, const struct kymo_record *record)
{
    const struct waking_layout *layout = context;
    uint8_t flags = record->data[layout->flags];
    kymo_sched_builder_waking(
        layout->sched->builder, record->cpu,
        &(struct kymo_waking){ record->time_ns, load_task(record, &layout->task),
                               load_int(record, layout->waker),
                               (uint32_t)load_int(record, layout->target_cpu),
                               flags & FLAG_HARDIRQ   ? KYMO_WAKING_BY_HARDIRQ
                               : flags & FLAG_SOFTIRQ ? KYMO_WAKING_BY_SOFTIRQ
                                                      : KYMO_WAKING_BY_TASK });
}

static void on_loss(void *context, unsigned cpu, uint64_t time_ns, uint64_t events)
{
    kymo_sched_builder_lose(((struct sched *)context)->builder, cpu, time_ns, events);
}

static bool locate(const struct kymo_format *format, const char *name, uint32_t size,
                   uint32_t *offset)
{
    const struct kymo_field *field = kymo_format_field(format, name);
    *offset = field ? field->offset : 0;
    return field && field->place == KYMO_FIELD_INLINE && field->size >= size;
}

static bool locate_task(const struct kymo_format *format, const char *name, const char *tid,
                        const char *priority, struct task_layout *layout)
{
    return locate(format, name, KYMO_TASK_NAME_SIZE, &layout->name) &&
           locate(format, tid, 4, &layout->tid) && locate(format, priority, 4, &layout->priority);
}

static struct kymo_error *unknown_layout(const struct kymo_format *format)
{
    return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                             "this kernel's %s has unknown fields; choose another --sched-backend",
                             format->name);
}

static struct kymo_error *subscribe_switch(struct sched *sched)
{
    const struct kymo_format *format;
    struct kymo_error *err =
        kymo_feed_subscribe(sched->feed, "sched/sched_switch", NULL, on_switch, sched, &format);
    if (err)
        return err;
    sched->states = kymo_state_map_parse(format->print);
    sched->prev_state = kymo_format_field(format, "prev_state");
    if (!sched->prev_state || sched->prev_state->kind != KYMO_FIELD_INTEGER ||
        !locate_task(format, "prev_comm", "prev_pid", "prev_prio", &sched->prev) ||
        !locate_task(format, "next_comm", "next_pid", "next_prio", &sched->next))
        return unknown_layout(format);
    return NULL;
}

static struct kymo_error *subscribe_waking(struct sched *sched, const char *event,
                                           struct waking_layout *layout)
{
    const struct kymo_format *format;
    struct kymo_error *err =
        kymo_feed_subscribe(sched->feed, event, NULL, on_waking, layout, &format);
    if (err)
        return err;
    layout->sched = sched;
    layout->waker = format->pid.offset;
    layout->flags = format->flags.offset;
    if (format->pid.size != 4 || !locate_task(format, "comm", "pid", "prio", &layout->task) ||
        !locate(format, "target_cpu", 4, &layout->target_cpu))
        return unknown_layout(format);
    return NULL;
}

static struct kymo_error *sched_start(struct kymo_source *source)
{
    struct sched *sched = (struct sched *)source;
    struct kymo_error *err = kymo_feed_start(sched->feed);
    if (!err)
        kymo_sched_builder_start(sched->builder);
    return err;
}

static void sched_drain(struct kymo_source *source, struct kymo_drain *drain)
{
    kymo_feed_drain(((struct sched *)source)->feed, drain);
}

static void sched_reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct sched *sched = (struct sched *)source;
    kymo_sched_builder_flush(sched->builder, flush, kymo_feed_reduce(sched->feed));
}

static void sched_stop(struct kymo_source *source)
{
    kymo_feed_stop(((struct sched *)source)->feed);
}

static void sched_destroy(struct kymo_source *source)
{
    struct sched *sched = (struct sched *)source;
    kymo_feed_destroy(sched->feed);
    kymo_sched_builder_destroy(sched->builder);
    free(sched);
}

static const struct kymo_source_type sched_type = {
    .name = "sched",
    .start = sched_start,
    .drain = sched_drain,
    .reduce = sched_reduce,
    .stop = sched_stop,
    .destroy = sched_destroy,
};

struct kymo_error *kymo_ftrace_sched_create(struct kymo_recorder *recorder,
                                            struct kymo_source **out)
{
    struct sched *sched = calloc(1, sizeof(*sched));
    if (!sched)
        return kymo_error_no_memory();
    sched->source = (struct kymo_source){ .type = &sched_type, .recorder = recorder };
    const struct kymo_feed_config config = { KYMO_FEED_SHARED, on_loss, sched, .busiest = true };
    struct kymo_error *err = kymo_sched_builder_create(&sched->source, true, &sched->builder);
    err = err ?: kymo_feed_create(&sched->source, &config, &sched->feed);
    err = err ?: subscribe_switch(sched);
    err = err ?: subscribe_waking(sched, "sched/sched_waking", &sched->wakings[0]);
    /* A new thread's first wait for a CPU has no sched_waking. */
    err = err ?: subscribe_waking(sched, "sched/sched_wakeup_new", &sched->wakings[1]);
    if (err)
        sched_destroy(&sched->source);
    else
        *out = &sched->source;
    return err;
}
