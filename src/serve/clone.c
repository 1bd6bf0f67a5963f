/* CloneSession: flushes a session, then gives the caller a copy that shares its blocks. */
#include "recorder/foreign.h"
#include "serve/registry.h"
#include "serve/triggers.h"

/* Perfetto's FlushFlags: the service asks, for a clone. */
#define FLUSH_FOR_CLONE (1 << 4 | 3)

static struct kymo_served *find(const struct kymo_consumer *consumer, uint64_t id, const char *name)
{
    KYMO_ARRAY_FOREACH(served, &consumer->service->sessions) {
        const char *its_name = (*served)->tracing->config->unique_session_name;
        if (!(*served)->origin && kymo_consumer_sees(consumer, *served) &&
            (id ? (*served)->id == id : its_name && !strcmp(its_name, name)))
            return *served;
    }
    return NULL;
}

static struct kymo_error *not_found(void)
{
    return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                             "you have no such session; perfetto --query lists them");
}

/* Takes the error. Without one, the consumer has its clone. */
static void reply(struct kymo_ipc_call call, struct kymo_error *err)
{
    const struct kymo_consumer *consumer = call.peer->state;
    Kymo__Cp__Cloned cloned = KYMO__CP__CLONED__INIT;
    if (err) {
        cloned.error = kymo_ipc_text(err->message);
    } else {
        cloned.success = true;
        cloned.uuid_high = consumer->served->tracing->config->trace_uuid_msb;
        cloned.uuid_low = consumer->served->tracing->config->trace_uuid_lsb;
    }
    kymo_ipc_reply(call, &cloned);
    kymo_error_destroy(err);
}

void kymo_consumer_update_clone(struct kymo_consumer *consumer)
{
    if (!consumer->clone.peer)
        return;
    const struct kymo_served *from = find(consumer, consumer->clone_of, NULL);
    if (from && from->tracing->flushes_done < consumer->clone_ticket)
        return;
    Kymo__Cp__Clone *request = KYMO_TAKE_PTR(consumer->clone_request);
    struct kymo_error *err = from ? kymo_served_clone(consumer, from) : not_found();
    if (err) /* Perfetto's client says little of a snapshot that failed */
        consumer->service->options.log("session %llu: cannot be cloned: %s",
                                       (unsigned long long)consumer->clone_of, err->message);
    else if (*request->trigger)
        kymo_tracing_add_hit(consumer->served->tracing, request->trigger, request->producer,
                             (uid_t)request->user, request->time_ns);
    reply(consumer->clone, err);
    consumer->clone.peer = NULL;
    kymo__cp__clone__free_unpacked(request, NULL);
}

void kymo_consumer_clone(struct kymo_ipc_call call, const void *message)
{
    const struct kymo_cursor *bytes = message;
    struct kymo_consumer *consumer = call.peer->state;
    /* A clone is always read out. */
    kymo_foreign_close(&(int){ kymo_ipc_take_fd(call.peer) }, call.peer->user);
    if (consumer->served || consumer->clone.peer) {
        reply(call, kymo_error_format(KYMO_ERROR_INVALID, "clone through a new connection"));
        return;
    }
    Kymo__Cp__Clone *request = kymo__cp__clone__unpack(NULL, kymo_cursor_left(bytes), bytes->at);
    struct kymo_served *from = request ? find(consumer, request->session, request->name) : NULL;
    if (!from) {
        kymo__cp__clone__free_unpacked(request, NULL);
        reply(call, not_found());
        return;
    }
    consumer->clone = call;
    consumer->clone_request = request;
    consumer->clone_of = from->id;
    consumer->clone_ticket = kymo_tracing_flush(from->tracing, 0, FLUSH_FOR_CLONE);
}
