/* Adds a trace to an SQLite database. Ids are unique across all the traces in it. */
#include <stdio.h>

#include "analysis/export/common.h"
#include "analysis/export/json_text.h"
#include "analysis/export/sqlite_rows.h"

#define APPLICATION_ID 0x6b796d6f /* "kymo" */
#define BUSY_TIMEOUT_MS 60000

enum table {
    /* Those with ids come first. */
    TRACE,
    PROCESS,
    THREAD,
    TRACK,
    STACK,
    LABEL,
    SOURCE,
    SLICE,
    INSTANT,
    COUNTER,
    SAMPLE,
    THREAD_STATE,
    TABLES
};

static const struct {
    const char *name, *columns;
} schema[TABLES] = {
    [TRACE] = { "trace", "id INTEGER PRIMARY KEY, path TEXT, host TEXT, boot_id TEXT, kernel TEXT, "
                         "wall_time TEXT, target TEXT, start_ns INT, from_ns INT, to_ns INT, "
                         "events INT, processes TEXT, notices TEXT" },
    [PROCESS] = { "process", "id INTEGER PRIMARY KEY, trace_id INT, pid INT, name TEXT, "
                             "command TEXT, parent_pid INT" },
    [THREAD] = { "thread",
                 "id INTEGER PRIMARY KEY, trace_id INT, process_id INT, tid INT, name TEXT" },
    [TRACK] = { "track", "id INTEGER PRIMARY KEY, trace_id INT, process_id INT, thread_id INT, "
                         "name TEXT, parent_name TEXT" },
    [STACK] = { "stack", "id INTEGER PRIMARY KEY, trace_id INT, caller_id INT, function TEXT, "
                         "file TEXT, build_id TEXT, address INT, in_kernel INT" },
    [LABEL] = { "label", "trace_id INT, key TEXT, value TEXT" },
    [SOURCE] = { "source", "trace_id INT, name TEXT, events INT, lost INT" },
    [SLICE] = { "slice", "trace_id INT, track_id INT, thread_id INT, kind TEXT, name TEXT, "
                         "category TEXT, begin_ns INT, duration_ns INT, self_ns INT, depth INT, "
                         "finished INT, stack_id INT, waker_stack_id INT, args TEXT" },
    [INSTANT] = { "instant", "trace_id INT, track_id INT, thread_id INT, name TEXT, "
                             "category TEXT, time_ns INT, stack_id INT, args TEXT" },
    [COUNTER] = { "counter", "trace_id INT, track_id INT, time_ns INT, value REAL" },
    [SAMPLE] = { "sample",
                 "trace_id INT, thread_id INT, cpu INT, time_ns INT, period_ns INT, stack_id INT, "
                 "event TEXT, period INT" },
    [THREAD_STATE] = { "thread_state", "trace_id INT, thread_id INT, state TEXT, cpu INT, "
                                       "begin_ns INT, duration_ns INT, waker_id INT" },
};

struct database {
    struct kymo_export *export;
    const struct kymo_trace *trace;
    sqlite3 *handle;
    int status;
    struct kymo_sql_rows rows[TABLES];
    /* Of the tables with ids: the id of index 0, and the indexes that some row refers to. */
    uint64_t first_ids[LABEL];
    KYMO_ARRAY(bool) used[LABEL];
};

/* Closing rolls back whatever was not committed. */
static void database_deinit(struct database *database)
{
    for (enum table table = 0; table < TABLES; table++)
        kymo_sql_rows_deinit(&database->rows[table]);
    for (enum table table = 0; table < LABEL; table++)
        free(database->used[table].items);
    sqlite3_close(database->handle);
}

static struct kymo_error *failure(const struct database *database)
{
    if (KYMO_LIKELY(database->status == SQLITE_OK))
        return NULL;
    int errnum = sqlite3_system_errno(database->handle);
    if (database->status == SQLITE_CANTOPEN && errnum)
        return kymo_error_from_errno(errnum, "cannot write %s", database->export->name);
    bool has_message = sqlite3_errcode(database->handle) == database->status;
    return kymo_error_format(KYMO_ERROR_OTHER, "cannot write %s: %s", database->export->name,
                             has_message ? sqlite3_errmsg(database->handle)
                                         : sqlite3_errstr(database->status));
}

