#include "sources/procfs/connector.h"

#include <limits.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/wait.h>

#include "base/cgroup.h"
#include "base/clock.h"
#include "base/map.h"
#include "base/units.h"
#include "recorder/catalog.h"
#include "recorder/thread.h"

#define LAST_REPORT_NS (100 * KYMO_MILLISECOND)
/* A flight recorder whose target has been quiet this long takes others' events in batches. */
#define QUIET_NS KYMO_SECOND
#define NAP_MS 20
#define READY_AT_EVENTS 1024
#define EVENT_LIMIT 65536
#define COMMANDS_LIMIT (8 * KYMO_MIB)

struct kymo_connector {
    struct kymo_source *source;
    const struct kymo_target *target;
    int socket, stop, ready;
    pthread_t thread;
    bool running;
    atomic_bool skips_threads;
    char *cgroup;

    /* Held to read the socket, which keeps events in order, but never to read /proc. */
    pthread_mutex_t lock;
    struct kymo_task_events events;
    size_t command_bytes;
    struct kymo_map followed;                  /* the pids that descend from the target */
    struct kymo_map nested;                    /* the target's pids that are in a pid namespace */
    KYMO_ARRAY(struct kymo_task_event) unread; /* those for which /proc has more to tell */
    bool filtered, target_exited;
    uint64_t active_ns; /* the target's latest event */
};

bool kymo_is_crash(int wait_status)
{
    return WIFSIGNALED(wait_status) && kymo_signal_dumps_core(WTERMSIG(wait_status));
}

static void push(struct kymo_connector *connector, struct kymo_task_event *event)
{
    struct kymo_task_events *events = &connector->events;
    if (connector->command_bytes + event->command_size > COMMANDS_LIMIT) {
        free(KYMO_TAKE_PTR(event->command));
        event->command_size = 0;
    }
    if (events->count < EVENT_LIMIT && KYMO_ARRAY_PUSH(events, *event)) {
        connector->command_bytes += event->command_size;
    } else {
        free(event->command);
        events->lost++;
    }
    if (events->count % READY_AT_EVENTS == 0 || kymo_is_crash(event->wait_status))
        eventfd_write(connector->ready, 1);
}

static void inherit(struct kymo_map *pids, const struct kymo_task_event *fork)
{
    if (kymo_map_get_number(pids, (uint64_t)fork->parent_pid))
        kymo_map_put_number(pids, (uint64_t)fork->pid, 1);
    else
        kymo_map_remove(pids, (uint64_t)fork->pid);
}

static void accept_event(struct kymo_connector *connector, struct kymo_task_event *event)
{
    uint64_t pid = (uint64_t)event->pid;
    if (event->pid == event->tid && event->kind == KYMO_TASK_FORK) {
        inherit(&connector->followed, event);
        inherit(&connector->nested, event);
    } else if (event->pid == event->tid && event->kind == KYMO_TASK_EXIT) {
        connector->target_exited |= event->pid == connector->target->pid;
        kymo_map_remove(&connector->followed, pid);
        kymo_map_remove(&connector->nested, pid);
    }
    push(connector, event);
    if (kymo_map_get_number(&connector->followed, pid))
        connector->active_ns = event->time_ns;

    bool wanted = event->kind == KYMO_TASK_EXEC ||
                  (event->kind == KYMO_TASK_FORK && kymo_map_get_number(&connector->nested, pid));
    if (wanted && connector->unread.count < READY_AT_EVENTS)
        (void)KYMO_ARRAY_PUSH(&connector->unread, *event);
}

/* Reads some events. False once there are no more. */
static bool receive(struct kymo_connector *connector)
{
    struct kymo_task_batch batch;
    kymo_task_socket_read(connector->socket, &batch);
    connector->events.lost += batch.overflowed;
    for (size_t i = 0; i < batch.count; i++)
        accept_event(connector, &batch.events[i]);
    return batch.more;
}

