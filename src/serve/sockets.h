/* Listens where Perfetto's programs look for their service. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/error.h"

enum kymo_socket_side {
    KYMO_SOCKET_PRODUCER,
    KYMO_SOCKET_CONSUMER
};

/* A zeroed one is closed. */
struct kymo_service_socket {
    const char *name; /* once it is ours */
};

/* `*listener` is the caller's. Given a `group`, its members reach the consumers' socket too. */
struct kymo_error *kymo_service_socket_open(struct kymo_service_socket *socket,
                                            enum kymo_socket_side side, const gid_t *group,
                                            int *listener);

/* Removes the socket's file. */
void kymo_service_socket_close(struct kymo_service_socket *socket);
