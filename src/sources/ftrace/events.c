#include "sources/ftrace/events.h"

#include "base/file.h"

#include "recorder/catalog.h"
#include "recorder/queries.h"
#include "sources/ftrace/feed.h"
#include "sources/ftrace/known.h"
#include "sources/ftrace/log.h"
#include "sources/ftrace/selection.h"

#define OOM_EVENT "oom/mark_victim"

/* Each has an instance of its own, if it is used, so that none can flood out another. */
enum channel_kind {
    KILLS,
    HITS,
    MACHINE,
    CALLS, /* system calls, which are recorded for the target alone */
    GRAPH,
    CHANNELS
};

struct channel {
    struct kymo_feed *feed;
    struct kymo_log log;
};

struct subscription {
    struct events *events;
    struct channel *channel;
    const char *name;
    const struct kymo_format *format;
    uint32_t kind; /* in the log */
    bool is_logged;
    /* Since the last reduce, for a trigger. */
    uint64_t hits, first_hit_ns;
    pid_t first_hit_tid;
};

/* An `event=` rule, and one of the tracepoints that it matches. */
struct watch {
    struct kymo_rule *rule;
    struct subscription *subscription;
};

struct events {
    struct kymo_source source;
    struct kymo_event_names names;
    struct kymo_event_set selection;
    bool has_sched;
    struct channel channels[CHANNELS];
    KYMO_ARRAY(struct subscription *) subscriptions;
    KYMO_ARRAY(struct watch) watches;
};

static struct kymo_thread *thread_at(struct events *events, pid_t tid, uint64_t time_ns)
{
    struct kymo_catalog *catalog = kymo_recorder_catalog(events->source.recorder);
    return tid > 0 ? kymo_catalog_thread(catalog, 0, tid, time_ns) : NULL;
}

static pid_t tid_of(const struct subscription *subscription, const struct kymo_record *record)
{
    return (pid_t)kymo_field_integer(&subscription->format->pid, record);
}

static void on_record(void *context, const struct kymo_record *record)
{
    struct subscription *subscription = context;
    kymo_log_add(&subscription->channel->log, subscription->kind, record);
}

/* The kernel can follow a process and its children, but not a cgroup. */
static void on_cgroup_record(void *context, const struct kymo_record *record)
{
    struct subscription *subscription = context;
    struct kymo_thread *thread =
        thread_at(subscription->events, tid_of(subscription, record), record->time_ns);
    if (thread && kymo_thread_process(thread)->in_target)
        on_record(context, record);
}

static void on_hit(void *context, const struct kymo_record *record)
{
    struct subscription *subscription = context;
    if (subscription->is_logged)
        on_record(context, record);
    if (subscription->hits++ && record->time_ns >= subscription->first_hit_ns)
        return;
    subscription->first_hit_ns = record->time_ns;
    subscription->first_hit_tid = tid_of(subscription, record);
}

static void fire(struct events *events, struct kymo_trigger trigger, struct kymo_thread *thread)
{
    if (thread) {
        uid_t user = kymo_thread_process(thread)->user;
        trigger.user = user == KYMO_USER_UNKNOWN ? 0 : user;
        trigger.pid = thread->pid;
        trigger.tid = thread->tid;
        trigger.is_outside = !kymo_thread_process(thread)->in_target;
    }
    kymo_recorder_fire(events->source.recorder, &trigger);
}

static void on_kill(void *context, const struct kymo_record *record)
{
    struct subscription *subscription = context;
    struct events *events = subscription->events;
    if (subscription->is_logged)
        on_record(context, record);
    const struct kymo_field *victim = kymo_format_field(subscription->format, "pid");
    const struct kymo_field *comm = kymo_format_field(subscription->format, "comm");
    pid_t tid = victim ? (pid_t)kymo_field_integer(victim, record) : 0;
    struct kymo_thread *thread = thread_at(events, tid, record->time_ns);

    /* Older kernels leave the name out of the record. */
    const char *known =
        thread && *kymo_thread_name(thread) ? kymo_thread_name(thread) : "a process";
    struct kymo_cursor name =
        comm ? kymo_field_bytes(comm, record) : kymo_cursor_over(known, strlen(known));
    char detail[128];
    snprintf(detail, sizeof(detail), "%.*s (pid %d) was killed for lack of memory",
             (int)kymo_cursor_left(&name), (const char *)name.at, thread ? thread->pid : tid);
    const struct kymo_rule *rule =
        kymo_rules_find(kymo_recorder_rules(events->source.recorder), KYMO_RULE_OOM);
    fire(events,
         (struct kymo_trigger){ .rule = rule, .time_ns = record->time_ns, .detail = detail },
         thread);
}

