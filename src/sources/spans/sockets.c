#include "sources/spans/sockets.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "base/macros.h"

enum {
    /* Hellos wait in the door's send buffer. The kernel grants what it may of this. */
    DOOR_BUFFER_BYTES = 4 << 20,
};

static bool take_name(int fd, enum kymo_socket which, uint32_t number)
{
    struct sockaddr_un address;
    socklen_t size = kymo_socket_address(which, number, &address);
    return bind(fd, (struct sockaddr *)&address, size) == 0;
}

int kymo_socket_bind(enum kymo_socket which, uint32_t number)
{
    int type = which == KYMO_SOCKET_BELL ? SOCK_DGRAM : SOCK_SEQPACKET;
    KYMO_AUTO_CLOSE int fd = socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || !take_name(fd, which, number) ||
        (type == SOCK_SEQPACKET && listen(fd, SOMAXCONN)))
        return -1;
    return kymo_take_fd(&fd);
}

static bool set_option(int fd, int option, int value)
{
    return setsockopt(fd, SOL_SOCKET, option, &value, sizeof(value)) == 0;
}

int kymo_door_open(uint32_t recorder, const char *invitation, int *command_end)
{
    int ends[2];
    if ((fcntl(KYMO_DOOR_FD, F_GETFD) >= 0 && !kymo_door_recorder()) ||
        socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends))
        return -1;
    KYMO_AUTO_CLOSE int ours = ends[0];
    KYMO_AUTO_CLOSE int theirs = ends[1];
    if (send(ours, invitation, strlen(invitation), 0) < 0 || !set_option(ours, SO_PASSCRED, 1) ||
        !set_option(theirs, SO_SNDBUF, DOOR_BUFFER_BYTES) ||
        !take_name(theirs, KYMO_SOCKET_DOOR, recorder) || dup3(theirs, KYMO_DOOR_FD, 0) < 0)
        return -1;
    *command_end = KYMO_DOOR_FD;
    return kymo_take_fd(&ours);
}
