/* kymo status: shows what the running flight recorders hold and cost. */
#include "base/text.h"
#include "base/units.h"
#include "cli/command.h"
#include "cli/watchers.h"

static bool as_json;

static const struct kymo_option options[] = {
    { "json", 0, NULL, "print one JSON object for each recorder, a line each", kymo_option_flag,
      &as_json },
    { 0 },
};

static double fraction(struct json_object *object, const char *key)
{
    return json_object_get_double(json_object_object_get(object, key));
}

static struct kymo_figure duration(struct json_object *object, const char *key)
{
    double seconds = fraction(object, key);
    return kymo_duration_format(seconds > 0 && seconds < 1e10 ? (uint64_t)(seconds * 1e9) : 0);
}

/* The element at `index` of the array under `key`, or NULL. */
static struct json_object *element(struct json_object *object, const char *key, size_t index)
{
    struct json_object *array = json_object_object_get(object, key);
    return json_object_is_type(array, json_type_array) ? json_object_array_get_idx(array, index)
                                                       : NULL;
}

static void print_status(struct json_object *status)
{
    kymo_print_line("kymo watch (pid %s) has watched %s for %s", kymo_json_text(status, "pid"),
                    kymo_json_text(status, "target"), duration(status, "uptime_seconds").text);
    kymo_print_line("Dumps: %s saved in %s, %s failed", kymo_json_text(status, "dumps"),
                    kymo_json_text(status, "dir"), kymo_json_text(status, "failed_dumps"));
    kymo_print_line("Cost:  %.2f%% of one CPU, %s of memory", fraction(status, "cpu_percent"),
                    kymo_size_format(kymo_json_uint(status, "resident_bytes")).text);

    printf("\n%-10s %10s %10s %15s %10s\n", "SOURCE", "HISTORY", "MEMORY", "EVENTS", "LOST");
    struct json_object *row;
    for (size_t i = 0; (row = element(status, "sources", i)); i++)
        kymo_print_line("%-10s %10s %10s %15s %10s", kymo_json_text(row, "name"),
                        duration(row, "history_seconds").text,
                        kymo_size_format(kymo_json_uint(row, "history_bytes")).text,
                        kymo_count_format(kymo_json_uint(row, "events")).text,
                        kymo_count_format(kymo_json_uint(row, "lost")).text);

    printf("\n%-32s %10s %15s\n", "TRIGGER", "FIRED", "SUPPRESSED");
    for (size_t i = 0; (row = element(status, "triggers", i)); i++)
        kymo_print_line("%-32s %10s %15s", kymo_json_text(row, "rule"),
                        kymo_count_format(kymo_json_uint(row, "fired")).text,
                        kymo_count_format(kymo_json_uint(row, "suppressed")).text);

    for (size_t i = 0; (row = element(status, "notes", i)); i++)
        kymo_print_line("Note: %s", json_object_get_string(row));
}

/* False when out of memory. */
static bool print_json(struct json_object *status)
{
    KYMO_AUTO_BUFFER struct kymo_buffer line = { 0 };
    const char *json = kymo_json_print(status, JSON_C_TO_STRING_NOSLASHESCAPE);
    kymo_text_append_json(&line, json ? json : "");
    if (!json || line.failed)
        return false;
    puts(kymo_buffer_text(&line));
    return true;
}

static struct kymo_error *run(char **operands, KYMO_UNUSED int *status)
{
    if (*operands)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "status takes no operand; choose a recorder with --dir or --pid");
    KYMO_AUTO(kymo_watchers_deinit) struct kymo_watchers watchers = { 0 };
    struct kymo_error *err = kymo_watchers_find(&watchers);
    if (err)
        return err;

    KYMO_ARRAY_FOREACH(watcher, &watchers) {
        if (as_json) {
            if (!print_json(watcher->status))
                return kymo_error_no_memory();
            continue;
        }
        if (watcher != watchers.items)
            putchar('\n');
        print_status(watcher->status);
    }
    return NULL;
}

const struct kymo_command kymo_command_status = {
    .name = "status",
    .rank = 22,
    .usage = "[OPTION]...",
    .summary = "show a running flight recorder's history, loss, triggers and cost",
    .examples = "  kymo status\n"
                "  kymo status --json --dir /var/lib/kymo\n",
    .options = { options, kymo_watchers_options },
    .run = run,
};
