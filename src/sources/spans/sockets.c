#include "sources/spans/sockets.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>

#include "base/macros.h"

enum {
    RIGHTS_MAX = 4,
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

/* Keeps the first descriptor of a message, and closes any others. */
static void take_rights(const struct cmsghdr *part, struct kymo_call *call)
{
    for (size_t at = 0; CMSG_LEN(at) < part->cmsg_len; at += sizeof(int)) {
        int fd;
        memcpy(&fd, CMSG_DATA(part) + at, sizeof(fd));
        if (call->fd < 0)
            call->fd = fd;
        else
            close(fd);
    }
}

bool kymo_call_receive(int socket, struct kymo_call *out)
{
    *out = (struct kymo_call){ .fd = -1 };
    _Alignas(struct cmsghdr) char
        parts[CMSG_SPACE(sizeof(struct ucred)) + CMSG_SPACE(RIGHTS_MAX * sizeof(int))];
    struct msghdr message = { .msg_iov = &(struct iovec){ &out->hello, sizeof(out->hello) },
                              .msg_iovlen = 1,
                              .msg_control = parts,
                              .msg_controllen = sizeof(parts) };
    if (recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) < 0)
        return false;
    for (struct cmsghdr *part = CMSG_FIRSTHDR(&message); part; part = CMSG_NXTHDR(&message, part)) {
        if (part->cmsg_type == SCM_RIGHTS)
            take_rights(part, out);
        else if (part->cmsg_type == SCM_CREDENTIALS)
            memcpy(&out->sender, CMSG_DATA(part), sizeof(out->sender));
    }
    return true;
}
