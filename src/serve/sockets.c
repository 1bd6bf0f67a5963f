#include "serve/sockets.h"

#include "sources/perfetto/ipc.h"

static const struct {
    const char *variable, *in_run, *in_tmp;
} places[] = {
    [KYMO_SOCKET_PRODUCER] = { "PERFETTO_PRODUCER_SOCK_NAME", "/run/perfetto/traced-producer.sock",
                               "/tmp/perfetto-producer" },
    [KYMO_SOCKET_CONSUMER] = { "PERFETTO_CONSUMER_SOCK_NAME", "/run/perfetto/traced-consumer.sock",
                               "/tmp/perfetto-consumer" },
};

struct kymo_error *kymo_service_socket_open(struct kymo_service_socket *socket,
                                            enum kymo_socket_side side, const gid_t *group,
                                            int *listener)
{
    const char *name = getenv(places[side].variable);
    if (!name)
        name = access("/run/perfetto/", X_OK) ? places[side].in_tmp : places[side].in_run;
    mode_t mode = side == KYMO_SOCKET_PRODUCER ? 0666 : group ? 0660 : 0600;
    struct kymo_error *err =
        kymo_ipc_listen(name, mode, group ? *group : KYMO_IPC_NO_GROUP, listener);
    if (err && err->errnum == EADDRINUSE) {
        kymo_error_destroy(err);
        return kymo_error_format(KYMO_ERROR_OTHER,
                                 "%s is in use; stop the daemon that serves it, or set %s to "
                                 "another path",
                                 name, places[side].variable);
    }
    if (!err)
        socket->name = name;
    return err;
}

void kymo_service_socket_close(struct kymo_service_socket *socket)
{
    if (socket->name)
        kymo_ipc_unlink(socket->name);
    socket->name = NULL;
}
