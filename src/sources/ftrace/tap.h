/*
 * The records of one instance, from its per-CPU buffers to a handler for each tracepoint. Sources
 * reach it through a feed.
 *
 * Threads: drain on the drain thread; everything else on the loop thread.
 */
#pragma once

#include <poll.h>
#include <pthread.h>

#include "sources/ftrace/dispatch.h"
#include "sources/ftrace/reader.h"

struct kymo_tap {
    struct kymo_instance *instance;
    struct kymo_dispatch dispatch;

    /* Private. */
    struct kymo_source *source; /* that drains it, once started */
    struct kymo_page_pool *pool;
    struct kymo_cpu_reader *readers;
    struct pollfd *pipes; /* one for each reader; the descriptor is -1 until it is watched */
    size_t reader_count, cpu_pages;
    bool urgent;
    bool by_timer; /* this kernel's poll ignores the watermark */
    _Atomic uint64_t complete_ns;
    atomic_bool finished;
    pthread_t remover;
    bool has_remover;
};

/* The tap must start zeroed. Deinit also follows a failure. */
struct kymo_error *kymo_tap_init(struct kymo_tap *tap, enum kymo_feed_kind kind,
                                 const struct kymo_graph_options *graph);
void kymo_tap_deinit(struct kymo_tap *tap);

/* Turns it on, to be drained by `source` until it is detached. */
struct kymo_error *kymo_tap_attach(struct kymo_tap *tap, struct kymo_source *source);
void kymo_tap_detach(struct kymo_tap *tap);

void kymo_tap_drain(struct kymo_tap *tap, struct kymo_drain *drain);

/* Returns the time up to which every CPU's records have been dispatched. */
uint64_t kymo_tap_reduce(struct kymo_tap *tap);