static void fire_hits(struct events *events)
{
    KYMO_ARRAY_FOREACH(watch, &events->watches) {
        const struct subscription *hit = watch->subscription;
        if (!hit->hits)
            continue;
        struct kymo_thread *thread = thread_at(events, hit->first_hit_tid, hit->first_hit_ns);
        char detail[256];
        snprintf(detail, sizeof(detail), "%s was hit in %s (tid %d)", hit->name,
                 thread ? kymo_thread_name(thread) : "the idle task", hit->first_hit_tid);
        fire(events,
             (struct kymo_trigger){ .rule = watch->rule,
                                    .time_ns = hit->first_hit_ns,
                                    .detail = detail,
                                    .repeats = hit->hits - 1 },
             thread);
    }
    KYMO_ARRAY_FOREACH(watch, &events->watches)
        watch->subscription->hits = 0;
}

static void on_loss(void *log, unsigned cpu, uint64_t time_ns, uint64_t events)
{
    kymo_log_lose(log, cpu, time_ns, events);
}

static bool is_scheduling(const char *name)
{
    return !strcmp(name, "sched/sched_switch") || !strcmp(name, "sched/sched_waking");
}

static bool is_system_call(const char *name)
{
    return !strncmp(name, "raw_syscalls/", 13) || !strncmp(name, "syscalls/", 9);
}

static struct kymo_error *subscribe(struct events *events, enum channel_kind kind, const char *name,
                                    const char *filter, kymo_record_handler *handler)
{
    struct channel *channel = &events->channels[kind];
    struct kymo_feed_config config = { kind < MACHINE ? KYMO_FEED_URGENT : KYMO_FEED_BULK, on_loss,
                                       &channel->log, false };
    struct kymo_error *err =
        channel->feed ? NULL : kymo_feed_create(&events->source, &config, &channel->feed);
    if (err)
        return err;
    KYMO_AUTO_FREE struct subscription *added = malloc(sizeof(*added));
    if (!added || !KYMO_ARRAY_RESERVE(&events->subscriptions, 1))
        return kymo_error_no_memory();
    *added = (struct subscription){ .events = events, .channel = channel, .name = name };
    struct subscription *subscription = KYMO_TAKE_PTR(added);
    events->subscriptions.items[events->subscriptions.count++] = subscription;

    /* A trigger's records are kept unless they would then be in the trace twice. */
    const struct kymo_selected *selected = kymo_event_set_find(&events->selection, name);
    bool is_kill = kind == HITS && events->channels[KILLS].feed && !strcmp(name, OOM_EVENT);
    subscription->is_logged =
        (!selected || selected->filter) && !is_kill && !(events->has_sched && is_scheduling(name));
    /* Perfetto would draw nonsense from half of a pair, or from some of the switches. */
    bool generic = kind == HITS || (filter && is_scheduling(name));
    err = kymo_feed_subscribe(channel->feed, name, filter, handler, subscription,
                              &subscription->format);
    return err
               ?: kymo_log_add_kind(&channel->log, subscription->format, generic,
                                    &subscription->kind);
}

static struct kymo_error *subscribe_selection(struct events *events)
{
    enum kymo_target_kind target = kymo_recorder_target(events->source.recorder)->kind;
    struct kymo_error *err = NULL;
    KYMO_ARRAY_FOREACH(selected, &events->selection) {
        if (err || (events->has_sched && !selected->filter && is_scheduling(selected->name)))
            continue;
        bool is_call = is_system_call(selected->name);
        err = subscribe(events, is_call ? CALLS : MACHINE, selected->name, selected->filter,
                        is_call && target == KYMO_TARGET_CGROUP ? on_cgroup_record : on_record);
    }
    return err;
}

