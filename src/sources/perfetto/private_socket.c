#include "sources/perfetto/private_socket.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>

#include "sources/perfetto/ipc.h"

static void remove_file(const void *path)
{
    unlink(path);
}

struct kymo_error *kymo_private_socket_open(struct kymo_private_socket *socket, int *listener)
{
    uint64_t number;
    if (getrandom(&number, sizeof(number), GRND_INSECURE) < 0)
        return kymo_error_from_errno(errno, "cannot name a socket");
    snprintf(socket->name, sizeof(socket->name), "/tmp/kymo-%016" PRIx64 ".sock", number);
    socket->remover =
        (struct kymo_undoer){ "socket-remover", remove_file, socket->name, .kept_fd = -1 };
    if (kymo_undoer_start(&socket->remover)) {
        struct kymo_error *err = kymo_ipc_listen(socket->name, 0666, KYMO_IPC_NO_GROUP, listener);
        if (!err)
            return NULL;
        kymo_error_destroy(err);
        kymo_private_socket_close(socket);
    }
    /* A /tmp that is full or read-only must not stop a recording. */
    snprintf(socket->name, sizeof(socket->name), "@kymo-%016" PRIx64, number);
    return kymo_ipc_listen(socket->name, 0, KYMO_IPC_NO_GROUP, listener);
}

void kymo_private_socket_close(struct kymo_private_socket *socket)
{
    kymo_undoer_finish(&socket->remover);
}
