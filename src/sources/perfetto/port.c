#include "base/map_values.h"
#include "recorder/foreign.h"
#include "sources/perfetto/client.h"

enum {
    NAME_BYTES_MAX = 1024,
    OFFER_BYTES_MAX = 1 << 20, /* all of one producer's together */
    TRIGGERS_MAX = 64,         /* in one request */
};

struct user {
    size_t connections, held_bytes;
};

static char *copy_name(const char *text)
{
    return strndup(text ? text : "", NAME_BYTES_MAX);
}

static void on_hello(struct kymo_ipc_call call, const void *request)
{
    const Kymo__Pb__Hello *hello = request;
    struct kymo_client *client = call.peer->state;
    struct kymo_producer *producer = &client->producer;
    if (producer->name) {
        kymo_ipc_fail(call);
        return;
    }
    producer->name = copy_name(hello->name);
    producer->sdk_version = copy_name(hello->sdk_version);
    if (!producer->name || !producer->sdk_version ||
        !KYMO_ARRAY_PUSH(&client->port->clients, client)) {
        kymo_ipc_hang_up(call.peer);
        return;
    }
    client->size_hint = hello->size_hint;
    client->page_size_hint = hello->page_size_hint;

    Kymo__Pb__Welcome welcome = KYMO__PB__WELCOME__INIT;
    welcome.has_adopted_memory = welcome.has_direct_patching = welcome.direct_patching = true;
    int fd = kymo_ipc_take_fd(call.peer);
    welcome.adopted_memory =
        hello->supplies_memory &&
        kymo_inlet_map(&client->inlet, &fd, hello->page_size_hint ?: 4 * KYMO_KIB);
    kymo_foreign_close(&fd, producer->user);
    kymo_ipc_reply(call, &welcome);
}

static void on_get_commands(struct kymo_ipc_call call, KYMO_UNUSED const void *request)
{
    struct kymo_client *client = call.peer->state;
    if (!client->producer.name || client->commands.peer) {
        kymo_ipc_fail(call);
        return;
    }
    client->commands = call;
    kymo_client_confirm_memory(client);
    KYMO_ARRAY_FOREACH(offer, &client->producer.offers)
        kymo_client_join(client, KYMO_CONTAINER_OF(*offer, struct kymo_registration, offer));
}

static void destroy_registration(struct kymo_offer *offer)
{
    struct kymo_registration *registration =
        KYMO_CONTAINER_OF(offer, struct kymo_registration, offer);
    kymo__pb__offer__free_unpacked(registration->fields, NULL);
    free(registration);
}

/* protobuf-c keeps each field that it does not know, at up to 28 times its size. */
static Kymo__Pb__Offer *unpack_offer(ProtobufCBinaryData descriptor)
{
    Kymo__Pb__Offer *offer = kymo__pb__offer__unpack(NULL, descriptor.len, descriptor.data);
    if (offer) {
        while (offer->base.n_unknown_fields)
            free(offer->base.unknown_fields[--offer->base.n_unknown_fields].data);
        free(KYMO_TAKE_PTR(offer->base.unknown_fields));
    }
    return offer;
}

/* NULL if the descriptor is malformed, or the producer has no room for it. */
static struct kymo_registration *create_registration(const struct kymo_producer *producer,
                                                     ProtobufCBinaryData descriptor)
{
    size_t total = descriptor.len;
    KYMO_ARRAY_FOREACH(offer, &producer->offers)
        total += kymo_cursor_left(&(*offer)->descriptor);
    if (!producer->name || !descriptor.len || total > OFFER_BYTES_MAX)
        return NULL;
    struct kymo_registration *registration = malloc(sizeof(*registration) + descriptor.len);
    if (!registration)
        return NULL;
    memcpy(registration->bytes, descriptor.data, descriptor.len);
    registration->fields = unpack_offer(descriptor);
    registration->offer = (struct kymo_offer){
        registration->fields ? registration->fields->name : NULL,
        kymo_cursor_over(registration->bytes, descriptor.len),
    };
    if (registration->offer.name)
        return registration;
    destroy_registration(&registration->offer);
    return NULL;
}

