#include "sources/perfetto/recording.h"

#include "base/clock.h"

/* Ids go round, so that a late commit does not land in the next recording. */
static struct kymo_error *add_buffer(struct kymo_port_recording *recording, size_t ring_bytes)
{
    struct kymo_port *port = recording->port;
    if (port->buffers.count == UINT16_MAX)
        return kymo_error_format(KYMO_ERROR_LIMIT, "all %d buffers are in use", UINT16_MAX);
    do
        port->last_buffer++;
    while (!port->last_buffer || kymo_map_get(&port->buffers, port->last_buffer));
    if (!kymo_map_put(&port->buffers, port->last_buffer, recording))
        return kymo_error_no_memory();
    recording->buffers[recording->buffer_count++] = (struct kymo_target_buffer){
        .recording = recording, .id = port->last_buffer, .ring_bytes = ring_bytes
    };
    return NULL;
}

static struct kymo_error *add_wish(struct kymo_port_recording *recording,
                                   const struct kymo_port_request *request)
{
    if (request->buffer >= recording->buffer_count)
        return kymo_error_format(KYMO_ERROR_INVALID, "%s targets buffer %u, but there are %zu",
                                 request->name, request->buffer, recording->buffer_count);
    if (!KYMO_ARRAY_PUSH(&recording->wishes, (struct kymo_wish){ 0 }))
        return kymo_error_no_memory();
    return kymo_wish_init(&recording->wishes.items[recording->wishes.count - 1], request,
                          recording->buffers[request->buffer].id);
}

static struct kymo_error *add_memory(struct kymo_port_recording *recording,
                                     const struct kymo_port_memory *memory)
{
    char *name = KYMO_ARRAY_RESERVE(&recording->memories, 1)
                     ? strdup(memory->producer_name ? memory->producer_name : "")
                     : NULL;
    if (!name)
        return kymo_error_no_memory();
    recording->memories.items[recording->memories.count++] =
        (struct kymo_memory_wish){ name, memory->size, memory->page_size };
    return NULL;
}

struct kymo_error *kymo_port_recording_create(struct kymo_port *port,
                                              const struct kymo_port_recording_options *options,
                                              struct kymo_port_recording **out)
{
    if (options->buffer_count > KYMO_PORT_BUFFERS_MAX)
        return kymo_error_format(KYMO_ERROR_LIMIT, "use at most %d buffers", KYMO_PORT_BUFFERS_MAX);
    struct kymo_port_recording *recording =
        malloc(sizeof(*recording) + options->buffer_count * sizeof(*recording->buffers));
    if (!recording)
        return kymo_error_no_memory();
    *recording = (struct kymo_port_recording){
        .port = port,
        .clear_period_ns = options->clear_period_ns,
        .context = options->context,
        .publish = options->publish,
        .answered = options->answered,
    };

    struct kymo_error *err =
        KYMO_ARRAY_PUSH(&port->recordings, recording) ? NULL : kymo_error_no_memory();
    for (size_t i = 0; !err && i < options->buffer_count; i++)
        err = add_buffer(recording, options->ring_bytes[i]);
    for (size_t i = 0; !err && i < options->request_count; i++)
        err = add_wish(recording, &options->requests[i]);
    for (size_t i = 0; !err && i < options->memory_count; i++)
        err = add_memory(recording, &options->memories[i]);
    if (err) {
        kymo_port_recording_destroy(recording);
        return err;
    }

    KYMO_ARRAY_FOREACH(client, &port->clients)
        KYMO_ARRAY_FOREACH(offer, &(*client)->producer.offers)
            kymo_client_set_up(*client, recording,
                               KYMO_CONTAINER_OF(*offer, struct kymo_registration, offer));
    *out = recording;
    return NULL;
}

