#include "serve/tracing.h"

#include <event2/event.h>
#include <sys/random.h>

#include "recorder/clocks.h"
#include "serve/tracing_file.h"
#include "serve/triggers.h"

/* Perfetto's FlushFlags: the service asks, and why. */
enum {
    FLUSH_PERIODIC = 1 << 4 | 1,
    FLUSH_AT_STOP = 1 << 4 | 2,
};

void kymo_tracing_arm(struct kymo_tracing *tracing, enum kymo_tracing_timer timer, uint64_t ms)
{
    struct timeval after = kymo_timeval(ms * KYMO_MILLISECOND);
    event_add(tracing->timers[timer], &after);
}

void kymo_tracing_poke(struct kymo_tracing *tracing)
{
    kymo_tracing_arm(tracing, KYMO_TIMER_ADVANCE, 0);
}

static void be_patient(struct kymo_tracing *tracing, uint32_t ms)
{
    tracing->out_of_patience = false;
    kymo_tracing_arm(tracing, KYMO_TIMER_PATIENCE, ms ?: KYMO_TRACING_PATIENCE_MS);
}

static void fail(struct kymo_tracing *tracing, struct kymo_error *err)
{
    tracing->failure = kymo_error_first(tracing->failure, err);
    if (err)
        kymo_tracing_stop(tracing, false);
}

static bool awaits(const struct kymo_tracing *tracing, enum kymo_port_wait what)
{
    return tracing->producers && kymo_port_recording_awaits(tracing->producers, what);
}

bool kymo_tracing_awaits_trigger(const struct kymo_tracing *tracing)
{
    return tracing->triggers && !tracing->hits.count;
}

bool kymo_tracing_has_programs(const struct kymo_tracing *tracing)
{
    for (size_t i = 0; tracing->producers && i < tracing->config->n_data_sources; i++)
        if (kymo_port_recording_is_served(tracing->producers, i))
            return true;
    return tracing->probes_run && kymo_recorder_busy(tracing->probes->recorder);
}

static void collect(struct kymo_tracing *tracing, bool last)
{
    if (!tracing->producers)
        return;
    kymo_port_recording_collect(tracing->producers, last);
    for (unsigned i = 0; i < tracing->store.count; i++)
        tracing->packet_stats[i] = kymo_port_recording_stats(tracing->producers, i);
}

void kymo_tracing_collect(struct kymo_tracing *tracing)
{
    collect(tracing, false);
}

static void on_packets(void *context, unsigned buffer, struct kymo_block *block)
{
    struct kymo_tracing *tracing = context;
    if (tracing->probes)
        block = kymo_linker_link(tracing->probes->linker, block);
    block->source = KYMO_SOURCE_PRODUCERS;
    kymo_store_add(&tracing->store, buffer, block, tracing->watermark_ns);
}

static void on_answered(void *tracing, KYMO_UNUSED enum kymo_port_wait what)
{
    kymo_tracing_poke(tracing);
}

static void on_probe_block(struct kymo_sink *sink, struct kymo_block *block, uint64_t watermark_ns)
{
    struct kymo_tracing *tracing = KYMO_CONTAINER_OF(sink, struct kymo_tracing, sink);
    tracing->watermark_ns = watermark_ns;
    kymo_store_add(&tracing->store, tracing->probes->buffers[block->source], block, watermark_ns);
}

static uint64_t on_probes_flushed(struct kymo_sink *sink, KYMO_UNUSED enum kymo_flush flush,
                                  uint64_t time_ns)
{
    struct kymo_tracing *tracing = KYMO_CONTAINER_OF(sink, struct kymo_tracing, sink);
    tracing->probes_flushed_ns = time_ns;
    /* The watermark covers the producers' packets too, so they may not lag. */
    collect(tracing, false);
    kymo_tracing_poke(tracing);
    bool is_cloned = tracing->probes->references > 1;
    uint64_t needed_ns = is_cloned ? 0 : kymo_store_watermark(&tracing->store);
    return KYMO_MIN(needed_ns, tracing->stream ? tracing->named_ns : time_ns);
}

void kymo_tracing_prepare(struct kymo_tracing *tracing)
{
    if (tracing->prepared)
        return;
    tracing->prepared = true;
    tracing->start_ns = kymo_clock_now();
    if (tracing->probes)
        kymo_probes_prepare(tracing->probes, &tracing->plan, &tracing->warnings);
}

static void arm_period(struct kymo_tracing *tracing, enum kymo_tracing_timer timer, uint32_t ms)
{
    if (ms)
        kymo_tracing_arm(tracing, timer, KYMO_MAX(ms, KYMO_CONFIG_PERIOD_MS_MIN));
}

