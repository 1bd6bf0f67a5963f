#include "cli/session.h"

#include <event2/event.h>
#include <sys/wait.h>

#include "cli/command.h"
#include "cli/reserve.h"
#include "recorder/thread.h"

/* After a signal, the command has this long to end on the record. */
#define GRACE_NS (2 * KYMO_SECOND)
#define LINGER_POLL_NS (20 * KYMO_MILLISECOND)

static uint64_t duration_ns;
static size_t compression;
static struct kymo_strings labels;

uint64_t kymo_memory_most(void)
{
    return (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE) / 2;
}

struct kymo_error *kymo_option_memory(const char *text, void *place)
{
    struct kymo_error *err = kymo_option_size(text, place);
    if (!err && (*(uint64_t *)place < KYMO_MIB || *(uint64_t *)place > kymo_memory_most()))
        return kymo_error_format(KYMO_ERROR_LIMIT,
                                 "give from 1M to %s, which is half of this machine's memory",
                                 kymo_size_format(kymo_memory_most()).text);
    return err;
}

struct kymo_error *kymo_option_time_limit(const char *text, void *place)
{
    struct kymo_error *err = kymo_option_duration(text, place);
    if (!err && !*(uint64_t *)place)
        return kymo_error_format(KYMO_ERROR_INVALID, "give a duration longer than zero");
    return err;
}

static struct kymo_error *parse_compression(const char *text, void *place)
{
    static const char *const names[] = {
        [KYMO_COMPRESS_DEFLATE] = "deflate",
        [KYMO_COMPRESS_ZSTD] = "zstd",
        [KYMO_COMPRESS_NONE] = "none",
        NULL,
    };
    return kymo_option_choose(text, names, place);
}

static struct kymo_error *parse_label(const char *text, void *place)
{
    size_t key_length = strcspn(text, "=");
    if (!key_length || !text[key_length])
        return kymo_error_format(KYMO_ERROR_INVALID, "write '%s' as KEY=VALUE", text);
    if (key_length > KYMO_LABEL_KEY_MAX || labels.count == KYMO_LABELS_MAX)
        return kymo_error_format(KYMO_ERROR_LIMIT, "use at most %d labels, with keys of %d bytes",
                                 KYMO_LABELS_MAX, KYMO_LABEL_KEY_MAX);
    return kymo_option_texts(text, place);
}

const struct kymo_option kymo_session_options[] = {
    { "duration", 'd', "DURATION", "stop after this long, and send a command SIGTERM",
      kymo_option_time_limit, &duration_ns },
    { "compress", 0, "METHOD", "deflate (default), zstd (needs Perfetto v58) or none",
      parse_compression, &compression },
    { "label", 0, "KEY=VALUE", "store this in the trace; repeatable", parse_label, &labels },
    { 0 },
};

static void arm(struct event *timer, uint64_t after_ns)
{
    struct timeval after = kymo_timeval(after_ns);
    event_add(timer, &after);
}

/* Ends the loop once the command has ended, unless what it left behind is still being recorded. */
static void check_command(struct kymo_session *session)
{
    if (session->target.kind != KYMO_TARGET_COMMAND || !kymo_launch_reap(&session->launch, false))
        return;
    if (session->running && !session->told_to_stop && kymo_recorder_busy(session->recorder))
        arm(session->on_linger, LINGER_POLL_NS);
    else
        event_base_loopbreak(session->loop);
}

static void on_linger(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct kymo_session *session = context;
    if (++session->lingered * LINGER_POLL_NS == KYMO_SECOND)
        kymo_say("%s has ended; recording the instrumented programs that it left running, until "
                 "they end or you press Ctrl-C",
                 session->launch.program);
    check_command(session);
}

static void on_stop_signal(struct kymo_session *session)
{
    if (session->running && session->launch.pid && !session->told_to_stop)
        arm(session->on_deadline, GRACE_NS);
    else if (session->running)
        event_base_loopbreak(session->loop);
    session->told_to_stop = true;
}

static void on_signal(evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct kymo_session *session = context;
    for (enum kymo_signal signal; (signal = kymo_launch_next_signal(&session->launch, fd));) {
        if (signal == KYMO_SIGNAL_CHILD && session->on_child)
            session->on_child(session->context);
        if (signal == KYMO_SIGNAL_CHILD)
            check_command(session);
        else if (signal == KYMO_SIGNAL_STOP)
            on_stop_signal(session);
        else if (session->running)
            kymo_recorder_pause(session->recorder, signal == KYMO_SIGNAL_PAUSE, kymo_clock_now());
    }
}

static void on_deadline(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct kymo_session *session = context;
    session->timed_out = !session->told_to_stop;
    event_base_loopbreak(session->loop);
}

static void on_process_exit(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct kymo_session *session = context;
    event_base_loopbreak(session->loop);
}

static struct kymo_error *watch_process(struct kymo_session *session)
{
    struct kymo_error *err = kymo_launch_follow(session->target.pid, &session->process_fd);
    if (err)
        return err;
    session->on_process =
        event_new(session->loop, session->process_fd, EV_READ, on_process_exit, session);
    if (!session->on_process || event_add(session->on_process, NULL))
        return kymo_error_no_memory();
    return NULL;
}

