#include "cli/dump_hook.h"

#include <limits.h>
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

void kymo_dump_hook_reap(struct kymo_dump_hook *hook, bool block)
{
    for (struct kymo_launch *run = hook->running; run < hook->running + KYMO_HOOKS_MAX; run++)
        if (run->pid && kymo_launch_reap(run, block) && kymo_launch_status(run))
            kymo_say("%s exited with status %d", hook->program, kymo_launch_status(run));
}

static struct kymo_error *start(struct kymo_dump_hook *hook, const char *path)
{
    for (struct kymo_launch *run = hook->running; run < hook->running + KYMO_HOOKS_MAX; run++) {
        if (run->pid)
            continue;
        char *argv[] = { (char *)hook->program, (char *)path, NULL };
        struct kymo_error *err = kymo_launch_fork(run, argv, NULL, 0, hook->user);
        int status;
        return err ? err : kymo_launch_release(run, &status);
    }
    return kymo_error_format(KYMO_ERROR_LIMIT, "did not run %s: its last %d runs have not ended",
                             hook->program, KYMO_HOOKS_MAX);
}

void kymo_dump_hook_run(struct kymo_dump_hook *hook, const char *path)
{
    struct kymo_error *err = hook->program ? start(hook, path) : NULL;
    if (err)
        kymo_say("%s", err->message);
    kymo_error_destroy(err);
}
