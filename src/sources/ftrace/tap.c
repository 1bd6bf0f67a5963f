#include "sources/ftrace/tap.h"

#include "base/cpus.h"
#include "base/file.h"
#include "base/proc.h"
#include "recorder/thread.h"

/* Kernel memory for all CPUs of an instance, and as much again in the pool during a burst. */
#define BUDGET (64 * KYMO_MIB)
#define WAKE_PERCENT 20
#define TIMER_NS (20 * KYMO_MILLISECOND)

static const size_t most_cpu_bytes[] = {
    [KYMO_FEED_SHARED] = 4 * KYMO_MIB,
    [KYMO_FEED_BULK] = 8 * KYMO_MIB,
    [KYMO_FEED_URGENT] = 256 * KYMO_KIB,
};

/*
 * Before Linux 6.1 one record makes a pipe readable. Waking for each would cost more than the
 * records do, and the wake-ups are themselves scheduling events.
 */
static bool ignores_watermark(struct kymo_tap *tap)
{
    kymo_error_destroy(kymo_instance_switch(tap->instance, true));
    kymo_error_destroy(kymo_file_write(tap->instance->folder, "trace_marker", "probe"));
    kymo_error_destroy(kymo_instance_switch(tap->instance, false));
    bool readable = false;
    for (size_t i = 0; i < tap->reader_count; i++) {
        struct pollfd pipe = { tap->readers[i].pipe, POLLIN, 0 };
        readable |= poll(&pipe, 1, 0) > 0 && pipe.revents == POLLIN;
        kymo_cpu_reader_drain(&tap->readers[i], tap->pool, 1);
    }
    kymo_page_pool_commit(tap->pool);
    kymo_page_pool_release(tap->pool, kymo_page_pool_take(tap->pool));
    return readable;
}

static struct kymo_error *open_readers(struct kymo_tap *tap)
{
    tap->readers = calloc(tap->instance->cpus.count, sizeof(*tap->readers));
    tap->pipes = calloc(tap->instance->cpus.count, sizeof(*tap->pipes));
    if (!tap->readers || !tap->pipes)
        return kymo_error_no_memory();
    KYMO_ARRAY_FOREACH(cpu, &tap->instance->cpus) {
        size_t i = tap->reader_count++;
        tap->pipes[i] = (struct pollfd){ -1, POLLIN, 0 };
        struct kymo_error *err = kymo_cpu_reader_init(&tap->readers[i], tap->instance, *cpu);
        if (err)
            return err;
    }
    return NULL;
}

struct kymo_error *kymo_tap_init(struct kymo_tap *tap, enum kymo_feed_kind kind,
                                 const struct kymo_graph_options *graph)
{
    bool urgent = kind == KYMO_FEED_URGENT;
    struct kymo_instance_config config = {
        .cpu_bytes =
            kymo_instance_cpu_bytes(BUDGET, most_cpu_bytes[kind], kymo_cpus_count_present()),
        .wake_percent = urgent ? 0 : WAKE_PERCENT,
        .keeps_time = true,
        .graph = graph,
    };
    struct kymo_error *err = kymo_instance_create(&config, &tap->instance);
    if (err)
        return err;
    tap->urgent = urgent;
    tap->dispatch.layout = tap->instance->layout;
    tap->dispatch.offset_ns = kymo_namespaces()->boottime_offset_ns;
    /* The kernel's pages and the reader's spare, and some for what arrives meanwhile. */
    tap->cpu_pages = 2 * config.cpu_bytes / tap->instance->layout.size + 4;
    err = kymo_page_pool_create(tap->instance->layout.size, BUDGET, &tap->pool);
    err = err ?: open_readers(tap);
    if (!err)
        tap->by_timer = ignores_watermark(tap) && !urgent;
    return err;
}

static void close_readers(struct kymo_tap *tap)
{
    kymo_tap_detach(tap);
    for (; tap->reader_count; tap->reader_count--)
        kymo_cpu_reader_deinit(&tap->readers[tap->reader_count - 1]);
}

static void *remove_instance(void *instance)
{
    kymo_instance_destroy(instance);
    return NULL;
}

void kymo_tap_deinit(struct kymo_tap *tap)
{
    close_readers(tap);
    if (tap->has_remover)
        pthread_join(tap->remover, NULL);
    else
        kymo_instance_destroy(tap->instance);
    kymo_page_pool_destroy(tap->pool);
    free(tap->readers);
    free(tap->pipes);
}

