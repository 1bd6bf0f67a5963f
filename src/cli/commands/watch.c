/* kymo watch: keeps the last seconds of every source, and saves them when a trigger fires. */
#include <event2/event.h>
#include <sys/wait.h>

#include "base/proc.h"
#include "cli/command.h"
#include "cli/dump_hook.h"
#include "cli/reserve.h"
#include "cli/watch_status.h"
#include "recorder/catalog.h"

/* What the sources and a dump take from the heap, which would come out of the history's. */
#define WORKING_MEMORY (4 * KYMO_MIB)
/* For the tasks that have exited within the history: an eighth of its size, between these. */
#define EXITED_MIN (4 * KYMO_MIB)
#define EXITED_MAX (16 * KYMO_MIB)

static const struct timeval tidy_period = { .tv_sec = 5 };

static const char *dir, *hook_program;
static uint64_t keep_ns = 30 * KYMO_SECOND, after_ns = 2 * KYMO_SECOND;
static uint64_t cooldown_ns = 60 * KYMO_SECOND;
static uint64_t memory = 64 * KYMO_MIB, max_disk = KYMO_GIB;
static struct kymo_rules rules;

static struct kymo_error *parse_rule(const char *text, void *place)
{
    return kymo_rules_add(place, text);
}

static const struct kymo_option options[] = {
    { "dir", 0, "DIR", "save dumps here; required", kymo_option_text, &dir },
    { "on", 0, "TRIGGER", "save a dump on this; repeatable (default: memory, oom, crash, app)",
      parse_rule, &rules },
    { "keep", 0, "DURATION", "history before a trigger (default: 30s)", kymo_option_duration,
      &keep_ns },
    { "after", 0, "DURATION", "time after a trigger (default: 2s)", kymo_option_duration,
      &after_ns },
    { "memory", 0, "SIZE", "memory for the history (default: 64M)", kymo_option_memory, &memory },
    { "cooldown", 0, "DURATION", "least time between two dumps of one trigger (default: 60s)",
      kymo_option_duration, &cooldown_ns },
    { "max-disk", 0, "SIZE", "remove the oldest dumps beyond this (default: 1G)", kymo_option_size,
      &max_disk },
    { "on-dump", 0, "PROGRAM", "run PROGRAM with the path of each dump", kymo_option_program,
      &hook_program },
    { 0 },
};

struct watch {
    struct kymo_session session;
    struct kymo_dump_folder folder;
    struct kymo_flight *flight;
    struct kymo_control *control;
    struct kymo_dump_hook hook;
    struct event *on_tidy;
};

static struct kymo_error *complete_rules(void)
{
    static const char *const defaults[] = { "memory", "oom", "crash", "app" };
    bool use_defaults = !rules.count;
    for (size_t i = 0; use_defaults && i < KYMO_COUNT(defaults); i++) {
        struct kymo_error *err = kymo_rules_add(&rules, defaults[i]);
        if (err)
            return err;
        rules.items[i].is_default = true;
    }
    return kymo_rules_add(&rules, "snap");
}

/* A trigger that the user asked for and that no source watches is an error. */
static struct kymo_error *check_rules(const struct kymo_target *target)
{
    KYMO_AUTO_BUFFER struct kymo_buffer watched = { 0 }, unwatched = { 0 };
    KYMO_ARRAY_FOREACH(rule, &rules) {
        rule->watched |= rule->kind == KYMO_RULE_SNAP || rule->kind == KYMO_RULE_EXIT ||
                         (rule->kind == KYMO_RULE_CRASH && target->kind == KYMO_TARGET_COMMAND);
        if (!rule->watched && !rule->is_default)
            return kymo_error_format(KYMO_ERROR_UNSUPPORTED, "--on %s needs %s; see kymo doctor",
                                     rule->text, kymo_rule_kind_needs(rule->kind));
        struct kymo_buffer *list = rule->watched ? &watched : &unwatched;
        kymo_buffer_printf(list, "%s%s", list->size ? ", " : "", rule->text);
    }
    if (unwatched.size)
        kymo_say("cannot watch for %s here; see kymo doctor", kymo_buffer_text(&unwatched));
    kymo_say("keeping the last %s, to save in %s on %s", kymo_duration_format(keep_ns).text, dir,
             kymo_buffer_text(&watched));
    return NULL;
}

