#include "recorder/undoer.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "base/macros.h"

/* It must outlive a kill of kymo's process group, or of all that bears kymo's name. */
static _Noreturn void run(const struct kymo_undoer *undoer, int lifeline)
{
    setsid();
    prctl(PR_SET_NAME, undoer->name);
    dup2(lifeline, STDIN_FILENO);
    for (int fd = STDIN_FILENO + 1; fd < undoer->kept_fd; fd++)
        close(fd);
    closefrom(KYMO_MAX(undoer->kept_fd, STDIN_FILENO) + 1);
    char nothing;
    TEMP_FAILURE_RETRY(read(STDIN_FILENO, &nothing, 1));
    undoer->undo(undoer->context);
    _exit(EXIT_SUCCESS);
}

bool kymo_undoer_start(struct kymo_undoer *undoer)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return false;
    KYMO_AUTO_CLOSE int theirs = ends[0], ours = ends[1];
    pid_t pid = fork();
    if (pid == 0)
        run(undoer, theirs);
    if (pid < 0)
        return false;
    undoer->pid = pid;
    undoer->lifeline = kymo_take_fd(&ours);
    return true;
}

void kymo_undoer_finish(struct kymo_undoer *undoer)
{
    if (!undoer->pid)
        return;
    undoer->undo(undoer->context);
    kill(undoer->pid, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(undoer->pid, NULL, 0));
    close(undoer->lifeline);
    undoer->pid = 0;
}
