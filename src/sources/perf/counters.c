#include "sources/perf/counters.h"

#include <event2/event.h>
#include <stdio.h>

#include "sources/perf/monitor.h"
#include "trace/track.h"

#define RECORD_INTERVAL_NS (10 * KYMO_MILLISECOND)
#define WATCH_INTERVAL_NS KYMO_TICK_NS

/* An event's rate from this time until its next point. */
struct point {
    uint64_t time_ns;
    double rate;
    size_t event;
};

struct counter_block {
    struct kymo_block block;
    const struct kymo_perf_events *events; /* the source's, which outlives its blocks */
    struct point points[];
};

struct tracks {
    uint64_t parent, of_event[KYMO_FAMILY_MAX_EVENTS];
};

struct counters {
    struct kymo_source source;
    struct kymo_perf_events events;
    struct kymo_monitor *monitor;
    struct event *timer;
    uint64_t interval_ns, read_ns;
    struct kymo_count totals[KYMO_FAMILY_MAX_EVENTS]; /* at `read_ns` */
    KYMO_ARRAY(struct point) pending;
    uint64_t lost;
};

static void describe_tracks(struct tracks *tracks, const struct kymo_perf_events *events,
                            struct kymo_writer *writer)
{
    tracks->parent = kymo_writer_new_uuid(writer);
    kymo_track_describe(writer, tracks->parent, 0, "counters");
    for (size_t i = 0; i < events->count; i++) {
        const struct kymo_perf_event *event = &events->items[i];
        char name[sizeof(event->name) + 8];
        (void)snprintf(name, sizeof(name), "%s%s", event->name,
                       kymo_perf_event_is_clock(event) ? " (CPUs)" : "/s");
        tracks->of_event[i] = kymo_writer_new_uuid(writer);
        kymo_track_describe_counter(writer, tracks->of_event[i], tracks->parent, name,
                                    PB_UNIT_NONE);
    }
}

static void encode(void *state, const struct kymo_block *header, struct kymo_encoding *encoding)
{
    const struct counter_block *block = (const struct counter_block *)header;
    struct tracks *tracks = state;
    struct kymo_writer *writer = encoding->writer;
    struct kymo_buffer *out = &writer->packets;
    if (!tracks->parent)
        describe_tracks(tracks, block->events, writer);
    for (const struct point *point = block->points; point < block->points + header->events;
         point++) {
        size_t packet = kymo_packet_begin(writer, KYMO_SEQUENCE_PLAIN, point->time_ns);
        size_t event = kymo_proto_begin(out, PB_PACKET_TRACK_EVENT);
        kymo_proto_uint(out, PB_EVENT_TYPE, PB_TYPE_COUNTER);
        kymo_proto_uint(out, PB_EVENT_TRACK_UUID, tracks->of_event[point->event]);
        kymo_proto_double(out, PB_EVENT_COUNTER_DOUBLE, point->rate);
        kymo_proto_end(out, event);
        kymo_packet_end(writer, packet);
    }
}

static const struct kymo_block_type block_type = {
    .state_size = sizeof(struct tracks),
    .encode = encode,
};

static struct counters *counters_of(struct kymo_source *source)
{
    return KYMO_CONTAINER_OF(source, struct counters, source);
}

static void add_point(struct counters *counters, size_t event, double rate)
{
    counters->lost +=
        !KYMO_ARRAY_PUSH(&counters->pending, (struct point){ counters->read_ns, rate, event });
}

static void read_rates(struct counters *counters)
{
    struct kymo_count totals[KYMO_FAMILY_MAX_EVENTS];
    kymo_monitor_read(counters->monitor, totals);
    uint64_t now_ns = KYMO_MAX(kymo_clock_now(), counters->read_ns + 1);
    for (size_t i = 0; i < counters->events.count; i++) {
        struct kymo_count step = kymo_count_since(&totals[i], &counters->totals[i]);
        double per_ns = (double)kymo_count_scaled(&step) / (double)(now_ns - counters->read_ns);
        bool is_clock = kymo_perf_event_is_clock(&counters->events.items[i]);
        add_point(counters, i, is_clock ? per_ns : per_ns * KYMO_SECOND);
        kymo_count_add(&counters->totals[i], &step);
    }
    counters->read_ns = now_ns;
}

