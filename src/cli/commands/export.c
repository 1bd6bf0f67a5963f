/* kymo export: converts a trace, or a part of it, for other tools. */
#include <fnmatch.h>

#include "analysis/export/export.h"
#include "cli/command.h"
#include "cli/export_file.h"
#include "cli/query_options.h"

#ifdef KYMO_SQLITE
#define SQLITE_WRITER kymo_export_sqlite
#else
#define SQLITE_WRITER NULL
#endif

static const struct format {
    const char *name;
    const char *file_names; /* that imply it */
    struct kymo_error *(*write)(struct kymo_export *export);
    bool is_profile;
    struct kymo_export_kind kind;
    bool tells_events_apart;
} formats[] = {
    { "pprof", "*.@(pprof|pb.gz)", kymo_export_pprof, true,
      .kind = { "a pprof profile", "^\x1f\x8b\x08$" } },
    { "folded", "*.folded", kymo_export_folded, true,
      .kind = { "a file of folded stacks", "^[^\n]+;[^\n]+ [0-9]+\n", .is_text = true } },
    { "json", "*.json", kymo_export_json,
      .kind = { "a JSON export", "^[{]\"traceEvents\":[[]\n", .is_text = true } },
    { "sqlite", "*.@(db|sqlite|sqlite3)", SQLITE_WRITER,
      .kind = { "an SQLite database", "^SQLite format 3$", .is_added_to = true },
      .tells_events_apart = true },
    { "perfetto", "*.@(pftrace|perfetto-trace)", kymo_export_perfetto,
      .kind = { "an exported trace", "^" KYMO_EXPORT_PERFETTO_START }, .tells_events_apart = true },
};

static const struct format *format;
static const char *output;
static bool of_waits;

static struct kymo_error *parse_format(const char *text, KYMO_UNUSED void *place)
{
    const char *names[KYMO_COUNT(formats) + 1] = { 0 };
    for (size_t i = 0; i < KYMO_COUNT(formats); i++)
        names[i] = formats[i].name;
    size_t index = 0;
    struct kymo_error *err = kymo_option_choose(text, names, &index);
    format = &formats[index];
    return err;
}

static const struct kymo_option options[] = {
    { "format", 'f', "FORMAT", "one of those above (default: by the ending of FILE)", parse_format,
      NULL },
    { "output", 'o', "FILE", "write there (default: standard output)", kymo_option_text, &output },
    { "waits", 0, NULL, "for pprof and folded: time blocked instead of CPU samples",
      kymo_option_flag, &of_waits },
    { 0 },
};

static struct kymo_error *check_options(char **traces)
{
    for (size_t i = 0; !format && output && i < KYMO_COUNT(formats); i++) {
        int result = fnmatch(formats[i].file_names, output, FNM_EXTMATCH);
        if (result && result != FNM_NOMATCH)
            return kymo_error_no_memory();
        format = result ? NULL : &formats[i];
    }
    if (!format)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "choose a --format: pprof, folded, json, sqlite or perfetto");
    if (!format->write)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "this kymo was built without SQLite; install its headers and "
                                 "build with -DKYMO_SQLITE=ON");
    if (!traces[0] || (traces[1] && !format->kind.is_added_to))
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "name one trace to read; only --format sqlite takes several");
    if (of_waits && !format->is_profile)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "--waits is for pprof and folded; %s always has the waits",
                                 format->name);
    return NULL;
}

static void say_other_events(const struct kymo_summary *summary)
{
    const struct kymo_trace *trace = &summary->trace;
    KYMO_AUTO_BUFFER struct kymo_buffer others = { 0 };
    kymo_measures_list(trace, kymo_selection_measure(&summary->selection, trace), &others);
    if (others.size && summary->selection.measure)
        kymo_say("%s: took the samples of %s; --event chooses others: %s", summary->path,
                 kymo_summary_event(summary), kymo_buffer_text(&others));
}

static struct kymo_error *export_one(const char *trace, const char *const *traces)
{
    KYMO_AUTO(kymo_cli_query_deinit) struct kymo_cli_query query = { 0 };
    KYMO_AUTO(kymo_export_file_deinit) struct kymo_export_file file;
    struct kymo_error *err = kymo_export_file_init(&file, output, &format->kind, traces);
    if (!err)
        err = kymo_cli_query_init(&query, trace);
    if (err)
        return err;
    if (query.query.event && format->tells_events_apart)
        return kymo_error_format(
            KYMO_ERROR_INVALID, "--event is not for %s, which has every event and tells them apart",
            format->name);

    struct kymo_export export = {
        .query = &query.query, .fd = file.fd, .name = file.name, .of_waits = of_waits
    };
    err = format->write(&export);
    if (!err && export.was_present)
        kymo_say("%s is already in %s", trace, file.name);
    else if (!err)
        kymo_export_say_notices(&export.summary);
    if (!err && !query.query.event && !of_waits && !format->tells_events_apart)
        say_other_events(&export.summary);
    kymo_summary_deinit(&export.summary);
    return err ? err : kymo_export_file_commit(&file);
}

static struct kymo_error *run(char **operands, KYMO_UNUSED int *status)
{
    struct kymo_error *err = check_options(operands);
    for (char **trace = operands; !err && *trace; trace++)
        err = export_one(*trace, (const char *const *)operands);
    return err;
}

const struct kymo_command kymo_command_export = {
    .name = "export",
    .rank = 34,
    .usage = "[--format FORMAT] [-o FILE] [OPTION]... TRACE...",
    .summary = "convert a trace for pprof, flame graphs or SQL, or cut it down",
    .description = "Converts a trace, or a part of it, for other tools.\n\n"
                   "Formats:\n"
                   "  pprof     stacks, for pprof (.pb.gz, .pprof)\n"
                   "  folded    stacks as lines of text, for flame graphs (.folded)\n"
                   "  json      the timeline, as Chrome's trace events (.json)\n"
                   "  sqlite    tables, added to a database that may hold many traces (.db)\n"
                   "  perfetto  a smaller trace, for one that is too big to view (.pftrace)\n",
    .examples = "  kymo export -o cpu.pb.gz trace.pftrace\n"
                "  kymo export --format folded --waits trace.pftrace | flamegraph.pl >waits.svg\n"
                "  kymo export -o fleet.db dumps/*.pftrace\n"
                "  kymo export --from -2s --process redis-server -o end.pftrace trace.pftrace\n",
    .options = { options, kymo_query_options },
    .run = run,
};