/* Runs one statement, unless an earlier one failed, and returns its first value or 0. */
static KYMO_PRINTF(2, 3) uint64_t ask(struct database *database, const char *format, ...)
{
    char sql[512];
    va_list values;
    va_start(values, format);
    vsnprintf(sql, sizeof(sql), format, values);
    va_end(values);
    sqlite3_stmt *statement = NULL;
    if (database->status == SQLITE_OK)
        database->status = sqlite3_prepare_v2(database->handle, sql, -1, &statement, NULL);
    if (!statement)
        return 0;
    int64_t value = sqlite3_step(statement) == SQLITE_ROW ? sqlite3_column_int64(statement, 0) : 0;
    database->status = sqlite3_finalize(statement);
    return (uint64_t)value;
}

static struct kymo_error *begin(struct database *database)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", database->export->fd);
    database->status =
        sqlite3_open_v2(path, &database->handle, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX, NULL);
    ask(database, "PRAGMA busy_timeout = %d", BUSY_TIMEOUT_MS);
    ask(database, "PRAGMA page_size = 16384");
    /* Waiting for the disk protects earlier traces from a power cut, and a new file has none. */
    if (!ask(database, "PRAGMA page_count"))
        ask(database, "PRAGMA synchronous = OFF");
    ask(database, "BEGIN IMMEDIATE");
    if (ask(database, "PRAGMA application_id") != APPLICATION_ID &&
        ask(database, "SELECT count(*) FROM sqlite_master"))
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "%s is another program's database; choose another name",
                                 database->export->name);
    ask(database, "PRAGMA application_id = %d", APPLICATION_ID);
    for (enum table table = 0; table < TABLES; table++) {
        const char *name = schema[table].name;
        database->rows[table] = (struct kymo_sql_rows){ .database = database->handle,
                                                        .table = name,
                                                        .status = &database->status };
        ask(database, "CREATE TABLE IF NOT EXISTS %s (%s)", name, schema[table].columns);
        if (table < LABEL)
            database->first_ids[table] = ask(database, "SELECT max(id) FROM %s", name) + 1;
    }
    return failure(database);
}

/* The id of a row that is written at the end, when its names are known. */
static inline uint64_t refer(struct database *database, enum table table, size_t index)
{
    bool *used = KYMO_ARRAY_SLOT(&database->used[table], index);
    if (used)
        *used = true;
    else
        database->status = SQLITE_NOMEM;
    return database->first_ids[table] + index;
}

#define ID_OF(database, table, item) ((item) ? refer(database, table, (item)->index) : 0)

static uint64_t stack_id(struct database *database, kymo_stack_id stack)
{
    return stack ? refer(database, STACK, stack) : 0;
}

static inline struct kymo_sql_rows *start_row(struct database *database, enum table table)
{
    kymo_sql_add_number(&database->rows[table], database->first_ids[TRACE]);
    return &database->rows[table];
}

static inline struct kymo_error *end_row(struct database *database, struct kymo_sql_rows *rows)
{
    kymo_sql_end_row(rows);
    return failure(database);
}

static void add_name(const struct database *database, struct kymo_sql_rows *rows,
                     kymo_string_id name)
{
    kymo_sql_add_text(rows, kymo_trace_text(database->trace, name));
}

static void add_arguments(const struct database *database, struct kymo_sql_rows *rows,
                          struct kymo_cursor arguments)
{
    size_t start = rows->text.size;
    if (kymo_cursor_left(&arguments)) {
        KYMO_PUT_LITERAL(&rows->text, "{");
        kymo_json_put_arguments(&rows->text, database->trace, arguments);
        KYMO_PUT_LITERAL(&rows->text, "}");
    }
    kymo_sql_add_appended(rows, start);
}