static void fire(struct watch *watch, enum kymo_rule_kind kind, const char *detail)
{
    struct kymo_trigger trigger = {
        .rule = kymo_rules_find(&rules, kind),
        .time_ns = kymo_clock_now(),
        .pid = watch->session.target.pid,
        .detail = detail,
    };
    if (trigger.rule)
        kymo_recorder_fire(watch->session.recorder, &trigger);
}

static struct json_object *on_request(void *context, struct json_object *request, uint64_t *ticket)
{
    struct watch *watch = context;
    if (strcmp(kymo_json_text(request, "request"), "snap") != 0)
        return kymo_watch_status(&watch->session, watch->flight, watch->folder.path);
    fire(watch, KYMO_RULE_SNAP, kymo_json_text(request, "reason"));
    *ticket = kymo_flight_open_dump(watch->flight);
    return NULL;
}

static void on_dump(void *context, const struct kymo_dump *dump)
{
    struct watch *watch = context;
    struct json_object *reply = json_object_new_object();
    if (dump->failure) {
        kymo_say("lost the dump for %s: %s", dump->cause, dump->failure->message);
        kymo_json_set_text(reply, "error", dump->failure->message);
    } else {
        kymo_say("saved %s (%s) on %s", dump->path, kymo_size_format(dump->bytes).text,
                 dump->cause);
        kymo_json_set(reply, "path", json_object_new_string(dump->path)); /* byte for byte */
        kymo_dump_hook_run(&watch->hook, &watch->folder, dump->path);
    }
    kymo_control_answer(watch->control, dump->number, reply);
    kymo_heap_tidy();
}

static void on_tidy(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what,
                    KYMO_UNUSED void *context)
{
    kymo_heap_tidy();
}

static void on_child(void *context)
{
    struct watch *watch = context;
    kymo_dump_hook_reap(&watch->hook);
}

/* `crash_unseen` tells that no source watches for the command's crash. */
static void fire_last(struct watch *watch, bool crash_unseen)
{
    const struct kymo_launch *launch = &watch->session.launch;
    char detail[256] = "kymo was stopped";
    if (launch->program && !launch->pid && WIFSIGNALED(launch->wait_status)) {
        int signal = WTERMSIG(launch->wait_status);
        snprintf(detail, sizeof(detail), "%s died of signal %d (%s)", launch->program, signal,
                 strsignal(signal));
        if (crash_unseen && kymo_signal_dumps_core(signal))
            fire(watch, KYMO_RULE_CRASH, detail);
    } else if (launch->program && !launch->pid) {
        snprintf(detail, sizeof(detail), "%s exited with status %d", launch->program,
                 kymo_launch_status(launch));
    }
    fire(watch, KYMO_RULE_EXIT, detail);
}

static void summarize(const struct watch *watch)
{
    const struct kymo_session *session = &watch->session;
    struct kymo_flight_status status = kymo_flight_status(watch->flight);
    uint64_t suppressed = 0;
    for (size_t i = 0; i < rules.count; i++)
        suppressed += status.rules[i].suppressed;
    kymo_say(
        "watched for %s; dumps: %s saved, %s failed; triggers suppressed: %s",
        kymo_duration_format(kymo_clock_now() - kymo_recorder_start_ns(session->recorder)).text,
        kymo_count_format(status.dumps).text, kymo_count_format(status.failed_dumps).text,
        kymo_count_format(suppressed).text);

    struct kymo_counts counts[KYMO_SOURCES_MAX];
    for (unsigned i = 0; i < KYMO_SOURCES_MAX; i++)
        counts[i] = kymo_recorder_counts(session->recorder, i);
    kymo_session_summarize(session, counts);
}

static struct kymo_error *watch_target(struct watch *watch, int *status)
{
    struct kymo_session *session = &watch->session;
    kymo_say_without_waiting();
    kymo_launch_shield_from_oom();
    size_t exited = KYMO_MIN(KYMO_MAX(memory / 8, EXITED_MIN), EXITED_MAX);
    exited = KYMO_MAX(exited, kymo_catalog_user_share());
    struct kymo_error *err = kymo_heap_reserve(memory + exited + WORKING_MEMORY);
    if (!err)
        err = kymo_session_open(session);
    if (err)
        return err;
    kymo_catalog_limit_exited(kymo_recorder_catalog(session->recorder), exited);