/* A pipe cannot be polled until its CPU has first come online. */
static struct kymo_error *watch_new_pipes(struct kymo_tap *tap)
{
    for (size_t i = 0; !tap->by_timer && i < tap->reader_count; i++) {
        if (tap->pipes[i].fd >= 0 || !tap->readers[i].has_buffer)
            continue;
        struct kymo_error *err = kymo_source_watch(tap->source, tap->readers[i].pipe);
        if (err)
            return err;
        tap->pipes[i].fd = tap->readers[i].pipe;
    }
    return NULL;
}

struct kymo_error *kymo_tap_attach(struct kymo_tap *tap, struct kymo_source *source)
{
    tap->source = source;
    return watch_new_pipes(tap) ?: kymo_instance_switch(tap->instance, true);
}

void kymo_tap_detach(struct kymo_tap *tap)
{
    for (size_t i = 0; i < tap->reader_count; i++) {
        if (tap->pipes[i].fd >= 0)
            kymo_source_unwatch(tap->source, kymo_take_fd(&tap->pipes[i].fd));
    }
}

void kymo_tap_drain(struct kymo_tap *tap, struct kymo_drain *drain)
{
    bool all = drain->flush != KYMO_FLUSH_NONE || tap->by_timer;
    if (!all && poll(tap->pipes, tap->reader_count, 0) <= 0)
        return;
    for (size_t i = 0; i < tap->reader_count; i++) {
        if (all || tap->pipes[i].revents)
            kymo_cpu_reader_drain(&tap->readers[i], tap->pool, tap->cpu_pages);
    }
    bool any = kymo_page_pool_commit(tap->pool);
    drain->reduce |= any;
    if (drain->flush == KYMO_FLUSH_TICK)
        kymo_page_pool_trim(tap->pool);
    /* A pipe that is not watched is still read at every tick, which bounds a flood's wake-ups. */
    if (any && tap->urgent)
        kymo_tap_detach(tap);
    else if (drain->flush == KYMO_FLUSH_TICK)
        kymo_error_destroy(watch_new_pipes(tap));

    /* The kernel wakes once for each poll that found nothing, so this one asks for the next. */
    if (tap->by_timer)
        drain->wait_ns = KYMO_MIN(drain->wait_ns, TIMER_NS);
    else if (poll(tap->pipes, tap->reader_count, 0) > 0)
        drain->wait_ns = KYMO_MIN(drain->wait_ns, KYMO_MILLISECOND);

    /* These pair with the acquires in kymo_tap_reduce(): it sees the commit, and the readers. */
    if (all)
        atomic_store_explicit(&tap->complete_ns, drain->now_ns, memory_order_release);
    if (drain->flush == KYMO_FLUSH_FINAL)
        atomic_store_explicit(&tap->finished, true, memory_order_release);
}

/* Removal takes long but no CPU, so it goes on while the trace is written and others stop. */
static void finish(struct kymo_tap *tap, uint64_t time_ns)
{
    for (size_t i = 0; i < tap->reader_count; i++) {
        uint64_t lost = kymo_cpu_reader_finish(&tap->readers[i]);
        if (lost)
            tap->dispatch.lose(tap->dispatch.context, tap->readers[i].cpu, time_ns, lost);
    }
    close_readers(tap);
    struct kymo_error *err =
        kymo_thread_start("kymo-ftrace", remove_instance, tap->instance, &tap->remover);
    tap->has_remover = !err;
    kymo_error_destroy(err);
}

uint64_t kymo_tap_reduce(struct kymo_tap *tap)
{
    /* These pair with the releases in kymo_tap_drain(). */
    bool finished = atomic_exchange_explicit(&tap->finished, false, memory_order_acquire);
    uint64_t complete_ns = atomic_load_explicit(&tap->complete_ns, memory_order_acquire);

    struct kymo_page_block *blocks = kymo_page_pool_take(tap->pool);
    for (const struct kymo_page_block *block = blocks; block; block = block->next) {
        for (size_t i = 0; i < block->count; i++)
            kymo_dispatch_page(&tap->dispatch, block->pages + i * tap->dispatch.layout.size,
                               &block->labels[i]);
    }
    kymo_page_pool_release(tap->pool, blocks);
    if (finished)
        finish(tap, complete_ns);
    return complete_ns;
}
