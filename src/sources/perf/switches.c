#include "sources/perf/switches.h"

#include "sources/perf/feed.h"
#include "sources/perf/notes.h"
#include "sources/perf/output.h"
#include "sources/sched/builder.h"

#define RING_SIZE KYMO_MIB
#define RING_BUDGET (32 * KYMO_MIB)
#define RING_LIMIT (8 * KYMO_MIB)
#define USUAL_PRIORITY 120

/* A thread that arrives this soon after another has left took the CPU straight from it. */
#define HANDOVER_NS (5 * KYMO_MICROSECOND)

struct cpu {
    pid_t tid;        /* the thread that the builder last saw arrive, or 0 */
    uint64_t left_ns; /* when that left, if the builder has yet to hear of it; else 0 */
    uint32_t left_state;
    bool seen; /* it has had a record */
};

struct switches {
    struct kymo_source source;
    struct kymo_perf_feed *feed;
    struct kymo_sched_builder *builder;
    struct cpu *cpus;
    unsigned cpu_limit;
    uint64_t start_ns;
};

static struct switches *switches_of(struct kymo_source *source)
{
    return KYMO_CONTAINER_OF(source, struct switches, source);
}

static void switch_to(struct switches *switches, unsigned index, pid_t tid, uint64_t time_ns)
{
    struct cpu *cpu = &switches->cpus[index];
    struct kymo_switch event = {
        .time_ns = time_ns,
        .prev = { cpu->tid, USUAL_PRIORITY, NULL },
        .next = { tid, USUAL_PRIORITY, NULL },
        .prev_state = cpu->left_ns ? cpu->left_state : KYMO_TASK_RUNNABLE,
    };
    if (tid || cpu->tid)
        kymo_sched_builder_switch(switches->builder, index, &event);
    *cpu = (struct cpu){ .tid = tid, .seen = true };
}

static void finish_leaving(struct switches *switches, unsigned index)
{
    if (switches->cpus[index].left_ns)
        switch_to(switches, index, 0, switches->cpus[index].left_ns);
}

static void arrive(struct switches *switches, const struct kymo_perf_record *record)
{
    const struct cpu *cpu = &switches->cpus[record->cpu];
    if (record->time_ns - cpu->left_ns > HANDOVER_NS)
        finish_leaving(switches, record->cpu);
    if (cpu->tid != record->tid || cpu->left_ns)
        switch_to(switches, record->cpu, KYMO_MAX(record->tid, 0), record->time_ns);
}

static void leave(struct switches *switches, const struct kymo_perf_record *record, uint32_t state)
{
    struct cpu *cpu = &switches->cpus[record->cpu];
    finish_leaving(switches, record->cpu);
    /* A thread that was running when recording began has no record of its arrival. */
    if (!cpu->seen && record->tid > 0)
        switch_to(switches, record->cpu, record->tid,
                  KYMO_MIN(switches->start_ns, record->time_ns));
    cpu->seen = true;
    cpu->left_ns = record->time_ns;
    cpu->left_state = state;
}

static void lose(struct switches *switches, const struct kymo_perf_record *record)
{
    uint64_t events = record->lost;
    for (unsigned index = 0; index < switches->cpu_limit; index++) {
        if (index != record->cpu && record->cpu != KYMO_PERF_SOME_CPU)
            continue;
        finish_leaving(switches, index);
        kymo_sched_builder_lose(switches->builder, index, record->time_ns, events);
        switches->cpus[index] = (struct cpu){ .seen = true };
        events = 0;
    }
}

static void visit(void *context, const struct kymo_perf_record *record)
{
    struct switches *switches = context;
    struct kymo_recorder *recorder = switches->source.recorder;
    bool is_switch =
        record->type == PERF_RECORD_SWITCH || record->type == PERF_RECORD_SWITCH_CPU_WIDE;
    if (!is_switch)
        kymo_perf_record_note(record, kymo_recorder_catalog(recorder));

    if (record->type == PERF_RECORD_LOST)
        lose(switches, record);
    else if (record->cpu >= switches->cpu_limit)
        return;
    else if (is_switch && record->misc & PERF_RECORD_MISC_SWITCH_OUT)
        leave(switches, record,
              record->misc & PERF_RECORD_MISC_SWITCH_OUT_PREEMPT ? KYMO_TASK_PREEMPTED
                                                                 : KYMO_TASK_SLEEPING);
    /* A command's events start in the middle of its exec, and a thread's end at its exit. */
    else if (is_switch ||
             (record->type == PERF_RECORD_COMM && record->misc & PERF_RECORD_MISC_COMM_EXEC))
        arrive(switches, record);
    else if (record->type == PERF_RECORD_EXIT &&
             kymo_perf_follows_threads(kymo_recorder_target(recorder)->kind))
        leave(switches, record, KYMO_TASK_DEAD);
}

static struct kymo_error *start(struct kymo_source *source)
{
    struct switches *switches = switches_of(source);
    struct kymo_error *err = kymo_perf_feed_start(switches->feed, source);
    switches->start_ns = kymo_clock_now();
    if (!err)
        kymo_sched_builder_start(switches->builder);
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
    for (unsigned index = 0; index < switches->cpu_limit; index++)
        finish_leaving(switches, index);
    kymo_sched_builder_flush(switches->builder, flush, complete_ns);
}

static void stop(struct kymo_source *source)
{
    kymo_monitor_close(kymo_perf_feed_monitor(switches_of(source)->feed));
}

static void destroy(struct kymo_source *source)
{
    struct switches *switches = switches_of(source);
    kymo_perf_feed_destroy(switches->feed);
    kymo_sched_builder_destroy(switches->builder);
    free(switches->cpus);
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
    size_t share = RING_BUDGET / (size_t)sysconf(_SC_NPROCESSORS_CONF);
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
        err = kymo_sched_builder_create(&switches->source, false, &switches->builder);
    if (err)
        return err;
    switches->cpu_limit = kymo_monitor_cpus(kymo_perf_feed_monitor(switches->feed))->limit;
    switches->cpus = calloc(switches->cpu_limit, sizeof(*switches->cpus));
    return switches->cpus ? NULL : kymo_error_no_memory();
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
