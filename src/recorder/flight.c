#include "recorder/flight.h"

#include <event2/event.h>
#include <stdio.h>

#include "recorder/cooldown.h"
#include "recorder/history.h"
#include "recorder/mark.h"

/* Some triggers are reported this long after their time, and still get their whole history. */
#define LATE_TRIGGER_NS (KYMO_SECOND + KYMO_TICK_NS)

/* The most that is left of a cooldown once its dump is lost. */
#define RETRY_NS (2 * KYMO_SECOND)

struct window {
    uint64_t number; /* 0 when there is no window */
    uint64_t trigger_ns, from_ns, to_ns;
    uid_t user;
    unsigned kinds; /* a bit for each kind in `name` */
    char name[128], cause[256];
    KYMO_ARRAY(struct kymo_block *) marks; /* until there is a stream */
};

struct kymo_flight {
    struct kymo_sink sink;
    struct kymo_flight_options options;
    struct kymo_history history;
    uint64_t kept_from_ns;
    uint64_t reach_ns; /* the furthest that a window goes back from its trigger */
    struct kymo_cooldowns cooldowns;
    struct kymo_rule_counts *rule_counts;

    struct window open;   /* takes triggers */
    struct window closed; /* takes none, and has the stream until it is written */
    struct kymo_stream *stream;
    bool feeding; /* the stream still takes new blocks */
    bool stopping;
    struct event *on_window_end;
    struct kymo_bell written;
    uint64_t windows, failed;
};

static struct kymo_flight *flight_of(struct kymo_sink *sink)
{
    return KYMO_CONTAINER_OF(sink, struct kymo_flight, sink);
}

static void window_clear(struct window *window)
{
    KYMO_ARRAY_FOREACH(mark, &window->marks)
        kymo_block_unref(*mark);
    free(window->marks.items);
    *window = (struct window){ 0 };
}

static void report(struct kymo_flight *flight, struct window *window, struct kymo_error *failure)
{
    const struct kymo_dump_folder *folder = flight->options.folder;
    char path[sizeof(folder->path) + sizeof(folder->name)];
    snprintf(path, sizeof(path), "%s/%s", folder->path, folder->name);
    struct kymo_dump dump = { window->number, path, window->cause, folder->bytes, failure };
    flight->failed += failure != NULL;
    if (failure)
        kymo_cooldowns_shorten(&flight->cooldowns, window->number, kymo_clock_now() + RETRY_NS);
    flight->options.dumped(flight->options.context, &dump);
    kymo_error_destroy(failure);
    window_clear(window);
}

/* Waits for the stream and reports its dump. Only a failure ends it while its window is open. */
static void finish_dump(struct kymo_flight *flight)
{
    struct kymo_stream_totals totals;
    struct kymo_error *failure = kymo_stream_finish(KYMO_TAKE_PTR(flight->stream), &totals);
    flight->feeding = false;
    report(flight, flight->closed.number ? &flight->closed : &flight->open, failure);
}

/* Gives the open window a stream, with the history and the marks so far. */
static void start_dump(struct kymo_flight *flight)
{
    const struct kymo_flight_options *options = &flight->options;
    struct window *window = &flight->open;
    struct kymo_stream_options stream = {
        .output = { .preamble = options->preamble,
                    .catalog = kymo_recorder_catalog(options->recorder),
                    .compression = options->compression,
                    .from_ns = window->from_ns,
.is_window = true, },
        .destination = &options->folder->destination,
        .memory = options->memory + options->memory / 4,
        .done = &flight->written,
    };
    for (size_t i = 0; i < KYMO_SOURCES_MAX; i++)
        stream.output.source_from_ns[i] = flight->history.evicted[i].until_ns;
    struct kymo_error *err = kymo_stream_create(&stream, &flight->stream);
    if (err) {
        report(flight, window, err);
        return;
    }

    const struct kymo_history_entry *entry;
    TAILQ_FOREACH(entry, &flight->history.entries, link)
        if (entry->block->last_ns >= window->from_ns)
            kymo_stream_add(flight->stream, kymo_block_ref(entry->block), entry->watermark_ns);
    KYMO_ARRAY_FOREACH(mark, &window->marks)
        kymo_stream_add(flight->stream, *mark, 0);
    window->marks.count = 0;
    flight->feeding = true;
    kymo_stream_start(flight->stream);
}

