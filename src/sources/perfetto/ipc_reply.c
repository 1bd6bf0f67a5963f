#include <sys/epoll.h>
#include <sys/socket.h>

#include "sources/perfetto/ipc_peer.h"

static ssize_t send_with_fd(int socket, const struct kymo_buffer *bytes, int fd)
{
    union {
        struct cmsghdr header;
        char room[CMSG_SPACE(sizeof(int))];
    } control = { 0 };
    struct msghdr message = { .msg_iov = &(struct iovec){ bytes->data, bytes->size },
                              .msg_iovlen = 1 };
    if (fd >= 0) {
        control.header = (struct cmsghdr){ .cmsg_len = CMSG_LEN(sizeof(int)),
                                           .cmsg_level = SOL_SOCKET,
                                           .cmsg_type = SCM_RIGHTS };
        memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
        message.msg_control = &control;
        message.msg_controllen = sizeof(control);
    }
    return sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
}

void kymo_ipc_send_more(struct kymo_ipc_link *link, int fd)
{
    struct kymo_buffer *unsent = &link->unsent;
    ssize_t sent = send_with_fd(link->peer.socket, unsent, fd);
    if (sent > 0) {
        unsent->size -= (size_t)sent;
        memmove(unsent->data, unsent->data + sent, unsent->size);
    } else if (errno == EPIPE || errno == ECONNRESET) {
        /* The peer has gone, but what it sent before is still to be handled. */
        unsent->size = 0;
    } else if (errno != EAGAIN || fd >= 0) {
        kymo_ipc_hang_up(&link->peer);
    }

    if (link->awaits_room == (unsent->size > 0))
        return;
    link->awaits_room = unsent->size;
    struct epoll_event event = { EPOLLIN | (unsent->size ? EPOLLOUT : 0), { .ptr = link } };
    epoll_ctl(link->host->epoll, EPOLL_CTL_MOD, link->peer.socket, &event);
}

void kymo_ipc_send_frame(struct kymo_ipc_link *link, const Kymo__Pb__Frame *frame, int fd)
{
    size_t size = protobuf_c_message_get_packed_size(&frame->base);
    uint32_t length = (uint32_t)size;
    /* A descriptor must arrive with its own frame, so it cannot wait behind others. */
    bool fits = !link->hung_up && sizeof(length) + size <= KYMO_IPC_FRAME_MAX &&
                link->unsent.size <= (fd < 0 ? KYMO_IPC_UNSENT_MAX : 0);
    uint8_t *at = fits ? kymo_buffer_reserve(&link->unsent, sizeof(length) + size) : NULL;
    if (!at) {
        kymo_ipc_hang_up(&link->peer);
        return;
    }
    memcpy(at, &length, sizeof(length));
    link->unsent.size +=
        sizeof(length) + protobuf_c_message_pack(&frame->base, at + sizeof(length));
    if (!link->awaits_room)
        kymo_ipc_send_more(link, fd);
}

static void send_reply(struct kymo_ipc_call call, bool success, ProtobufCBinaryData bytes,
                       bool has_more, int fd)
{
    if (!call.wants_reply)
        return;
    Kymo__Pb__Frame__Reply reply = KYMO__PB__FRAME__REPLY__INIT;
    reply.has_success = reply.has_has_more = true;
    reply.success = reply.has_reply = success;
    reply.has_more = has_more;
    reply.reply = bytes;
    Kymo__Pb__Frame frame = KYMO__PB__FRAME__INIT;
    frame.has_request_id = true;
    frame.request_id = call.id;
    frame.reply = &reply;
    kymo_ipc_send_frame(kymo_ipc_link_of(call.peer), &frame, fd);
}

static void send_message(struct kymo_ipc_call call, const void *message, bool has_more, int fd)
{
    if (!call.wants_reply)
        return;
    size_t size = message ? protobuf_c_message_get_packed_size(message) : 0;
    KYMO_AUTO_FREE uint8_t *bytes = malloc(size + 1);
    if (!bytes) {
        kymo_ipc_hang_up(call.peer);
        return;
    }
    if (message)
        protobuf_c_message_pack(message, bytes);
    send_reply(call, true, (ProtobufCBinaryData){ size, bytes }, has_more, fd);
}

void kymo_ipc_reply(struct kymo_ipc_call call, const void *reply)
{
    send_message(call, reply, false, -1);
}

void kymo_ipc_reply_more(struct kymo_ipc_call call, const void *reply, int fd)
{
    send_message(call, reply, true, fd);
}

void kymo_ipc_reply_bytes(struct kymo_ipc_call call, const void *reply, size_t size, bool has_more)
{
    send_reply(call, true, kymo_ipc_bytes(reply ? reply : "", size), has_more, -1);
}

void kymo_ipc_fail(struct kymo_ipc_call call)
{
    send_reply(call, false, (ProtobufCBinaryData){ 0 }, false, -1);
}

size_t kymo_ipc_unsent(const struct kymo_ipc_peer *peer)
{
    return kymo_ipc_link_of(peer)->unsent.size;
}

void kymo_ipc_hang_up(struct kymo_ipc_peer *peer)
{
    kymo_ipc_link_of(peer)->hung_up = true;
    shutdown(peer->socket, SHUT_RDWR);
}
