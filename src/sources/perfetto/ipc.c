#include <assert.h>
#include <event2/event.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "recorder/foreign.h"
#include "sources/perfetto/ipc_peer.h"

enum {
    SERVICE_ID = 1,
    READ_BYTES = 16 << 10, /* of one peer in one round */
    ROUNDS = 16,
};

/* While descriptors have run out, the listener stays readable. */
#define ACCEPT_RETRY_NS (10 * KYMO_MILLISECOND)

static void ask_rest(struct kymo_ipc_host *host, uint64_t rest_ns)
{
    host->rest_ns = host->rest_ns ? KYMO_MIN(host->rest_ns, rest_ns) : rest_ns;
}

void kymo_ipc_rest(struct kymo_ipc_peer *peer, uint64_t rest_ns)
{
    ask_rest(kymo_ipc_link_of(peer)->host, rest_ns);
}

int kymo_ipc_take_fd(struct kymo_ipc_peer *peer)
{
    return kymo_take_fd(&kymo_ipc_link_of(peer)->received_fd);
}

static void bind_service(struct kymo_ipc_link *link, const Kymo__Pb__Frame *request)
{
    const struct kymo_ipc_service *service = link->host->service;
    uint32_t count = link->host->method_count;
    Kymo__Pb__Frame__Method methods[KYMO_IPC_METHODS_MAX], *list[KYMO_IPC_METHODS_MAX];
    for (uint32_t i = 0; i < count; i++) {
        methods[i] = (Kymo__Pb__Frame__Method)KYMO__PB__FRAME__METHOD__INIT;
        methods[i].has_id = true;
        methods[i].id = i + 1;
        methods[i].name = kymo_ipc_text(service->methods[i].name);
        list[i] = &methods[i];
    }

    Kymo__Pb__Frame__Bound bound = KYMO__PB__FRAME__BOUND__INIT;
    bound.has_success = bound.has_service_id = true;
    bound.success = request->bind->service && !strcmp(request->bind->service, service->name);
    bound.service_id = bound.success ? SERVICE_ID : 0;
    bound.n_methods = bound.success ? count : 0;
    bound.methods = list;
    Kymo__Pb__Frame frame = KYMO__PB__FRAME__INIT;
    frame.has_request_id = true;
    frame.request_id = request->request_id;
    frame.bound = &bound;
    kymo_ipc_send_frame(link, &frame, -1);
}

static void invoke_method(struct kymo_ipc_link *link, const Kymo__Pb__Frame *frame)
{
    const Kymo__Pb__Frame__Invoke *invoke = frame->invoke;
    struct kymo_ipc_call call = { &link->peer, frame->request_id, !invoke->drop_reply };
    if (invoke->service_id != SERVICE_ID || invoke->method_id - 1 >= link->host->method_count) {
        kymo_ipc_fail(call);
        return;
    }
    const struct kymo_ipc_method *method = &link->host->service->methods[invoke->method_id - 1];
    if (!method->type) {
        struct kymo_cursor bytes = kymo_cursor_over(invoke->request.data, invoke->request.len);
        method->handle(call, &bytes);
        return;
    }
    ProtobufCMessage *request =
        protobuf_c_message_unpack(method->type, NULL, invoke->request.len, invoke->request.data);
    if (request)
        method->handle(call, request);
    else
        kymo_ipc_fail(call);
    protobuf_c_message_free_unpacked(request, NULL);
}

static void handle_frame(struct kymo_ipc_link *link, const uint8_t *bytes, size_t size)
{
    Kymo__Pb__Frame *frame = kymo__pb__frame__unpack(NULL, size, bytes);
    if (frame && frame->invoke)
        invoke_method(link, frame);
    else if (frame && frame->bind)
        bind_service(link, frame);
    else
        kymo_ipc_hang_up(&link->peer);
    kymo__pb__frame__free_unpacked(frame, NULL);
}

static void handle_frames(struct kymo_ipc_link *link)
{
    struct kymo_buffer *received = &link->received;
    struct kymo_cursor rest = kymo_cursor_over(received->data, received->size);
    while (!link->hung_up) {
        struct kymo_cursor next = rest;
        uint32_t size = kymo_cursor_u32(&next);
        if (size > KYMO_IPC_FRAME_MAX - sizeof(size))
            kymo_ipc_hang_up(&link->peer);
        const uint8_t *frame = kymo_cursor_bytes(&next, size);
        if (next.failed || link->hung_up)
            break;
        handle_frame(link, frame, size);
        rest = next;
    }
    received->size = kymo_cursor_left(&rest);
    memmove(received->data, rest.at, received->size);
}

static void receive(struct kymo_ipc_link *link)
{
    struct kymo_ipc_peer *peer = &link->peer;
    uint8_t *room = kymo_buffer_reserve(&link->received, READ_BYTES);
    struct kymo_foreign_parcel parcel;
    ssize_t size =
        room ? kymo_foreign_receive(peer->socket, peer->user, room, READ_BYTES, &parcel) : 0;
    if (size <= 0) {
        link->hung_up = !size || errno != EAGAIN;
        return;
    }
    if (parcel.fd >= 0) {
        kymo_foreign_close(&link->received_fd, peer->user);
        link->received_fd = parcel.fd;
    }
    link->received.size += (size_t)size;
    if (size == READ_BYTES) /* it has more, and must not be kept waiting */
        ask_rest(link->host, 1);
    handle_frames(link);
}