/* Starts the open window's dump when it can, and has the window closed when it is due. */
static void advance(struct kymo_flight *flight)
{
    if (flight->open.number && !flight->stream)
        start_dump(flight);
    if (flight->open.number && !flight->closed.number) {
        struct timeval left = kymo_timeval(kymo_clock_before(flight->open.to_ns, kymo_clock_now()));
        event_add(flight->on_window_end, &left);
    } else {
        event_del(flight->on_window_end);
    }
}

static void close_window(struct kymo_flight *flight)
{
    flight->closed = flight->open;
    flight->open = (struct window){ 0 };
    kymo_dump_folder_name(flight->options.folder, flight->closed.trigger_ns, flight->closed.name,
                          flight->closed.user);
}

static void on_window_end(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct kymo_flight *flight = context;
    close_window(flight);
    kymo_recorder_flush(flight->options.recorder, KYMO_FLUSH_SNAPSHOT);
}

static void on_written(void *context)
{
    struct kymo_flight *flight = context;
    finish_dump(flight);
    advance(flight);
}

static void open_window(struct kymo_flight *flight, const struct kymo_trigger *trigger)
{
    uint64_t from_ns =
        kymo_clock_before(trigger->time_ns, flight->options.keep_ns + trigger->rule->duration_ns);
    flight->open = (struct window){
        .number = ++flight->windows,
        .trigger_ns = trigger->time_ns,
        .from_ns = KYMO_MAX(from_ns, flight->kept_from_ns),
        .user = trigger->user,
    };
    bool detailed = trigger->detail && *trigger->detail;
    snprintf(flight->open.cause, sizeof(flight->open.cause), "%s%s%s",
             kymo_rule_kind_name(trigger->rule->kind), detailed ? ": " : "",
             detailed ? trigger->detail : "");
}

/* Only a new kind extends the window, so no run of hits can hold it open. */
static void join_window(struct kymo_flight *flight, const struct kymo_trigger *trigger)
{
    struct window *window = &flight->open;
    if (window->user != trigger->user)
        window->user = 0;
    if (window->kinds >> trigger->rule->kind & 1)
        return;
    size_t length = strlen(window->name);
    snprintf(window->name + length, sizeof(window->name) - length, "%s%s", length ? "+" : "",
             kymo_rule_kind_name(trigger->rule->kind));
    window->kinds |= 1U << trigger->rule->kind;
    window->to_ns = KYMO_MAX(window->to_ns, trigger->time_ns + flight->options.after_ns);
}

static bool fire(struct kymo_sink *sink, const struct kymo_trigger *reported)
{
    struct kymo_flight *flight = flight_of(sink);
    struct kymo_trigger trigger = *reported;
    uint64_t now_ns = kymo_clock_now(); /* a program chooses its trigger's time */
    trigger.time_ns = KYMO_MAX(KYMO_MIN(trigger.time_ns, now_ns), flight->kept_from_ns);

    size_t rule = (size_t)(trigger.rule - kymo_recorder_rules(flight->options.recorder)->items);
    /* A hang that follows a blip would otherwise never be saved. */
    if (trigger.goes_on && !flight->open.number) {
        uint64_t cooled_ns = kymo_cooldowns_end_ns(&flight->cooldowns, rule, &trigger);
        if (cooled_ns > now_ns)
            return false;
        trigger.time_ns = KYMO_MAX(trigger.time_ns, cooled_ns);
    }
    uint64_t dump = flight->windows + !flight->open.number, suppressed;
    enum kymo_verdict verdict = kymo_cooldowns_judge(&flight->cooldowns, rule, &trigger, dump,
                                                     flight->open.number, &suppressed);
    flight->rule_counts[rule].suppressed += trigger.repeats + (verdict == KYMO_VERDICT_SUPPRESS);
    if (verdict == KYMO_VERDICT_SUPPRESS)
        return true;
    flight->rule_counts[rule].marked++;

    if (!flight->open.number)
        open_window(flight, &trigger);
    if (verdict == KYMO_VERDICT_DUMP)
        join_window(flight, &trigger);

    struct kymo_block *mark = kymo_mark_create(&trigger, suppressed);
    if (mark && flight->stream && !flight->closed.number)
        kymo_stream_add(flight->stream, mark, 0);
    else if (mark && !KYMO_ARRAY_PUSH(&flight->open.marks, mark))
        kymo_block_unref(mark);
    advance(flight);
    return true;
}