static struct kymo_error *on_slice(void *context, const struct kymo_slice *slice)
{
    static const char *const kinds[] = {
        [KYMO_SLICE_SPAN] = "span",
        [KYMO_SLICE_WAIT] = "wait",
        [KYMO_SLICE_RECLAIM] = "reclaim",
        [KYMO_SLICE_LIFE] = "process",
    };
    struct database *database = context;
    struct kymo_sql_rows *rows = start_row(database, SLICE);
    kymo_sql_add_id(rows, refer(database, TRACK, slice->track->index));
    kymo_sql_add_id(rows, ID_OF(database, THREAD, slice->track->home->thread));
    kymo_sql_add_text(rows, kinds[slice->kind]);
    add_name(database, rows, slice->name);
    add_name(database, rows, slice->category);
    kymo_sql_add_number(rows, slice->begin_ns);
    kymo_sql_add_number(rows, slice->end_ns - slice->begin_ns);
    kymo_sql_add_number(rows, slice->self_ns);
    kymo_sql_add_number(rows, slice->depth);
    kymo_sql_add_number(rows, slice->finished);
    kymo_sql_add_id(rows, stack_id(database, slice->stack));
    kymo_sql_add_id(rows, stack_id(database, slice->waker_stack));
    add_arguments(database, rows, slice->arguments);
    return end_row(database, rows);
}

static struct kymo_error *on_stretch(void *context, const struct kymo_stretch *stretch)
{
    static const char *const states[] = {
        [KYMO_STATE_RUNNING] = "running",
        [KYMO_STATE_RUNNABLE] = "runnable",
        [KYMO_STATE_SLEEPING] = "sleeping",
        [KYMO_STATE_UNINTERRUPTIBLE] = "uninterruptible",
    };
    struct database *database = context;
    struct kymo_sql_rows *rows = start_row(database, THREAD_STATE);
    kymo_sql_add_id(rows, ID_OF(database, THREAD, stretch->thread));
    kymo_sql_add_text(rows, states[stretch->state]);
    kymo_sql_add_number(rows, stretch->cpu);
    kymo_sql_add_number(rows, stretch->begin_ns);
    kymo_sql_add_number(rows, stretch->end_ns - stretch->begin_ns);
    kymo_sql_add_id(rows, ID_OF(database, THREAD, stretch->waker));
    return end_row(database, rows);
}

static struct kymo_error *on_event(void *context, const struct kymo_trace_event *event)
{
    struct database *database = context;
    struct kymo_sql_rows *rows;
    if (event->kind == KYMO_READ_COUNTER) {
        rows = start_row(database, COUNTER);
        kymo_sql_add_id(rows, ID_OF(database, TRACK, event->track));
        kymo_sql_add_number(rows, event->time_ns);
        kymo_sql_add_cell(rows, (struct kymo_sql_cell){ SQLITE_FLOAT, .real = event->value });
    } else if (event->kind == KYMO_READ_SAMPLE) {
        rows = start_row(database, SAMPLE);
        kymo_sql_add_id(rows, ID_OF(database, THREAD, event->thread));
        kymo_sql_add_number(rows, event->cpu);
        kymo_sql_add_number(rows, event->time_ns);
        kymo_sql_add_id(rows, event->period_ns);
        kymo_sql_add_id(rows, stack_id(database, event->stack));
        add_name(database, rows, event->name);
        kymo_sql_add_id(rows, event->period);
    } else {
        rows = start_row(database, INSTANT);
        kymo_sql_add_id(rows, ID_OF(database, TRACK, event->track));
        kymo_sql_add_id(rows, ID_OF(database, THREAD, event->thread));
        add_name(database, rows, event->name);
        add_name(database, rows, event->category);
        kymo_sql_add_number(rows, event->time_ns);
        kymo_sql_add_id(rows, stack_id(database, event->stack));
        add_arguments(database, rows, event->arguments);
    }
    return end_row(database, rows);
}

static void describe(struct database *database, enum table table, size_t index)
{
    const struct kymo_trace *trace = database->trace;
    kymo_sql_add_number(&database->rows[table], database->first_ids[table] + index);
    struct kymo_sql_rows *rows = start_row(database, table);
    if (table == STACK) {
        const struct kymo_trace_frame *frame = kymo_stack_frame(trace, (kymo_stack_id)index);
        kymo_sql_add_id(rows, stack_id(database, trace->stacks.items[index].callers));
        add_name(database, rows, frame->function);
        add_name(database, rows, frame->file);
        add_name(database, rows, frame->build_id);
        kymo_sql_add_id(rows, frame->address);
        kymo_sql_add_number(rows, frame->in_kernel);
    } else if (table == TRACK) {
        const struct kymo_trace_track *track = kymo_trace_track_at(trace, index);
        kymo_sql_add_id(rows, ID_OF(database, PROCESS, kymo_track_process(track)));
        kymo_sql_add_id(rows, ID_OF(database, THREAD, track->home->thread));
        add_name(database, rows, track->name);
        add_name(database, rows, kymo_track_parent_name(track));
    } else if (table == THREAD) {
        const struct kymo_trace_thread *thread = trace->threads.items[index];
        kymo_sql_add_id(rows, ID_OF(database, PROCESS, thread->process));
        kymo_sql_add_number(rows, (uint32_t)thread->tid);
        add_name(database, rows, thread->name);
    } else {
        const struct kymo_trace_process *process = trace->processes.items[index];
        kymo_sql_add_number(rows, (uint32_t)process->pid);
        add_name(database, rows, process->name);
        add_name(database, rows, process->command);
        kymo_sql_add_id(rows, process->parent ? (uint32_t)process->parent->pid : 0);
    }
    kymo_sql_end_row(rows);
}

