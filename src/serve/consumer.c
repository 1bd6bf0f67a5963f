/* The consumer port: who may connect, and the methods that run a session. */
#include <limits.h>
#include <sys/socket.h>

#include "serve/notes.h"
#include "serve/registry.h"

enum {
    EVENT_ALL_STARTED = 2,
    EVENT_SNAPSHOT = 4,
    PB_STATS_REPLY = 1,
};

/* Room for several replies of a read-out, which spares a wake-up for each. */
#define SOCKET_BUFFER_BYTES (2 << 20)

static struct kymo_consumer *consumer_of(struct kymo_ipc_call call)
{
    return call.peer->state;
}

/* The caller's session. If it has none, the call has failed. */
static struct kymo_tracing *tracing_of(struct kymo_ipc_call call)
{
    const struct kymo_served *served = consumer_of(call)->served;
    if (!served)
        kymo_ipc_fail(call);
    return served ? served->tracing : NULL;
}

static void reply_ended(struct kymo_ipc_call call, const struct kymo_error *err)
{
    Kymo__Cp__Ended reply = KYMO__CP__ENDED__INIT;
    reply.disabled = true;
    reply.error = kymo_ipc_text(err ? err->message : "");
    kymo_ipc_reply(call, &reply);
}

static void send_events(struct kymo_consumer *consumer, Kymo__Cp__Events *events)
{
    Kymo__Cp__Observed reply = KYMO__CP__OBSERVED__INIT;
    reply.events = events;
    kymo_ipc_reply_more(consumer->events, &reply, -1);
}

void kymo_consumer_snapshot_due(struct kymo_consumer *consumer, const struct kymo_hit *hit)
{
    Kymo__Cp__Events__Snapshot snapshot = KYMO__CP__EVENTS__SNAPSHOT__INIT;
    snapshot.session = consumer->served->id;
    snapshot.trigger = hit->trigger->name;
    snapshot.producer = kymo_ipc_text(hit->producer);
    snapshot.user = hit->user;
    snapshot.time_ns = hit->time_ns;
    snapshot.delay_ms = hit->trigger->stop_delay_ms;
    Kymo__Cp__Events events = KYMO__CP__EVENTS__INIT;
    events.snapshot = &snapshot;
    if (consumer->observed & EVENT_SNAPSHOT)
        send_events(consumer, &events);
}

static void answer_flushes(struct kymo_consumer *consumer, const struct kymo_tracing *tracing)
{
    size_t waiting = 0;
    KYMO_ARRAY_FOREACH(flush, &consumer->flushes) {
        if (flush->ticket > tracing->flushes_done)
            consumer->flushes.items[waiting++] = *flush;
        else if (tracing->flush_timed_out)
            kymo_ipc_fail(flush->call);
        else
            kymo_ipc_reply(flush->call, NULL);
    }
    consumer->flushes.count = waiting;
}

void kymo_consumer_update(struct kymo_consumer *consumer)
{
    kymo_consumer_update_clone(consumer);
    if (!consumer->served)
        return;
    struct kymo_tracing *tracing = consumer->served->tracing;
    if (tracing->all_started_ns && !consumer->told_started &&
        consumer->observed & EVENT_ALL_STARTED) {
        Kymo__Cp__Events events = KYMO__CP__EVENTS__INIT;
        events.all_started = consumer->told_started = true;
        send_events(consumer, &events);
    }
    answer_flushes(consumer, tracing);
    if (tracing->stage == KYMO_TRACING_ENDED && consumer->end.peer) {
        reply_ended(consumer->end, tracing->failure);
        consumer->end.peer = NULL;
    }
    kymo_readout_continue(&consumer->served->readout, tracing);
}

static struct kymo_error *begin_session(struct kymo_consumer *consumer, ProtobufCBinaryData bytes)
{
    if (consumer->served || consumer->clone.peer)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "this connection has a session already; free its buffers first");
    Kymo__Tc__TraceConfig *config;
    struct kymo_error *err = kymo_config_unpack(bytes.data, bytes.len, &config);
    err = err ?: kymo_served_create(consumer, config, kymo_ipc_take_fd(consumer->peer));
    if (err)
        return err;
    consumer->service->started++;
    if (!config->deferred_start &&
        kymo_config_trigger_mode(config) != KYMO__TC__TRIGGERS__MODE__START_TRACING)
        kymo_tracing_start(consumer->served->tracing);
    return NULL;
}

static void on_enable(struct kymo_ipc_call call, const void *message)
{
    const Kymo__Cp__Enable *request = message;
    struct kymo_consumer *consumer = consumer_of(call);
    struct kymo_error *err =
        request->only_await_end ? NULL : begin_session(consumer, request->config);
    if (err || !consumer->served) {
        reply_ended(call, err);
    } else {
        consumer->end = call;
        kymo_tracing_poke(consumer->served->tracing);
    }
    kymo_error_destroy(err);
}