static void add(struct kymo_sink *sink, struct kymo_block *block, uint64_t watermark_ns)
{
    struct kymo_flight *flight = flight_of(sink);
    if (flight->feeding && (!block->snapshot_only || flight->closed.number || flight->stopping))
        kymo_stream_add(flight->stream, kymo_block_ref(block), watermark_ns);
    /* Every dump that is still to be written ends with the recorder's last flush. */
    if (!block->snapshot_only || flight->stopping)
        kymo_history_add(&flight->history, block, watermark_ns);
    else
        kymo_block_unref(block);
}

static uint64_t flushed(struct kymo_sink *sink, enum kymo_flush flush, uint64_t time_ns)
{
    struct kymo_flight *flight = flight_of(sink);
    if (flight->feeding && flight->closed.number && flush >= KYMO_FLUSH_SNAPSHOT) {
        kymo_stream_end(flight->stream, time_ns);
        flight->feeding = false;
    }

    uint64_t from_ns = kymo_clock_before(time_ns, flight->reach_ns + LATE_TRIGGER_NS);
    if (flight->open.number && flight->closed.number)
        from_ns = KYMO_MIN(from_ns, flight->open.from_ns);
    flight->kept_from_ns = KYMO_MAX(flight->kept_from_ns, from_ns);
    kymo_history_expire(&flight->history, flight->kept_from_ns);

    const struct kymo_history_entry *oldest = TAILQ_FIRST(&flight->history.entries);
    uint64_t needed_ns = oldest ? oldest->watermark_ns : time_ns;
    uint64_t streamed_ns = flight->stream ? kymo_stream_flush(flight->stream, time_ns) : time_ns;
    return KYMO_MIN(needed_ns, streamed_ns);
}

void kymo_flight_stop(struct kymo_flight *flight)
{
    flight->stopping = true;
    kymo_recorder_stop(flight->options.recorder);
    if (flight->closed.number)
        finish_dump(flight);
    advance(flight);
    if (flight->open.number) {
        close_window(flight);
        finish_dump(flight);
    }
}

struct kymo_error *kymo_flight_create(const struct kymo_flight_options *options,
                                      struct kymo_flight **out)
{
    struct kymo_flight *flight = calloc(1, sizeof(*flight));
    if (!flight)
        return kymo_error_no_memory();
    flight->sink = (struct kymo_sink){ add, flushed, fire };
    flight->options = *options;
    flight->kept_from_ns = kymo_recorder_start_ns(options->recorder);
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(options->recorder))
        flight->reach_ns = KYMO_MAX(flight->reach_ns, options->keep_ns + rule->duration_ns);
    flight->cooldowns.duration_ns = options->cooldown_ns;
    kymo_history_init(&flight->history, options->memory);

    struct event_base *loop = kymo_recorder_loop(options->recorder);
    flight->rule_counts =
        calloc(kymo_recorder_rules(options->recorder)->count, sizeof(*flight->rule_counts));
    flight->on_window_end = evtimer_new(loop, on_window_end, flight);
    struct kymo_error *err = flight->rule_counts && flight->on_window_end
                                 ? kymo_bell_init(&flight->written, loop, on_written, flight)
                                 : kymo_error_no_memory();
    if (err)
        kymo_flight_destroy(flight);
    else
        *out = flight;
    return err;
}

void kymo_flight_destroy(struct kymo_flight *flight)
{
    if (!flight)
        return;
    kymo_history_deinit(&flight->history);
    kymo_cooldowns_deinit(&flight->cooldowns);
    kymo_bell_deinit(&flight->written);
    if (flight->on_window_end)
        event_free(flight->on_window_end);
    free(flight->rule_counts);
    free(flight);
}

struct kymo_sink *kymo_flight_sink(struct kymo_flight *flight)
{
    return &flight->sink;
}

uint64_t kymo_flight_open_dump(const struct kymo_flight *flight)
{
    return flight->open.number;
}

struct kymo_flight_status kymo_flight_status(const struct kymo_flight *flight)
{
    uint64_t unwritten = !!flight->open.number + !!flight->closed.number;
    struct kymo_flight_status status = {
        .dumps = flight->windows - unwritten - flight->failed,
        .failed_dumps = flight->failed,
        .rules = flight->rule_counts,
    };
    uint64_t now_ns = kymo_clock_now();
    for (unsigned i = 0; i < KYMO_SOURCES_MAX; i++) {
        uint64_t from_ns = KYMO_MAX(flight->kept_from_ns, flight->history.evicted[i].until_ns);
        status.history_ns[i] =
            KYMO_MIN(kymo_clock_before(now_ns, from_ns), flight->options.keep_ns);
        status.history_bytes[i] = kymo_history_bytes(&flight->history, i);
    }
    return status;
}
