/*
 * The port lives on the drain thread, so that producers are served while the loop is busy. Blocks
 * and triggers cross to the loop in a mailbox, whose lock is a leaf.
 */
#include "sources/perfetto/source.h"

#include <poll.h>
#include <pthread.h>
#include <stdio.h>

#include "recorder/clocks.h"
#include "sources/perfetto/link.h"
#include "sources/perfetto/packet.h"
#include "sources/perfetto/port.h"
#include "sources/perfetto/private_socket.h"
#include "sources/perfetto/slow.h"

#define DATA_SOURCE "track_event"

/* A dump or a part is readable from the first clear in it, so even a small history holds several.
 */
#define RING_BYTES (4 * KYMO_MIB)
#define CLEAR_PERIOD_NS (2 * KYMO_TICK_NS)

#define ANSWER_TIMEOUT_NS KYMO_SECOND
#define MAILBOX_BYTES_MAX (64 * KYMO_MIB)
#define MAILBOX_BYTES_DUE KYMO_MIB
#define MAILBOX_TRIGGERS_MAX 16

struct request {
    struct kymo_trigger trigger;
    char detail[256];
};

struct mailbox {
    KYMO_ARRAY(struct kymo_block *) blocks;
    size_t bytes;
    uint64_t lost;
    uint64_t collected_ns; /* it holds every packet that was finished by then; or 0 */
    struct request requests[MAILBOX_TRIGGERS_MAX];
    size_t request_count;
};

struct perfetto {
    struct kymo_source source;
    struct kymo_private_socket socket;
    char setting[80];
    uid_t user;
    const struct kymo_rule *app_rule;

    /* The drain thread's. */
    struct kymo_port *port;
    struct kymo_port_recording *recording;
    bool is_watched, is_due;

    /* The loop's. */
    struct event *clock_watch; /* some SDKs use the monotonic clock */
    struct kymo_linker *linker;
    struct kymo_slow_packets *slow;

    atomic_bool has_producers;
    pthread_mutex_t lock;
    struct mailbox mailbox;
};

static struct perfetto *perfetto_of(struct kymo_source *source)
{
    return KYMO_CONTAINER_OF(source, struct perfetto, source);
}

static bool admits(void *context, const struct kymo_ipc_peer *peer)
{
    const struct perfetto *perfetto = context;
    return peer->user == perfetto->user || peer->user == 0;
}

static void on_trigger(void *context, const struct kymo_producer *producer, const char *name)
{
    struct perfetto *perfetto = context;
    if (!perfetto->app_rule)
        return;
    perfetto->is_due = true;
    pthread_mutex_lock(&perfetto->lock);
    struct mailbox *mailbox = &perfetto->mailbox;
    if (mailbox->request_count < MAILBOX_TRIGGERS_MAX) {
        struct request *request = &mailbox->requests[mailbox->request_count++];
        request->trigger = (struct kymo_trigger){ perfetto->app_rule, kymo_clock_now(),
                                                  producer->user, .pid = producer->pid };
        snprintf(request->detail, sizeof(request->detail), "%.100s (pid %d): %s", producer->name,
                 producer->pid, name);
    } else {
        mailbox->requests[MAILBOX_TRIGGERS_MAX - 1].trigger.repeats++;
    }
    pthread_mutex_unlock(&perfetto->lock);
}

static void on_block(void *context, KYMO_UNUSED unsigned buffer, struct kymo_block *block)
{
    struct perfetto *perfetto = context;
    struct mailbox *mailbox = &perfetto->mailbox;
    pthread_mutex_lock(&perfetto->lock);
    bool kept =
        (mailbox->bytes < MAILBOX_BYTES_MAX || ((struct kymo_packet_block *)block)->is_last) &&
        KYMO_ARRAY_PUSH(&mailbox->blocks, block);
    if (kept)
        mailbox->bytes += block->bytes;
    else
        mailbox->lost += block->events + block->lost;
    perfetto->is_due |= mailbox->bytes >= MAILBOX_BYTES_DUE;
    pthread_mutex_unlock(&perfetto->lock);
    if (!kept)
        kymo_block_unref(block);
}

static void await(struct perfetto *perfetto, enum kymo_port_wait what, uint64_t deadline_ns)
{
    struct kymo_ipc_host *host = kymo_port_host(perfetto->port);
    while (kymo_port_recording_awaits(perfetto->recording, what) &&
           kymo_clock_now() < deadline_ns) {
        struct pollfd ready = { .fd = kymo_ipc_host_fd(host), .events = POLLIN };
        poll(&ready, 1,
             (int)(kymo_clock_before(deadline_ns, kymo_clock_now()) / KYMO_MILLISECOND) + 1);
        kymo_ipc_host_poll(host);
    }
}

