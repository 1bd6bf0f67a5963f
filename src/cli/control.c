#include "cli/control.h"

#include <event2/event.h>
#include <sys/queue.h>

#include "cli/control_protocol.h"
#include "recorder/foreign.h"

#define CLIENTS_MAX 256

static const struct timeval rest = { .tv_usec = 100000 };

struct client {
    LIST_ENTRY(client) link;
    struct kymo_control *control;
    struct event *on_request;
    int fd;
    uint64_t ticket;
};

struct kymo_control {
    int fd;
    struct event *on_connect, *on_rested;
    uid_t owner;
    kymo_control_handler *handler;
    void *context;
    LIST_HEAD(, client) clients;
    size_t client_count;
};

static void drop(struct client *client)
{
    LIST_REMOVE(client, link);
    client->control->client_count--;
    event_free(client->on_request);
    kymo_foreign_hang_up(&client->fd);
    free(client);
}

/* A second message, like a hang-up, ends a client that waits. */
static void on_request(evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct client *client = context;
    struct kymo_control *control = client->control;
    KYMO_AUTO_JSON struct json_object *request = client->ticket ? NULL : kymo_control_receive(fd);
    uint64_t ticket = 0;
    KYMO_AUTO_JSON struct json_object *reply =
        request ? control->handler(control->context, request, &ticket) : NULL;
    if (reply)
        kymo_control_send(fd, reply);
    client->ticket = ticket;
    if (!ticket)
        drop(client);
}

static void admit(struct kymo_control *control, int fd)
{
    uid_t peer = kymo_control_peer(fd);
    bool allowed = peer == 0 || peer == geteuid() || peer == control->owner;
    struct client *client =
        allowed && control->client_count < CLIENTS_MAX ? malloc(sizeof(*client)) : NULL;
    struct event *event = client ? event_new(event_get_base(control->on_connect), fd,
                                             EV_READ | EV_PERSIST, on_request, client)
                                 : NULL;
    if (!event) {
        free(client);
        kymo_foreign_hang_up(&fd);
        return;
    }
    *client = (struct client){ .control = control, .on_request = event, .fd = fd };
    LIST_INSERT_HEAD(&control->clients, client, link);
    control->client_count++;
    event_add(event, NULL);
}

/* One caller a turn: anyone can connect, and a run of callers must not hold up the loop. */
static void on_connect(evutil_socket_t listener, KYMO_UNUSED short what, void *context)
{
    struct kymo_control *control = context;
    int fd = kymo_foreign_accept(listener);
    if (fd >= 0)
        admit(control, fd);
    else if (errno != EAGAIN && event_add(control->on_rested, &rest) == 0)
        event_del(control->on_connect); /* out of descriptors, it would stay readable */
}

static void on_rested(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct kymo_control *control = context;
    event_add(control->on_connect, NULL);
}

struct kymo_error *kymo_control_create(struct event_base *loop, uid_t owner, const char *dir,
                                       pid_t target, kymo_control_handler *handler, void *context,
                                       struct kymo_control **out)
{
    char name[KYMO_CONTROL_NAME_SIZE];
    kymo_control_name(dir, target, name);
    struct sockaddr_un address;
    socklen_t length = kymo_control_address(name, &address);
    KYMO_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, length) < 0 || listen(fd, CLIENTS_MAX) < 0)
        return kymo_error_from_errno(errno, "cannot create the control socket");

    struct kymo_control *control = malloc(sizeof(*control));
    if (!control)
        return kymo_error_no_memory();
    *control = (struct kymo_control){ .owner = owner, .handler = handler, .context = context };
    control->fd = kymo_take_fd(&fd);
    control->on_connect = event_new(loop, control->fd, EV_READ | EV_PERSIST, on_connect, control);
    control->on_rested = evtimer_new(loop, on_rested, control);
    if (!control->on_connect || !control->on_rested || event_add(control->on_connect, NULL)) {
        kymo_control_destroy(control);
        return kymo_error_no_memory();
    }
    *out = control;
    return NULL;
}

void kymo_control_destroy(struct kymo_control *control)
{
    if (!control)
        return;
    for (struct client *client = LIST_FIRST(&control->clients), *next; client; client = next) {
        next = LIST_NEXT(client, link);
        drop(client);
    }
    if (control->on_connect)
        event_free(control->on_connect);
    if (control->on_rested)
        event_free(control->on_rested);
    kymo_foreign_hang_up(&control->fd);
    free(control);
}

void kymo_control_answer(struct kymo_control *control, uint64_t ticket, struct json_object *reply)
{
    for (struct client *client = LIST_FIRST(&control->clients), *next; client; client = next) {
        next = LIST_NEXT(client, link);
        if (client->ticket == ticket) {
            kymo_control_send(client->fd, reply);
            drop(client);
        }
    }
    json_object_put(reply);
}