static void on_start(struct kymo_ipc_call call, KYMO_UNUSED const void *request)
{
    struct kymo_tracing *tracing = tracing_of(call);
    if (tracing) {
        kymo_tracing_start(tracing);
        kymo_ipc_reply(call, NULL);
    }
}

static void on_change(struct kymo_ipc_call call, const void *message)
{
    const Kymo__Cp__Change *request = message;
    struct kymo_tracing *tracing = tracing_of(call);
    if (!tracing)
        return;
    Kymo__Tc__TraceConfig *config;
    struct kymo_error *err = kymo_config_unpack(request->config.data, request->config.len, &config);
    err = err ?: kymo_tracing_change(tracing, config);
    if (err) {
        kymo_warn(&tracing->warnings, "cannot change the config: %s", err->message);
        kymo_ipc_fail(call);
    } else {
        kymo_ipc_reply(call, NULL);
    }
    kymo_tracing_poke(tracing);
    kymo_config_destroy(config);
    kymo_error_destroy(err);
}

static void on_disable(struct kymo_ipc_call call, KYMO_UNUSED const void *request)
{
    if (consumer_of(call)->served)
        kymo_tracing_stop(consumer_of(call)->served->tracing, false);
    kymo_ipc_reply(call, NULL);
}

static void on_flush(struct kymo_ipc_call call, const void *message)
{
    const Kymo__Cp__Flush *request = message;
    struct kymo_consumer *consumer = consumer_of(call);
    struct kymo_tracing *tracing = tracing_of(call);
    if (!tracing)
        return;
    if (consumer->flushes.count == KYMO_CONSUMER_FLUSHES_MAX ||
        !KYMO_ARRAY_PUSH(
            &consumer->flushes,
            (struct kymo_pending_flush){
                call, kymo_tracing_flush(tracing, request->timeout_ms, request->flags) }))
        kymo_ipc_fail(call);
}

static void on_read(struct kymo_ipc_call call, KYMO_UNUSED const void *request)
{
    struct kymo_served *served = consumer_of(call)->served;
    if (served)
        kymo_readout_begin(&served->readout, served->tracing, call);
    else
        kymo_ipc_reply(call, NULL);
}

static void on_free(struct kymo_ipc_call call, KYMO_UNUSED const void *request)
{
    struct kymo_consumer *consumer = consumer_of(call);
    if (consumer->end.peer)
        reply_ended(consumer->end, NULL);
    kymo_served_release(consumer, NULL);
    kymo_ipc_reply(call, NULL);
}

static struct kymo_served *find_detached(const struct kymo_consumer *consumer, const char *key)
{
    KYMO_ARRAY_FOREACH(served, &consumer->service->sessions)
        if ((*served)->key && (*served)->user == consumer->peer->user &&
            !strcmp((*served)->key, key))
            return *served;
    return NULL;
}

static void on_detach(struct kymo_ipc_call call, const void *message)
{
    const Kymo__Cp__Key *request = message;
    struct kymo_consumer *consumer = consumer_of(call);
    char *key =
        consumer->served && !find_detached(consumer, request->key) ? strdup(request->key) : NULL;
    if (key) {
        kymo_served_release(consumer, key);
        kymo_ipc_reply(call, NULL);
    } else {
        kymo_ipc_fail(call);
    }
}

static void on_attach(struct kymo_ipc_call call, const void *message)
{
    const Kymo__Cp__Key *request = message;
    struct kymo_consumer *consumer = consumer_of(call);
    struct kymo_served *served = find_detached(consumer, request->key);
    KYMO_AUTO_BUFFER struct kymo_buffer config = { 0 };
    if (served)
        kymo_message_append(&config, 0, &served->tracing->config->base);
    if (!served || consumer->served || consumer->clone.peer || config.failed) {
        kymo_ipc_fail(call);
        return;
    }
    free(KYMO_TAKE_PTR(served->key));
    served->consumer = consumer;
    consumer->served = served;
    Kymo__Cp__Attached reply = KYMO__CP__ATTACHED__INIT;
    reply.config = kymo_ipc_bytes(config.data, config.size);
    kymo_ipc_reply(call, &reply);
}

static void on_stats(struct kymo_ipc_call call, KYMO_UNUSED const void *request)
{
    struct kymo_tracing *tracing = tracing_of(call);
    if (!tracing)
        return;
    KYMO_AUTO_BUFFER struct kymo_buffer reply = { 0 };
    kymo_tracing_collect(tracing);
    kymo_tracing_stats(tracing, PB_STATS_REPLY, &reply);
    if (reply.failed)
        kymo_ipc_fail(call);
    else
        kymo_ipc_reply_bytes(call, reply.data, reply.size, false);
}