static bool is_in_target(const struct kymo_connector *connector, pid_t pid, bool followed)
{
    char cgroup[PATH_MAX];
    if (connector->cgroup)
        return kymo_cgroup_of(pid, cgroup, sizeof(cgroup)) &&
               kymo_cgroup_contains(connector->cgroup, cgroup);
    return followed || connector->target->kind == KYMO_TARGET_MACHINE;
}

/* Adds what only /proc knows to a copy of an event. False if there was nothing. */
static bool catch_details(const struct kymo_connector *connector, struct kymo_task_event *event,
                          bool followed)
{
    bool exec = event->kind == KYMO_TASK_EXEC;
    bool in_target = !exec || is_in_target(connector, event->pid, followed);
    if (exec && in_target) {
        char command[KYMO_COMMAND_LIMIT];
        size_t size = kymo_proc_read(event->pid, 0, "cmdline", command, sizeof(command));
        event->command = size ? malloc(size) : NULL;
        if (event->command)
            memcpy(event->command, command, event->command_size = size);
    }
    struct kymo_task_stat stat;
    if (exec && (in_target || !connector->skips_threads) &&
        kymo_task_stat_read(event->pid, event->pid, &stat))
        memcpy(event->name, stat.name, sizeof(event->name));
    struct kymo_task_status status;
    if (in_target && kymo_task_status_read(event->tid, &status))
        event->inner_tid = status.inner_tid;
    return event->command || *event->name || event->inner_tid;
}

/* From here on, the ids that a nested process's threads have inside are worth catching. */
static void mark_nested(struct kymo_connector *connector, pid_t pid)
{
    kymo_map_put_number(&connector->nested, (uint64_t)pid, 1);
    if (connector->filtered)
        kymo_task_socket_filter(connector->socket, false);
    connector->filtered = false;
}

static void *run(void *argument)
{
    struct kymo_connector *connector = argument;
    /* Where that is allowed: it races against programs that live for under a millisecond. */
    pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){ 1 });

    bool may_nap = kymo_recorder_is_watching(connector->source->recorder) &&
                   connector->target->kind != KYMO_TARGET_MACHINE;
    struct pollfd fds[] = { { connector->socket, POLLIN, 0 }, { connector->stop, POLLIN, 0 } };
    while (poll(fds, KYMO_COUNT(fds), -1) >= 0 && !fds[1].revents) {
        pthread_mutex_lock(&connector->lock);
        bool more = receive(connector);
        for (size_t i = 0; i < connector->unread.count; i++) {
            struct kymo_task_event event = connector->unread.items[i];
            bool followed = kymo_map_get_number(&connector->followed, (uint64_t)event.pid);
            pthread_mutex_unlock(&connector->lock);
            bool caught = catch_details(connector, &event, followed);
            pthread_mutex_lock(&connector->lock);
            if (event.command)
                connector->active_ns = event.time_ns;
            if (event.inner_tid)
                mark_nested(connector, event.pid);
            event.is_repeat = true;
            if (caught)
                push(connector, &event);
        }
        connector->unread.count = 0;
        bool quiet = kymo_clock_now() > connector->active_ns + QUIET_NS;
        pthread_mutex_unlock(&connector->lock);
        if (may_nap && quiet && !more)
            poll(&fds[1], 1, NAP_MS);
    }
    return NULL;
}

struct kymo_error *kymo_connector_create(struct kymo_source *source, struct kymo_connector **out)
{
    struct kymo_connector *connector = malloc(sizeof(*connector));
    if (!connector)
        return kymo_error_no_memory();
    *connector = (struct kymo_connector){
        .source = source,
        .target = kymo_recorder_target(source->recorder),
        .socket = -1,
        .active_ns = kymo_clock_now(),
        .stop = eventfd(0, EFD_CLOEXEC),
        .ready = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
    };
    pthread_mutex_init(&connector->lock, NULL);