static struct kymo_error *subscribe_graph(struct events *events,
                                          const struct kymo_graph_options *graph)
{
    struct channel *channel = &events->channels[GRAPH];
    struct kymo_feed_config config = { KYMO_FEED_BULK, on_loss, &channel->log, false };
    struct kymo_error *err =
        kymo_feed_create_graph(&events->source, &config, graph, &channel->feed);
    err = err ?: subscribe(events, GRAPH, "ftrace/funcgraph_entry", NULL, on_record);
    return err ?: subscribe(events, GRAPH, "ftrace/funcgraph_exit", NULL, on_record);
}

static struct subscription *find_watched(const struct events *events, const char *name)
{
    KYMO_ARRAY_FOREACH(watch, &events->watches) {
        if (watch->subscription->name == name)
            return watch->subscription;
    }
    return NULL;
}

static struct kymo_error *subscribe_rule(struct events *events, struct kymo_rule *rule)
{
    KYMO_AUTO(kymo_event_set_deinit) struct kymo_event_set matched = { 0 };
    struct kymo_error *err = kymo_event_set_add(&matched, &events->names, rule->subject, NULL);
    KYMO_ARRAY_FOREACH(selected, &matched) {
        struct watch watch = { rule, find_watched(events, selected->name) };
        if (!err && !watch.subscription)
            err = subscribe(events, HITS, selected->name, NULL, on_hit);
        if (err)
            break;
        if (!watch.subscription)
            watch.subscription = events->subscriptions.items[events->subscriptions.count - 1];
        if (!KYMO_ARRAY_PUSH(&events->watches, watch))
            return kymo_error_no_memory();
    }
    return err;
}

/* Has the kernel record only the target's threads, and those that they go on to make. */
static struct kymo_error *follow_target(struct events *events, int folder)
{
    const struct kymo_target *target = kymo_recorder_target(events->source.recorder);
    if (target->kind != KYMO_TARGET_COMMAND && target->kind != KYMO_TARGET_PROCESS)
        return NULL;
    char first[32];
    snprintf(first, sizeof(first), "%d", target->pid);
    struct kymo_error *err = kymo_file_write(folder, "options/event-fork", "1");
    err = err ?: kymo_file_write(folder, "set_event_pid", first);
    if (err || target->kind == KYMO_TARGET_COMMAND)
        return err;

    struct kymo_pids tids = { 0 };
    kymo_target_threads(events->source.recorder, &tids);
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    KYMO_ARRAY_FOREACH(tid, &tids)
        kymo_buffer_printf(&text, "%d ", *tid);
    free(tids.items);
    /* Appending keeps the children that the kernel has added meanwhile. */
    KYMO_AUTO_CLOSE int fd = openat(folder, "set_event_pid", O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd < 0 || !kymo_fd_write_all(fd, text.data, text.size))
        return kymo_error_from_errno(errno, "cannot follow the target's threads");
    return text.failed ? kymo_error_no_memory() : NULL;
}

/* Only while the instance is on: a program's write to trace_marker fails if a copy of it does. */
static struct kymo_error *copy_marker(struct events *events, const char *on)
{
    struct kymo_error *err = NULL;
    KYMO_ARRAY_FOREACH(subscription, &events->subscriptions) {
        if (!err && !strcmp((*subscription)->name, KYMO_MARKER_EVENT))
            err = kymo_file_write(kymo_feed_folder((*subscription)->channel->feed),
                                  "options/copy_trace_marker", on);
    }
    return err;
}

static struct kymo_error *events_start(struct kymo_source *source)
{
    struct events *events = (struct events *)source;
    struct kymo_feed *calls = events->channels[CALLS].feed;
    struct kymo_error *err = calls ? follow_target(events, kymo_feed_folder(calls)) : NULL;
    for (size_t i = 0; !err && i < CHANNELS; i++)
        err = events->channels[i].feed ? kymo_feed_start(events->channels[i].feed) : NULL;
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(source->recorder))
        rule->watched |= rule->kind == KYMO_RULE_EVENT ||
                         (rule->kind == KYMO_RULE_OOM && events->channels[KILLS].feed);
    return err ?: copy_marker(events, "1");
}

static void events_drain(struct kymo_source *source, struct kymo_drain *drain)
{
    struct events *events = (struct events *)source;
    for (size_t i = 0; i < CHANNELS; i++) {
        if (events->channels[i].feed)
            kymo_feed_drain(events->channels[i].feed, drain);
    }
}

