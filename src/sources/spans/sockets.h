/*
 * The recorder's ends of the sockets in shm/protocol.h. None of them blocks. Read and close them
 * through recorder/foreign.h.
 *
 * Threads: the loop.
 */
#pragma once

#include "shm/protocol.h"

/* A socket bound to one of libkymo's names, or -1 with errno set. */
int kymo_socket_bind(enum kymo_socket which, uint32_t number);

/*
 * Makes a door, in place of any that an outer recorder left, and returns the recorder's end. The
 * other, `*command_end`, survives exec. Returns -1 if its number is in use or over the limit.
 */
int kymo_door_open(uint32_t recorder, const char *invitation, int *command_end);
