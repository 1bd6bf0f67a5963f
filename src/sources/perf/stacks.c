#include "sources/perf/stacks.h"

#include <inttypes.h>
#include <stdio.h>

#include "recorder/catalog.h"
#include "sources/perf/advice.h"
#include "sources/perf/feed.h"
#include "sources/perf/output.h"
#include "sources/perf/profile.h"
#include "sources/perf/tracker.h"

/* Not round numbers, so that sampling does not fall into step with periodic work. */
#define RECORD_FREQUENCY 999
#define WATCH_FREQUENCY 49

#define RECORD_TABLE_LIMIT (64 * KYMO_MIB)
#define WATCH_TABLE_LIMIT (4 * KYMO_MIB)

/* A ring holds at least this long a run of samples at first, within a budget for all CPUs. */
#define RING_SPAN_MS 60
#define RING_LEAST_SAMPLES ((size_t)8)
#define RING_BUDGET (64 * KYMO_MIB)
#define RING_GROWTH 8
#define SAMPLE_OVERHEAD ((size_t)1024)

/*
 * On a loaded machine the drain thread can be this late. Where a ring cannot hold that much, the
 * default stack size gives way, down to one that is nearly always enough, and then the frequency.
 */
#define DRAIN_DELAY_MS 32
#define ENOUGH_STACK (32 * KYMO_KIB)

struct pause {
    uint64_t from_ns, to_ns;
};

struct stacks {
    struct kymo_source source;
    struct kymo_perf_events events;
    struct kymo_tracker *tracker;
    struct kymo_perf_feed *feed;
    struct kymo_profile *profile;
    struct kymo_advice advice;
    /* A request to pause arrives after its time, so the samples in between are left out here. */
    KYMO_ARRAY(struct pause) pauses;
    bool event_was_chosen;
    bool (*wants)(const void *context, const struct kymo_process *process);
    const void *context;
    uint64_t lost;
};

static struct stacks *stacks_of(struct kymo_source *source)
{
    return KYMO_CONTAINER_OF(source, struct stacks, source);
}

struct kymo_stacks_sizes kymo_stacks_plan(uint64_t frequency, size_t stack_size, size_t cpus,
                                          size_t allowance)
{
    /* A sample takes its whole stack size of the ring, however little of it the stack fills. */
    size_t sample = (stack_size ? stack_size : KYMO_STACKS_MAX_COPY) + SAMPLE_OVERHEAD;
    /* Twice, since the size is rounded down to a power of two. */
    size_t wanted = KYMO_MIN(2 * frequency * sample * RING_SPAN_MS / 1000, RING_BUDGET / cpus);
    wanted = KYMO_MAX(wanted, RING_LEAST_SAMPLES * sample);
    struct kymo_stacks_sizes sizes = { .ring =
                                           kymo_perf_output_size(KYMO_MIN(wanted, allowance / 2)) };
    sizes.ring_limit = RING_GROWTH * kymo_perf_output_size(wanted);

    size_t timely = sizes.ring / (frequency * DRAIN_DELAY_MS / 1000 + 1);
    size_t usual = KYMO_MIN(KYMO_MAX(timely, ENOUGH_STACK), sizes.ring / RING_LEAST_SAMPLES);
    sizes.stack = stack_size ? stack_size : usual;
    sizes.stack = KYMO_MIN((sizes.stack + 7) / 8 * 8, KYMO_STACKS_MAX_COPY);
    size_t held = KYMO_MAX(sizes.ring / sizes.stack, 1);
    sizes.frequency = KYMO_MIN(frequency, held * 1000 / DRAIN_DELAY_MS - 1);
    return sizes;
}

static struct kymo_error *start(struct kymo_source *source)
{
    struct stacks *stacks = stacks_of(source);
    struct kymo_error *err = kymo_tracker_start(stacks->tracker, source);
    return err ? err : kymo_perf_feed_start(stacks->feed, source);
}