/* A row refers only to earlier tables, but for a stack, whose callers have a lower index. */
static void describe_used(struct database *database)
{
    for (size_t index = database->used[STACK].count; index--;)
        if (database->used[STACK].items[index])
            describe(database, STACK, index);
    /* SQLite is quickest when ids go up. */
    for (enum table table = TRACK; table > TRACE; table--)
        for (size_t index = 0; index < database->used[table].count; index++)
            if (database->used[table].items[index])
                describe(database, table, index);
}

static void describe_trace(struct database *database)
{
    const struct kymo_query *query = database->export->query;
    const struct kymo_summary *summary = &database->export->summary;
    const struct kymo_recording *recording = &summary->recording;
    struct kymo_sql_rows *rows = start_row(database, TRACE);
    kymo_sql_add_text(rows, query->path);
    add_name(database, rows, recording->host);
    add_name(database, rows, recording->boot_id);
    add_name(database, rows, summary->trace.kernel_release);
    add_name(database, rows, recording->wall_time);
    add_name(database, rows, recording->target);
    kymo_sql_add_number(rows, summary->trace.start_ns);
    kymo_sql_add_number(rows, summary->selection.from_ns);
    kymo_sql_add_number(rows, summary->selection.to_ns);
    kymo_sql_add_number(rows, summary->trace.events);
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    for (size_t i = 0; i < query->process_count; i++)
        kymo_buffer_printf(&text, "%s%s", i ? "," : "", query->processes[i]);
    kymo_sql_add_text(rows, kymo_buffer_text(&text));
    text.size = 0;
    kymo_summary_notices(summary, &text);
    kymo_sql_add_text(rows, kymo_buffer_text(&text));
    rows->text.failed |= text.failed;
    kymo_sql_end_row(rows);

    KYMO_ARRAY_FOREACH(label, &recording->labels) {
        rows = start_row(database, LABEL);
        add_name(database, rows, label->key);
        add_name(database, rows, label->value);
        kymo_sql_end_row(rows);
    }
    KYMO_ARRAY_FOREACH(source, &recording->sources) {
        rows = start_row(database, SOURCE);
        add_name(database, rows, source->name);
        kymo_sql_add_number(rows, source->events);
        kymo_sql_add_number(rows, source->lost);
        kymo_sql_end_row(rows);
    }
}

struct kymo_error *kymo_export_sqlite(struct kymo_export *export)
{
    static const struct kymo_visitor visitor = {
        .takes_every_measure = true, .slice = on_slice, .stretch = on_stretch, .event = on_event
    };
    KYMO_AUTO(database_deinit)
    struct database database = { .export = export, .trace = &export->summary.trace };
    struct kymo_error *err = begin(&database);
    if (!err)
        err = kymo_export_walk(export, &visitor, &database);
    if (err)
        return err;
    describe_used(&database);
    describe_trace(&database);
    for (enum table table = 0; table < TABLES; table++)
        kymo_sql_flush(&database.rows[table]);

    export->was_present = ask(
        &database, "SELECT 1 FROM trace new, trace old WHERE new.id = (SELECT max(id) FROM trace) "
                   "AND old.id < new.id AND (old.host, old.boot_id, old.from_ns, old.to_ns, "
                   "old.events, old.processes) IS (new.host, new.boot_id, new.from_ns, new.to_ns, "
                   "new.events, new.processes)");
    ask(&database, export->was_present ? "ROLLBACK" : "COMMIT");
    return failure(&database);
}
