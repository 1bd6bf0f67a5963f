#include "sources/ftrace/feed.h"

#include <sys/queue.h>

#include "sources/ftrace/tap.h"

/* A tap and the feeds that use it. */
struct hub {
    struct kymo_tap tap;
    struct kymo_recorder *recorder;
    TAILQ_HEAD(, kymo_feed) feeds;
    struct kymo_feed *leader; /* drains and dispatches for all */
    uint64_t complete_ns;
};

struct kymo_feed {
    struct hub *hub;
    struct kymo_source *source;
    struct kymo_feed_config config;
    KYMO_ARRAY(struct kymo_format *) formats;
    bool started;
    TAILQ_ENTRY(kymo_feed) link;
};

/* The hub that new shared feeds of its recorder join, until it has been started. */
static struct hub *open_hub;

static void report_loss(void *context, unsigned cpu, uint64_t time_ns, uint64_t events)
{
    struct hub *hub = context;
    struct kymo_feed *feed, *charged = hub->leader;
    TAILQ_FOREACH(feed, &hub->feeds, link) {
        if (feed->started && feed->config.busiest)
            charged = feed;
    }
    TAILQ_FOREACH(feed, &hub->feeds, link) {
        if (feed->started && feed->config.lose)
            feed->config.lose(feed->config.context, cpu, time_ns, feed == charged ? events : 0);
        else if (feed == charged)
            kymo_source_lose(feed->source, events);
    }
}

static void hub_destroy(struct hub *hub)
{
    if (open_hub == hub)
        open_hub = NULL;
    kymo_tap_deinit(&hub->tap);
    kymo_dispatch_deinit(&hub->tap.dispatch);
    free(hub);
}

static struct kymo_error *hub_create(struct kymo_recorder *recorder, enum kymo_feed_kind kind,
                                     const struct kymo_graph_options *graph, struct hub **out)
{
    struct hub *hub = calloc(1, sizeof(*hub));
    if (!hub)
        return kymo_error_no_memory();
    TAILQ_INIT(&hub->feeds);
    hub->recorder = recorder;
    hub->tap.dispatch = (struct kymo_dispatch){ .lose = report_loss, .context = hub };
    struct kymo_error *err = kymo_tap_init(&hub->tap, kind, graph);
    if (!err && kymo_recorder_is_watching(recorder))
        kymo_page_pool_use_heap(hub->tap.pool);
    if (err)
        hub_destroy(hub);
    else
        *out = hub;
    return err;
}

struct kymo_error *kymo_feed_create_graph(struct kymo_source *source,
                                          const struct kymo_feed_config *config,
                                          const struct kymo_graph_options *graph,
                                          struct kymo_feed **out)
{
    struct kymo_error *err = kymo_tracefs_check_pids();
    if (err)
        return err;
    KYMO_AUTO_FREE struct kymo_feed *feed = malloc(sizeof(*feed));
    if (!feed)
        return kymo_error_no_memory();
    *feed = (struct kymo_feed){ .source = source, .config = *config };

    bool shared = config->kind == KYMO_FEED_SHARED;
    if (shared && open_hub && open_hub->recorder == source->recorder)
        feed->hub = open_hub;
    else if ((err = hub_create(source->recorder, config->kind, graph, &feed->hub)))
        return err;
    if (shared)
        open_hub = feed->hub;
    TAILQ_INSERT_TAIL(&feed->hub->feeds, feed, link);
    *out = KYMO_TAKE_PTR(feed);
    return NULL;
}

struct kymo_error *kymo_feed_create(struct kymo_source *source,
                                    const struct kymo_feed_config *config, struct kymo_feed **out)
{
    return kymo_feed_create_graph(source, config, NULL, out);
}

struct kymo_error *kymo_feed_subscribe(struct kymo_feed *feed, const char *event,
                                       const char *filter, kymo_record_handler *handler,
                                       void *context, const struct kymo_format **format)
{
    struct kymo_tap *tap = &feed->hub->tap;
    if (!KYMO_ARRAY_RESERVE(&feed->formats, 1))
        return kymo_error_no_memory();
    struct kymo_format *parsed = NULL;
    struct kymo_error *err = kymo_tracefs_format(tap->instance->root, event, &parsed);
    err = err ?: kymo_dispatch_add(&tap->dispatch, parsed, handler, context);
    if (!err && (err = kymo_instance_enable(tap->instance, event, filter)))
        kymo_dispatch_remove(&tap->dispatch, parsed);
    if (err)
        kymo_format_destroy(parsed);
    else
        *format = feed->formats.items[feed->formats.count++] = parsed;
    return err;
}

int kymo_feed_folder(const struct kymo_feed *feed)
{
    return feed->hub->tap.instance->folder;
}

struct kymo_error *kymo_feed_start(struct kymo_feed *feed)
{
    struct hub *hub = feed->hub;
    feed->started = true;
    if (hub->leader)
        return NULL;
    if (open_hub == hub)
        open_hub = NULL;
    hub->leader = feed;
    return kymo_tap_attach(&hub->tap, feed->source);
}

void kymo_feed_drain(struct kymo_feed *feed, struct kymo_drain *drain)
{
    if (feed == feed->hub->leader)
        kymo_tap_drain(&feed->hub->tap, drain);
}

uint64_t kymo_feed_reduce(struct kymo_feed *feed)
{
    if (feed == feed->hub->leader)
        feed->hub->complete_ns = kymo_tap_reduce(&feed->hub->tap);
    return feed->hub->complete_ns;
}

void kymo_feed_stop(struct kymo_feed *feed)
{
    if (feed == feed->hub->leader)
        kymo_error_destroy(kymo_instance_switch(feed->hub->tap.instance, false));
}

void kymo_feed_destroy(struct kymo_feed *feed)
{
    if (!feed)
        return;
    struct hub *hub = feed->hub;
    if (feed == hub->leader) {
        kymo_tap_detach(&hub->tap);
        hub->leader = NULL;
    }
    KYMO_ARRAY_FOREACH(format, &feed->formats) {
        kymo_dispatch_remove(&hub->tap.dispatch, *format);
        kymo_format_destroy(*format);
    }
    TAILQ_REMOVE(&hub->feeds, feed, link);
    if (TAILQ_EMPTY(&hub->feeds))
        hub_destroy(hub);
    free(feed->formats.items);
    free(feed);
}