static uint32_t clear_period_ms(const Kymo__Tc__TraceConfig *config)
{
    return config->incremental_state_config ? config->incremental_state_config->clear_period_ms : 0;
}

void kymo_tracing_start(struct kymo_tracing *tracing)
{
    if (tracing->stage != KYMO_TRACING_CONFIGURED)
        return;
    kymo_tracing_prepare(tracing);
    struct kymo_error *err = NULL;
    if (tracing->probes) {
        tracing->sink = (struct kymo_sink){ on_probe_block, on_probes_flushed, NULL };
        err = kymo_probes_start(tracing->probes, &tracing->sink, &tracing->warnings);
        tracing->probes_run = true;
        for (unsigned i = 0; i < KYMO_SOURCE_PRODUCERS; i++)
            tracing->preamble.sources[i] = kymo_recorder_source_type(tracing->probes->recorder, i);
    }
    tracing->stage = KYMO_TRACING_STARTED;
    if (tracing->producers)
        kymo_port_recording_start(tracing->producers);

    const Kymo__Tc__TraceConfig *config = tracing->config;
    event_base_update_cache_time(tracing->options.loop);
    if (config->duration_ms)
        kymo_tracing_arm(tracing, KYMO_TIMER_END, config->duration_ms);
    if (config->write_into_file && tracing->options.destination)
        arm_period(tracing, KYMO_TIMER_WRITE, kymo_config_write_period_ms(config));
    arm_period(tracing, KYMO_TIMER_FLUSH, config->flush_period_ms);
    arm_period(tracing, KYMO_TIMER_COLLECT, clear_period_ms(config));
    kymo_tracing_poke(tracing);
    fail(tracing, err);
}

uint64_t kymo_tracing_flush(struct kymo_tracing *tracing, uint32_t timeout_ms, uint64_t flags)
{
    kymo_tracing_poke(tracing);
    if (tracing->stage != KYMO_TRACING_STARTED)
        return tracing->flushes_asked;
    /* Flushes that overlap end together, and a silent producer holds them up only once. */
    if (tracing->flushes_done == tracing->flushes_asked)
        be_patient(tracing, timeout_ms ?: tracing->config->flush_timeout_ms);
    tracing->flush_ns = kymo_clock_now();
    if (tracing->producers)
        kymo_port_recording_flush(tracing->producers, flags);
    if (tracing->probes_run)
        kymo_recorder_flush(tracing->probes->recorder, KYMO_FLUSH_TICK);
    return ++tracing->flushes_asked;
}

void kymo_tracing_stop(struct kymo_tracing *tracing, bool flush_first)
{
    if (tracing->stage > KYMO_TRACING_STARTED)
        return;
    if (flush_first)
        kymo_tracing_flush(tracing, 0, FLUSH_AT_STOP);
    tracing->stage = KYMO_TRACING_FLUSHING;
    for (size_t timer = KYMO_TIMER_END; timer < KYMO_TIMERS; timer++)
        event_del(tracing->timers[timer]);
    kymo_tracing_poke(tracing);
}

static void write_if_due(struct kymo_tracing *tracing)
{
    if (tracing->write_after_flush)
        fail(tracing, kymo_tracing_write(tracing, false));
    tracing->write_after_flush = false;
}

static void check_flush(struct kymo_tracing *tracing)
{
    bool is_late = awaits(tracing, KYMO_PORT_FLUSHED) ||
                   (tracing->probes_run && tracing->probes_flushed_ns < tracing->flush_ns);
    if (tracing->flushes_done == tracing->flushes_asked || (is_late && !tracing->out_of_patience))
        return;
    event_del(tracing->timers[KYMO_TIMER_PATIENCE]);
    tracing->flush_timed_out = is_late;
    tracing->flushes_failed += is_late ? tracing->flushes_asked - tracing->flushes_done : 0;
    tracing->flushes_done = tracing->flushes_asked;
    collect(tracing, false);
    write_if_due(tracing);
}

/* A producer that leaves a flush unanswered for a whole period must not make buffers overflow. */
static void request_write(struct kymo_tracing *tracing)
{
    if (tracing->write_after_flush)
        collect(tracing, false);
    write_if_due(tracing);
    tracing->write_after_flush = true;
    kymo_tracing_flush(tracing, 0, FLUSH_PERIODIC);
}

