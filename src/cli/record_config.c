#include "cli/record_config.h"

#include <event2/event.h>

#include "base/file.h"
#include "cli/command.h"
#include "cli/session.h"
#include "cli/trace_file.h"
#include "serve/sockets.h"
#include "serve/triggers.h"
#include "sources/perfetto/private_socket.h"

/* The session gives the target, the command and the signals. Its own recorder gets no data. */
struct recording {
    struct kymo_session session;
    struct kymo_trace_file file;
    struct kymo_private_socket private_socket;
    struct kymo_service_socket shared_socket;
    char setting[128];
    struct kymo_port *port;
    struct kymo_tracing *tracing;
    struct kymo_source stand_in; /* tells the session of programs that outlive the command */
};

static void warn(KYMO_UNUSED void *context, const char *text)
{
    kymo_say("warning: %s", text);
}

static struct kymo_error *check_options(void)
{
    static const char *const allowed[] = { "config", "output", "duration", "label",
                                           "pid",    "cgroup", "all",      "user" };
    for (const struct kymo_option *const *option = kymo_options_given(); *option; option++) {
        size_t i = 0;
        while (i < KYMO_COUNT(allowed) && strcmp(allowed[i], (*option)->name))
            i++;
        if (i == KYMO_COUNT(allowed))
            return kymo_error_format(KYMO_ERROR_INVALID,
                                     "--%s does not go with --config, which says what to record "
                                     "and how; drop one of them",
                                     (*option)->name);
    }
    return NULL;
}

static struct kymo_error *read_config(const char *path, Kymo__Tc__TraceConfig **out)
{
    bool is_input = strcmp(path, "-") == 0;
    const char *name = is_input ? "standard input" : path;
    KYMO_AUTO_BUFFER struct kymo_buffer contents = { 0 };
    KYMO_AUTO(kymo_intern_deinit) struct kymo_intern warnings = { 0 };
    struct kymo_error *err =
        is_input ? kymo_fd_read(STDIN_FILENO, name, KYMO_CONFIG_BYTES_MAX, &contents)
                 : kymo_file_read(AT_FDCWD, path, KYMO_CONFIG_BYTES_MAX, &contents);
    if (err && err->code == KYMO_ERROR_LIMIT) {
        kymo_error_destroy(err);
        err = kymo_error_format(KYMO_ERROR_LIMIT, "%s is too long; shorten the config to %s", name,
                                kymo_size_format(KYMO_CONFIG_BYTES_MAX).text);
    }
    err = err ?: kymo_config_parse(name, &contents, &warnings, out);
    if (err)
        return err;
    for (uint32_t id = 1; id <= warnings.starts.count; id++)
        warn(NULL, kymo_intern_get(&warnings, id, NULL));
    err = kymo_config_check(*out);
    return err ? kymo_error_wrap(err, "%s", name) : NULL;
}

static struct kymo_error *check_triggers(const Kymo__Tc__TraceConfig *config, bool has_command)
{
    Kymo__Tc__Triggers__Mode mode = kymo_config_trigger_mode(config);
    if (mode == KYMO__TC__TRIGGERS__MODE__CLONE_SNAPSHOT)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "record writes one trace; for snapshots on triggers, use kymo "
                                 "serve with Perfetto's client, or kymo watch");
    if (mode == KYMO__TC__TRIGGERS__MODE__START_TRACING && has_command)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "a command is recorded from its start; for START_TRACING, run it "
                                 "yourself and use -p or -a");
    return NULL;
}

static bool admits(void *context, const struct kymo_ipc_peer *peer)
{
    const struct kymo_target *target = &((struct recording *)context)->session.target;
    return target->kind != KYMO_TARGET_COMMAND || peer->user == target->user || peer->user == 0;
}

static void on_trigger(void *context, const struct kymo_producer *producer, const char *name)
{
    const struct recording *recording = context;
    kymo_triggers_fire(recording->tracing->triggers, name, producer->name ?: "", producer->user);
}

/* A command's programs get a socket of their own. Any other finds kymo where it would traced. */
static struct kymo_error *open_port(struct recording *recording)
{
    struct kymo_target *target = &recording->session.target;
    KYMO_AUTO_CLOSE int listener = -1;
    struct kymo_error *err = NULL;
    if (target->kind == KYMO_TARGET_COMMAND) {
        if ((err = kymo_private_socket_open(&recording->private_socket, &listener)))
            return err;
        snprintf(recording->setting, sizeof(recording->setting), "PERFETTO_PRODUCER_SOCK_NAME=%s",
                 recording->private_socket.name);
        if (!KYMO_ARRAY_PUSH(&target->environment, recording->setting))
            return kymo_error_no_memory();
    } else if ((err = kymo_service_socket_open(&recording->shared_socket, KYMO_SOCKET_PRODUCER,
                                               NULL, &listener))) {
        kymo_say("warning: programs that use Perfetto's SDK are left out: %s", err->message);
        kymo_error_destroy(err);
        return NULL;
    }
    const struct kymo_port_options options = { recording->session.loop, recording, admits,
                                               on_trigger };
    return kymo_port_create(&options, kymo_take_fd(&listener), &recording->port);
}

static void on_changed(void *context)
{
    struct recording *recording = context;
    if (recording->tracing->stage == KYMO_TRACING_ENDED)
        event_base_loopbreak(recording->session.loop);
}

static uint64_t need_no_names(KYMO_UNUSED struct kymo_sink *sink, KYMO_UNUSED enum kymo_flush flush,
                              uint64_t time_ns)
{
    return time_ns;
}

