#include "serve/probes.h"

#include "serve/polls.h"
#include "serve/scope.h"
#include "shm/protocol.h"
#include "sources/bpf/sched.h"
#include "sources/ftrace/events.h"
#include "sources/ftrace/selection.h"
#include "sources/perf/stacks.h"
#include "sources/procfs/procs.h"
#include "sources/sched/ftrace.h"
#include "sources/spans/spans.h"
#include "trace/counter_names.h"

#define DEFAULT_FREQUENCY 10 /* traced_perf's */

const struct kymo_probe_name kymo_probe_names[KYMO_PROBES] = {
    [KYMO_PROBE_FTRACE] = { "linux.ftrace", "perfetto.traced_probes" },
    [KYMO_PROBE_PROCESS_STATS] = { "linux.process_stats", "perfetto.traced_probes" },
    [KYMO_PROBE_SYS_STATS] = { "linux.sys_stats", "perfetto.traced_probes" },
    [KYMO_PROBE_SYSTEM_INFO] = { "linux.system_info", "perfetto.traced_probes" },
    [KYMO_PROBE_PERF] = { "linux.perf", "perfetto.traced_perf" },
    [KYMO_PROBE_TRACK_EVENT] = { "track_event", "libkymo" },
};

struct builder {
    struct kymo_probes *probes;
    const struct kymo_probe_plan *plan;
    struct kymo_intern *warnings;
    struct kymo_probe_sources *list;
    struct kymo_source *made; /* where a source is created */
};

static void warn_of(struct kymo_intern *warnings, const char *name, struct kymo_error *err)
{
    if (err)
        kymo_warn(warnings, "%s: %s", name, err->message);
    kymo_error_destroy(err);
}

/* Lists the source that was just made, or warns of `err`. */
static void add(struct builder *builder, enum kymo_probe probe, struct kymo_error *err)
{
    warn_of(builder->warnings, kymo_probe_names[probe].source, err);
    if (builder->made)
        builder->list->items[builder->list->count++] =
            (struct kymo_probe_source){ KYMO_TAKE_PTR(builder->made), probe };
}

/* Names are needed for switches and samples even when no process_stats asks for them. */
static void add_procs(struct builder *builder)
{
    static const enum kymo_probe users[] = { KYMO_PROBE_PROCESS_STATS, KYMO_PROBE_FTRACE,
                                             KYMO_PROBE_PERF };
    for (size_t i = 0; i < KYMO_COUNT(users); i++)
        if (builder->plan->sources[users[i]]) {
            builder->probes->lists_processes = true;
            builder->probes->lists_arguments = users[i] == KYMO_PROBE_PROCESS_STATS;
            add(builder, users[i],
                kymo_procs_create(builder->probes->recorder, KYMO_PROCS_ANY, &builder->made));
            return;
        }
}

static bool add_sched(struct builder *builder)
{
    struct kymo_recorder *recorder = builder->probes->recorder;
    kymo_error_destroy(kymo_bpf_sched_create(recorder, false, &builder->made));
    if (!builder->made)
        kymo_error_destroy(kymo_ftrace_sched_create(recorder, &builder->made));
    bool added = builder->made;
    add(builder, KYMO_PROBE_FTRACE, NULL);
    return added;
}

static struct kymo_error *create_events(struct builder *builder)
{
    KYMO_AUTO(kymo_event_names_deinit) struct kymo_event_names names = { 0 };
    KYMO_AUTO(kymo_event_set_deinit) struct kymo_event_set set = { 0 };
    struct kymo_error *err = kymo_event_names_load(&names);
    if (err)
        return err;
    /* Configs are shared between kernels, so an event that this one lacks is no error. */
    KYMO_ARRAY_FOREACH(event, &builder->plan->events)
        warn_of(builder->warnings, kymo_probe_names[KYMO_PROBE_FTRACE].source,
                kymo_event_set_add(&set, &names, *event, NULL));