static void drain(struct kymo_source *source, struct kymo_drain *call)
{
    struct stacks *stacks = stacks_of(source);
    kymo_tracker_drain(stacks->tracker, call);
    kymo_perf_feed_drain(stacks->feed, call);
}

static bool is_paused(const struct stacks *stacks, uint64_t time_ns)
{
    for (size_t i = stacks->pauses.count; i-- > 0 && stacks->pauses.items[i].to_ns > time_ns;)
        if (stacks->pauses.items[i].from_ns <= time_ns)
            return true;
    return false;
}

static void add_sample(struct stacks *stacks, const struct kymo_perf_record *record)
{
    /* Idle, outside kymo's pid namespace, or in the last instructions of a reaped task. */
    if (record->pid <= 0 || record->tid <= 0 || is_paused(stacks, record->time_ns))
        return;
    struct kymo_thread *thread = kymo_catalog_thread(kymo_recorder_catalog(stacks->source.recorder),
                                                     record->pid, record->tid, record->time_ns);
    if (thread && stacks->wants && !stacks->wants(stacks->context, kymo_thread_process(thread)))
        return;
    struct kymo_space *space = kymo_tracker_space(stacks->tracker, record->pid, record->time_ns);
    const struct kymo_stack *stack =
        thread ? kymo_profile_add(stacks->profile, record, space, kymo_thread_process(thread)->user)
               : NULL;
    if (stack)
        kymo_advice_observe(&stacks->advice, stack, kymo_cursor_left(&record->sample.stack));
    else
        stacks->lost++;
}

static void visit(void *context, const struct kymo_perf_record *record)
{
    struct stacks *stacks = context;
    if (record->type == PERF_RECORD_SAMPLE)
        add_sample(stacks, record);
    else if (record->type == PERF_RECORD_LOST || record->type == PERF_RECORD_LOST_SAMPLES)
        stacks->lost += record->lost;
    else if (record->type == PERF_RECORD_THROTTLE)
        kymo_recorder_note(stacks->source.recorder,
                           "the kernel throttled sampling, so some CPU time has no samples; lower "
                           "-F, or raise kernel.perf_event_max_sample_rate");
}

static void publish(void *source, struct kymo_block *block)
{
    kymo_source_publish(source, block);
}

static void forget_pauses(struct stacks *stacks, uint64_t before_ns)
{
    size_t kept = 0;
    KYMO_ARRAY_FOREACH(pause, &stacks->pauses)
        if (pause->to_ns > before_ns)
            stacks->pauses.items[kept++] = *pause;
    stacks->pauses.count = kept;
}

static void conclude(struct stacks *stacks)
{
    const struct kymo_perf_event *event = &stacks->events.items[0];
    struct kymo_recorder *recorder = stacks->source.recorder;
    kymo_advice_give(&stacks->advice, recorder,
                     event->attr.sample_stack_user < KYMO_STACKS_MAX_COPY);
    if (stacks->advice.stacks)
        return;
    if (stacks->pauses.count && stacks->pauses.items[0].from_ns == 0)
        kymo_recorder_note(recorder, "sampling was never resumed; call kymo_resume() in the "
                                     "program, or send kymo SIGUSR1");
    else if (stacks->event_was_chosen)
        kymo_recorder_note(recorder,
                           "%s gave no samples: it happened too rarely, or this machine cannot "
                           "sample it; cpu-clock works everywhere",
                           event->name);
}

static void reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct stacks *stacks = stacks_of(source);
    uint64_t complete_ns = kymo_perf_feed_claim(stacks->feed);
    kymo_tracker_reduce(stacks->tracker, flush);
    kymo_perf_feed_reduce(stacks->feed, flush, visit, stacks);
    forget_pauses(stacks, complete_ns);
    if (!flush)
        return;
    stacks->lost += kymo_profile_flush(stacks->profile, publish, source);
    kymo_source_lose(source, stacks->lost);
    stacks->lost = 0;
    if (flush == KYMO_FLUSH_FINAL)
        conclude(stacks);
}