static void events_reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct events *events = (struct events *)source;
    for (size_t i = 0; i < CHANNELS; i++) {
        if (events->channels[i].feed)
            kymo_feed_reduce(events->channels[i].feed);
        if (flush != KYMO_FLUSH_NONE)
            kymo_log_flush(&events->channels[i].log);
    }
    fire_hits(events);
}

static void events_stop(struct kymo_source *source)
{
    struct events *events = (struct events *)source;
    kymo_error_destroy(copy_marker(events, "0"));
    for (size_t i = 0; i < CHANNELS; i++) {
        if (events->channels[i].feed)
            kymo_feed_stop(events->channels[i].feed);
    }
}

static void events_destroy(struct kymo_source *source)
{
    struct events *events = (struct events *)source;
    for (size_t i = 0; i < CHANNELS; i++) {
        kymo_log_deinit(&events->channels[i].log);
        kymo_feed_destroy(events->channels[i].feed);
    }
    KYMO_ARRAY_FOREACH(subscription, &events->subscriptions)
        free(*subscription);
    free(events->subscriptions.items);
    free(events->watches.items);
    kymo_event_set_deinit(&events->selection);
    kymo_event_names_deinit(&events->names);
    free(events);
}

static const struct kymo_source_type events_type = {
    .name = "events",
    .start = events_start,
    .drain = events_drain,
    .reduce = events_reduce,
    .stop = events_stop,
    .destroy = events_destroy,
};

static struct kymo_error *set_up(struct events *events, const struct kymo_events_options *options)
{
    struct kymo_rules *rules = kymo_recorder_rules(events->source.recorder);
    bool needs_names = options->request_count || kymo_rules_find(rules, KYMO_RULE_EVENT);
    struct kymo_error *err = needs_names ? kymo_event_names_load(&events->names) : NULL;
    for (size_t i = 0; !err && i < options->request_count; i++)
        err = kymo_event_set_add(&events->selection, &events->names, options->requests[i].patterns,
                                 options->requests[i].filter);
    err = err ?: subscribe_selection(events);

    const struct kymo_rule *oom = kymo_rules_find(rules, KYMO_RULE_OOM);
    if (!err && oom && (err = subscribe(events, KILLS, OOM_EVENT, NULL, on_kill)) &&
        oom->is_default) {
        if (err->code != KYMO_ERROR_PERMISSION && err->code != KYMO_ERROR_UNSUPPORTED)
            kymo_recorder_note(events->source.recorder, "oom is not watched: %s", err->message);
        kymo_error_destroy(KYMO_TAKE_PTR(err));
        kymo_feed_destroy(KYMO_TAKE_PTR(events->channels[KILLS].feed));
    }
    KYMO_ARRAY_FOREACH(rule, rules) {
        if (!err && rule->kind == KYMO_RULE_EVENT)
            err = subscribe_rule(events, rule);
    }
    return err;
}

/* Takes `options` or `graph`. */
static struct kymo_error *create(struct kymo_recorder *recorder,
                                 const struct kymo_events_options *options,
                                 const struct kymo_graph_options *graph, struct kymo_source **out)
{
    struct events *events = calloc(1, sizeof(*events));
    if (!events)
        return kymo_error_no_memory();
    events->source = (struct kymo_source){ .type = &events_type, .recorder = recorder };
    events->has_sched = options && options->has_sched;
    for (uint32_t i = 0; i < CHANNELS; i++)
        events->channels[i].log = (struct kymo_log){ .source = &events->source, .number = i };
    struct kymo_error *err = options ? set_up(events, options) : subscribe_graph(events, graph);
    if (err || !events->subscriptions.count)
        events_destroy(&events->source);
    else
        *out = &events->source;
    return err;
}

struct kymo_error *kymo_events_create(struct kymo_recorder *recorder,
                                      const struct kymo_events_options *options,
                                      struct kymo_source **out)
{
    return create(recorder, options, NULL, out);
}

struct kymo_error *kymo_events_create_graph(struct kymo_recorder *recorder,
                                            const struct kymo_graph_options *graph,
                                            struct kymo_source **out)
{
    return create(recorder, NULL, graph, out);
}
