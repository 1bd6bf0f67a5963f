/* One producer's part in recordings: its memory, its routes, and the commands that it is sent. */
#include "base/clock.h"
#include "sources/perfetto/recording.h"

enum {
    CLEARS_PER_LAP = 16,
    /* A clear makes each writer repeat its descriptors, which must stay a small share. */
    BYTES_BETWEEN_CLEARS_MIN = 16 << 10,
};

/* Commits gather for at most this long, and no longer than 1 GB/s takes to fill the memory. */
#define REST_MAX_NS (8 * KYMO_MILLISECOND)
#define REPAIR_INTERVAL_NS (50 * KYMO_MILLISECOND)

struct route {
    struct kymo_route route;
    struct kymo_target_buffer *buffer;
    bool has_written, has_lost; /* since the last clear */
    uint64_t cleared_ns;
};

static void publish(struct kymo_route *base, struct kymo_block *block)
{
    struct route *route = KYMO_CONTAINER_OF(base, struct route, route);
    struct kymo_port_recording *recording = route->buffer->recording;
    route->has_written = true;
    route->has_lost |= ((struct kymo_packet_block *)block)->after_gap;
    if (recording->publish)
        recording->publish(recording->context, (unsigned)(route->buffer - recording->buffers),
                           block);
    else
        kymo_block_unref(block);
}

static bool open_route(struct kymo_client *client, struct kymo_target_buffer *buffer)
{
    if (kymo_map_get(&client->inlet.routes, buffer->id))
        return true;
    KYMO_AUTO_FREE struct route *route = malloc(sizeof(*route));
    if (!route)
        return false;
    const struct kymo_producer *producer = &client->producer;
    *route = (struct route){
        { producer->user, producer->pid, producer->id, NULL, &buffer->stats, publish },
        .buffer = buffer,
    };
    return kymo_inlet_open_route(&client->inlet, buffer->id, &route->route) && KYMO_TAKE_PTR(route);
}

static void send_memory(struct kymo_client *client, int fd)
{
    Kymo__Pb__Command__Memory memory = KYMO__PB__COMMAND__MEMORY__INIT;
    memory.has_page_size_kb = fd >= 0;
    memory.page_size_kb = client->inlet.pages.page_size / KYMO_KIB;
    Kymo__Pb__Command command = KYMO__PB__COMMAND__INIT;
    command.memory = &memory;
    kymo_ipc_reply_more(client->commands, &command, fd);
}

void kymo_client_confirm_memory(struct kymo_client *client)
{
    if (client->inlet.pages.start)
        send_memory(client, -1);
}

/* The recording's wish comes first. A producer's hints count only where they ask for more. */
static bool provide_memory(struct kymo_client *client, const struct kymo_port_recording *recording)
{
    if (client->inlet.pages.start)
        return true;
    size_t size = KYMO_MAX(client->size_hint, KYMO_INLET_BYTES);
    size_t page_size = KYMO_MAX(client->page_size_hint, KYMO_INLET_PAGE_BYTES);
    KYMO_ARRAY_FOREACH(memory, &recording->memories) {
        if (strcmp(memory->producer_name, client->producer.name) != 0)
            continue;
        size = memory->size ? memory->size : size;
        page_size = memory->page_size ? memory->page_size : memory->size ? 4 * KYMO_KIB : page_size;
    }
    size = KYMO_MIN(size, KYMO_INLET_BYTES_MAX);
    if (!kymo_inlet_shape_is_valid(size, page_size)) {
        size = KYMO_INLET_BYTES;
        page_size = KYMO_INLET_PAGE_BYTES;
    }
    KYMO_AUTO_CLOSE int fd = kymo_pages_create_file("kymo-perfetto", size);
    if (!kymo_inlet_map(&client->inlet, &fd, page_size))
        return false;
    send_memory(client, client->inlet.memory.fd);
    return true;
}

static void set_awaited(struct kymo_instance *instance, enum kymo_port_wait what, uint64_t value)
{
    instance->recording->awaited[what] += (size_t)(value != 0) - (instance->awaited[what] != 0);
    instance->awaited[what] = value;
}

enum order {
    SET_UP,
    START,
    STOP,
};

static void send_order(struct kymo_client *client, struct kymo_instance *instance, enum order order)
{
    Kymo__Pb__Instance message = KYMO__PB__INSTANCE__INIT;
    message.has_id = true;
    message.id = instance->id;
    message.has_config = order != STOP;
    message.config = kymo_ipc_bytes(instance->wish->config.data, instance->wish->config.size);
    Kymo__Pb__Command command = KYMO__PB__COMMAND__INIT;
    *(order == SET_UP  ? &command.set_up
      : order == START ? &command.start
                       : &command.stop) = &message;
    kymo_ipc_reply_more(client->commands, &command, -1);

    const Kymo__Pb__Offer *offer = instance->registration->fields;
    set_awaited(instance, KYMO_PORT_STARTED, order == START && offer->notifies_start);
    set_awaited(instance, KYMO_PORT_STOPPED, order == STOP && offer->notifies_stop);
}

