#include "recorder/drainer.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

/* Ahead of the workload, where that is allowed: a late drain loses events. */
#define DRAIN_NICE (-10)

struct kymo_drainer {
    struct kymo_bell *bell;
    struct kymo_source *const *sources;
    int epoll, wake;
    pthread_t thread;
    bool running;

    /* The drain thread's. */
    uint64_t due_ns[KYMO_SOURCES_MAX], tick_ns;

    pthread_mutex_t lock;
    enum kymo_flush requested;
    bool stopping;
    struct kymo_drained drained;
};

struct kymo_error *kymo_drainer_watch(struct kymo_drainer *drainer, struct kymo_source *source,
                                      int fd)
{
    struct epoll_event event = { .events = EPOLLIN | EPOLLET, .data.ptr = source };
    if (epoll_ctl(drainer->epoll, EPOLL_CTL_ADD, fd, &event) < 0)
        return kymo_error_from_errno(errno, "cannot watch a descriptor");
    return NULL;
}

void kymo_drainer_unwatch(struct kymo_drainer *drainer, int fd)
{
    epoll_ctl(drainer->epoll, EPOLL_CTL_DEL, fd, NULL);
}

struct kymo_error *kymo_drainer_create(struct kymo_bell *bell, struct kymo_drainer **out)
{
    struct kymo_drainer *drainer = calloc(1, sizeof(*drainer));
    if (!drainer)
        return kymo_error_no_memory();
    drainer->bell = bell;
    pthread_mutex_init(&drainer->lock, NULL);
    drainer->epoll = epoll_create1(EPOLL_CLOEXEC);
    drainer->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    struct kymo_error *err = drainer->epoll < 0 || drainer->wake < 0
                                 ? kymo_error_from_errno(errno, "cannot set up draining")
                                 : kymo_drainer_watch(drainer, NULL, drainer->wake);
    if (err)
        kymo_drainer_destroy(drainer);
    else
        *out = drainer;
    return err;
}

void kymo_drainer_destroy(struct kymo_drainer *drainer)
{
    if (!drainer)
        return;
    kymo_drainer_stop(drainer);
    kymo_close_fd(&drainer->epoll);
    kymo_close_fd(&drainer->wake);
    pthread_mutex_destroy(&drainer->lock);
    free(drainer);
}

/* Drains the sources that are due, which in a flush is all of them. */
static void drain(struct kymo_drainer *drainer, enum kymo_flush flush, uint64_t now_ns)
{
    uint32_t to_reduce = 0;
    for (unsigned i = KYMO_SOURCES_MAX; i--;) {
        struct kymo_source *source = drainer->sources[i];
        if (!source || (!flush && drainer->due_ns[i] > now_ns))
            continue;
        struct kymo_drain call = { flush, now_ns, KYMO_TICK_NS, flush != KYMO_FLUSH_NONE };
        if (source->type->drain)
            source->type->drain(source, &call);
        drainer->due_ns[i] = now_ns + call.wait_ns;
        to_reduce |= (uint32_t)call.reduce << i;
    }
    if (!to_reduce && !flush)
        return;

    pthread_mutex_lock(&drainer->lock);
    drainer->drained.sources |= to_reduce;
    drainer->drained.flush = KYMO_MAX(drainer->drained.flush, flush);
    if (flush)
        drainer->drained.flush_ns = now_ns;
    pthread_mutex_unlock(&drainer->lock);
    kymo_bell_ring(drainer->bell);
}

static void wait_until_due(struct kymo_drainer *drainer)
{
    uint64_t due_ns = drainer->tick_ns;
    for (unsigned i = 0; i < KYMO_SOURCES_MAX; i++)
        if (drainer->sources[i])
            due_ns = KYMO_MIN(due_ns, drainer->due_ns[i]);
    uint64_t wait_ns = kymo_clock_before(due_ns, kymo_clock_now());

    struct epoll_event events[64];
    int count = epoll_wait(drainer->epoll, events, KYMO_COUNT(events),
                           (int)((wait_ns + KYMO_MILLISECOND - 1) / KYMO_MILLISECOND));
    for (int i = 0; i < count; i++) {
        const struct kymo_source *source = events[i].data.ptr;
        if (source)
            drainer->due_ns[source->index] = 0;
    }
}

static void *run(void *argument)
{
    struct kymo_drainer *drainer = argument;
    setpriority(PRIO_PROCESS, (id_t)gettid(), DRAIN_NICE);
    drainer->tick_ns = kymo_clock_now() + KYMO_TICK_NS;

    for (;;) {
        wait_until_due(drainer);

        pthread_mutex_lock(&drainer->lock);
        enum kymo_flush flush = drainer->requested;
        drainer->requested = KYMO_FLUSH_NONE;
        bool stopping = drainer->stopping;
        pthread_mutex_unlock(&drainer->lock);
        if (stopping)
            return NULL;

        uint64_t now_ns = kymo_clock_now();
        if (!flush && now_ns >= drainer->tick_ns)
            flush = KYMO_FLUSH_TICK;
        if (flush)
            drainer->tick_ns = now_ns + KYMO_TICK_NS;
        drain(drainer, flush, now_ns);
    }
}

struct kymo_error *kymo_drainer_start(struct kymo_drainer *drainer,
                                      struct kymo_source *const sources[KYMO_SOURCES_MAX])
{
    drainer->sources = sources;
    struct kymo_error *err = kymo_thread_start("kymo-drain", run, drainer, &drainer->thread);
    drainer->running = !err;
    return err;
}

void kymo_drainer_stop(struct kymo_drainer *drainer)
{
    if (!drainer->running)
        return;
    pthread_mutex_lock(&drainer->lock);
    drainer->stopping = true;
    pthread_mutex_unlock(&drainer->lock);
    eventfd_write(drainer->wake, 1);
    pthread_join(drainer->thread, NULL);
    drainer->running = false;
}

void kymo_drainer_finish(struct kymo_drainer *drainer)
{
    drain(drainer, KYMO_FLUSH_FINAL, kymo_clock_now());
}

void kymo_drainer_request(struct kymo_drainer *drainer, enum kymo_flush flush)
{
    pthread_mutex_lock(&drainer->lock);
    drainer->requested = KYMO_MAX(drainer->requested, flush);
    pthread_mutex_unlock(&drainer->lock);
    eventfd_write(drainer->wake, 1); /* each write is an edge, so it is never read */
}

struct kymo_drained kymo_drainer_collect(struct kymo_drainer *drainer)
{
    pthread_mutex_lock(&drainer->lock);
    struct kymo_drained drained = drainer->drained;
    drainer->drained = (struct kymo_drained){ 0 };
    pthread_mutex_unlock(&drainer->lock);
    return drained;
}