void kymo_port_recording_destroy(struct kymo_port_recording *recording)
{
    if (!recording)
        return;
    struct kymo_port *port = recording->port;
    recording->publish = NULL;
    kymo_port_recording_stop(recording);
    KYMO_ARRAY_FOREACH(client, &port->clients)
        kymo_client_close(*client, recording);
    for (size_t i = 0; i < port->recordings.count; i++)
        if (port->recordings.items[i] == recording)
            port->recordings.items[i] = port->recordings.items[--port->recordings.count];

    for (size_t i = 0; i < recording->buffer_count; i++)
        kymo_map_remove(&port->buffers, recording->buffers[i].id);
    KYMO_ARRAY_FOREACH(wish, &recording->wishes)
        kymo_wish_deinit(wish);
    KYMO_ARRAY_FOREACH(memory, &recording->memories)
        free(memory->producer_name);
    free(recording->wishes.items);
    free(recording->memories.items);
    free(recording);
}

struct kymo_error *kymo_port_recording_refilter(struct kymo_port_recording *recording, size_t index,
                                                const struct kymo_port_request *request)
{
    struct kymo_wish *wish = &recording->wishes.items[index];
    struct kymo_error *err = kymo_wish_set_filter(wish, request);
    if (!err)
        KYMO_ARRAY_FOREACH(client, &recording->port->clients)
            kymo_client_reconsider(*client, recording, wish);
    return err;
}

static bool is_served(const struct kymo_port_recording *recording, size_t request, bool by_anyone)
{
    KYMO_ARRAY_FOREACH(client, &recording->port->clients) {
        uid_t user = (*client)->producer.user;
        KYMO_ARRAY_FOREACH(instance, &(*client)->instances)
            if (instance->wish == &recording->wishes.items[request] &&
                (by_anyone || !user || user == geteuid()))
                return true;
    }
    return false;
}

bool kymo_port_recording_is_served(const struct kymo_port_recording *recording, size_t request)
{
    return is_served(recording, request, true);
}

bool kymo_port_recording_is_served_in_trust(const struct kymo_port_recording *recording,
                                            size_t request)
{
    return is_served(recording, request, false);
}

bool kymo_port_recording_awaits(const struct kymo_port_recording *recording,
                                enum kymo_port_wait what)
{
    return recording->awaited[what];
}

bool kymo_port_recording_start(struct kymo_port_recording *recording)
{
    if (recording->stage == KYMO_STAGE_SET_UP) {
        recording->stage = KYMO_STAGE_STARTED;
        recording->cleared_ns = kymo_clock_now();
        KYMO_ARRAY_FOREACH(client, &recording->port->clients)
            kymo_client_start(*client, recording);
    }
    return kymo_port_recording_awaits(recording, KYMO_PORT_STARTED);
}

bool kymo_port_recording_flush(struct kymo_port_recording *recording, uint64_t flags)
{
    if (recording->stage != KYMO_STAGE_STARTED)
        return false;
    uint64_t id = ++recording->port->last_flush;
    KYMO_ARRAY_FOREACH(client, &recording->port->clients)
        kymo_client_flush(*client, recording, id, flags);
    return kymo_port_recording_awaits(recording, KYMO_PORT_FLUSHED);
}

bool kymo_port_recording_stop(struct kymo_port_recording *recording)
{
    if (recording->stage != KYMO_STAGE_STOPPED) {
        KYMO_ARRAY_FOREACH(client, &recording->port->clients)
            kymo_client_stop(*client, recording);
        recording->stage = KYMO_STAGE_STOPPED;
    }
    return kymo_port_recording_awaits(recording, KYMO_PORT_STOPPED);
}

void kymo_port_recording_collect(struct kymo_port_recording *recording, bool last)
{
    if (last)
        kymo_port_recording_stop(recording);
    KYMO_ARRAY_FOREACH(client, &recording->port->clients) {
        kymo_client_collect(*client, recording);
        if (last)
            kymo_client_close(*client, recording);
    }

    /* The slack keeps a timer of the same period from missing every other turn. */
    uint64_t now_ns = kymo_clock_now(), period_ns = recording->clear_period_ns;
    if (!period_ns || now_ns - recording->cleared_ns < period_ns - period_ns / 8)
        return;
    recording->cleared_ns = now_ns;
    for (size_t i = 0; i < recording->buffer_count; i++)
        kymo_target_buffer_clear(&recording->buffers[i]);
}

struct kymo_packet_stats kymo_port_recording_stats(const struct kymo_port_recording *recording,
                                                   unsigned buffer)
{
    return recording->buffers[buffer].stats;
}