static void set_paused(struct kymo_source *source, bool paused, uint64_t time_ns)
{
    struct stacks *stacks = stacks_of(source);
    struct kymo_monitor *monitor = kymo_perf_feed_monitor(stacks->feed);
    if (paused != kymo_monitor_family(monitor)->enabled)
        return;
    kymo_monitor_set_enabled(monitor, !paused);
    if (paused)
        (void)KYMO_ARRAY_PUSH(&stacks->pauses, (struct pause){ time_ns, UINT64_MAX });
    else if (stacks->pauses.count)
        stacks->pauses.items[stacks->pauses.count - 1].to_ns = time_ns;
}

static void stop(struct kymo_source *source)
{
    kymo_monitor_close(kymo_perf_feed_monitor(stacks_of(source)->feed));
}

static void destroy(struct kymo_source *source)
{
    struct stacks *stacks = stacks_of(source);
    kymo_perf_feed_destroy(stacks->feed);
    kymo_profile_destroy(stacks->profile);
    kymo_tracker_destroy(stacks->tracker, source);
    free(stacks->events.items);
    free(stacks->pauses.items);
    free(stacks);
}

static const struct kymo_source_type stacks_type = {
    .name = "stacks",
    .start = start,
    .drain = drain,
    .reduce = reduce,
    .pause = set_paused,
    .stop = stop,
    .destroy = destroy,
};

static uint64_t highest_frequency(void)
{
    return (uint64_t)kymo_perf_setting("max_sample_rate", INT32_MAX);
}

struct kymo_error *kymo_stacks_check_frequency(uint64_t frequency)
{
    if (frequency <= highest_frequency())
        return NULL;
    return kymo_error_format(KYMO_ERROR_LIMIT,
                             "this kernel allows %" PRIu64 " samples a second; ask for fewer, or "
                             "raise kernel.perf_event_max_sample_rate",
                             highest_frequency());
}

static void configure_event(struct kymo_perf_event *event, uint64_t frequency, uint64_t period,
                            size_t stack_size)
{
    struct perf_event_attr *attr = &event->attr;
    attr->freq = !period;
    attr->sample_period = period ? period : frequency;
    attr->sample_type =
        PERF_SAMPLE_IP | PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER;
    /* To keep to a frequency, the kernel varies a counter's period, and so a sample's weight. */
    if (attr->freq && !kymo_perf_event_is_clock(event))
        attr->sample_type |= PERF_SAMPLE_PERIOD;
    attr->sample_regs_user = KYMO_PERF_REGISTERS;
    attr->sample_stack_user = (uint32_t)stack_size;
    attr->exclude_idle = kymo_perf_event_is_clock(event);
    attr->exclude_callchain_kernel = attr->exclude_kernel;
}

static uint64_t usual_frequency(const struct kymo_recorder *recorder)
{
    uint64_t usual = kymo_recorder_is_watching(recorder) ? WATCH_FREQUENCY : RECORD_FREQUENCY;
    return KYMO_MIN(usual, highest_frequency());
}

/* The plan, with the frequency to use. */
static struct kymo_stacks_sizes choose_sizes(struct kymo_recorder *recorder,
                                             const struct kymo_stacks_options *options,
                                             uint64_t period)
{
    uint64_t wanted = options->frequency ? options->frequency : usual_frequency(recorder);
    size_t cpus = kymo_cpus_count_present(), allowance = kymo_perf_output_allowance();
    struct kymo_stacks_sizes sizes = kymo_stacks_plan(wanted, options->stack_size, cpus, allowance);
    if (options->frequency)
        sizes.frequency = wanted;
    if (period) {
        /* Nothing bounds the rate, so a smaller stack must buy more samples, not a smaller ring. */
        struct kymo_stacks_sizes usual = kymo_stacks_plan(wanted, 0, cpus, allowance);
        sizes.ring = usual.ring;
        sizes.ring_limit = usual.ring_limit;
    }
    return sizes;
}

