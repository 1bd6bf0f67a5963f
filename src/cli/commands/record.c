/* kymo record: streams a target's events to a trace file. */
#include <event2/event.h>

#include "base/text.h"
#include "cli/command.h"
#include "cli/record_config.h"
#include "cli/session.h"
#include "cli/status_line.h"
#include "cli/trace_file.h"

/* Short commands end before the status line would appear. */
#define STATUS_AFTER_NS KYMO_SECOND

static const char *output_path, *config_path;
static uint64_t memory = 256 * KYMO_MIB, part_bytes, part_ns;

/* "5m" is minutes and "5M" is mebibytes. */
static struct kymo_error *parse_rotate(const char *text, KYMO_UNUSED void *place)
{
    const char *unit = text + strspn(text, "0123456789. ");
    bool is_size = *unit && (strchr("KkMGgTt", *unit) || strpbrk(unit, "Bb"));
    uint64_t *limit = is_size ? &part_bytes : &part_ns;
    struct kymo_error *err =
        is_size ? kymo_size_parse(text, limit) : kymo_duration_parse(text, limit);
    if (*unit && !err && *limit >= (is_size ? 64 * KYMO_KIB : KYMO_TICK_NS))
        return NULL;
    kymo_error_destroy(err);
    return kymo_error_format(KYMO_ERROR_INVALID,
                             "give a size of at least 64K, such as 100M, or a duration of at "
                             "least 250ms, such as 30s");
}

static const struct kymo_option options[] = {
    { "output", 'o', "FILE", "write the trace here (default: trace.pftrace, numbered if taken)",
      kymo_option_text, &output_path },
    { "config", 'c', "FILE", "record as this Perfetto TraceConfig says; - is standard input",
      kymo_option_text, &config_path },
    { "rotate", 0, "SIZE|DURATION", "cut the trace into numbered parts that each stand alone",
      parse_rotate, NULL },
    { "memory", 0, "SIZE", "hold at most this much while the disk catches up (default: 256M)",
      kymo_option_memory, &memory },
    { 0 },
};

struct recording {
    struct kymo_sink sink;
    struct kymo_session *session;
    struct kymo_stream *stream;
    struct kymo_bell failed;
    struct kymo_status_line status_line;
    uint64_t start_ns, end_ns;
};

static void add(struct kymo_sink *sink, struct kymo_block *block, uint64_t watermark_ns)
{
    struct recording *recording = KYMO_CONTAINER_OF(sink, struct recording, sink);
    kymo_stream_add(recording->stream, block, watermark_ns);
}

static void show_status(struct recording *recording, uint64_t elapsed_ns)
{
    struct kymo_stream_totals totals = kymo_stream_totals(recording->stream);
    struct kymo_counts all = { 0 };
    for (size_t i = 0; i < KYMO_SOURCES_MAX; i++) {
        all.events += totals.counts[i].events;
        all.lost += totals.counts[i].lost;
    }
    char text[256];
    snprintf(text, sizeof(text), " kymo: recording for %s, %s events, %s lost, %s; Ctrl-C stops ",
             kymo_duration_format(elapsed_ns).text, kymo_count_format(all.events).text,
             kymo_count_format(all.lost).text, kymo_size_format(totals.bytes).text);
    kymo_status_line_show(&recording->status_line, text);
}

static uint64_t flushed(struct kymo_sink *sink, enum kymo_flush flush, uint64_t time_ns)
{
    struct recording *recording = KYMO_CONTAINER_OF(sink, struct recording, sink);
    recording->end_ns = time_ns;
    if (flush == KYMO_FLUSH_SNAPSHOT)
        kymo_stream_cut(recording->stream, time_ns);
    if (flush != KYMO_FLUSH_FINAL && time_ns - recording->start_ns >= STATUS_AFTER_NS)
        show_status(recording, time_ns - recording->start_ns);
    return kymo_stream_flush(recording->stream, time_ns);
}

static void on_part_due(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *recorder)
{
    kymo_recorder_flush(recorder, KYMO_FLUSH_SNAPSHOT);
}

static void on_failure(void *loop)
{
    event_base_loopbreak(loop);
}

