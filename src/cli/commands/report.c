/* kymo report: says what happened in a trace, what changed since another, or why it was slow. */
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "analysis/compare.h"
#include "analysis/why/why.h"
#include "base/shortage.h"
#include "cli/command.h"
#include "cli/export_file.h"
#include "cli/query_options.h"

#define DEFAULT_ROWS 5
#define COMPARED_ROWS 3
#define NARROWEST 80

static bool as_json, asks_why;
static const char *baseline, *thread, *html;
static uint64_t top;

static const struct kymo_option options[] = {
    { "why", 0, NULL, "explain the slowest of SPAN, or else the trigger or the worst outlier",
      kymo_option_flag, &asks_why },
    { "thread", 0, "NAME|TID", "with --why: explain this thread's time", kymo_option_text,
      &thread },
    { "baseline", 0, "OTHER", "show what changed since the trace OTHER", kymo_option_text,
      &baseline },
    { "json", 0, NULL, "print the same as JSON", kymo_option_flag, &as_json },
    { "html", 0, "FILE", "write a page, with plots and flame graphs, instead", kymo_option_text,
      &html },
    { "top", 0, "N", "rows in each table (default: 5, and all with --json)", kymo_option_count,
      &top },
    { 0 },
};

static size_t terminal_width(void)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || !size.ws_col)
        return 0;
    return KYMO_MAX(size.ws_col, NARROWEST);
}

static size_t json_rows(void)
{
    return top ? top : SIZE_MAX;
}

static struct kymo_error *explain(const struct kymo_query *query,
                                  const struct kymo_summary *summary, const char *span,
                                  struct kymo_sheet *sheet)
{
    KYMO_AUTO(kymo_why_deinit) struct kymo_why why = { 0 };
    struct kymo_error *err =
        kymo_why_explain(query, summary, &(struct kymo_question){ span, thread }, &why);
    if (err)
        return err;
    if (as_json)
        kymo_json_finish(kymo_why_json(&why, json_rows()), &sheet->text);
    else
        kymo_why_print(&why, sheet);
    return NULL;
}

static struct kymo_error *compare(struct kymo_query query, const struct kymo_summary *after,
                                  struct kymo_sheet *sheet)
{
    KYMO_AUTO(kymo_summary_deinit) struct kymo_summary before = { 0 };
    KYMO_AUTO(kymo_comparison_deinit) struct kymo_comparison comparison = { 0 };
    query.path = baseline;
    struct kymo_error *err = kymo_summary_read(&query, &before);
    if (!err)
        err = kymo_compare(&before, after, &comparison);
    if (err)
        return err;
    sheet->rows = top ? top : COMPARED_ROWS; /* it has twice as many tables */
    if (as_json)
        kymo_json_finish(kymo_comparison_json(&comparison, json_rows()), &sheet->text);
    else
        kymo_comparison_print(&comparison, sheet);
    return NULL;
}

static struct kymo_error *report(const struct kymo_query *query, const char *span,
                                 struct kymo_sheet *sheet)
{
    KYMO_AUTO(kymo_summary_deinit) struct kymo_summary summary = { 0 };
    struct kymo_error *err = kymo_summary_read(query, &summary);
    if (err)
        return err;
    if (html)
        return kymo_export_file_save_html(html, &summary);
    if (asks_why)
        return explain(query, &summary, span, sheet);
    if (baseline)
        return compare(*query, &summary, sheet);
    if (as_json)
        kymo_json_finish(kymo_summary_json(&summary, json_rows()), &sheet->text);
    else
        kymo_summary_print(&summary, sheet);
    return NULL;
}

#define LIKE_A_TRACE 3

/* How much an operand looks like a trace. A program's name may be a file here too. */
static int likeness(const char *operand)
{
    struct stat status;
    bool is_data =
        stat(operand, &status) == 0 && S_ISREG(status.st_mode) && !(status.st_mode & S_IXUSR);
    return 2 * is_data + (strstr(operand, "trace") != NULL);
}

/* As from a glob over a folder of dumps. */
static bool are_several_traces(char **operands)
{
    size_t count = 0;
    while (operands[count] && likeness(operands[count]) == LIKE_A_TRACE)
        count++;
    return count > 1 && !operands[count];
}

/* `--why SPAN TRACE` and `TRACE --why SPAN` both read well, so either order will do. */
static struct kymo_error *read_operands(char **operands, const char **path, const char **span)
{
    asks_why |= thread != NULL;
    if (asks_why && baseline)
        return kymo_error_format(KYMO_ERROR_INVALID, "choose one of --why and --baseline");
    if (html && (asks_why || baseline || as_json || top))
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "--html does not go with --why, --baseline, --json or --top");
    if (!operands[0] || (operands[1] && (!asks_why || operands[2])))
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "name one trace: kymo report TRACE [--why [SPAN]]");
    if (operands[1] && thread)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "ask --why about a span or a --thread, not both");
    bool is_reversed = operands[1] && likeness(operands[1]) > likeness(operands[0]);
    *path = operands[is_reversed];
    *span = operands[!is_reversed];
    return NULL;
}

static struct kymo_error *report_one(char **operands)
{
    KYMO_AUTO(kymo_cli_query_deinit) struct kymo_cli_query query = { 0 };
    KYMO_AUTO(kymo_sheet_deinit)
    struct kymo_sheet sheet = { .width = terminal_width(), .rows = top ? top : DEFAULT_ROWS };
    const char *path = NULL, *span = NULL;
    struct kymo_error *err = read_operands(operands, &path, &span);
    if (!err)
        err = kymo_cli_query_init(&query, path);
    if (!err)
        err = report(&query.query, span, &sheet);
    if (!err)
        err = kymo_shortage_error();
    if (err)
        return err;
    fputs(kymo_buffer_text(&sheet.text), stdout);
    return kymo_error_unless(!sheet.text.failed);
}

static struct kymo_error *run(char **operands, int *status)
{
    if (!asks_why || !are_several_traces(operands))
        return report_one(operands);
    for (char **path = operands; *path; path++) {
        if (path != operands && !as_json)
            putchar('\n');
        struct kymo_error *err = report_one((char *[]){ *path, NULL });
        if (err) {
            kymo_say("%s", err->message);
            *status = KYMO_EXIT_FAILURE;
        }
        kymo_error_destroy(err);
    }
    return NULL;
}

const struct kymo_command kymo_command_report = {
    .name = "report",
    .rank = 30,
    .usage = "[OPTION]... TRACE [--why [SPAN]]",
    .summary = "say what happened in a trace, and why something was slow",
    .description =
        "Prints about one screen: the trigger and any loss, CPU time by process, spans,\n"
        "the hottest functions, the longest waits and memory. It reads kymo's traces and\n"
        "those of Perfetto's daemons.\n"
        "\n"
        "--why splits the time of a span into running, queued for a CPU, blocked, I/O and\n"
        "reclaim, names the cause of each, and follows who woke whom. The life of a\n"
        "process counts as a span, under the name of its program.\n",
    .examples = "  kymo report kymo.pftrace\n"
                "  kymo report kymo.pftrace --why request\n"
                "  kymo report dump.pftrace --why --process redis-server --from -3s\n"
                "  kymo report kymo.pftrace --html report.html\n"
                "  kymo report new.pftrace --baseline old.pftrace\n",
    .options = { options, kymo_query_options },
    .run = run,
};
