#include "cli/dump_hook.h"

#include <limits.h>
#include <poll.h>
#include <string.h>

#include "cli/command.h"

static bool is_on_path(const char *program)
{
    const char *folder = getenv("PATH");
    for (folder = folder ? folder : "/bin:/usr/bin"; *folder; folder += *folder == ':') {
        int length = (int)strcspn(folder, ":");
        char path[PATH_MAX];
        snprintf(path, sizeof(path), "%.*s/%s", length, folder, program);
        if (access(path, X_OK) == 0)
            return true;
        folder += length;
    }
    return false;
}

struct kymo_error *kymo_option_program(const char *text, void *place)
{
    if (strchr(text, '/') ? access(text, X_OK) == 0 : *text && is_on_path(text))
        return kymo_option_text(text, place);
    return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                             "cannot run '%s'; name one program, with no arguments (a script can "
                             "add those)",
                             text);
}

void kymo_dump_hook_reap(struct kymo_dump_hook *hook)
{
    for (struct kymo_launch *run = hook->running; run < hook->running + KYMO_HOOKS_MAX; run++) {
        if (!run->pid || !kymo_launch_reap(run, false))
            continue;
        kymo_close_fd(&hook->holds[run - hook->running]);
        if (kymo_launch_status(run))
            kymo_say("%s exited with status %d", hook->program, kymo_launch_status(run));
    }
}

static struct kymo_error *start(struct kymo_dump_hook *hook, const struct kymo_dump_folder *folder,
                                const char *path)
{
    for (struct kymo_launch *run = hook->running; run < hook->running + KYMO_HOOKS_MAX; run++) {
        if (run->pid)
            continue;
        char *argv[] = { (char *)hook->program, (char *)path, NULL };
        struct kymo_error *err = kymo_launch_aside(run, argv, hook->user);
        hook->holds[run - hook->running] = err ? -1 : kymo_dump_folder_hold(folder);
        return err;
    }
    return kymo_error_format(KYMO_ERROR_LIMIT, "did not run %s: its last %d runs have not ended",
                             hook->program, KYMO_HOOKS_MAX);
}

void kymo_dump_hook_run(struct kymo_dump_hook *hook, const struct kymo_dump_folder *folder,
                        const char *path)
{
    struct kymo_error *err = hook->program ? start(hook, folder, path) : NULL;
    if (err)
        kymo_say("%s", err->message);
    kymo_error_destroy(err);
}

/* Sends the signal, unless it is 0, to each run that has not ended. Returns whether there is one.
 */
static bool signal_runs(struct kymo_dump_hook *hook, int signal)
{
    kymo_dump_hook_reap(hook);
    bool any = false;
    for (struct kymo_launch *run = hook->running; run < hook->running + KYMO_HOOKS_MAX; run++) {
        any |= run->pid != 0;
        if (run->pid && signal)
            kill(run->pid, signal);
    }
    return any;
}

void kymo_dump_hook_finish(struct kymo_dump_hook *hook, int signal_fd)
{
    static const struct kymo_launch no_command;
    for (int patience_ms = 1000; signal_runs(hook, 0);) {
        if (poll(&(struct pollfd){ .fd = signal_fd, .events = POLLIN }, 1, patience_ms) == 0) {
            kymo_say("waiting for %s to end; Ctrl-C stops it", hook->program);
            patience_ms = -1;
        }
        if (kymo_launch_next_signal(&no_command, signal_fd) == KYMO_SIGNAL_STOP) {
            signal_runs(hook, SIGTERM);
            return;
        }
    }
}