static bool has_programs(struct kymo_source *source)
{
    return kymo_tracing_has_programs(
        KYMO_CONTAINER_OF(source, struct recording, stand_in)->tracing);
}

static void keep(KYMO_UNUSED struct kymo_source *source)
{
}

static struct kymo_error *summarize(struct recording *recording)
{
    struct kymo_tracing *tracing = recording->tracing;
    if (tracing->failure)
        return KYMO_TAKE_PTR(tracing->failure);
    if (kymo_tracing_awaits_trigger(tracing)) {
        kymo_say("no trigger fired, so no trace was written");
        return NULL;
    }
    kymo_say("recorded %s in %s (%s)",
             kymo_duration_format(tracing->end_ns - tracing->start_ns).text, recording->file.name,
             kymo_size_format(tracing->totals.bytes).text);
    recording->session.preamble = tracing->preamble;
    kymo_session_summarize(&recording->session, tracing->totals.counts);
    if (tracing->is_full)
        kymo_say("the trace reached max_file_size_bytes, and ends there");
    return NULL;
}

static struct kymo_error *record(struct recording *recording, int *status)
{
    static struct kymo_sink no_sink = { .flushed = need_no_names };
    static const struct kymo_source_type stand_in = { .name = "config",
                                                      .busy = has_programs,
                                                      .destroy = keep };
    struct kymo_session *session = &recording->session;
    struct kymo_target *target = &session->target;
    struct kymo_tracing *tracing = recording->tracing;
    if (target->kind == KYMO_TARGET_COMMAND) {
        kymo_tracing_prepare(tracing);
        struct kymo_error *err =
            kymo_launch_fork(&session->launch, target->argv, target->environment.items,
                             target->environment.count, &session->user);
        if (err)
            return err;
        target->pid = session->launch.pid;
        recording->stand_in.type = &stand_in;
        kymo_recorder_add(session->recorder, &recording->stand_in);
    }
    if (kymo_config_trigger_mode(tracing->config) != KYMO__TC__TRIGGERS__MODE__START_TRACING)
        kymo_tracing_start(tracing);
    struct kymo_error *err = kymo_session_start(session, &no_sink, status);
    if (err)
        return err;

    kymo_session_run(session);
    /* A trigger or its timeout ends the command as a duration does. A full file does not. */
    session->timed_out |= tracing->stage == KYMO_TRACING_ENDED && !tracing->is_full &&
                          !tracing->failure && !session->told_to_stop;
    kymo_tracing_stop(tracing, true);
    while (tracing->stage != KYMO_TRACING_ENDED)
        event_base_dispatch(session->loop);
    return summarize(recording);
}

/* Takes the config. */
static struct kymo_error *create_tracing(struct recording *recording, Kymo__Tc__TraceConfig *config)
{
    struct kymo_session *session = &recording->session;
    if (session->duration_ns)
        config->duration_ms = config->has_duration_ms = 0;
    else if (session->target.kind == KYMO_TARGET_COMMAND)
        session->duration_ns = config->duration_ms * KYMO_MILLISECOND;
    const struct kymo_tracing_options options = {
        .loop = session->loop,
        .port = recording->port,
        .target = &session->target,
        .id = 1,
        .destination = &recording->file.destination,
        .labels = session->preamble.labels,
        .label_count = session->preamble.label_count,
        .context = recording,
        .changed = on_changed,
        .warn = warn,
    };
    return kymo_tracing_create(&options, config, &recording->tracing);
}

static struct kymo_error *check_memory(const Kymo__Tc__TraceConfig *config)
{
    if (kymo_config_memory(config) <= kymo_memory_most())
        return NULL;
    return kymo_error_format(KYMO_ERROR_LIMIT,
                             "shrink the buffers to %s in all, which is half of this machine's "
                             "memory; write_into_file records more than they hold",
                             kymo_size_format(kymo_memory_most()).text);
}

static void drop_config(Kymo__Tc__TraceConfig **config)
{
    kymo_config_destroy(*config);
}

struct kymo_error *kymo_record_config(const char *path, const char *output_path, char **operands,
                                      int *status)
{
    KYMO_AUTO(drop_config) Kymo__Tc__TraceConfig *config = NULL;
    struct kymo_error *err = check_options();
    if (!err)
        err = read_config(path, &config);
    if (err || (err = check_memory(config) ?: check_triggers(config, *operands)))
        return err;
    KYMO_AUTO_FREE char *configured_path = config->output_path ? strdup(config->output_path) : NULL;
    if (config->output_path && !configured_path)
        return kymo_error_no_memory();
    output_path = output_path ? output_path : configured_path;

    /* With rules, a session takes the machine for its target unless it is given another. */
    struct kymo_rules no_rules = { 0 };
    struct recording recording = { .file = { .dir = -1, .fd = -1 } };
    struct kymo_session *session = &recording.session;
    if ((err = kymo_session_init(session, operands, &no_rules))) {
        kymo_session_deinit(session);
        return err;
    }
    err = kymo_trace_file_init(&recording.file, output_path, false, &session->user);
    err = err ?: open_port(&recording);
    err = err ?: create_tracing(&recording, KYMO_TAKE_PTR(config));
    err = err ?: record(&recording, status);

    kymo_tracing_destroy(recording.tracing);
    kymo_port_destroy(recording.port);
    kymo_service_socket_close(&recording.shared_socket);
    kymo_private_socket_close(&recording.private_socket);
    kymo_trace_file_deinit(&recording.file);
    kymo_session_end(session, err, status);
    kymo_session_deinit(session);
    return NULL;
}
