/*
 * Descriptors that another process sent, and the sockets that they come through.
 *
 * Closing such a descriptor can take for ever: a socket may linger, and a FUSE server need not
 * answer. The kernel also closes those that a read has no room for, and those still queued in a
 * socket that is closed. So every Unix socket that others can write to is read and closed here,
 * and nothing here waits for a close.
 *
 * `user` is the sender, or KYMO_FOREIGN_ANYONE. Threads: any.
 */
#pragma once

#include <sys/socket.h>

#define KYMO_FOREIGN_ANYONE ((uid_t)-1)

/* While this many of a user's descriptors are still closing, that user's next are discarded. */
#define KYMO_FOREIGN_CLOSING_MAX 64

struct kymo_foreign_parcel {
    int fd;              /* the first that came, or -1 */
    struct ucred sender; /* zeroed unless the socket has SO_PASSCRED */
};

/* Like accept4(), for a connection that does not block. */
int kymo_foreign_accept(int listener);

/* Like recv(). With no `parcel`, no descriptor is kept. */
ssize_t kymo_foreign_receive(int socket, uid_t user, void *bytes, size_t size,
                             struct kymo_foreign_parcel *parcel);

/* These two take a descriptor that may be -1, set it to that, and keep errno. */
void kymo_foreign_close(int *fd, uid_t user);

/* For a socket of kymo's own, which may be a listener that does not block. */
void kymo_foreign_hang_up(int *socket);