static void summarize(const struct recording *recording, const struct kymo_trace_file *file,
                      const struct kymo_stream_totals *totals)
{
    struct kymo_figure duration = kymo_duration_format(recording->end_ns - recording->start_ns);
    struct kymo_figure size = kymo_size_format(totals->bytes);
    if (totals->parts > 1)
        kymo_say("recorded %s in %u parts, %s to %s (%s)", duration.text, totals->parts,
                 file->first_name, file->name, size.text);
    else
        kymo_say("recorded %s in %s (%s)", duration.text, file->name, size.text);
    kymo_session_summarize(recording->session, totals->counts);

    KYMO_AUTO_BUFFER struct kymo_buffer word = { 0 };
    kymo_text_append_shell_word(&word, file->name);
    const char *name = kymo_buffer_text(&word);
    kymo_say("next: kymo report %s, or kymo open %s", name, name);
}

/* Runs the loop until recording ends, cutting parts by time if asked to. */
static struct kymo_error *run_loop(struct kymo_session *session)
{
    struct event *timer = event_new(session->loop, -1, EV_PERSIST, on_part_due, session->recorder);
    if (!timer)
        return kymo_error_no_memory();
    struct timeval period = kymo_timeval(part_ns);
    if (part_ns)
        event_add(timer, &period);
    kymo_session_run(session);
    event_free(timer);
    return NULL;
}

static struct kymo_error *record(struct recording *recording, struct kymo_trace_file *file,
                                 int *status)
{
    struct kymo_session *session = recording->session;
    recording->start_ns = kymo_recorder_start_ns(session->recorder);
    struct kymo_stream_options stream = {
        .output = { .preamble = &session->preamble,
                    .catalog = kymo_recorder_catalog(session->recorder),
                    .compression = session->compression,
                    .from_ns = recording->start_ns, },
        .destination = &file->destination,
        .memory = memory,
        .part_bytes = part_bytes,
        .done = &recording->failed,
    };
    struct kymo_error *err = kymo_stream_create(&stream, &recording->stream);
    if (err)
        return err;

    /* The file is left alone until the command is known to run. */
    err = kymo_session_start(session, &recording->sink, status);
    if (!err) {
        kymo_stream_start(recording->stream);
        err = run_loop(session);
    }
    kymo_status_line_hide(&recording->status_line);
    if (!err) {
        kymo_recorder_stop(session->recorder);
        kymo_stream_end(recording->stream, recording->end_ns);
    }

    struct kymo_stream_totals totals;
    err = kymo_error_first(err, kymo_stream_finish(recording->stream, &totals));
    if (!err)
        summarize(recording, file, &totals);
    else if (totals.bytes)
        kymo_say("%s is kept, with what was recorded until the failure", file->name);
    return err;
}

static struct kymo_error *run(char **operands, int *status)
{
    if (config_path)
        return kymo_record_config(config_path, output_path, operands, status);
    KYMO_AUTO(kymo_session_deinit) struct kymo_session session;
    struct kymo_error *err = kymo_session_init(&session, operands, NULL);
    if (err)
        return err;

    KYMO_AUTO(kymo_trace_file_deinit) struct kymo_trace_file file;
    struct recording recording = {
        .sink = { .add = add, .flushed = flushed },
        .session = &session,
    };
    err = kymo_trace_file_init(&file, output_path, part_bytes || part_ns, &session.user);
    if (!err)
        err = kymo_session_open(&session);
    if (!err)
        err = kymo_bell_init(&recording.failed, session.loop, on_failure, session.loop);
    if (!err)
        err = record(&recording, &file, status);
    kymo_bell_deinit(&recording.failed);
    kymo_session_end(&session, err, status);
    return NULL;
}

const struct kymo_command kymo_command_record = {
    .name = "record",
    .rank = 10,
    .usage = "[OPTION]... (-- COMMAND... | -p PID | --cgroup PATH | -a)",
    .summary = "record a command, a process or the machine into a Perfetto trace",
    .description =
        "Records until the target ends, the duration is up or you press Ctrl-C, and exits\n"
        "with the command's status (125 if kymo fails). With no --sources it records all\n"
        "that it is allowed to. SIGUSR2 pauses sampling and SIGUSR1 resumes it.\n",
    .examples = "  kymo record -- ./server --port 8080\n"
                "  kymo record -o build.pftrace -- make -j8\n"
                "  sudo kymo record -d 10s -p 1234\n"
                "  sudo kymo record -c perfetto.txtpb -o trace.pftrace\n"
                "  sudo kymo record -a --rotate 100M --sources sched,procs\n",
    .options = { options, kymo_session_options, kymo_target_options, kymo_source_set_options },
    .runs_command = true,
    .uses_sources = true,
    .run = run,
};
