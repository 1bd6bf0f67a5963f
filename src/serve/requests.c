/* Divides a config's data sources between the producers and the probes. */
#include "serve/tracing.h"
#include "sources/perfetto/wish.h"

static struct kymo_port_request request_for(const Kymo__Tc__DataSource *entry)
{
    return (struct kymo_port_request){
        .name = entry->config->name,
        .producer_names = entry->producer_name_filter,
        .producer_name_count = entry->n_producer_name_filter,
        .producer_patterns = entry->producer_name_regex_filter,
        .producer_pattern_count = entry->n_producer_name_regex_filter,
    };
}

/* Appends a source's config as producers expect it from a service. */
static void append_config(const struct kymo_tracing *tracing, Kymo__Tc__Source source,
                          struct kymo_buffer *out)
{
    const Kymo__Tc__TraceConfig *config = tracing->config;
    source.has_trace_duration_ms = source.has_tracing_session_id = source.has_stop_timeout_ms =
        source.has_enable_extra_guardrails = source.has_session_initiator = true;
    source.trace_duration_ms = config->duration_ms;
    source.tracing_session_id = tracing->options.id;
    source.stop_timeout_ms = config->data_source_stop_timeout_ms ?: KYMO_TRACING_PATIENCE_MS;
    source.enable_extra_guardrails = false;
    source.session_initiator = KYMO__TC__SOURCE__INITIATOR__SESSION_INITIATOR_UNSPECIFIED;
    kymo_message_append(out, 0, &source.base);
}

static struct kymo_error *ask_producers(struct kymo_tracing *tracing,
                                        struct kymo_port_recording_options options)
{
    const Kymo__Tc__TraceConfig *config = tracing->config;
    struct kymo_port_request requests[KYMO_CONFIG_SOURCES_MAX];
    KYMO_AUTO_BUFFER struct kymo_buffer bytes = { 0 };
    for (size_t i = 0; i < config->n_data_sources; i++) {
        const Kymo__Tc__DataSource *entry = config->data_sources[i];
        size_t start = bytes.size;
        append_config(tracing, *entry->config, &bytes);
        requests[i] = request_for(entry);
        requests[i].buffer = (unsigned)kymo_config_buffer_of(config, entry->config);
        requests[i].config_size = bytes.size - start;
    }
    KYMO_AUTO_FREE struct kymo_port_memory *memories =
        calloc(config->n_producers + 1, sizeof(*memories));
    if (!memories || bytes.failed)
        return kymo_error_no_memory();
    for (size_t i = 0, at = 0; i < config->n_data_sources; at += requests[i++].config_size)
        requests[i].config = bytes.data + at;
    for (size_t i = 0; i < config->n_producers; i++) {
        const Kymo__Tc__Producer *producer = config->producers[i];
        memories[i] = (struct kymo_port_memory){ producer->producer_name ?: "",
                                                 producer->shm_size_kb * KYMO_KIB,
                                                 producer->page_size_kb * KYMO_KIB };
    }
    size_t ring_bytes[KYMO_PORT_BUFFERS_MAX];
    for (size_t i = 0; i < config->n_buffers; i++)
        ring_bytes[i] =
            tracing->store.buffers[i].discards ? 0 : tracing->store.buffers[i].history.limit;

    options.requests = requests;
    options.request_count = config->n_data_sources;
    options.memories = memories;
    options.memory_count = config->n_producers;
    options.ring_bytes = ring_bytes;
    options.buffer_count = config->n_buffers;
    return kymo_port_recording_create(tracing->options.port, &options, &tracing->producers);
}

/* `*out` is KYMO_PROBES if none has the name and passes the filters. */
static struct kymo_error *find_probe(const Kymo__Tc__DataSource *entry, enum kymo_probe *out)
{
    KYMO_AUTO(kymo_wish_deinit) struct kymo_wish wish = { 0 };
    struct kymo_port_request request = request_for(entry);
    struct kymo_error *err = kymo_wish_init(&wish, &request, 1);
    for (*out = 0; !err && *out < KYMO_PROBES; ++*out)
        if (kymo_wish_matches(&wish, kymo_probe_names[*out].producer,
                              kymo_probe_names[*out].source))
            break;
    return err;
}

static struct kymo_error *plan_probe(struct kymo_tracing *tracing, enum kymo_probe probe,
                                     const Kymo__Tc__Source *source)
{
    struct kymo_probe_plan *plan = &tracing->plan;
    if (probe != KYMO_PROBE_TRACK_EVENT)
        kymo_config_find_gaps(&source->base, &tracing->warnings);
    tracing->lists_cpus |= probe == KYMO_PROBE_SYSTEM_INFO;
    if (!plan->sources[probe])
        plan->sources[probe] = source;
    else
        kymo_warn(&tracing->warnings, "kymo's own %s runs once, %s", source->name,
                  probe == KYMO_PROBE_FTRACE ? "so all its events go to the first one's buffer"
                                             : "as its first entry says");

    struct kymo_history *history =
        &tracing->store.buffers[kymo_config_buffer_of(plan->config, source)].history;
    if (probe == KYMO_PROBE_FTRACE || probe == KYMO_PROBE_PERF)
        history->limit = KYMO_MAX(history->limit, KYMO_TRACING_PROBE_BUFFER_MIN);

    const Kymo__Tc__Ftrace *ftrace = probe == KYMO_PROBE_FTRACE ? source->ftrace_config : NULL;
    if (ftrace && ftrace->enable_function_graph && !plan->graph)
        plan->graph = ftrace;
    const Kymo__Tc__CompactSched *compact = ftrace ? ftrace->compact_sched : NULL;
    plan->full_sched |= compact && compact->has_enabled && !compact->enabled;
    for (size_t i = 0; ftrace && i < ftrace->n_ftrace_events; i++)
        if (!KYMO_ARRAY_PUSH(&plan->events, ftrace->ftrace_events[i]))
            return kymo_error_no_memory();
    return NULL;
}