static void stop_sources(struct kymo_tracing *tracing)
{
    tracing->stage = KYMO_TRACING_STOPPING;
    if (tracing->producers)
        kymo_port_recording_stop(tracing->producers);
    if (tracing->probes_run) {
        kymo_recorder_stop(tracing->probes->recorder);
        const struct kymo_intern *notes = kymo_recorder_notes(tracing->probes->recorder);
        for (uint32_t id = 1; id <= notes->starts.count; id++)
            kymo_warn(&tracing->warnings, "%s", kymo_intern_get(notes, id, NULL));
    }
    tracing->probes_run = false;
    be_patient(tracing, tracing->config->data_source_stop_timeout_ms);
}

static void finish(struct kymo_tracing *tracing)
{
    tracing->stage = KYMO_TRACING_WRITING;
    tracing->end_ns = kymo_clock_now();
    event_del(tracing->timers[KYMO_TIMER_PATIENCE]);
    collect(tracing, true);
    kymo_port_recording_destroy(KYMO_TAKE_PTR(tracing->producers));
    if (tracing->options.destination && !kymo_tracing_awaits_trigger(tracing))
        fail(tracing, kymo_tracing_write(tracing, true));
}

static void advance(struct kymo_tracing *tracing)
{
    if (!tracing->all_started_ns && tracing->stage == KYMO_TRACING_STARTED &&
        !awaits(tracing, KYMO_PORT_STARTED))
        tracing->all_started_ns = kymo_clock_now();
    check_flush(tracing);
    if (tracing->stage == KYMO_TRACING_FLUSHING && tracing->flushes_done == tracing->flushes_asked)
        stop_sources(tracing);
    if (tracing->stage == KYMO_TRACING_STOPPING &&
        (tracing->out_of_patience || !awaits(tracing, KYMO_PORT_STOPPED)))
        finish(tracing);
    if (tracing->stage == KYMO_TRACING_WRITING && !tracing->stream)
        tracing->stage = KYMO_TRACING_ENDED;

    const struct kymo_tracing_options *options = &tracing->options;
    while (tracing->warnings_told < tracing->warnings.starts.count)
        options->warn(options->context,
                      kymo_intern_get(&tracing->warnings, ++tracing->warnings_told, NULL));
    options->changed(options->context);
}

static void on_timer(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct kymo_tracing *tracing = context;
    struct event *fired = event_base_get_running_event(tracing->options.loop);
    if (fired == tracing->timers[KYMO_TIMER_PATIENCE]) {
        tracing->out_of_patience = true;
    } else if (fired == tracing->timers[KYMO_TIMER_END]) {
        kymo_tracing_stop(tracing, true);
    } else if (fired == tracing->timers[KYMO_TIMER_FLUSH]) {
        kymo_tracing_flush(tracing, 0, FLUSH_PERIODIC);
    } else if (fired == tracing->timers[KYMO_TIMER_WRITE] &&
               !kymo_tracing_awaits_trigger(tracing)) {
        request_write(tracing);
    } else if (fired == tracing->timers[KYMO_TIMER_COLLECT]) {
        collect(tracing, false);
    }
    advance(tracing);
}

static struct kymo_error *set_up(struct kymo_tracing *tracing)
{
    static const struct kymo_source_type producers = { .name = "perfetto", .only_if_fed = true };
    const struct kymo_tracing_options *options = &tracing->options;
    Kymo__Tc__TraceConfig *config = tracing->config;
    tracing->start_ns = kymo_clock_now();
    tracing->preamble = (struct kymo_preamble){ options->target, .labels = options->labels,
                                                .label_count = options->label_count };
    tracing->preamble.sources[KYMO_SOURCE_PRODUCERS] = &producers;
    if (!config->trace_uuid_msb && !config->trace_uuid_lsb) {
        int64_t uuid[2];
        if (getentropy(uuid, sizeof(uuid)))
            return kymo_error_from_errno(errno, "cannot make the trace's uuid");
        config->has_trace_uuid_msb = config->has_trace_uuid_lsb = true;
        config->trace_uuid_msb = uuid[0];
        config->trace_uuid_lsb = uuid[1];
    }
    for (size_t i = 0; i < KYMO_TIMERS; i++)
        if (!(tracing->timers[i] = event_new(
                  options->loop, -1, i >= KYMO_TIMER_FLUSH ? EV_PERSIST : 0, on_timer, tracing)))
            return kymo_error_no_memory();
    tracing->packet_stats = calloc(config->n_buffers, sizeof(*tracing->packet_stats));
    if (!tracing->packet_stats)
        return kymo_error_no_memory();
    return kymo_config_filter(config, &tracing->filter) ?: kymo_store_init(&tracing->store, config);
}

