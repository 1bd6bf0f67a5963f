#include "analysis/view/peer.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

static struct kymo_error *failure(int errnum)
{
    return kymo_error_from_errno(errnum, "cannot tell whose it is (the kernel needs tcp_diag)");
}

struct kymo_error *kymo_peer_user(int fd, uid_t *out)
{
    struct sockaddr_in near = { 0 }, far = { 0 };
    if (getsockname(fd, (struct sockaddr *)&near, &(socklen_t){ sizeof(near) }) != 0 ||
        getpeername(fd, (struct sockaddr *)&far, &(socklen_t){ sizeof(far) }) != 0)
        return kymo_error_from_errno(errno, "cannot tell whose it is");
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } question = {
        { sizeof(question), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0 },
        { .sdiag_family = AF_INET,
          .sdiag_protocol = IPPROTO_TCP,
          .id = { .idiag_sport = far.sin_port,
                  .idiag_dport = near.sin_port,
                  .idiag_src = { far.sin_addr.s_addr },
                  .idiag_dst = { near.sin_addr.s_addr },
                  .idiag_cookie = { INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE } } },
    };
    struct {
        struct nlmsghdr header;
        union {
            struct inet_diag_msg socket;
            struct nlmsgerr error;
        };
    } answer = { 0 };
    KYMO_AUTO_CLOSE int diag = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (diag < 0 || send(diag, &question, sizeof(question), 0) < 0 ||
        recv(diag, &answer, sizeof(answer), MSG_DONTWAIT) < 0)
        return failure(errno);
    if (answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
        return failure(-answer.error.error);
    /* The kernel gives a closed socket to root, and a listener in place of one that is gone. */
    if (!answer.socket.idiag_inode || answer.socket.idiag_state == TCP_LISTEN)
        return kymo_error_format(KYMO_ERROR_NOT_FOUND, "its sender has gone");
    *out = answer.socket.idiag_uid;
    return NULL;
}
