/* kymo snap: has a running flight recorder save a dump. */
#include <string.h>

#include "cli/command.h"
#include "cli/watchers.h"
#include "recorder/mark.h"

static struct kymo_error *run(char **operands, KYMO_UNUSED int *status)
{
    KYMO_AUTO(kymo_watchers_deinit) struct kymo_watchers watchers = { 0 };
    struct kymo_error *err = kymo_watchers_find(&watchers);
    if (err)
        return err;
    if (watchers.count > 1)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "%zu flight recorders are running; choose one with --dir or --pid "
                                 "(kymo status lists them)",
                                 watchers.count);

    KYMO_AUTO_BUFFER struct kymo_buffer reason = { 0 };
    for (; *operands; operands++)
        kymo_buffer_printf(&reason, "%s%s", reason.size ? " " : "", *operands);
    if (reason.size > KYMO_DETAIL_MAX)
        return kymo_error_format(KYMO_ERROR_LIMIT, "give a reason of at most %d bytes",
                                 KYMO_DETAIL_MAX);

    KYMO_AUTO_JSON struct json_object *request = json_object_new_object(), *reply = NULL;
    kymo_json_set_text(request, "request", "snap");
    kymo_json_set_text(request, "reason", kymo_buffer_text(&reason));
    err = kymo_watcher_ask(watchers.items, request, &reply);
    if (err)
        return err;
    if (isatty(STDOUT_FILENO))
        kymo_print_line("%s", kymo_json_text(reply, "path"));
    else
        puts(kymo_json_text(reply, "path"));
    return NULL;
}

const struct kymo_command kymo_command_snap = {
    .name = "snap",
    .rank = 21,
    .usage = "[OPTION]... [REASON]",
    .summary = "have a running flight recorder save a dump now",
    .description = "Waits until the dump is on disk, which includes the recorder's --after, and\n"
                   "prints its path. REASON is stored with the trigger.\n",
    .examples = "  kymo snap\n"
                "  kymo report \"$(kymo snap --dir dumps 'checkout is slow')\"\n",
    .options = { kymo_watchers_options },
    .run = run,
};