static void on_timer(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *counters)
{
    read_rates(counters);
}

static struct kymo_error *start(struct kymo_source *source)
{
    struct counters *counters = counters_of(source);
    struct kymo_error *err = kymo_monitor_start(counters->monitor);
    if (err)
        return err;
    const char *caveat = kymo_monitor_caveat(counters->monitor);
    if (caveat)
        kymo_recorder_note(source->recorder, "%s", caveat);
    kymo_monitor_read(counters->monitor, counters->totals);
    counters->read_ns = kymo_clock_now();
    struct timeval interval = kymo_timeval(counters->interval_ns);
    return event_add(counters->timer, &interval) ? kymo_error_no_memory() : NULL;
}

static void publish(struct counters *counters)
{
    size_t count = counters->pending.count, size = count * sizeof(struct point);
    struct counter_block *block = kymo_block_create(&block_type, sizeof(*block) + size);
    counters->pending.count = 0;
    if (!block) {
        counters->lost += count;
        return;
    }
    block->events = &counters->events;
    memcpy(block->points, counters->pending.items, size);
    block->block.events = count;
    block->block.first_ns = block->points[0].time_ns;
    block->block.last_ns = counters->read_ns;
    kymo_source_publish(&counters->source, &block->block);
}

static void reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct counters *counters = counters_of(source);
    if (flush == KYMO_FLUSH_SNAPSHOT)
        read_rates(counters);
    if (counters->pending.count)
        publish(counters);
    kymo_source_lose(source, counters->lost);
    counters->lost = 0;
    kymo_monitor_tick(counters->monitor);
}

static void set_paused(struct kymo_source *source, bool paused, KYMO_UNUSED uint64_t time_ns)
{
    kymo_monitor_set_enabled(counters_of(source)->monitor, !paused);
}

static void stop(struct kymo_source *source)
{
    struct counters *counters = counters_of(source);
    event_del(counters->timer);
    kymo_monitor_close(counters->monitor);
    read_rates(counters);
    for (size_t i = 0; i < counters->events.count; i++)
        add_point(counters, i, 0);
}

static void destroy(struct kymo_source *source)
{
    struct counters *counters = counters_of(source);
    if (counters->timer)
        event_free(counters->timer);
    kymo_monitor_destroy(counters->monitor);
    free(counters->events.items);
    free(counters->pending.items);
    free(counters);
}

static const struct kymo_source_type counters_type = {
    .name = "counters",
    .start = start,
    .reduce = reduce,
    .pause = set_paused,
    .stop = stop,
    .destroy = destroy,
};

static struct kymo_error *counters_init(struct counters *counters, struct kymo_recorder *recorder,
                                        const struct kymo_counters_options *options)
{
    const struct kymo_target *target = kymo_recorder_target(recorder);
    struct kymo_error *err =
        kymo_perf_events_parse(options->list, KYMO_PMU_FOLDER, &counters->events);
    for (size_t i = 0; !err && i < counters->events.count; i++)
        err = kymo_perf_event_check(&counters->events.items[i], target->kind);
    if (err)
        return err;
    counters->timer = event_new(kymo_recorder_loop(recorder), -1, EV_PERSIST, on_timer, counters);
    if (!counters->timer)
        return kymo_error_no_memory();
    struct kymo_monitor_config config = { .target = target,
                                          .events = counters->events.items,
                                          .event_count = counters->events.count,
                                          .paused = options->paused };
    return kymo_monitor_create(&config, &counters->monitor);
}

struct kymo_error *kymo_counters_create(struct kymo_recorder *recorder,
                                        const struct kymo_counters_options *options,
                                        struct kymo_source **out)
{
    struct counters *counters = calloc(1, sizeof(*counters));
    if (!counters)
        return kymo_error_no_memory();
    uint64_t usual_ns =
        kymo_recorder_is_watching(recorder) ? WATCH_INTERVAL_NS : RECORD_INTERVAL_NS;
    counters->source.type = &counters_type;
    counters->interval_ns = options->interval_ns ? options->interval_ns : usual_ns;
    struct kymo_error *err = counters_init(counters, recorder, options);
    if (err)
        destroy(&counters->source);
    else
        *out = &counters->source;
    return err;
}