/* Takes the config. NULL when out of memory. */
static struct kymo_tracing *allocate(const struct kymo_tracing_options *options,
                                     Kymo__Tc__TraceConfig *config)
{
    struct kymo_tracing *tracing = malloc(sizeof(*tracing));
    if (tracing)
        *tracing = (struct kymo_tracing){ .config = config, .options = *options };
    else
        kymo_config_destroy(config);
    return tracing;
}

struct kymo_error *kymo_tracing_create(const struct kymo_tracing_options *options,
                                       Kymo__Tc__TraceConfig *config, struct kymo_tracing **out)
{
    struct kymo_tracing *tracing = *out = allocate(options, config);
    if (!tracing)
        return kymo_error_no_memory();
    struct kymo_error *err = set_up(tracing);
    err = err ?: kymo_clock_watch_create(options->loop, &tracing->clock_watch);
    if (!err) {
        kymo_config_find_gaps(&config->base, &tracing->warnings);
        struct kymo_port_recording_options callbacks = {
            .clear_period_ns = clear_period_ms(config) * KYMO_MILLISECOND,
            .context = tracing,
            .publish = on_packets,
            .answered = on_answered,
        };
        err = kymo_tracing_request_sources(tracing, &callbacks);
    }
    const struct kymo_recorder_options recorder = { options->loop, options->target, NULL };
    err =
        err ?: kymo_probes_create(&tracing->plan, &recorder, &tracing->warnings, &tracing->probes);
    event_base_update_cache_time(options->loop);
    err = err ?: kymo_triggers_create(tracing, &tracing->triggers);
    if (err)
        kymo_tracing_destroy(KYMO_TAKE_PTR(*out));
    else
        kymo_tracing_poke(tracing);
    return err;
}

static void copy_contents(struct kymo_tracing *clone, const struct kymo_tracing *from)
{
    clone->stage = KYMO_TRACING_ENDED;
    clone->prepared = true;
    clone->start_ns = from->start_ns;
    clone->all_started_ns = from->all_started_ns;
    clone->end_ns = kymo_clock_now();
    clone->preamble = from->preamble;
    clone->lists_cpus = from->lists_cpus;
    clone->probes = from->probes;
    if (clone->probes)
        clone->probes->references++;
    kymo_store_copy(&clone->store, &from->store);
    memcpy(clone->packet_stats, from->packet_stats,
           from->store.count * sizeof(*from->packet_stats));
    while (clone->warnings_told < from->warnings.starts.count)
        kymo_warn(&clone->warnings, "%s",
                  kymo_intern_get(&from->warnings, ++clone->warnings_told, NULL));
    KYMO_ARRAY_FOREACH(hit, &from->hits)
        kymo_tracing_add_hit(clone, hit->trigger->name ?: "", hit->producer, hit->user,
                             hit->time_ns);
}

struct kymo_error *kymo_tracing_clone(const struct kymo_tracing *from,
                                      const struct kymo_tracing_options *options,
                                      struct kymo_tracing **out)
{
    Kymo__Tc__TraceConfig changed = *from->config, *config;
    changed.has_trace_uuid_msb = changed.has_trace_uuid_lsb = changed.has_write_into_file = false;
    KYMO_AUTO_BUFFER struct kymo_buffer bytes = { 0 };
    kymo_message_append(&bytes, 0, &changed.base);
    struct kymo_error *err = kymo_config_unpack(bytes.data, bytes.size, &config);
    if (err)
        return err;
    if (!(*out = allocate(options, config)))
        return kymo_error_no_memory();
    if ((err = set_up(*out)))
        kymo_tracing_destroy(KYMO_TAKE_PTR(*out));
    else
        copy_contents(*out, from);
    return err;
}

void kymo_tracing_destroy(struct kymo_tracing *tracing)
{
    if (!tracing)
        return;
    kymo_port_recording_destroy(KYMO_TAKE_PTR(tracing->producers));
    if (tracing->probes_run)
        kymo_recorder_stop(tracing->probes->recorder);
    kymo_tracing_close(tracing);
    kymo_bell_deinit(&tracing->stream_ended);
    kymo_triggers_destroy(tracing->triggers);
    kymo_clock_watch_destroy(tracing->clock_watch);
    kymo_filter_destroy(tracing->filter);
    kymo_store_deinit(&tracing->store);
    kymo_probes_unref(tracing->probes);
    for (size_t i = 0; i < KYMO_TIMERS; i++)
        if (tracing->timers[i])
            event_free(tracing->timers[i]);
    kymo_intern_deinit(&tracing->warnings);
    kymo_error_destroy(tracing->failure);
    kymo_config_destroy(tracing->config);
    free(tracing->plan.events.items);
    free(tracing->hits.items);
    free(tracing->packet_stats);
    free(tracing);
}