static void end_recording(struct perfetto *perfetto)
{
    struct kymo_ipc_host *host = kymo_port_host(perfetto->port);
    uint64_t deadline_ns = kymo_clock_now() + ANSWER_TIMEOUT_NS;
    kymo_port_recording_flush(perfetto->recording, 0);
    await(perfetto, KYMO_PORT_FLUSHED, deadline_ns);
    kymo_port_recording_stop(perfetto->recording);
    await(perfetto, KYMO_PORT_STOPPED, deadline_ns);
    kymo_ipc_host_poll(host);
}

/* While commits gather, the port is not watched: each would be a wake-up. */
static void set_watched(struct perfetto *perfetto, bool wanted)
{
    if (wanted == perfetto->is_watched)
        return;
    int fd = kymo_ipc_host_fd(kymo_port_host(perfetto->port));
    struct kymo_error *err = wanted ? kymo_source_watch(&perfetto->source, fd) : NULL;
    if (!wanted)
        kymo_source_unwatch(&perfetto->source, fd);
    perfetto->is_watched = wanted && !err;
    kymo_error_destroy(err); /* the port is then polled at each tick, and tries again */
}

static void drain(struct kymo_source *source, struct kymo_drain *call)
{
    struct perfetto *perfetto = perfetto_of(source);
    uint64_t rest_ns = kymo_ipc_host_poll(kymo_port_host(perfetto->port));
    if (call->flush == KYMO_FLUSH_FINAL)
        end_recording(perfetto);
    if (call->flush) {
        kymo_port_recording_collect(perfetto->recording, call->flush == KYMO_FLUSH_FINAL);
        pthread_mutex_lock(&perfetto->lock);
        perfetto->mailbox.collected_ns = call->now_ns;
        pthread_mutex_unlock(&perfetto->lock);
    }
    perfetto->has_producers = kymo_port_producer(perfetto->port, 0) != NULL;

    set_watched(perfetto, rest_ns < KYMO_MILLISECOND);
    if (rest_ns)
        call->wait_ns = rest_ns < KYMO_MILLISECOND ? 0 : rest_ns;
    call->reduce |= perfetto->is_due;
    perfetto->is_due = false;
}

static void reduce(struct kymo_source *source, KYMO_UNUSED enum kymo_flush flush)
{
    struct perfetto *perfetto = perfetto_of(source);
    pthread_mutex_lock(&perfetto->lock);
    struct mailbox mailbox = perfetto->mailbox;
    perfetto->mailbox = (struct mailbox){ 0 };
    pthread_mutex_unlock(&perfetto->lock);

    KYMO_ARRAY_FOREACH(item, &mailbox.blocks) {
        struct kymo_block *block = kymo_linker_link(perfetto->linker, *item);
        if (perfetto->slow)
            kymo_slow_packets_read(perfetto->slow, (struct kymo_packet_block *)block);
        kymo_source_publish(source, block);
    }
    free(mailbox.blocks.items);
    kymo_source_lose(source, mailbox.lost);

    if (perfetto->slow && mailbox.collected_ns && !mailbox.lost)
        kymo_slow_packets_check(perfetto->slow, mailbox.collected_ns);
    for (size_t i = 0; i < mailbox.request_count; i++) {
        mailbox.requests[i].trigger.detail = mailbox.requests[i].detail;
        kymo_recorder_fire(source->recorder, &mailbox.requests[i].trigger);
    }
}

static struct kymo_error *start(struct kymo_source *source)
{
    struct perfetto *perfetto = perfetto_of(source);
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(source->recorder))
        rule->watched |= rule->kind == KYMO_RULE_SLOW || rule->kind == KYMO_RULE_APP;
    kymo_port_recording_start(perfetto->recording);
    set_watched(perfetto, true);
    return NULL;
}

static bool busy(struct kymo_source *source)
{
    return perfetto_of(source)->has_producers;
}

static void destroy(struct kymo_source *source)
{
    struct perfetto *perfetto = perfetto_of(source);
    set_watched(perfetto, false);
    kymo_port_recording_destroy(perfetto->recording);
    kymo_port_destroy(perfetto->port);
    kymo_private_socket_close(&perfetto->socket);
    KYMO_ARRAY_FOREACH(block, &perfetto->mailbox.blocks)
        kymo_block_unref(*block);
    free(perfetto->mailbox.blocks.items);
    kymo_clock_watch_destroy(perfetto->clock_watch);
    kymo_linker_destroy(perfetto->linker);
    kymo_slow_packets_destroy(perfetto->slow);
    pthread_mutex_destroy(&perfetto->lock);
    free(perfetto);
}

