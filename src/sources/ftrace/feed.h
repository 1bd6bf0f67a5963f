/*
 * Brings the records of chosen tracepoints to a source, through an ftrace instance.
 *
 * A source calls each function here from its own function of the same name. Handlers run on the
 * loop thread during a reduce; each CPU's records come in time order, on CLOCK_BOOTTIME.
 *
 * Making and removing an instance waits for RCU, about 100 ms in all, and instances wait for one
 * another. So the default sources of a recorder share one. The first of them to start drains and
 * dispatches for all, and a handler may therefore run during an earlier source's reduce.
 *
 * Ownership: the source is borrowed. Threads: as for the source's functions.
 */
#pragma once

#include "recorder/source.h"
#include "sources/ftrace/format.h"
#include "sources/ftrace/graph.h"

enum kymo_feed_kind {
    KYMO_FEED_SHARED,
    KYMO_FEED_BULK,   /* its own instance, for what may flood */
    KYMO_FEED_URGENT, /* its own small instance, where a single record causes a reduce */
};

struct kymo_feed_config {
    enum kymo_feed_kind kind;
    /*
     * Optional: records of a CPU were lost before `time_ns`. The count is of the whole instance,
     * so it goes to the one source that is `busiest`, or else the first; the others get 0.
     */
    void (*lose)(void *context, unsigned cpu, uint64_t time_ns, uint64_t events);
    void *context;
    bool busiest;
};

struct kymo_feed;

/* The record has at least its format's `min_size` bytes. */
typedef void kymo_record_handler(void *context, const struct kymo_record *record);

/* Fails without the right to use tracefs, and in a pid namespace, whose ids ftrace does not use. */
struct kymo_error *kymo_feed_create(struct kymo_source *source,
                                    const struct kymo_feed_config *config, struct kymo_feed **out);

/* The same for a bulk feed that has the function graph, whose events are to be asked for. */
struct kymo_error *kymo_feed_create_graph(struct kymo_source *source,
                                          const struct kymo_feed_config *config,
                                          const struct kymo_graph_options *graph,
                                          struct kymo_feed **out);

/*
 * Before start: asks for `event`, as "GROUP/NAME", under the kernel's `filter` if that is not
 * NULL. KYMO_ERROR_NOT_FOUND if the kernel lacks it. The format lasts as long as the feed.
 */
struct kymo_error *kymo_feed_subscribe(struct kymo_feed *feed, const char *event,
                                       const char *filter, kymo_record_handler *handler,
                                       void *context, const struct kymo_format **format);

/* The instance's folder, borrowed, for further settings. */
int kymo_feed_folder(const struct kymo_feed *feed);

struct kymo_error *kymo_feed_start(struct kymo_feed *feed);
void kymo_feed_drain(struct kymo_feed *feed, struct kymo_drain *drain);

/* Returns the time up to which every CPU's records have been handled. */
uint64_t kymo_feed_reduce(struct kymo_feed *feed);

void kymo_feed_stop(struct kymo_feed *feed);
void kymo_feed_destroy(struct kymo_feed *feed);
