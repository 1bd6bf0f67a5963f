#include "sources/procfs/procs.h"

#include <event2/event.h>
#include <signal.h>

#include "recorder/recorder.h"
#include "sources/perf/feed.h"
#include "sources/procfs/connector.h"
#include "sources/procfs/scan.h"

/* Rings start at the smaller size where CPUs are many, or where users share locked memory. */
#define SMALL_RING (64 * KYMO_KIB)
#define LARGE_RING (256 * KYMO_KIB)
#define FEW_CPUS 16
#define RING_LIMIT (2 * KYMO_MIB)
#define EXEC_LASTS_NS KYMO_MILLISECOND
#define POLL_NS (10 * KYMO_MILLISECOND)

struct procs {
    struct kymo_source source;
    enum kymo_procs_feed allowed;
    struct kymo_catalog *catalog;
    const struct kymo_target *target;
    struct kymo_lives lives;

    struct kymo_perf_feed *perf;
    struct kymo_map perf_execs; /* the pids whose exec the connector has yet to report */

    struct kymo_connector *connector;
    struct kymo_task_events events;
    size_t events_applied;

    bool polling;
    struct kymo_poller poller;
    struct event *poll_timer;

    bool whole_machine;  /* tasks outside the target are named too */
    bool perf_inherited; /* perf follows only the target's own tasks */
    bool scan_due;
    _Atomic uint64_t released_ns; /* the first drain's time, when the command is let go */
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
        kymo_lives_follow(&procs->lives, fork->pid, fork->time_ns, fork->time_ns);
}

static void on_exec(struct procs *procs, pid_t pid, const char *name, uint64_t time_ns)
{
    kymo_catalog_note_exec(procs->catalog, pid, name, time_ns);
    /* The time that the command spent waiting for the sources is not part of its life. */
    if (procs->target->kind == KYMO_TARGET_COMMAND && pid == procs->target->pid &&
        !procs->lives.earliest_ns)
        procs->lives.earliest_ns = time_ns;
    kymo_lives_follow(&procs->lives, pid, time_ns, 0);
}

/*
 * perf has the same exec with an earlier time, and always with its name. But it misses those on a
 * CPU that has only just come online, and those that a full ring lost.
 */
static void on_connector_exec(struct procs *procs, const struct kymo_task_event *exec)
{
    pid_t pid = exec->pid;
    struct kymo_task_stat stat;
    if (!procs->perf)
        on_exec(procs, pid, exec->name, exec->time_ns);
    else if (exec->is_repeat || procs->perf_inherited)
        kymo_catalog_note_name(procs->catalog, pid, pid, exec->name, exec->time_ns);
    else if (kymo_map_get_number(&procs->perf_execs, (uint64_t)pid))
        kymo_map_remove(&procs->perf_execs, (uint64_t)pid);
    else if (kymo_task_stat_read(pid, pid, &stat) && stat.start_ns <= exec->time_ns)
        on_exec(procs, pid, stat.name, exec->time_ns);
    else
        on_exec(procs, pid, "", exec->time_ns);
    kymo_catalog_note_command(procs->catalog, pid, exec->command, exec->command_size,
                              exec->time_ns);
}