static void set_up_if_wanted(struct kymo_client *client, struct kymo_port_recording *recording,
                             const struct kymo_wish *wish,
                             const struct kymo_registration *registration)
{
    if (!client->commands.peer || recording->stage == KYMO_STAGE_STOPPED ||
        !kymo_wish_matches(wish, client->producer.name, registration->offer.name))
        return;
    struct kymo_instance added = { ++client->port->last_instance, recording, wish,
                                   .registration = registration };
    if (!provide_memory(client, recording) ||
        !open_route(client, &recording->buffers[wish->buffer]) ||
        !KYMO_ARRAY_PUSH(&client->instances, added)) {
        kymo_ipc_hang_up(client->peer); /* an SDK will try again */
        return;
    }
    struct kymo_instance *instance = &client->instances.items[client->instances.count - 1];
    send_order(client, instance, SET_UP);
    if (recording->stage == KYMO_STAGE_STARTED)
        send_order(client, instance, START);
}

void kymo_client_set_up(struct kymo_client *client, struct kymo_port_recording *recording,
                        const struct kymo_registration *registration)
{
    KYMO_ARRAY_FOREACH(wish, &recording->wishes)
        set_up_if_wanted(client, recording, wish, registration);
}

void kymo_client_reconsider(struct kymo_client *client, struct kymo_port_recording *recording,
                            const struct kymo_wish *wish)
{
    KYMO_ARRAY_FOREACH(instance, &client->instances)
        if (instance->wish == wish)
            return;
    KYMO_ARRAY_FOREACH(offer, &client->producer.offers)
        set_up_if_wanted(client, recording, wish,
                         KYMO_CONTAINER_OF(*offer, struct kymo_registration, offer));
}

void kymo_client_join(struct kymo_client *client, const struct kymo_registration *registration)
{
    KYMO_ARRAY_FOREACH(recording, &client->port->recordings)
        kymo_client_set_up(client, *recording, registration);
}

void kymo_client_start(struct kymo_client *client, const struct kymo_port_recording *recording)
{
    KYMO_ARRAY_FOREACH(instance, &client->instances)
        if (instance->recording == recording)
            send_order(client, instance, START);
}

void kymo_client_stop(struct kymo_client *client, const struct kymo_port_recording *recording)
{
    KYMO_ARRAY_FOREACH(instance, &client->instances)
        if (instance->recording == recording)
            send_order(client, instance, STOP);
}

struct ids {
    uint64_t *items;
    size_t count, capacity;
};

/* Sends a flush, or a clear if `flush_id` is 0, for the instances in `ids`, which it frees. */
static void send_to_some(struct kymo_client *client, struct ids *ids, uint64_t flush_id,
                         uint64_t flush_flags)
{
    Kymo__Pb__Command__Instances message = KYMO__PB__COMMAND__INSTANCES__INIT;
    message.ids = ids->items;
    message.n_ids = ids->count;
    message.has_flush_id = message.has_flush_flags = flush_id != 0;
    message.flush_id = flush_id;
    message.flush_flags = flush_flags;
    Kymo__Pb__Command command = KYMO__PB__COMMAND__INIT;
    *(flush_id ? &command.flush : &command.clear) = &message;
    if (ids->count)
        kymo_ipc_reply_more(client->commands, &command, -1);
    free(ids->items);
}

void kymo_client_flush(struct kymo_client *client, const struct kymo_port_recording *recording,
                       uint64_t id, uint64_t flags)
{
    struct ids ids = { 0 };
    KYMO_ARRAY_FOREACH(instance, &client->instances)
        if (instance->recording == recording && !instance->registration->fields->no_flush &&
            KYMO_ARRAY_PUSH(&ids, instance->id))
            set_awaited(instance, KYMO_PORT_FLUSHED, id);
    send_to_some(client, &ids, id, flags);
}

static void clear_route(struct kymo_client *client, struct route *route)
{
    const struct kymo_port_recording *recording = route->buffer->recording;
    if (recording->stage != KYMO_STAGE_STARTED)
        return;
    struct ids ids = { 0 };
    bool listed = true;
    KYMO_ARRAY_FOREACH(instance, &client->instances)
        if (instance->recording == recording && instance->registration->fields->clears_state &&
            &recording->buffers[instance->wish->buffer] == route->buffer)
            listed &= KYMO_ARRAY_PUSH(&ids, instance->id);
    send_to_some(client, &ids, 0, 0);
    route->has_written = route->has_lost = !listed;
    route->cleared_ns = kymo_clock_now();
}