    struct kymo_error *err = connector->stop < 0 || connector->ready < 0
                                 ? kymo_error_from_errno(errno, "cannot create an eventfd")
                                 : kymo_task_socket_open(&connector->socket);
    if (!err)
        err = kymo_source_watch(source, connector->ready);
    if (!err && connector->target->kind == KYMO_TARGET_CGROUP)
        err = kymo_cgroup_name(connector->target->cgroup, &connector->cgroup);
    if (!err)
        err = kymo_thread_start("kymo-procs", run, connector, &connector->thread);
    connector->running = !err;
    if (err)
        kymo_connector_destroy(connector);
    else
        *out = connector;
    return err;
}

void kymo_connector_destroy(struct kymo_connector *connector)
{
    if (!connector)
        return;
    if (connector->running) {
        eventfd_write(connector->stop, 1);
        pthread_join(connector->thread, NULL);
    }
    kymo_task_socket_close(&connector->socket);
    kymo_close_fd(&connector->stop);
    if (connector->ready >= 0)
        kymo_source_unwatch(connector->source, connector->ready);
    kymo_close_fd(&connector->ready);
    kymo_task_events_deinit(&connector->events);
    kymo_map_deinit(&connector->followed);
    kymo_map_deinit(&connector->nested);
    free(connector->unread.items);
    free(connector->cgroup);
    pthread_mutex_destroy(&connector->lock);
    free(connector);
}

void kymo_connector_skip_threads(struct kymo_connector *connector)
{
    pthread_mutex_lock(&connector->lock);
    connector->skips_threads = connector->filtered = true;
    kymo_task_socket_filter(connector->socket, true);
    pthread_mutex_unlock(&connector->lock);
}

void kymo_connector_follow(struct kymo_connector *connector, pid_t pid, bool nested)
{
    pthread_mutex_lock(&connector->lock);
    kymo_map_put_number(&connector->followed, (uint64_t)pid, 1);
    if (nested)
        mark_nested(connector, pid);
    pthread_mutex_unlock(&connector->lock);
}

static void clear(struct kymo_task_events *events)
{
    KYMO_ARRAY_FOREACH(event, events)
        free(event->command);
    events->count = events->lost = 0;
}

void kymo_connector_await_exit(struct kymo_connector *connector)
{
    pid_t pid = connector->target->pid;
    struct kymo_task_stat stat;
    if (!pid || (kymo_task_stat_read(pid, pid, &stat) && !stat.is_exiting))
        return;
    uint64_t deadline_ns = kymo_clock_now() + LAST_REPORT_NS;
    for (bool exited = false; !exited && kymo_clock_now() < deadline_ns;) {
        pthread_mutex_lock(&connector->lock);
        receive(connector);
        exited = connector->target_exited;
        pthread_mutex_unlock(&connector->lock);
        if (!exited)
            usleep(100);
    }
}

static int compare_times(const void *left, const void *right)
{
    const struct kymo_task_event *a = left, *b = right;
    return KYMO_COMPARE(a->time_ns, b->time_ns);
}

void kymo_connector_take(struct kymo_connector *connector, uint64_t until_ns,
                         struct kymo_task_events *events)
{
    clear(events);
    pthread_mutex_lock(&connector->lock);
    while (receive(connector) && connector->events.count < EVENT_LIMIT) {
    }
    size_t kept = 0;
    KYMO_ARRAY_FOREACH(event, &connector->events) {
        if (event->time_ns <= until_ns && KYMO_ARRAY_PUSH(events, *event))
            connector->command_bytes -= event->command_size;
        else
            connector->events.items[kept++] = *event;
    }
    KYMO_ARRAY_TRIM(&connector->events);
    KYMO_ARRAY_TRIM(events);
    connector->events.count = kept;
    events->lost = connector->events.lost;
    connector->events.lost = 0;
    pthread_mutex_unlock(&connector->lock);
    KYMO_ARRAY_SORT(events, compare_times);
}

void kymo_task_events_deinit(struct kymo_task_events *events)
{
    clear(events);
    free(events->items);
}