static struct kymo_error *create_loop(struct kymo_session *session)
{
    struct kymo_error *err = kymo_loop_create(&session->loop);
    if (err)
        return err;
    struct event_base *loop = session->loop;
    session->on_signal =
        event_new(loop, session->signal_fd, EV_READ | EV_PERSIST, on_signal, session);
    session->on_deadline = evtimer_new(loop, on_deadline, session);
    session->on_linger = evtimer_new(loop, on_linger, session);
    if (!session->on_signal || !session->on_deadline || !session->on_linger ||
        event_add(session->on_signal, NULL))
        return kymo_error_no_memory();
    return session->target.kind == KYMO_TARGET_PROCESS ? watch_process(session) : NULL;
}

struct kymo_error *kymo_session_init(struct kymo_session *session, char **operands,
                                     struct kymo_rules *rules)
{
    kymo_heap_tune();
    *session = (struct kymo_session){
        .preamble = { &session->target, .labels = labels.items, .label_count = labels.count },
        .compression = (enum kymo_compression)compression,
        .duration_ns = duration_ns,
        .signal_fd = -1,
        .process_fd = -1,
    };
    struct kymo_error *err = kymo_target_resolve(operands, rules, &session->target, &session->user);
    if (!err)
        err = kymo_launch_prepare(&session->signal_fd);
    if (!err)
        err = create_loop(session);
    if (err)
        return err;
    struct kymo_recorder_options options = { session->loop, &session->target, rules };
    return kymo_recorder_create(&options, &session->recorder);
}

static void free_event(struct event **event)
{
    if (*event)
        event_free(KYMO_TAKE_PTR(*event));
}

void kymo_session_deinit(struct kymo_session *session)
{
    kymo_recorder_destroy(session->recorder);
    kymo_source_set_deinit(&session->sources);
    free_event(&session->on_signal);
    free_event(&session->on_process);
    free_event(&session->on_deadline);
    free_event(&session->on_linger);
    if (session->loop)
        event_base_free(session->loop);
    kymo_close_fd(&session->signal_fd);
    kymo_close_fd(&session->process_fd);
    free(session->target.environment.items);
}

struct kymo_error *kymo_session_open(struct kymo_session *session)
{
    struct kymo_target *target = &session->target;
    struct kymo_error *err = kymo_source_set_create(&session->sources, session->recorder);
    if (!err && target->kind == KYMO_TARGET_COMMAND) {
        err = kymo_launch_fork(&session->launch, target->argv, target->environment.items,
                               target->environment.count, &session->user);
        target->pid = session->launch.pid;
    }
    if (!err)
        err = kymo_source_set_start(&session->sources, session->recorder);
    for (unsigned i = 0; i < KYMO_SOURCES_MAX; i++)
        session->preamble.sources[i] = kymo_recorder_source_type(session->recorder, i);
    return err;
}

struct kymo_error *kymo_session_start(struct kymo_session *session, struct kymo_sink *sink,
                                      int *status)
{
    struct kymo_error *err = kymo_recorder_start(session->recorder, sink);
    if (!err && session->launch.pid)
        err = kymo_launch_release(&session->launch, status);
    if (session->duration_ns)
        arm(session->on_deadline, session->duration_ns);
    return err;
}

void kymo_session_run(struct kymo_session *session)
{
    session->running = true;
    event_base_dispatch(session->loop);
    session->running = false;
}

void kymo_session_end(struct kymo_session *session, struct kymo_error *err, int *status)
{
    if (err) {
        kymo_say("%s", err->message);
        kymo_error_destroy(err);
        *status = *status ? *status : KYMO_EXIT_FAILURE;
    }
    kymo_launch_cancel(&session->launch);
    /* A command may run on for long, and the sources must not cost it anything. */
    kymo_recorder_destroy(KYMO_TAKE_PTR(session->recorder));
    struct kymo_launch *launch = &session->launch;
    while (!kymo_launch_reap(launch, false)) {
        /* If the trace ended early, the duration may be up only now. */
        if (session->timed_out && !launch->timed_out)
            kymo_launch_time_out(launch);
        else
            event_base_dispatch(session->loop);
    }

    if (!*status)
        *status = kymo_launch_status(launch);
    /* A shell would have said so. It too says nothing of an end that was asked for. */
    int signal = WIFSIGNALED(launch->wait_status) ? WTERMSIG(launch->wait_status) : 0;
    if (*status == 128 + signal && signal && signal != SIGPIPE && !session->told_to_stop)
        kymo_say("%s died of signal %d (%s)", launch->program, signal, strsignal(signal));
}

void kymo_session_summarize(const struct kymo_session *session,
                            const struct kymo_counts counts[KYMO_SOURCES_MAX])
{
    for (unsigned i = 0; i < KYMO_SOURCES_MAX; i++)
        if (kymo_preamble_lists(&session->preamble, i, counts[i]))
            kymo_say_more("%-9s %13s events  %s lost", session->preamble.sources[i]->name,
                          kymo_count_format(counts[i].events).text,
                          kymo_count_format(counts[i].lost).text);

    const struct kymo_intern *notes = kymo_recorder_notes(session->recorder);
    for (uint32_t id = 1; id <= notes->starts.count; id++)
        kymo_say("%s", kymo_intern_get(notes, id, NULL));
}