/* In an SDK the most exact pattern decides, not the last, and unlisted categories are on. */
static void put_categories(struct kymo_buffer *config, const char *list)
{
    bool any_included = false, has_catch_all = false;
    for (const char *at = list + strspn(list, ","); *at; at += strspn(at, ",")) {
        bool includes = *at != '-';
        at += !includes;
        size_t size = strcspn(at, ",");
        any_included |= includes;
        has_catch_all |= size == 1 && *at == '*';
        kymo_proto_bytes(config, includes ? SDK_CATEGORIES_ENABLED : SDK_CATEGORIES_DISABLED, at,
                         size);
        at += size;
    }
    if (any_included && !has_catch_all)
        kymo_proto_string(config, SDK_CATEGORIES_DISABLED, "*");
}

static struct kymo_error *create_recording(struct perfetto *perfetto, const char *categories)
{
    KYMO_AUTO_BUFFER struct kymo_buffer config = { 0 };
    kymo_proto_string(&config, SDK_CONFIG_NAME, DATA_SOURCE);
    kymo_proto_uint(&config, SDK_CONFIG_SESSION_ID, 1);
    if (categories) {
        size_t start = kymo_proto_begin(&config, SDK_CONFIG_TRACK_EVENT);
        put_categories(&config, categories);
        kymo_proto_end(&config, start);
    }
    if (config.failed)
        return kymo_error_no_memory();
    struct kymo_port_recording_options options = {
        .requests =
            &(struct kymo_port_request){ DATA_SOURCE, config.data, .config_size = config.size },
        .request_count = 1,
        .ring_bytes = &(size_t){ RING_BYTES },
        .buffer_count = 1,
        .clear_period_ns = CLEAR_PERIOD_NS,
        .context = perfetto,
        .publish = on_block,
    };
    return kymo_port_recording_create(perfetto->port, &options, &perfetto->recording);
}

static struct kymo_error *open_port(struct perfetto *perfetto)
{
    int listener;
    struct kymo_error *err = kymo_private_socket_open(&perfetto->socket, &listener);
    if (err)
        return err;
    snprintf(perfetto->setting, sizeof(perfetto->setting), "PERFETTO_PRODUCER_SOCK_NAME=%s",
             perfetto->socket.name);
    struct kymo_port_options options = { NULL, perfetto, admits, on_trigger };
    return kymo_port_create(&options, listener, &perfetto->port);
}

static struct kymo_error *set_up(struct perfetto *perfetto, struct kymo_recorder *recorder,
                                 const char *categories)
{
    struct kymo_target *target = kymo_recorder_target(recorder);
    const struct kymo_rules *rules = kymo_recorder_rules(recorder);
    perfetto->user = target->user;
    perfetto->app_rule = kymo_rules_find(rules, KYMO_RULE_APP);
    if (kymo_rules_find(rules, KYMO_RULE_SLOW)) {
        perfetto->slow = kymo_slow_packets_create(recorder);
        if (!perfetto->slow)
            return kymo_error_no_memory();
    }
    struct kymo_error *err = kymo_linker_create(kymo_recorder_catalog(recorder), &perfetto->linker);
    if (!err)
        err = kymo_clock_watch_create(kymo_recorder_loop(recorder), &perfetto->clock_watch);
    if (!err)
        err = open_port(perfetto);
    if (!err)
        err = create_recording(perfetto, categories);
    if (!err && !KYMO_ARRAY_PUSH(&target->environment, perfetto->setting))
        err = kymo_error_no_memory();
    return err;
}

struct kymo_error *kymo_perfetto_source_create(struct kymo_recorder *recorder,
                                               const char *categories, struct kymo_source **out)
{
    static const struct kymo_source_type type = {
        .name = "perfetto",
        .only_if_fed = true,
        .start = start,
        .drain = drain,
        .reduce = reduce,
        .busy = busy,
        .destroy = destroy,
    };
    struct perfetto *perfetto = calloc(1, sizeof(*perfetto));
    if (!perfetto)
        return kymo_error_no_memory();
    perfetto->source.type = &type;
    pthread_mutex_init(&perfetto->lock, NULL);
    struct kymo_error *err = set_up(perfetto, recorder, categories);
    if (err)
        destroy(&perfetto->source);
    else
        *out = &perfetto->source;
    return err;
}