static void free_link(struct kymo_ipc_link *link)
{
    /* A forked child may hold the socket open, so closing it would not be enough. */
    epoll_ctl(link->host->epoll, EPOLL_CTL_DEL, link->peer.socket, NULL);
    kymo_foreign_hang_up(&link->peer.socket);
    kymo_foreign_close(&link->received_fd, link->peer.user);
    kymo_buffer_deinit(&link->received);
    kymo_buffer_deinit(&link->unsent);
    free(link);
}

static void disconnect(struct kymo_ipc_link *link)
{
    link->hung_up = true;
    LIST_REMOVE(link, entry);
    link->host->service->disconnected(&link->peer);
    free_link(link);
}

static void serve_link(struct kymo_ipc_link *link, uint32_t events)
{
    if (events & EPOLLOUT && link->awaits_room && !link->hung_up) {
        kymo_ipc_send_more(link, -1);
        if (!link->awaits_room && link->host->service->drained)
            link->host->service->drained(&link->peer);
    }
    if (events & ~(uint32_t)EPOLLOUT && !link->hung_up)
        receive(link);
    if (link->hung_up)
        disconnect(link);
}

static bool has_room_for(const struct kymo_ipc_host *host, uid_t user)
{
    size_t all = 0, same = 0;
    const struct kymo_ipc_link *link;
    LIST_FOREACH(link, &host->links, entry) {
        all++;
        same += link->peer.user == user;
    }
    return all < KYMO_IPC_PEERS_MAX && same < KYMO_IPC_PEERS_PER_USER;
}

static void accept_peer(struct kymo_ipc_host *host)
{
    KYMO_AUTO(kymo_foreign_hang_up) int fd = kymo_foreign_accept(host->listener);
    if (fd < 0 && errno != EAGAIN && errno != ECONNABORTED)
        ask_rest(host, ACCEPT_RETRY_NS);
    struct ucred who;
    if (fd < 0 || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &who, &(socklen_t){ sizeof(who) }) < 0)
        return;
    struct kymo_ipc_link *link = has_room_for(host, who.uid) ? malloc(sizeof(*link)) : NULL;
    if (!link)
        return;

    *link = (struct kymo_ipc_link){
        .peer = { who.uid, who.gid, who.pid, kymo_take_fd(&fd), NULL },
        .host = host,
        .received_fd = -1,
    };
    struct epoll_event event = { EPOLLIN, { .ptr = link } };
    if (epoll_ctl(host->epoll, EPOLL_CTL_ADD, link->peer.socket, &event) == 0 &&
        host->service->connected(host->context, &link->peer))
        LIST_INSERT_HEAD(&host->links, link, entry);
    else
        free_link(link);
}

uint64_t kymo_ipc_host_poll(struct kymo_ipc_host *host)
{
    host->rest_ns = 0;
    for (int round = 0; round < ROUNDS; round++) {
        struct epoll_event events[256];
        int count = epoll_wait(host->epoll, events, KYMO_COUNT(events), 0);
        for (int i = 0; i < count; i++) {
            if (events[i].data.ptr)
                serve_link(events[i].data.ptr, events[i].events);
            else
                accept_peer(host);
        }
        if (count <= 0 || host->rest_ns)
            return host->rest_ns;
    }
    return 1;
}

/* While it rests, the host is deaf to its sockets, so that a batch costs one wake-up. */
static void on_turn(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct kymo_ipc_host *host = context;
    uint64_t rest_ns = kymo_ipc_host_poll(host);
    struct timeval rest = kymo_timeval(rest_ns);
    if (rest_ns >= KYMO_MILLISECOND && event_add(host->on_rested, &rest) == 0)
        event_del(host->on_ready);
    else
        event_add(host->on_ready, NULL);
}

static struct kymo_error *open_host(struct kymo_ipc_host *host, struct event_base *loop)
{
    while (host->service->methods[host->method_count].name)
        host->method_count++;
    assert(host->method_count <= KYMO_IPC_METHODS_MAX);
    host->epoll = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event = { EPOLLIN, { NULL } };
    if (host->epoll < 0 || epoll_ctl(host->epoll, EPOLL_CTL_ADD, host->listener, &event) < 0)
        return kymo_error_from_errno(errno, "cannot serve %s", host->service->name);
    if (!loop)
        return NULL;
    host->on_ready = event_new(loop, host->epoll, EV_READ | EV_PERSIST, on_turn, host);
    host->on_rested = evtimer_new(loop, on_turn, host);
    if (!host->on_ready || !host->on_rested || event_add(host->on_ready, NULL))
        return kymo_error_no_memory();
    return NULL;
}

struct kymo_error *kymo_ipc_host_create(const struct kymo_ipc_service *service, void *context,
                                        int listener, struct event_base *loop,
                                        struct kymo_ipc_host **out)
{
    struct kymo_ipc_host *host = malloc(sizeof(*host));
    if (!host) {
        kymo_foreign_hang_up(&listener);
        return kymo_error_no_memory();
    }
    *host = (struct kymo_ipc_host){ service, .context = context, .listener = listener };
    struct kymo_error *err = open_host(host, loop);
    if (err)
        kymo_ipc_host_destroy(host);
    else
        *out = host;
    return err;
}

void kymo_ipc_host_destroy(struct kymo_ipc_host *host)
{
    if (!host)
        return;
    for (struct kymo_ipc_link *link = LIST_FIRST(&host->links), *next; link; link = next) {
        next = LIST_NEXT(link, entry);
        disconnect(link);
    }
    if (host->on_ready)
        event_free(host->on_ready);
    if (host->on_rested)
        event_free(host->on_rested);
    kymo_close_fd(&host->epoll);
    kymo_foreign_hang_up(&host->listener);
    free(host);
}

int kymo_ipc_host_fd(const struct kymo_ipc_host *host)
{
    return host->epoll;
}