static void on_observe(struct kymo_ipc_call call, const void *message)
{
    const Kymo__Cp__Observe *request = message;
    struct kymo_consumer *consumer = consumer_of(call);
    kymo_ipc_reply(consumer->events, NULL);
    consumer->events = call;
    consumer->observed = 0;
    for (size_t i = 0; i < request->n_types; i++)
        consumer->observed |= request->types[i];
    if (consumer->served)
        kymo_tracing_poke(consumer->served->tracing);
}

static void on_capabilities(struct kymo_ipc_call call, KYMO_UNUSED const void *request)
{
    uint32_t types[] = { EVENT_ALL_STARTED, EVENT_SNAPSHOT };
    Kymo__Cp__Capabilities capabilities = KYMO__CP__CAPABILITIES__INIT;
    capabilities.can_be_asked = capabilities.has_output_path = capabilities.has_clone = true;
    capabilities.event_types = types;
    capabilities.n_event_types = KYMO_COUNT(types);
    Kymo__Cp__Capable reply = KYMO__CP__CAPABLE__INIT;
    reply.capabilities = &capabilities;
    kymo_ipc_reply(call, &reply);
}

static bool is_in_group(const struct kymo_ipc_peer *peer, gid_t group)
{
    socklen_t size = NGROUPS_MAX * sizeof(gid_t);
    KYMO_AUTO_FREE gid_t *groups = malloc(size);
    if (!groups || getsockopt(peer->socket, SOL_SOCKET, SO_PEERGROUPS, groups, &size) < 0)
        size = 0;
    for (size_t i = 0; i < size / sizeof(gid_t); i++)
        if (groups[i] == group)
            return true;
    return peer->group == group;
}

/* The socket's mode says the same, but an abstract socket has none. */
static bool on_connected(void *context, struct kymo_ipc_peer *peer)
{
    struct kymo_service *service = context;
    if (peer->user && peer->user != geteuid() &&
        !(service->options.has_group && is_in_group(peer, service->options.group))) {
        service->options.log("turned away a consumer of user %u; see --group", peer->user);
        return false;
    }
    struct kymo_consumer *consumer =
        KYMO_ARRAY_RESERVE(&service->consumers, 1) ? malloc(sizeof(*consumer)) : NULL;
    if (!consumer)
        return false;
    *consumer = (struct kymo_consumer){ .service = service, .peer = peer };
    peer->state = service->consumers.items[service->consumers.count++] = consumer;
    setsockopt(peer->socket, SOL_SOCKET, SO_SNDBUF, &(int){ SOCKET_BUFFER_BYTES }, sizeof(int));
    return true;
}

static void on_disconnected(struct kymo_ipc_peer *peer)
{
    struct kymo_consumer *consumer = peer->state;
    struct kymo_service *service = consumer->service;
    consumer->flushes.count = 0;
    kymo_served_release(consumer, NULL);
    KYMO_ARRAY_FOREACH(other, &service->consumers)
        if (*other == consumer)
            *other = service->consumers.items[--service->consumers.count];
    kymo__cp__clone__free_unpacked(consumer->clone_request, NULL);
    free(consumer->flushes.items);
    free(consumer);
}

static void on_drained(struct kymo_ipc_peer *peer)
{
    const struct kymo_consumer *consumer = peer->state;
    if (consumer->served)
        kymo_tracing_poke(consumer->served->tracing);
}

static const struct kymo_ipc_method methods[] = {
    { "EnableTracing", &kymo__cp__enable__descriptor, on_enable },
    { "StartTracing", NULL, on_start },
    { "ChangeTraceConfig", &kymo__cp__change__descriptor, on_change },
    { "DisableTracing", NULL, on_disable },
    { "Flush", &kymo__cp__flush__descriptor, on_flush },
    { "ReadBuffers", NULL, on_read },
    { "FreeBuffers", NULL, on_free },
    { "Detach", &kymo__cp__key__descriptor, on_detach },
    { "Attach", &kymo__cp__key__descriptor, on_attach },
    { "GetTraceStats", NULL, on_stats },
    { "ObserveEvents", &kymo__cp__observe__descriptor, on_observe },
    { "QueryServiceState", &kymo__cp__query__descriptor, kymo_consumer_query },
    { "QueryCapabilities", NULL, on_capabilities },
    { "CloneSession", NULL, kymo_consumer_clone },
    { 0 },
};

const struct kymo_ipc_service kymo_consumer_port = { "ConsumerPort", methods, on_connected,
                                                     on_disconnected, on_drained };
