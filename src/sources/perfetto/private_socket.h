/*
 * A listening socket under a random name that is gone however kymo ends.
 *
 * It is a file, because Chromium's child processes cannot use an abstract name. Anyone may reach
 * it: check who connects.
 */
#pragma once

#include "base/error.h"
#include "recorder/undoer.h"

/* A zeroed one is closed. */
struct kymo_private_socket {
    char name[40];
    struct kymo_undoer remover;
};

/* The listener is the caller's. Close `socket` even after a failure. */
struct kymo_error *kymo_private_socket_open(struct kymo_private_socket *socket, int *listener);
void kymo_private_socket_close(struct kymo_private_socket *socket);