static void on_register(struct kymo_ipc_call call, const void *request)
{
    struct kymo_client *client = call.peer->state;
    __auto_type offers = &client->producer.offers;
    struct kymo_registration *registration =
        offers->count < KYMO_PORT_DATA_SOURCES_MAX && KYMO_ARRAY_RESERVE(offers, 1)
            ? create_registration(&client->producer,
                                  ((const Kymo__Pb__Registration *)request)->offer)
            : NULL;
    Kymo__Pb__Refusal refusal = KYMO__PB__REFUSAL__INIT;
    if (!registration)
        refusal.reason = kymo_ipc_text("the descriptor is malformed, or past kymo's limits");
    kymo_ipc_reply(call, &refusal);
    if (registration) {
        offers->items[offers->count++] = &registration->offer;
        kymo_client_join(client, registration);
    }
}

static void on_update(struct kymo_ipc_call call, const void *request)
{
    struct kymo_client *client = call.peer->state;
    struct kymo_registration *fresh =
        create_registration(&client->producer, ((const Kymo__Pb__Registration *)request)->offer);
    struct kymo_registration *unused = fresh;
    KYMO_ARRAY_FOREACH(offer, &client->producer.offers) {
        struct kymo_registration *old = KYMO_CONTAINER_OF(*offer, struct kymo_registration, offer);
        if (!fresh || old->fields->id != fresh->fields->id ||
            strcmp(old->offer.name, fresh->offer.name) != 0)
            continue;
        KYMO_ARRAY_FOREACH(instance, &client->instances)
            if (instance->registration == old)
                instance->registration = fresh;
        *offer = &fresh->offer;
        unused = old;
        break;
    }
    if (unused)
        destroy_registration(&unused->offer);
    kymo_ipc_reply(call, NULL);
}

static void on_unregister(struct kymo_ipc_call call, const void *request)
{
    const Kymo__Pb__Names *names = request;
    struct kymo_client *client = call.peer->state;
    __auto_type offers = &client->producer.offers;
    for (size_t i = 0; names->n_names && i < offers->count; i++) {
        struct kymo_offer *offer = offers->items[i];
        if (strcmp(offer->name, names->names[0]) != 0)
            continue;
        offers->items[i] = offers->items[--offers->count];
        kymo_client_leave(client, KYMO_CONTAINER_OF(offer, struct kymo_registration, offer));
        destroy_registration(offer);
        break;
    }
    kymo_ipc_reply(call, NULL);
}

static void on_add_writer(struct kymo_ipc_call call, const void *request)
{
    const Kymo__Pb__Writer *writer = request;
    struct kymo_client *client = call.peer->state;
    kymo_inlet_add_writer(&client->inlet, writer->id, writer->buffer);
    kymo_ipc_reply(call, NULL);
}

static void on_remove_writer(struct kymo_ipc_call call, const void *request)
{
    struct kymo_client *client = call.peer->state;
    kymo_inlet_remove_writer(&client->inlet, ((const Kymo__Pb__Writer *)request)->id);
    kymo_ipc_reply(call, NULL);
}

static void on_commit(struct kymo_ipc_call call, const void *request)
{
    const Kymo__Pb__Commit *commit = request;
    struct kymo_client *client = call.peer->state;
    kymo_inlet_commit(&client->inlet, commit);
    uint64_t rest_ns = kymo_client_tend(client);
    kymo_ipc_reply(call, NULL);
    if (commit->flush_id)
        kymo_client_answer(client, KYMO_PORT_FLUSHED, commit->flush_id);
    else if (!call.wants_reply) /* nobody is waiting for this one */
        kymo_ipc_rest(call.peer, rest_ns);
}

static void on_started(struct kymo_ipc_call call, const void *request)
{
    kymo_client_answer(call.peer->state, KYMO_PORT_STARTED,
                       ((const Kymo__Pb__Instance *)request)->id);
    kymo_ipc_reply(call, NULL);
}

static void on_stopped(struct kymo_ipc_call call, const void *request)
{
    kymo_client_answer(call.peer->state, KYMO_PORT_STOPPED,
                       ((const Kymo__Pb__Instance *)request)->id);
    kymo_ipc_reply(call, NULL);
}

static void on_triggers(struct kymo_ipc_call call, const void *request)
{
    const Kymo__Pb__Names *names = request;
    struct kymo_client *client = call.peer->state;
    const struct kymo_port_options *options = &client->port->options;
    size_t count = options->trigger && client->producer.name ? names->n_names : 0;
    for (size_t i = 0; i < KYMO_MIN(count, TRIGGERS_MAX); i++)
        options->trigger(options->context, &client->producer, names->names[i]);
    kymo_ipc_reply(call, NULL);
}

