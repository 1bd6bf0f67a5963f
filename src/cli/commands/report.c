/* kymo report: says what happened in a trace, what changed since another, or why it was slow. */
#include <sys/ioctl.h>

#include "analysis/render.h"
#include "cli/command.h"
#include "cli/query_options.h"

#define DEFAULT_ROWS 5
#define NARROWEST 80

static bool as_json;
static uint64_t top;

static const struct kymo_option options[] = {
    { "json", 0, NULL, "print the same as JSON", kymo_option_flag, &as_json },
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

static struct kymo_error *print_json(struct json_object *report)
{
    const char *text = report ? json_object_to_json_string_ext(
                                    report, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED |
                                                JSON_C_TO_STRING_NOSLASHESCAPE)
                              : NULL;
    if (text)
        puts(text);
    json_object_put(report);
    return kymo_error_unless(text);
}

static struct kymo_error *run(char **operands, KYMO_UNUSED int *status)
{
    if (!operands[0] || operands[1])
        return kymo_error_format(KYMO_ERROR_INVALID, "name one trace: kymo report TRACE");
    KYMO_AUTO(kymo_cli_query_deinit) struct kymo_cli_query query = { 0 };
    KYMO_AUTO(kymo_summary_deinit) struct kymo_summary summary = { 0 };
    struct kymo_error *err = kymo_cli_query_init(&query, operands[0]);
    if (!err)
        err = kymo_summary_read(&query.query, &summary);
    if (err)
        return err;
    if (as_json)
        return print_json(kymo_summary_json(&summary, top ? top : SIZE_MAX));

    KYMO_AUTO(kymo_sheet_deinit)
    struct kymo_sheet sheet = { .width = terminal_width(), .rows = top ? top : DEFAULT_ROWS };
    kymo_summary_print(&summary, &sheet);
    fputs(kymo_buffer_text(&sheet.text), stdout);
    return kymo_error_unless(!sheet.text.failed);
}

const struct kymo_command kymo_command_report = {
    .name = "report",
    .rank = 30,
    .usage = "[OPTION]... TRACE",
    .summary = "say what happened in a trace, and why something was slow",
    .examples = "  kymo report kymo.pftrace\n",
    .options = { options, kymo_query_options },
    .run = run,
};
