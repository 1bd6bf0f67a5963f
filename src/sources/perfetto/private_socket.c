#include "sources/perfetto/private_socket.h"

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>

#include "sources/perfetto/ipc.h"

/* It must outlive a kill of kymo's process group, or of all that bears kymo's name. */
static _Noreturn void run_remover(const char *path, int lifeline)
{
    setsid();
    prctl(PR_SET_NAME, "socket-remover");
    dup2(lifeline, STDIN_FILENO);
    closefrom(STDIN_FILENO + 1);
    char nothing;
    TEMP_FAILURE_RETRY(read(STDIN_FILENO, &nothing, 1));
    unlink(path);
    _exit(EXIT_SUCCESS);
}

static bool start_remover(struct kymo_private_socket *socket)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return false;
    pid_t pid = fork();
    if (pid == 0)
        run_remover(socket->name, ends[0]);
    close(ends[0]);
    if (pid < 0) {
        close(ends[1]);
        return false;
    }
    socket->remover = pid;
    socket->lifeline = ends[1];
    return true;
}

struct kymo_error *kymo_private_socket_open(struct kymo_private_socket *socket, int *listener)
{
    uint64_t number;
    if (getrandom(&number, sizeof(number), GRND_INSECURE) < 0)
        return kymo_error_from_errno(errno, "cannot name a socket");
    snprintf(socket->name, sizeof(socket->name), "/tmp/kymo-%016" PRIx64 ".sock", number);
    if (start_remover(socket)) {
        struct kymo_error *err = kymo_ipc_listen(socket->name, 0666, listener);
        if (!err)
            return NULL;
        kymo_error_destroy(err);
        kymo_private_socket_close(socket);
    }
    /* A /tmp that is full or read-only must not stop a recording. */
    snprintf(socket->name, sizeof(socket->name), "@kymo-%016" PRIx64, number);
    return kymo_ipc_listen(socket->name, 0, listener);
}

void kymo_private_socket_close(struct kymo_private_socket *socket)
{
    if (!socket->remover)
        return;
    unlink(socket->name);
    kill(socket->remover, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(socket->remover, NULL, 0));
    close(socket->lifeline);
    socket->remover = 0;
}
