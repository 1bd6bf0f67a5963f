#include "sources/procfs/procs.h"

#include <event2/event.h>

#include "recorder/recorder.h"
#include "sources/procfs/connector.h"
#include "sources/procfs/scan.h"

#define POLL_NS (10 * KYMO_MILLISECOND)
/* How long to wait, at the end, for the status of a command that has just been reaped. */
#define LAST_STATUS_NS (100 * KYMO_MILLISECOND)

struct procs {
    struct kymo_source source;
    enum kymo_procs_feed allowed;
    struct kymo_catalog *catalog;
    const struct kymo_target *target;
    struct kymo_lives lives;

    struct kymo_connector *connector;
    struct kymo_task_events events;
    struct kymo_bell bell;

    bool polling;
    struct kymo_poller poller;
    struct event *poll_timer;

    bool whole_machine; /* the feeds also cover what is outside the target */
    bool scan_due;
    bool root_started, root_exited;
    bool drained; /* the drain thread's */
};

static struct procs *procs_of(struct kymo_source *source)
{
    return KYMO_CONTAINER_OF(source, struct procs, source);
}

static void on_fork(struct procs *procs, const struct kymo_task_event *fork)
{
    kymo_catalog_note_clone(procs->catalog, fork->parent_pid, fork->parent_tid, fork->pid,
                            fork->tid, fork->time_ns);
    if (fork->pid == fork->tid)
        kymo_lives_follow(&procs->lives, fork->pid, fork->time_ns, 0);
}

static void on_exec(struct procs *procs, pid_t pid, const char *name, uint64_t time_ns)
{
    kymo_catalog_note_exec(procs->catalog, pid, name, time_ns);
    /* The time that the command spent waiting for the sources is not part of its life. */
    bool first = procs->target->kind == KYMO_TARGET_COMMAND && pid == procs->target->pid &&
                 !procs->root_started;
    procs->root_started |= first;
    kymo_lives_follow(&procs->lives, pid, time_ns, first ? time_ns : 0);
}

static void on_connector_event(struct procs *procs, const struct kymo_task_event *event)
{
    struct kymo_catalog *catalog = procs->catalog;
    switch (event->kind) {
    case KYMO_TASK_FORK:
        on_fork(procs, event);
        break;
    case KYMO_TASK_EXEC:
        on_exec(procs, event->pid, event->name, event->time_ns);
        kymo_catalog_note_command(catalog, event->pid, event->command, event->command_size,
                                  event->time_ns);
        break;
    case KYMO_TASK_NAME:
        kymo_catalog_note_name(catalog, event->pid, event->tid, event->name, event->time_ns);
        break;
    case KYMO_TASK_USER:
        kymo_catalog_note_user(catalog, event->pid, event->user, event->time_ns);
        break;
    case KYMO_TASK_EXIT:
        kymo_catalog_note_exit(catalog, event->pid, event->tid, event->time_ns);
        kymo_lives_note_status(&procs->lives, event->pid, event->tid, event->wait_status,
                               event->time_ns);
        procs->root_exited |= event->tid == procs->target->pid;
        break;
    }
    if (event->inner_tid)
        kymo_catalog_note_inner_tid(catalog, event->pid, event->tid, event->inner_tid,
                                    event->time_ns);
}

static void note_loss(struct procs *procs, uint64_t events)
{
    kymo_source_lose(&procs->source, events);
    procs->scan_due |= events != 0;
}

static void read_feeds(void *context)
{
    struct procs *procs = context;
    if (!procs->connector)
        return;
    kymo_connector_take(procs->connector, &procs->events);
    KYMO_ARRAY_FOREACH(event, &procs->events)
        on_connector_event(procs, event);
    note_loss(procs, procs->events.lost);
}

static void follow(struct kymo_process *process, void *connector)
{
    kymo_connector_follow(connector, process->pid, kymo_process_is_nested(process));
}

/* Catches up with what is older than the feeds, or was lost from them. */
static void scan(struct procs *procs)
{
    procs->scan_due = false;
    kymo_scan(procs->source.recorder, procs->whole_machine, NULL, NULL);
    if (procs->connector)
        kymo_catalog_each_in_target(procs->catalog, follow, procs->connector);
}

static void on_poll(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *poller)
{
    kymo_poller_poll(poller, true);
}

static struct kymo_error *start_polling(struct procs *procs)
{
    struct kymo_recorder *recorder = procs->source.recorder;
    if (!kymo_namespaces()->own_proc)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "/proc does not show this pid namespace; mount it afresh, as "
                                 "`unshare --mount-proc` does");
    procs->polling = true;
    procs->poller.lives = &procs->lives;
    kymo_poller_poll(&procs->poller, false);
    kymo_recorder_note(recorder, "processes were polled, so the shortest may be missing; "
                                 "`kymo doctor` says how to get them all");
    if (kymo_recorder_is_watching(recorder))
        return NULL;
    procs->poll_timer =
        event_new(kymo_recorder_loop(recorder), -1, EV_PERSIST, on_poll, &procs->poller);
    struct timeval period = kymo_timeval(POLL_NS);
    return procs->poll_timer && !event_add(procs->poll_timer, &period) ? NULL
                                                                       : kymo_error_no_memory();
}

