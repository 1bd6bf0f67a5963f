/* What the two halves of the IPC host share: ipc.c receives, and ipc_reply.c sends. */
#pragma once

#include <sys/queue.h>

#include "base/buffer.h"
#include "ipc.pb-c.h"
#include "sources/perfetto/ipc.h"

struct kymo_ipc_host {
    const struct kymo_ipc_service *service;
    uint32_t method_count;
    void *context;
    int listener, epoll;
    LIST_HEAD(, kymo_ipc_link) links;
    uint64_t rest_ns;
    struct event *on_ready, *on_rested;
};

struct kymo_ipc_link {
    struct kymo_ipc_peer peer;
    struct kymo_ipc_host *host;
    LIST_ENTRY(kymo_ipc_link) entry;
    struct kymo_buffer received, unsent;
    int received_fd;
    bool awaits_room, hung_up;
};

static inline struct kymo_ipc_link *kymo_ipc_link_of(const struct kymo_ipc_peer *peer)
{
    return KYMO_CONTAINER_OF(peer, struct kymo_ipc_link, peer);
}

void kymo_ipc_send_frame(struct kymo_ipc_link *link, const Kymo__Pb__Frame *frame, int fd);

/* Sends as much of `unsent` as there is room for. */
void kymo_ipc_send_more(struct kymo_ipc_link *link, int fd);