    KYMO_AUTO_FREE struct kymo_event_request *requests = calloc(set.count + 1, sizeof(*requests));
    if (!requests)
        return kymo_error_no_memory();
    for (size_t i = 0; i < set.count; i++)
        requests[i].patterns = set.items[i].name;
    struct kymo_events_options options = { requests, set.count, false };
    /* A filter that allows switches need not allow their compact form. */
    options.has_sched = kymo_event_set_find(&set, "sched/sched_switch") &&
                        !builder->plan->config->trace_filter && !builder->plan->full_sched &&
                        add_sched(builder);
    return kymo_events_create(builder->probes->recorder, &options, &builder->made);
}

/* A source of its own, so that the events are recorded even if this cannot be. */
static struct kymo_error *create_graph(struct builder *builder, const Kymo__Tc__Ftrace *config)
{
    const struct kymo_graph_options graph = {
        config->function_filters,         config->function_graph_roots,
        config->n_function_filters,       config->n_function_graph_roots,
        config->function_graph_max_depth,
    };
    return kymo_events_create_graph(builder->probes->recorder, &graph, &builder->made);
}

/* How exact a pattern is. An exact name outranks a glob, and that a bare star. */
static int rank_of(const char *pattern)
{
    return strcmp(pattern, "*") ? 2 - (strchr(pattern, '*') != NULL) : 0;
}

static struct kymo_error *create_spans(struct builder *builder, const Kymo__Tc__TrackEvent *config)
{
    /* In libkymo's list the last match decides. */
    KYMO_AUTO_BUFFER struct kymo_buffer list = { 0 };
    kymo_buffer_printf(&list, "*");
    for (int rank = 0; config && rank <= 2; rank++) {
        for (size_t i = 0; i < config->n_disabled_categories; i++)
            if (rank_of(config->disabled_categories[i]) == rank)
                kymo_buffer_printf(&list, ",-%s", config->disabled_categories[i]);
        for (size_t i = 0; i < config->n_enabled_categories; i++)
            if (rank_of(config->enabled_categories[i]) == rank)
                kymo_buffer_printf(&list, ",%s", config->enabled_categories[i]);
    }
    if (list.size >= KYMO_CATEGORIES_SIZE)
        return kymo_error_format(KYMO_ERROR_LIMIT,
                                 "libkymo programs are left out, as they take %d bytes of "
                                 "categories at most; shorten the list with *",
                                 KYMO_CATEGORIES_SIZE - 1);
    const struct kymo_spans_options options = { .categories = kymo_buffer_text(&list) };
    return kymo_spans_create(builder->probes->recorder, &options, &builder->made);
}

static struct kymo_error *name_event(const Kymo__Tc__Timebase *timebase, struct kymo_buffer *name)
{
    const char *counter = kymo_counter_name((uint64_t)timebase->counter);
    if (timebase->tracepoint && timebase->tracepoint->name) {
        kymo_buffer_printf(name, "%s", timebase->tracepoint->name);
        char *slash = strchr(kymo_buffer_text(name), '/');
        if (slash)
            *slash = ':';
        return NULL;
    }
    if (timebase->raw_event || !counter)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "kymo cannot sample on a raw_event or SW_DUMMY; name a counter");
    kymo_buffer_printf(name, "%s", counter);
    return NULL;
}

static struct kymo_error *create_stacks(struct builder *builder, const Kymo__Tc__Perf *config)
{
    const Kymo__Tc__Timebase *timebase = config ? config->timebase : NULL;
    struct kymo_stacks_options options = { .frequency = config ? config->sampling_frequency : 0 };
    options.wants = config ? kymo_scope_includes : NULL;
    options.context = config;
    struct kymo_buffer *event = &builder->probes->sample_event;
    if (timebase) {
        struct kymo_error *err = name_event(timebase, event);
        if (err)
            return err;
        options.event = kymo_buffer_text(event);
        options.period = timebase->period;
        options.frequency = timebase->frequency ?: options.frequency;
    }
    options.frequency = options.period ? 0 : options.frequency ?: DEFAULT_FREQUENCY;
    return kymo_stacks_check_frequency(options.frequency)
               ?: kymo_stacks_create(builder->probes->recorder, &options, &builder->made);
}