static void on_connector_event(struct procs *procs, const struct kymo_task_event *event)
{
    struct kymo_catalog *catalog = procs->catalog;
    switch (event->kind) {
    case KYMO_TASK_FORK:
        on_fork(procs, event);
        break;
    case KYMO_TASK_EXEC:
        on_connector_exec(procs, event);
        break;
    case KYMO_TASK_NAME:
        kymo_catalog_note_name(catalog, event->pid, event->tid, event->name, event->time_ns);
        break;
    case KYMO_TASK_USER:
        kymo_catalog_note_user(catalog, event->pid, event->user, event->time_ns);
        break;
    case KYMO_TASK_CRASH:
        kymo_lives_note_crash(&procs->lives, event->pid, event->tid, event->time_ns);
        break;
    case KYMO_TASK_EXIT:
        kymo_map_remove(&procs->perf_execs, (uint64_t)event->tid);
        kymo_catalog_note_exit(catalog, event->pid, event->tid, event->time_ns);
        kymo_lives_note_status(&procs->lives, event->pid, event->tid, event->wait_status,
                               event->time_ns);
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

static void apply_connector_events(struct procs *procs, uint64_t until_ns)
{
    const struct kymo_task_events *events = &procs->events;
    while (procs->events_applied < events->count &&
           events->items[procs->events_applied].time_ns <= until_ns)
        on_connector_event(procs, &events->items[procs->events_applied++]);
}

/* Without the connector, what only /proc knows must be read as soon as perf reports a task. */
static void catch_command(struct procs *procs, const struct kymo_perf_record *exec)
{
    const struct kymo_process *process =
        kymo_catalog_process(procs->catalog, exec->pid, exec->time_ns);
    /* The record comes early in the exec, before the arguments are in place. */
    while (process && process->in_target && !kymo_scan_command(procs->catalog, exec->pid) &&
           kymo_clock_now() < exec->time_ns + EXEC_LASTS_NS && tgkill(exec->pid, exec->pid, 0) == 0)
        usleep(20);
}

static void catch_inner_tid(struct procs *procs, const struct kymo_perf_record *fork)
{
    const struct kymo_process *process =
        kymo_catalog_process(procs->catalog, fork->pid, fork->time_ns);
    struct kymo_task_status status;
    if (process && process->in_target &&
        (fork->pid == fork->tid || kymo_process_is_nested(process)) &&
        kymo_task_status_read(fork->tid, &status) && status.pid == fork->pid && status.inner_tid)
        kymo_catalog_note_inner_tid(procs->catalog, fork->pid, fork->tid, status.inner_tid,
                                    fork->time_ns);
}

static void on_perf_exit(struct procs *procs, const struct kymo_perf_record *exit)
{
    /* An inherited event also reports an exit when its task runs a setuid program. */
    struct kymo_task_stat stat;
    if (procs->perf_inherited && exit->pid == exit->tid &&
        kymo_task_stat_read(exit->pid, exit->pid, &stat) && !stat.is_exiting &&
        stat.start_ns <= exit->time_ns) {
        on_exec(procs, exit->pid, stat.name, exit->time_ns);
        return;
    }
    kymo_catalog_note_exit(procs->catalog, exit->pid, exit->tid, exit->time_ns);
    if (exit->pid == exit->tid)
        kymo_lives_note_end(&procs->lives, exit->pid, exit->time_ns);
}

static void on_perf_record(void *context, const struct kymo_perf_record *record)
{
    struct procs *procs = context;
    apply_connector_events(procs, record->time_ns);
    if (record->type == PERF_RECORD_LOST)
        note_loss(procs, record->lost);
    /* A task outside this pid namespace has no id here. */
    if (record->pid <= 0 || record->tid <= 0)
        return;

    if (record->type == PERF_RECORD_FORK) {
        on_fork(procs, &(struct kymo_task_event){ KYMO_TASK_FORK, record->pid, record->tid,
                                                  record->other.pid, record->other.tid,
                                                  .time_ns = record->time_ns });
        if (!procs->connector)
            catch_inner_tid(procs, record);
    } else if (record->type == PERF_RECORD_COMM && record->misc & PERF_RECORD_MISC_COMM_EXEC) {
        on_exec(procs, record->pid, record->comm, record->time_ns);
        if (!procs->connector)
            catch_command(procs, record);
        else if (!procs->perf_inherited)
            kymo_map_put_number(&procs->perf_execs, (uint64_t)record->pid, 1);
    } else if (record->type == PERF_RECORD_COMM) {
        kymo_catalog_note_name(procs->catalog, record->pid, record->tid, record->comm,
                               record->time_ns);
    } else if (record->type == PERF_RECORD_EXIT) {
        on_perf_exit(procs, record);
    }
}

/* Applies both feeds, merged by time. Returns how far they are complete. */
static uint64_t read_feeds(struct procs *procs, enum kymo_flush flush)
{
    uint64_t complete_ns = procs->perf ? kymo_perf_feed_claim(procs->perf) : kymo_clock_now();
    procs->events_applied = 0;
    if (procs->connector)
        kymo_connector_take(procs->connector, complete_ns, &procs->events);
    if (procs->perf)
        kymo_perf_feed_reduce(procs->perf, flush, on_perf_record, procs);
    apply_connector_events(procs, complete_ns);
    note_loss(procs, procs->events.lost);
    return complete_ns;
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

static struct kymo_error *start_polling(struct procs *procs, const struct kymo_error *why)
{
    struct kymo_recorder *recorder = procs->source.recorder;
    if (!kymo_namespaces()->own_proc)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "/proc does not show this pid namespace; mount it afresh, as "
                                 "`unshare --mount-proc` does");
    procs->polling = true;
    procs->poller.lives = &procs->lives;
    kymo_poller_poll(&procs->poller, false);
    kymo_recorder_note(recorder, "procs polls /proc, so it misses the shortest processes%s%s",
                       why ? ": " : "", why ? why->message : "");
    if (kymo_recorder_is_watching(recorder))
        return NULL;
    procs->poll_timer =
        event_new(kymo_recorder_loop(recorder), -1, EV_PERSIST, on_poll, &procs->poller);
    struct timeval period = kymo_timeval(POLL_NS);
    return procs->poll_timer && !event_add(procs->poll_timer, &period) ? NULL
                                                                       : kymo_error_no_memory();
}

static struct kymo_error *create_perf(struct procs *procs)
{
    static const struct kymo_target machine = { .kind = KYMO_TARGET_MACHINE };
    struct kymo_perf_event event = kymo_perf_event_dummy();
    event.attr.task = event.attr.comm = event.attr.comm_exec = true;
    struct kymo_perf_feed_config config = {
        .target = &machine,
        .events = &event,
        .event_count = 1,
        .ring_size =
            geteuid() == 0 && kymo_cpus_count_present() <= FEW_CPUS ? LARGE_RING : SMALL_RING,
        .ring_limit = RING_LIMIT,
        .prompt = !procs->connector,
        .never_polled = !kymo_recorder_is_watching(procs->source.recorder),
    };
    struct kymo_error *err = kymo_perf_event_check(&event, KYMO_TARGET_MACHINE);
    procs->whole_machine |= !err;
    if (err && kymo_perf_follows_threads(procs->target->kind)) {
        kymo_error_destroy(err);
        err = kymo_perf_event_check(&event, procs->target->kind);
        config.target = procs->target;
        procs->perf_inherited = true;
    }
    return err ? err : kymo_perf_feed_create(&config, &procs->perf);
}

static struct kymo_error *start_perf(struct procs *procs)
{
    struct kymo_error *err = create_perf(procs);
    if (!err)
        err = kymo_perf_feed_start(procs->perf, &procs->source);
    if (err)
        kymo_perf_feed_destroy(KYMO_TAKE_PTR(procs->perf));
    else if (procs->connector && !procs->perf_inherited)
        kymo_connector_skip_threads(procs->connector);
    return err;
}

static struct kymo_error *start_connector(struct procs *procs)
{
    struct kymo_error *err = kymo_connector_create(&procs->source, &procs->connector);
    if (err)
        return err;
    if (procs->target->pid)
        kymo_connector_follow(procs->connector, procs->target->pid, false);
    if (procs->lives.crash)
        procs->lives.crash->watched = true;
    procs->lives.told_statuses = true;
    return NULL;
}

static bool is_allowed(const struct procs *procs, enum kymo_procs_feed feed)
{
    return procs->allowed == KYMO_PROCS_ANY || procs->allowed == feed;
}

static struct kymo_error *start_feeds(struct procs *procs)
{
    struct kymo_recorder *recorder = procs->source.recorder;
    struct kymo_error *connector_err =
        is_allowed(procs, KYMO_PROCS_CONNECTOR) ? start_connector(procs) : NULL;
    struct kymo_error *perf_err = is_allowed(procs, KYMO_PROCS_PERF) ? start_perf(procs) : NULL;
    if (procs->allowed != KYMO_PROCS_ANY && procs->allowed != KYMO_PROCS_POLL)
        return kymo_error_first(connector_err, perf_err);

    if (connector_err && procs->lives.crash)
        kymo_recorder_note(recorder, "procs may miss the crash of a child process: %s",
                           connector_err->message);
    struct kymo_error *err =
        procs->connector || procs->perf ? NULL : start_polling(procs, perf_err);
    kymo_error_destroy(connector_err);
    kymo_error_destroy(perf_err);
    return err;
}

static struct kymo_error *start(struct kymo_source *source)
{
    struct procs *procs = procs_of(source);
    /* Other users get no scheduling data about the rest of the machine, so need no names. */
    procs->whole_machine = geteuid() == 0;
    struct kymo_error *err = start_feeds(procs);
    if (err)
        return err;
    /* Now, so that no later source sees a task that neither the scan nor a feed has named. */
    if (procs->whole_machine || procs->target->kind != KYMO_TARGET_COMMAND)
        scan(procs);
    if (procs->target->pid)
        kymo_lives_follow(&procs->lives, procs->target->pid, kymo_clock_now(), 0);
    return NULL;
}

/* Between ticks this is called only at the start, and when a feed has what should not wait. */
static void drain(struct kymo_source *source, struct kymo_drain *drain)
{
    struct procs *procs = procs_of(source);
    /* The other sources have just been drained, and may have seen tasks later than `now_ns`. */
    drain->now_ns = kymo_clock_now();
    if (procs->perf)
        kymo_perf_feed_drain(procs->perf, drain);
    if (!procs->released_ns)
        procs->released_ns = drain->now_ns;
    drain->reduce = true;
}

static void reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct procs *procs = procs_of(source);
    if (procs->polling && procs->target->kind == KYMO_TARGET_COMMAND && !procs->lives.earliest_ns)
        procs->lives.earliest_ns = procs->released_ns;
    uint64_t complete_ns = read_feeds(procs, flush);
    if (procs->scan_due && flush)
        scan(procs);
    if (procs->polling)
        kymo_poller_poll(&procs->poller, false);
    if (flush)
        kymo_lives_flush(&procs->lives, flush, complete_ns);
}

static void stop(struct kymo_source *source)
{
    struct procs *procs = procs_of(source);
    if (procs->poll_timer)
        event_del(procs->poll_timer);
    if (procs->connector)
        kymo_connector_await_exit(procs->connector);
    if (procs->perf)
        kymo_monitor_close(kymo_perf_feed_monitor(procs->perf));
}

static void destroy(struct kymo_source *source)
{
    struct procs *procs = procs_of(source);
    kymo_connector_destroy(procs->connector);
    kymo_task_events_deinit(&procs->events);
    kymo_perf_feed_destroy(procs->perf);
    kymo_map_deinit(&procs->perf_execs);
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
        .lives = { &procs->source,
                   kymo_rules_find(kymo_recorder_rules(recorder), KYMO_RULE_CRASH) },
    };
    *out = &procs->source;
    return NULL;
}
