/* QueryServiceState. Clients merge the replies, so each holds one item and fits in a frame. */
#include "serve/registry.h"

/* The probes are listed under an id that no connected producer has. */
#define PROBES_ID INT32_MAX
#define PB_OFFER_NAME 1

static void send_state(struct kymo_ipc_call call, Kymo__Cp__State *state)
{
    Kymo__Cp__Answer answer = KYMO__CP__ANSWER__INIT;
    answer.state = state;
    kymo_ipc_reply_more(call, &answer, -1);
}

static void send_offer(struct kymo_ipc_call call, uint32_t producer, const char *name,
                       struct kymo_cursor description)
{
    /* What producers say of themselves must not cost the consumer its connection. */
    KYMO_AUTO_BUFFER struct kymo_buffer brief = { 0 };
    size_t size = kymo_cursor_left(&description);
    Kymo__Cp__State__Offer offer = KYMO__CP__STATE__OFFER__INIT;
    offer.producer = producer;
    offer.description = kymo_ipc_bytes(description.at, size);
    if (!size || size > KYMO_IPC_REPLY_MAX - 64 || kymo_ipc_unsent(call.peer) > KYMO_MIB / 2) {
        kymo_proto_text(&brief, PB_OFFER_NAME, name, strnlen(name, 256));
        offer.description = kymo_ipc_bytes(brief.data, brief.size);
    }
    Kymo__Cp__State state = KYMO__CP__STATE__INIT;
    state.offer = &offer;
    if (kymo_ipc_unsent(call.peer) < KYMO_MIB)
        send_state(call, &state);
}

static void send_producer(struct kymo_ipc_call call, const struct kymo_producer *producer)
{
    KYMO_AUTO_FREE char *name = strndup(producer->name ?: "", 256);
    KYMO_AUTO_FREE char *version = strndup(producer->sdk_version ?: "", 256);
    Kymo__Cp__State__Producer entry = KYMO__CP__STATE__PRODUCER__INIT;
    entry.id = producer->id;
    entry.name = name;
    entry.sdk_version = version;
    entry.user = (int32_t)producer->user;
    entry.pid = producer->pid;
    Kymo__Cp__State state = KYMO__CP__STATE__INIT;
    state.producer = &entry;
    send_state(call, &state);
    KYMO_ARRAY_FOREACH(offer, &producer->offers)
        send_offer(call, producer->id, (*offer)->name, (*offer)->descriptor);
}

static void send_producers(struct kymo_ipc_call call, const struct kymo_port *port)
{
    send_producer(call,
                  &(struct kymo_producer){ PROBES_ID, geteuid(), getpid(), kymo_ipc_text("kymo"),
                                           .sdk_version = kymo_ipc_text(KYMO_VERSION) });
    for (size_t i = 0; i < KYMO_PROBES; i++)
        send_offer(call, PROBES_ID, kymo_probe_names[i].source, (struct kymo_cursor){ 0 });
    for (size_t i = 0; kymo_port_producer(port, i); i++)
        send_producer(call, kymo_port_producer(port, i));
}

static void send_session(struct kymo_ipc_call call, const struct kymo_served *served)
{
    static const char *const stages[] = {
        [KYMO_TRACING_CONFIGURED] = "CONFIGURED", [KYMO_TRACING_STARTED] = "STARTED",
        [KYMO_TRACING_FLUSHING] = "STOP_WAIT",    [KYMO_TRACING_STOPPING] = "STOP_WAIT",
        [KYMO_TRACING_WRITING] = "STOP_WAIT",     [KYMO_TRACING_ENDED] = "DISABLED",
    };
    const struct kymo_tracing *tracing = served->tracing;
    const Kymo__Tc__TraceConfig *config = tracing->config;
    uint32_t sizes_kb[KYMO_PORT_BUFFERS_MAX];
    for (size_t i = 0; i < config->n_buffers; i++)
        sizes_kb[i] = config->buffers[i]->size_kb;

    Kymo__Cp__State__Session entry = KYMO__CP__STATE__SESSION__INIT;
    entry.id = served->id;
    entry.user = (int32_t)served->user;
    entry.state = kymo_ipc_text(served->origin ? "CLONED_READ_ONLY" : stages[tracing->stage]);
    entry.name = config->unique_session_name;
    entry.buffer_sizes_kb = sizes_kb;
    entry.n_buffer_sizes_kb = config->n_buffers;
    entry.duration_ms = config->duration_ms;
    entry.source_count = (uint32_t)config->n_data_sources;
    entry.start_wall_ns =
        (int64_t)(kymo_clock_read(CLOCK_REALTIME) - kymo_clock_now() + tracing->start_ns);
    entry.is_started = tracing->stage == KYMO_TRACING_STARTED;
    Kymo__Cp__State state = KYMO__CP__STATE__INIT;
    state.session = &entry;
    send_state(call, &state);
}

void kymo_consumer_query(struct kymo_ipc_call call, const void *request)
{
    const struct kymo_consumer *consumer = call.peer->state;
    const struct kymo_service *service = consumer->service;
    if (!((const Kymo__Cp__Query *)request)->sessions_only)
        send_producers(call, service->port);
    KYMO_ARRAY_FOREACH(served, &service->sessions)
        if (kymo_consumer_sees(consumer, *served))
            send_session(call, *served);

    Kymo__Cp__State state = KYMO__CP__STATE__INIT;
    state.session_count = (uint32_t)service->sessions.count;
    state.started_count = (uint32_t)service->started;
    state.version = kymo_ipc_text("kymo " KYMO_VERSION);
    state.lists_sessions = true;
    Kymo__Cp__Answer answer = KYMO__CP__ANSWER__INIT;
    answer.state = &state;
    kymo_ipc_reply(call, &answer);
}