static void add_slow_sources(struct builder *builder)
{
    if (builder->plan->events.count)
        add(builder, KYMO_PROBE_FTRACE, create_events(builder));
    if (builder->plan->graph)
        add(builder, KYMO_PROBE_FTRACE, create_graph(builder, builder->plan->graph));
}

static void add_sources(struct builder *builder)
{
    const Kymo__Tc__Source *const *wanted = builder->plan->sources, *source;
    struct kymo_recorder *recorder = builder->probes->recorder;
    add_procs(builder);
    if ((source = wanted[KYMO_PROBE_TRACK_EVENT]))
        add(builder, KYMO_PROBE_TRACK_EVENT, create_spans(builder, source->track_event_config));
    struct kymo_probe_sources *slow = &builder->probes->slow;
    for (unsigned i = 0; i < slow->count; i++)
        builder->list->items[builder->list->count++] = slow->items[i];
    slow->count = 0;
    if ((source = wanted[KYMO_PROBE_PERF]))
        add(builder, KYMO_PROBE_PERF, create_stacks(builder, source->perf_event_config));
    if ((source = wanted[KYMO_PROBE_SYS_STATS]) && source->sys_stats_config)
        add(builder, KYMO_PROBE_SYS_STATS,
            kymo_machine_polls_create(recorder, source->sys_stats_config, builder->warnings,
                                      &builder->made));

    source = wanted[KYMO_PROBE_PROCESS_STATS];
    const Kymo__Tc__ProcessStats *stats = source ? source->process_stats_config : NULL;
    if (stats && stats->proc_stats_poll_ms)
        add(builder, KYMO_PROBE_PROCESS_STATS,
            kymo_process_polls_create(recorder, stats->proc_stats_poll_ms, &builder->made));
}

struct kymo_error *kymo_probes_create(const struct kymo_probe_plan *plan,
                                      const struct kymo_recorder_options *options,
                                      struct kymo_intern *warnings, struct kymo_probes **out)
{
    bool needed = false;
    for (size_t i = 0; i < KYMO_PROBES; i++)
        needed |= plan->sources[i] && i != KYMO_PROBE_SYSTEM_INFO;
    if (!needed)
        return NULL;
    struct kymo_probes *probes = calloc(1, sizeof(*probes));
    if (!probes)
        return kymo_error_no_memory();
    probes->references = 1;
    struct kymo_error *err = kymo_recorder_create(options, &probes->recorder);
    err = err ?: kymo_linker_create(kymo_recorder_catalog(probes->recorder), &probes->linker);
    if (err) {
        kymo_probes_unref(probes);
        return err;
    }
    add_slow_sources(&(struct builder){ probes, plan, warnings, &probes->slow, NULL });
    *out = probes;
    return NULL;
}

void kymo_probes_prepare(struct kymo_probes *probes, const struct kymo_probe_plan *plan,
                         struct kymo_intern *warnings)
{
    add_sources(&(struct builder){ probes, plan, warnings, &probes->added, NULL });
    for (unsigned i = 0; i < probes->added.count; i++) {
        const struct kymo_probe_source *added = &probes->added.items[i];
        kymo_recorder_add(probes->recorder, added->source);
        probes->buffers[i] = kymo_config_buffer_of(plan->config, plan->sources[added->probe]);
    }
}

void kymo_probes_unref(struct kymo_probes *probes)
{
    if (!probes || --probes->references)
        return;
    while (probes->slow.count) {
        struct kymo_source *source = probes->slow.items[--probes->slow.count].source;
        source->type->destroy(source);
    }
    kymo_linker_destroy(probes->linker);
    kymo_recorder_destroy(probes->recorder);
    kymo_buffer_deinit(&probes->sample_event);
    free(probes);
}

struct kymo_error *kymo_probes_start(struct kymo_probes *probes, struct kymo_sink *sink,
                                     struct kymo_intern *warnings)
{
    for (unsigned i = 0; i < probes->added.count; i++) {
        const struct kymo_probe_source *added = &probes->added.items[i];
        warn_of(warnings, kymo_probe_names[added->probe].source,
                kymo_recorder_start_source(probes->recorder, added->source));
    }
    return kymo_recorder_start(probes->recorder, sink);
}