static struct kymo_error *open_feed(struct stacks *stacks, struct kymo_recorder *recorder,
                                    const struct kymo_stacks_options *options)
{
    struct kymo_error *err = kymo_stacks_check_frequency(options->frequency);
    if (!err)
        err = kymo_perf_events_parse(options->event ? options->event : "cpu-clock", KYMO_PMU_FOLDER,
                                     &stacks->events);
    if (err)
        return err;

    /* Each hit of a tracepoint is a sample, unless the user asks for fewer. */
    bool every_hit =
        stacks->events.items[0].attr.type == PERF_TYPE_TRACEPOINT && !options->frequency;
    uint64_t period = KYMO_MAX(options->period, every_hit);
    struct kymo_stacks_sizes sizes = choose_sizes(recorder, options, period);
    struct kymo_perf_feed_config config = {
        .target = kymo_recorder_target(recorder),
        .events = stacks->events.items,
        .event_count = stacks->events.count,
        .paused = options->paused,
        .ring_size = sizes.ring,
        .ring_limit = sizes.ring_limit,
    };
    KYMO_ARRAY_FOREACH(event, &stacks->events) {
        configure_event(event, sizes.frequency, period, sizes.stack);
        bool wants_kernel = !event->attr.exclude_kernel;
        if ((err = kymo_perf_event_check(event, config.target->kind)))
            return err;
        if (wants_kernel && event->attr.exclude_kernel)
            kymo_recorder_note(recorder, "samples leave out time in the kernel; run as root, or "
                                         "set kernel.perf_event_paranoid=1");
    }
    const struct perf_event_attr *attr = &stacks->events.items[0].attr;
    if (attr->freq && !options->frequency && sizes.frequency < usual_frequency(recorder))
        kymo_recorder_note(recorder,
                           "stacks are sampled at %" PRIu64 " Hz, so that small rings lose "
                           "none; set -F%s for more",
                           sizes.frequency,
                           kymo_perf_output_allowance() == SIZE_MAX ? "" : " or raise `ulimit -l`");
    return kymo_perf_feed_create(&config, &stacks->feed);
}

static struct kymo_error *stacks_init(struct stacks *stacks, struct kymo_recorder *recorder,
                                      const struct kymo_stacks_options *options)
{
    stacks->source.type = &stacks_type;
    stacks->event_was_chosen = options->event;
    struct kymo_error *err = open_feed(stacks, recorder, options);
    if (!err)
        err = kymo_tracker_create(recorder, &stacks->tracker);
    if (err)
        return err;
    /* On a hybrid machine the samples of every PMU make one profile. */
    struct kymo_perf_event event = stacks->events.items[0];
    if (stacks->events.count > 1)
        (void)snprintf(event.name, sizeof(event.name), "%s", options->event);
    struct kymo_profile_config config = {
        .event = &event,
        .machine = KYMO_MACHINE_NATIVE,
        .kernel = kymo_binary_kernel(kymo_tracker_cache(stacks->tracker)),
        .table_limit = kymo_recorder_is_watching(recorder) ? WATCH_TABLE_LIMIT : RECORD_TABLE_LIMIT,
    };
    stacks->profile = kymo_profile_create(&config);
    if (!stacks->profile ||
        (options->paused && !KYMO_ARRAY_PUSH(&stacks->pauses, (struct pause){ 0, UINT64_MAX })))
        return kymo_error_no_memory();
    return NULL;
}

struct kymo_error *kymo_stacks_create(struct kymo_recorder *recorder,
                                      const struct kymo_stacks_options *options,
                                      struct kymo_source **out)
{
    struct stacks *stacks = calloc(1, sizeof(*stacks));
    if (!stacks)
        return kymo_error_no_memory();
    struct kymo_error *err = stacks_init(stacks, recorder, options);
    stacks->wants = options->wants;
    stacks->context = options->context;
    if (err)
        destroy(&stacks->source);
    else
        *out = &stacks->source;
    return err;
}
