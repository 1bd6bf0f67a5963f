/* Who is at the other end of a TCP connection within this machine. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

/* `fd` is a connected IPv4 socket. A peer that has closed its end is an error. */
struct kymo_error *kymo_peer_user(int fd, uid_t *out);