static void on_sync(struct kymo_ipc_call call, KYMO_UNUSED const void *request)
{
    kymo_ipc_reply(call, NULL);
}

static bool on_connected(void *context, struct kymo_ipc_peer *peer)
{
    struct kymo_port *port = context;
    if (port->options.admits && !port->options.admits(port->options.context, peer))
        return false;
    KYMO_AUTO_FREE struct kymo_client *client = malloc(sizeof(*client));
    struct user *user =
        client ? kymo_map_get_or_add(&port->users, peer->user, sizeof(*user)) : NULL;
    if (!user)
        return false;
    user->connections++;
    *client = (struct kymo_client){
        .producer = { ++port->last_producer, peer->user, peer->pid },
        .port = port,
        .peer = peer,
        .inlet.holdings.user_bytes = &user->held_bytes,
    };
    peer->state = KYMO_TAKE_PTR(client);
    return true;
}

static void on_disconnected(struct kymo_ipc_peer *peer)
{
    struct kymo_client *client = peer->state;
    kymo_client_retire(client);
    __auto_type clients = &client->port->clients;
    size_t kept = 0;
    KYMO_ARRAY_FOREACH(other, clients)
        if (*other != client)
            clients->items[kept++] = *other;
    clients->count = kept;

    KYMO_ARRAY_FOREACH(offer, &client->producer.offers)
        destroy_registration(*offer);
    free(client->producer.offers.items);
    free(client->producer.name);
    free(client->producer.sdk_version);
    free(client->instances.items);
    kymo_inlet_deinit(&client->inlet);
    struct user *user = kymo_map_get(&client->port->users, peer->user);
    if (!--user->connections)
        free(kymo_map_remove(&client->port->users, peer->user));
    free(client);
}

static const struct kymo_ipc_method methods[] = {
    { "InitializeConnection", &kymo__pb__hello__descriptor, on_hello },
    { "GetAsyncCommand", NULL, on_get_commands },
    { "RegisterDataSource", &kymo__pb__registration__descriptor, on_register },
    { "UpdateDataSource", &kymo__pb__registration__descriptor, on_update },
    { "UnregisterDataSource", &kymo__pb__names__descriptor, on_unregister },
    { "RegisterTraceWriter", &kymo__pb__writer__descriptor, on_add_writer },
    { "UnregisterTraceWriter", &kymo__pb__writer__descriptor, on_remove_writer },
    { "CommitData", &kymo__pb__commit__descriptor, on_commit },
    { "NotifyDataSourceStarted", &kymo__pb__instance__descriptor, on_started },
    { "NotifyDataSourceStopped", &kymo__pb__instance__descriptor, on_stopped },
    { "ActivateTriggers", &kymo__pb__names__descriptor, on_triggers },
    { "Sync", NULL, on_sync },
    { 0 },
};

struct kymo_error *kymo_port_create(const struct kymo_port_options *options, int listener,
                                    struct kymo_port **out)
{
    static const struct kymo_ipc_service service = {
        "ProducerPort", methods, on_connected, on_disconnected, NULL,
    };
    KYMO_AUTO_FREE struct kymo_port *port = calloc(1, sizeof(*port));
    if (!port) {
        close(listener);
        return kymo_error_no_memory();
    }
    port->options = *options;
    struct kymo_error *err =
        kymo_ipc_host_create(&service, port, listener, options->loop, &port->host);
    if (!err)
        *out = KYMO_TAKE_PTR(port);
    return err;
}

void kymo_port_destroy(struct kymo_port *port)
{
    if (!port)
        return;
    kymo_ipc_host_destroy(port->host);
    free(port->clients.items);
    free(port->recordings.items);
    kymo_map_deinit(&port->buffers);
    kymo_map_deinit(&port->users);
    free(port);
}

struct kymo_ipc_host *kymo_port_host(struct kymo_port *port)
{
    return port->host;
}

const struct kymo_producer *kymo_port_producer(const struct kymo_port *port, size_t index)
{
    return index < port->clients.count ? &port->clients.items[index]->producer : NULL;
}