static struct kymo_error *start_connector(struct procs *procs)
{
    struct kymo_connector_options options = { procs->target, false, &procs->bell };
    struct kymo_error *err = kymo_connector_create(&options, &procs->connector);
    if (err)
        return err;
    if (procs->target->pid)
        kymo_connector_follow(procs->connector, procs->target->pid, false);
    struct kymo_rule *crash =
        kymo_rules_find(kymo_recorder_rules(procs->source.recorder), KYMO_RULE_CRASH);
    if (crash)
        crash->watched = true;
    procs->lives.crash = crash;
    return NULL;
}

/* Tries a feed if it is allowed. Its failure is an error only if it was the one asked for. */
static struct kymo_error *try_feed(struct procs *procs, enum kymo_procs_feed feed,
                                   struct kymo_error *(*start_feed)(struct procs *))
{
    if (procs->allowed == feed)
        return start_feed(procs);
    if (procs->allowed == KYMO_PROCS_ANY)
        kymo_error_destroy(start_feed(procs));
    return NULL;
}

static struct kymo_error *start(struct kymo_source *source)
{
    struct procs *procs = procs_of(source);
    struct kymo_error *err =
        kymo_bell_init(&procs->bell, kymo_recorder_loop(source->recorder), read_feeds, procs);
    if (!err)
        err = try_feed(procs, KYMO_PROCS_CONNECTOR, start_connector);
    if (err)
        return err;

    /* Other users get no scheduling data about the rest of the machine, so need no names. */
    procs->whole_machine = geteuid() == 0;
    procs->scan_due = procs->whole_machine || procs->target->kind != KYMO_TARGET_COMMAND;
    if (procs->target->pid)
        kymo_lives_follow(&procs->lives, procs->target->pid, kymo_clock_now(), 0);
    return procs->connector ? NULL : start_polling(procs);
}

/* The first reduce, which scans /proc, comes as soon as the command has been let go. */
static void drain(struct kymo_source *source, struct kymo_drain *drain)
{
    struct procs *procs = procs_of(source);
    drain->reduce |= !procs->drained;
    procs->drained = true;
}

static void reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct procs *procs = procs_of(source);
    if (procs->polling && procs->target->kind == KYMO_TARGET_COMMAND && !procs->root_started) {
        procs->root_started = true;
        kymo_lives_follow(&procs->lives, procs->target->pid, kymo_clock_now(), kymo_clock_now());
    }
    read_feeds(procs);
    if (procs->scan_due)
        scan(procs);
    if (procs->polling)
        kymo_poller_poll(&procs->poller, false);
    if (flush)
        kymo_lives_flush(&procs->lives, flush);
}

static void stop(struct kymo_source *source)
{
    struct procs *procs = procs_of(source);
    if (procs->poll_timer)
        event_del(procs->poll_timer);
    if (!procs->connector || !procs->target->pid)
        return;

    /* The kernel tells a process's parent of its end before it tells the connector. */
    struct kymo_task_stat stat;
    if (kymo_task_stat_read(procs->target->pid, procs->target->pid, &stat) && stat.state != 'Z')
        return;
    uint64_t deadline_ns = kymo_clock_now() + LAST_STATUS_NS;
    for (read_feeds(procs); !procs->root_exited && kymo_clock_now() < deadline_ns;
         read_feeds(procs))
        usleep(100);
}

static void destroy(struct kymo_source *source)
{
    struct procs *procs = procs_of(source);
    kymo_connector_destroy(procs->connector);
    kymo_task_events_deinit(&procs->events);
    kymo_bell_deinit(&procs->bell);
    if (procs->poll_timer)
        event_free(procs->poll_timer);
    kymo_poller_deinit(&procs->poller);
    kymo_lives_deinit(&procs->lives);
    free(procs);
}

struct kymo_error *kymo_procs_create(struct kymo_recorder *recorder, enum kymo_procs_feed feed,
                                     struct kymo_source **out)
{
    static const struct kymo_source_type type = {
        .name = "procs",
        .start = start,
        .drain = drain,
        .reduce = reduce,
        .stop = stop,
        .destroy = destroy,
    };
    struct procs *procs = malloc(sizeof(*procs));
    if (!procs)
        return kymo_error_no_memory();
    *procs = (struct procs){
        .source = { &type, recorder },
        .allowed = feed,
        .catalog = kymo_recorder_catalog(recorder),
        .target = kymo_recorder_target(recorder),
        .lives = { .source = &procs->source },
    };
    *out = &procs->source;
    return NULL;
}
