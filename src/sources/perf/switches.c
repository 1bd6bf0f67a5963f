#include "sources/perf/switches.h"

#include "sources/perf/feed.h"
#include "sources/perf/handovers.h"
#include "sources/perf/notes.h"
#include "sources/perf/output.h"

#define RING_SIZE KYMO_MIB
#define RING_BUDGET (32 * KYMO_MIB)
#define RING_LIMIT (8 * KYMO_MIB)

struct switches {
    struct kymo_source source;
    struct kymo_perf_feed *feed;
    struct kymo_handovers handovers;
};

static struct switches *switches_of(struct kymo_source *source)
{
    return KYMO_CONTAINER_OF(source, struct switches, source);
}

static void visit(void *context, const struct kymo_perf_record *record)
{
    struct switches *switches = context;
    if (!kymo_perf_record_is_switch(record))
        kymo_perf_record_note(record, kymo_recorder_catalog(switches->source.recorder));
    kymo_handovers_apply(&switches->handovers, record);
}

static struct kymo_error *start(struct kymo_source *source)
{
    struct switches *switches = switches_of(source);
    struct kymo_error *err = kymo_perf_feed_start(switches->feed, source);
    switches->handovers.start_ns = kymo_clock_now();
    if (!err)
        kymo_sched_builder_start(switches->handovers.builder);
    return err;
}

static void drain(struct kymo_source *source, struct kymo_drain *call)
{
    kymo_perf_feed_drain(switches_of(source)->feed, call);
}

static void reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct switches *switches = switches_of(source);
    uint64_t complete_ns = kymo_perf_feed_claim(switches->feed);
    kymo_perf_feed_reduce(switches->feed, flush, visit, switches);
    kymo_handovers_settle(&switches->handovers);
    kymo_sched_builder_flush(switches->handovers.builder, flush, complete_ns);
}

static void stop(struct kymo_source *source)
{
    kymo_monitor_close(kymo_perf_feed_monitor(switches_of(source)->feed));
}

static void destroy(struct kymo_source *source)
{
    struct switches *switches = switches_of(source);
    kymo_perf_feed_destroy(switches->feed);
    kymo_sched_builder_destroy(switches->handovers.builder);
    free(switches->handovers.cpus);
    free(switches);
}

static const struct kymo_source_type switches_type = {
    .name = "sched",
    .start = start,
    .drain = drain,
    .reduce = reduce,
    .stop = stop,
    .destroy = destroy,
};

static struct kymo_error *switches_init(struct switches *switches, struct kymo_recorder *recorder)
{
    switches->source = (struct kymo_source){ .type = &switches_type, .recorder = recorder };
    struct kymo_perf_event event = kymo_perf_event_dummy();
    event.attr.context_switch = event.attr.task = true;
    event.attr.comm = event.attr.comm_exec = true;
    size_t share = RING_BUDGET / kymo_cpus_count_present();
    struct kymo_perf_feed_config config = {
        .target = kymo_recorder_target(recorder),
        .events = &event,
        .event_count = 1,
        .ring_size = KYMO_MIN(KYMO_MIN(RING_SIZE, share), kymo_perf_output_allowance() / 6),
        .ring_limit = RING_LIMIT,
    };
    struct kymo_error *err = kymo_perf_event_check(&event, config.target->kind);
    if (!err)
        err = kymo_perf_feed_create(&config, &switches->feed);
    if (!err)
        err = kymo_sched_builder_create(&switches->source, false, &switches->handovers.builder);
    if (err)
        return err;
    switches->handovers.follows_threads = kymo_perf_follows_threads(config.target->kind);
    switches->handovers.cpu_limit =
        kymo_monitor_cpus(kymo_perf_feed_monitor(switches->feed))->limit;
    switches->handovers.cpus =
        calloc(switches->handovers.cpu_limit, sizeof(*switches->handovers.cpus));
    return switches->handovers.cpus ? NULL : kymo_error_no_memory();
}

struct kymo_error *kymo_perf_sched_create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    struct switches *switches = calloc(1, sizeof(*switches));
    if (!switches)
        return kymo_error_no_memory();
    struct kymo_error *err = switches_init(switches, recorder);
    if (err)
        destroy(&switches->source);
    else
        *out = &switches->source;
    return err;
}