/* Whether the producers that serve a request take a probe's place. */
static bool gives_way(struct kymo_tracing *tracing, enum kymo_probe probe, size_t request)
{
    if (probe == KYMO_PROBE_TRACK_EVENT) /* libkymo programs are no SDK program's twin */
        return false;
    if (kymo_port_recording_is_served_in_trust(tracing->producers, request))
        return true;
    /* Anyone may connect, and could otherwise silence a source by offering its name. */
    kymo_warn(&tracing->warnings,
              "a producer of another user offers %s, which is recorded beside kymo's own; to "
              "replace that, run the producer as root or as kymo's user",
              kymo_probe_names[probe].source);
    return false;
}

struct kymo_error *kymo_tracing_request_sources(struct kymo_tracing *tracing,
                                                struct kymo_port_recording_options *options)
{
    const Kymo__Tc__TraceConfig *config = tracing->plan.config = tracing->config;
    struct kymo_error *err = tracing->options.port ? ask_producers(tracing, *options) : NULL;
    for (size_t i = 0; !err && i < config->n_data_sources; i++) {
        const Kymo__Tc__DataSource *entry = config->data_sources[i];
        bool is_served = tracing->producers && kymo_port_recording_is_served(tracing->producers, i);
        enum kymo_probe probe;
        if ((err = find_probe(entry, &probe)))
            break;
        if (probe < KYMO_PROBES && !(is_served && gives_way(tracing, probe, i)))
            err = plan_probe(tracing, probe, entry->config);
        else if (!is_served)
            kymo_warn(&tracing->warnings,
                      "kymo has no data source %s%s; it stays empty unless a producer offers it",
                      entry->config->name,
                      entry->n_producer_name_filter + entry->n_producer_name_regex_filter
                          ? " under the producer names given"
                          : "");
    }
    return err;
}

static Kymo__Tc__DataSource *take_entry(Kymo__Tc__TraceConfig *config, const char *name,
                                        bool *taken)
{
    for (size_t i = 0; i < config->n_data_sources; i++) {
        const Kymo__Tc__Source *source = config->data_sources[i]->config;
        if (!taken[i] && source && source->name && !strcmp(source->name, name)) {
            taken[i] = true;
            return config->data_sources[i];
        }
    }
    return NULL;
}

static struct kymo_error *change_entry(struct kymo_tracing *tracing, size_t index,
                                       Kymo__Tc__DataSource *wanted)
{
    struct kymo_port_request request = request_for(wanted);
    enum kymo_probe probe;
    struct kymo_error *err = find_probe(wanted, &probe);
    if (err || (err = kymo_port_recording_refilter(tracing->producers, index, &request)))
        return err;
    if (probe < KYMO_PROBES && !tracing->plan.sources[probe] &&
        !kymo_port_recording_is_served(tracing->producers, index))
        kymo_warn(&tracing->warnings, "kymo's own %s cannot join a session that has begun",
                  request.name);

    /* The sections stay where they are, since the probes have borrowed them. */
    Kymo__Tc__DataSource *entry = tracing->config->data_sources[index], old = *entry;
    *entry = *wanted;
    *wanted = old;
    wanted->config = entry->config;
    entry->config = old.config;
    return NULL;
}

struct kymo_error *kymo_tracing_change(struct kymo_tracing *tracing, Kymo__Tc__TraceConfig *config)
{
    if (tracing->stage > KYMO_TRACING_STARTED || !tracing->producers)
        return kymo_error_format(KYMO_ERROR_INVALID, "the session has stopped");
    if (config->n_data_sources != tracing->config->n_data_sources)
        return kymo_error_format(KYMO_ERROR_INVALID, "it must have the same data sources");
    Kymo__Tc__DataSource *wanted[KYMO_CONFIG_SOURCES_MAX];
    bool taken[KYMO_CONFIG_SOURCES_MAX] = { 0 };
    for (size_t i = 0; i < config->n_data_sources; i++) {
        const char *name = tracing->config->data_sources[i]->config->name;
        if (!(wanted[i] = take_entry(config, name, taken)))
            return kymo_error_format(KYMO_ERROR_INVALID, "it lacks the data source %s", name);
    }
    struct kymo_error *err = kymo_config_check_patterns(config);
    for (size_t i = 0; !err && i < config->n_data_sources; i++)
        err = change_entry(tracing, i, wanted[i]);
    return err;
}