    const struct kymo_rule *crash = kymo_rules_find(&rules, KYMO_RULE_CRASH);
    bool crash_unseen = crash && !crash->watched;
    struct kymo_flight_options flight = {
        .recorder = session->recorder,
        .preamble = &session->preamble,
        .folder = &watch->folder,
        .compression = session->compression,
        .keep_ns = keep_ns,
        .after_ns = after_ns,
        .cooldown_ns = cooldown_ns,
        .memory = memory,
        .dumped = on_dump,
        .context = watch,
    };
    watch->on_tidy = event_new(session->loop, -1, EV_PERSIST, on_tidy, NULL);
    if (!watch->on_tidy || event_add(watch->on_tidy, &tidy_period))
        return kymo_error_no_memory();
    err = kymo_flight_create(&flight, &watch->flight);
    if (!err)
        err = kymo_control_create(session->loop, session->user.uid, watch->folder.path,
                                  session->target.pid, on_request, watch, &watch->control);
    if (!err)
        err = check_rules(&session->target);
    if (!err)
        err = kymo_session_start(session, kymo_flight_sink(watch->flight), status);
    if (err)
        return err;

    session->on_child = on_child;
    session->context = watch;
    kymo_session_run(session);
    fire_last(watch, crash_unseen);
    kymo_flight_stop(watch->flight);
    summarize(watch);
    return NULL;
}

static struct kymo_error *run(char **operands, int *status)
{
    if (!dir)
        return kymo_error_format(KYMO_ERROR_INVALID, "say where to save dumps, with --dir DIR");
    struct kymo_error *err = complete_rules();
    if (err)
        return err;

    struct watch watch = { .hook = { .program = hook_program, .user = &watch.session.user } };
    err = kymo_session_init(&watch.session, operands, &rules);
    if (!err) {
        err = kymo_dump_folder_init(&watch.folder, dir, max_disk, &watch.session.user);
        if (!err)
            err = watch_target(&watch, status);
        if (watch.on_tidy)
            event_free(watch.on_tidy);
        kymo_control_destroy(watch.control);
        kymo_flight_destroy(watch.flight);
        kymo_dump_folder_deinit(&watch.folder);
    }
    kymo_session_end(&watch.session, err, status);
    kymo_dump_hook_finish(&watch.hook, watch.session.signal_fd);
    kymo_session_deinit(&watch.session);
    return NULL;
}

const struct kymo_command kymo_command_watch = {
    .name = "watch",
    .rank = 20,
    .usage = "--dir DIR [OPTION]... [-- COMMAND... | -p PID | --cgroup PATH]",
    .summary = "keep the last seconds in memory, and save them when something goes wrong",
    .description = "The flight recorder. It writes nothing while all is well. With no target it\n"
                   "watches the whole machine. Triggers:\n\n"
                   "  memory[=20%]       tasks stall on memory for that share of a second\n"
                   "  oom                the kernel or a cgroup's limit kills a process\n"
                   "  crash              a process dies of a signal that dumps core\n"
                   "  app                a program calls kymo_trigger()\n"
                   "  slow=SPAN:50ms     a span runs that long, even if it never ends\n"
                   "  runnable=50ms      a thread waits that long for a CPU\n"
                   "  blocked=THREAD:1s  a thread of that name sleeps that long\n"
                   "  busy=THREAD:50ms   a thread of that name goes that long without a sleep\n"
                   "  event=GROUP/NAME   a kernel tracepoint is hit\n"
                   "  exit               the command ends, or kymo is stopped\n\n"
                   "kymo snap always saves a dump, and kymo status shows what is held.\n",
    .examples = "  kymo watch --dir dumps -- ./server\n"
                "  kymo watch --dir dumps --on slow=request:50ms --on crash -p 1234\n"
                "  sudo kymo watch --dir /var/lib/kymo --max-disk 2G --on-dump ./upload\n",
    .options = { options, kymo_session_options, kymo_target_options, kymo_source_set_options },
    .runs_command = true,
    .uses_sources = true,
    .run = run,
};