void kymo_target_buffer_clear(struct kymo_target_buffer *buffer)
{
    buffer->bytes_at_clear = buffer->stats.bytes;
    KYMO_ARRAY_FOREACH(client, &buffer->recording->port->clients) {
        struct route *route = kymo_map_get(&(*client)->inlet.routes, buffer->id);
        if (route && route->has_written)
            clear_route(*client, route);
    }
}

uint64_t kymo_client_tend(struct kymo_client *client)
{
    uint64_t rest_ns = KYMO_MIN(REST_MAX_NS, kymo_inlet_bytes(&client->inlet));
    if (kymo_inlet_is_cut_off(&client->inlet))
        kymo_ipc_hang_up(client->peer);
    KYMO_MAP_FOREACH(entry, &client->inlet.routes) {
        struct route *route = entry->pointer;
        struct kymo_target_buffer *buffer = route->buffer;
        /* After a loss, packets that need the state are worthless until it is cleared. */
        if (route->has_lost && kymo_clock_now() - route->cleared_ns >= REPAIR_INTERVAL_NS)
            clear_route(client, route);
        if (!buffer->ring_bytes)
            continue;
        rest_ns = KYMO_MIN(rest_ns, buffer->ring_bytes);
        if (buffer->stats.bytes - buffer->bytes_at_clear >=
            KYMO_MAX(buffer->ring_bytes / CLEARS_PER_LAP, BYTES_BETWEEN_CLEARS_MIN))
            kymo_target_buffer_clear(buffer);
    }
    return rest_ns;
}

void kymo_client_collect(struct kymo_client *client, const struct kymo_port_recording *recording)
{
    for (size_t i = 0; i < recording->buffer_count; i++) {
        if (kymo_map_get(&client->inlet.routes, recording->buffers[i].id)) {
            kymo_inlet_scrape(&client->inlet, false);
            kymo_client_tend(client);
            return;
        }
    }
}

static void settle(struct kymo_instance *instance, enum kymo_port_wait what)
{
    if (!instance->awaited[what])
        return;
    set_awaited(instance, what, 0);
    struct kymo_port_recording *recording = instance->recording;
    if (recording->answered && !kymo_port_recording_awaits(recording, what))
        recording->answered(recording->context, what);
}

void kymo_client_answer(struct kymo_client *client, enum kymo_port_wait what, uint64_t id)
{
    KYMO_ARRAY_FOREACH(instance, &client->instances)
        if (what == KYMO_PORT_FLUSHED ? instance->awaited[what] <= id : instance->id == id)
            settle(instance, what);
}

static void remove_instance(struct kymo_client *client, struct kymo_instance *instance)
{
    for (enum kymo_port_wait what = 0; what <= KYMO_PORT_STOPPED; what++)
        set_awaited(instance, what, 0);
    *instance = client->instances.items[--client->instances.count];
}

void kymo_client_leave(struct kymo_client *client, const struct kymo_registration *registration)
{
    for (size_t i = client->instances.count; i--;) {
        struct kymo_instance *instance = &client->instances.items[i];
        if (instance->registration != registration)
            continue;
        for (enum kymo_port_wait what = 0; what <= KYMO_PORT_STOPPED; what++)
            settle(instance, what);
        if (instance->recording->stage != KYMO_STAGE_STOPPED)
            send_order(client, instance, STOP);
        remove_instance(client, instance);
    }
}

void kymo_client_close(struct kymo_client *client, const struct kymo_port_recording *recording)
{
    for (size_t i = 0; i < recording->buffer_count; i++) {
        struct route *route = kymo_map_get(&client->inlet.routes, recording->buffers[i].id);
        /* How much is unknown, but the trace must not look whole. */
        if (route && kymo_inlet_is_cut_off(&client->inlet))
            kymo_route_lose(&route->route, 1);
        if (route)
            kymo_inlet_close_route(&client->inlet, recording->buffers[i].id);
        free(route);
    }
    for (size_t i = client->instances.count; i--;)
        if (client->instances.items[i].recording == recording)
            remove_instance(client, &client->instances.items[i]);
}

void kymo_client_retire(struct kymo_client *client)
{
    client->commands.wants_reply = false;
    kymo_inlet_scrape(&client->inlet, true);
    KYMO_ARRAY_FOREACH(offer, &client->producer.offers)
        kymo_client_leave(client, KYMO_CONTAINER_OF(*offer, struct kymo_registration, offer));
    KYMO_ARRAY_FOREACH(recording, &client->port->recordings)
        kymo_client_close(client, *recording);
}
