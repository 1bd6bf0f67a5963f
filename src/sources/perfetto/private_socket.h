/*
 * A listening socket under a random name that is gone however kymo ends.
 *
 * It is a file, because Chromium's child processes cannot use an abstract name. A small process,
 * which only waits for kymo to end, removes it. Anyone may reach it: check who connects.
 */
#pragma once

#include <sys/types.h>

#include "base/error.h"

/* A zeroed one is closed. */
struct kymo_private_socket {
    char name[40];
    pid_t remover;
    int lifeline; /* the remover acts when this closes */
};

/* The listener is the caller's. Close `socket` even after a failure. */
struct kymo_error *kymo_private_socket_open(struct kymo_private_socket *socket, int *listener);
void kymo_private_socket_close(struct kymo_private_socket *socket);
