/*
 * Two producers and two consumers talk to a whole service, through its sockets. The input is a
 * message with a field for each step, whose number is the peer's, from 1.
 */
#include <event2/event.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "base/file.h"
#include "fuzz/support/fuzz.h"
#include "serve/registry.h"
#include "shm/pages.h"
#include "sources/ftrace/tripwire.h"
#include "trace/reader/wire.h"

enum {
    PRODUCERS = 2,
    PEERS = 4,
    STEPS_MAX = 64,
    MEMORY_BYTES = 4 * 4096,
};

/* The fields of a step. */
enum {
    STEP_FRAME = 1,
    STEP_BYTES, /* sent with no length before them */
    STEP_PASS_MEMORY,
    STEP_OFFSET, /* in the peer's memory, for the next */
    STEP_STORE,
    STEP_HANG_UP,
};

struct peer {
    int socket, memory;
    struct kymo_buffer received;
};

struct scene {
    struct kymo_service *service;
    char names[2][48];
    struct peer peers[PEERS];
};

/* The service must not record this machine, nor make a file on it. */
FUZZ_REPLACE(kymo_probes_create);
FUZZ_REPLACE(kymo_tripwire_create);
FUZZ_REPLACE(kymo_file_find);

struct kymo_error *fake_kymo_probes_create(KYMO_UNUSED const struct kymo_probe_plan *plan,
                                           KYMO_UNUSED const struct kymo_recorder_options *options,
                                           KYMO_UNUSED struct kymo_intern *warnings,
                                           KYMO_UNUSED struct kymo_probes **out)
{
    return NULL;
}

struct kymo_error *
fake_kymo_tripwire_create(KYMO_UNUSED struct event_base *loop,
                          KYMO_UNUSED void (*tripped)(void *, const struct kymo_pids *),
                          KYMO_UNUSED void *context, KYMO_UNUSED struct kymo_tripwire **out)
{
    return kymo_error_from_errno(EPERM, "no ftrace");
}

struct kymo_error *fake_kymo_file_find(const char *path, KYMO_UNUSED int *out)
{
    return kymo_error_from_errno(ENOENT, "no %s", path);
}

static void ignore(KYMO_UNUSED const char *format, ...)
{
}

static int connect_to(const char *name)
{
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    memcpy(address.sun_path + 1, name + 1, strlen(name) - 1);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    CHECK(connect(fd, (struct sockaddr *)&address,
                  (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(name))) == 0);
    return fd;
}

static void send_bytes(struct peer *peer, const struct kymo_buffer *sent, bool with_memory)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = { 0 };
    struct iovec bytes = { sent->data, sent->size };
    struct msghdr message = { .msg_iov = &bytes, .msg_iovlen = 1 };
    if (with_memory) {
        message.msg_control = control;
        message.msg_controllen = sizeof(control);
        struct cmsghdr *header = CMSG_FIRSTHDR(&message);
        *header = (struct cmsghdr){ CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS };
        memcpy(CMSG_DATA(header), &peer->memory, sizeof(int));
    }
    sendmsg(peer->socket, &message, MSG_NOSIGNAL);
}

static void take_step(struct scene *scene, size_t index, struct kymo_wire_message step)
{
    struct peer *peer = &scene->peers[index];
    bool is_producer = index < PRODUCERS;
    if (peer->socket < 0)
        peer->socket = connect_to(scene->names[!is_producer]);
    struct kymo_cursor store = step.at[STEP_STORE].bytes;
    if (is_producer && store.at)
        pwrite(peer->memory, store.at, kymo_cursor_left(&store),
               (off_t)(step.at[STEP_OFFSET].value % MEMORY_BYTES));

    struct kymo_cursor frame = step.at[STEP_FRAME].bytes, bytes = step.at[STEP_BYTES].bytes;
    KYMO_AUTO_BUFFER struct kymo_buffer sent = { 0 };
    if (frame.at) {
        kymo_buffer_append(&sent, &(uint32_t){ (uint32_t)kymo_cursor_left(&frame) }, 4);
        kymo_buffer_append(&sent, frame.at, kymo_cursor_left(&frame));
    }
    if (bytes.at)
        kymo_buffer_append(&sent, bytes.at, kymo_cursor_left(&bytes));
    if (sent.size)
        send_bytes(peer, &sent, is_producer && step.at[STEP_PASS_MEMORY].value);
    if (step.at[STEP_HANG_UP].value) {
        kymo_close_fd(&peer->socket);
        peer->received.size = 0;
    }
}

/* Whatever it was sent, the service sends only frames. */
static void read_replies(struct peer *peer)
{
    for (ssize_t size = 1; size > 0;) {
        size = recv(peer->socket, kymo_buffer_reserve(&peer->received, 4096), 4096, 0);
        peer->received.size += (size_t)KYMO_MAX(size, 0);
    }
    struct kymo_cursor rest = kymo_cursor_over(peer->received.data, peer->received.size);
    for (struct kymo_cursor next = rest;; rest = next) {
        uint32_t size = kymo_cursor_u32(&next);
        CHECK(size <= KYMO_IPC_FRAME_MAX - sizeof(size));
        struct kymo_cursor frame = kymo_cursor_slice(&next, size);
        if (next.failed)
            break;
        KYMO_WIRE_FOREACH(field, &frame)
            CHECK(field.number == 2 || field.number == 4 || field.number == 6);
        CHECK(!frame.failed);
    }
    peer->received.size = kymo_cursor_left(&rest);
    memmove(peer->received.data, rest.at, peer->received.size);
}

/* Polling the hosts leaves out their rests, which take real time. */
static void settle(struct scene *scene)
{
    kymo_ipc_host_poll(kymo_port_host(scene->service->port));
    kymo_ipc_host_poll(scene->service->host);
    event_base_loop(scene->service->options.loop, EVLOOP_NONBLOCK);
    for (size_t i = 0; i < PEERS; i++)
        if (scene->peers[i].socket >= 0)
            read_replies(&scene->peers[i]);
}

static void play(struct scene *scene, struct kymo_cursor input)
{
    for (size_t i = 0; i < PEERS; i++)
        scene->peers[i] = (struct peer){
            -1, .memory = i < PRODUCERS ? kymo_pages_create_file("fuzz", MEMORY_BYTES) : -1
        };
    struct kymo_wire_field step;
    for (int i = 0; i < STEPS_MAX && kymo_wire_next(&input, &step); i++) {
        take_step(scene, (step.number - 1) % PEERS, kymo_wire_parse(step.bytes));
        settle(scene);
    }
    for (struct peer *peer = scene->peers; peer < scene->peers + PEERS; peer++) {
        kymo_close_fd(&peer->socket);
        kymo_close_fd(&peer->memory);
        kymo_buffer_deinit(&peer->received);
    }
    settle(scene);
    /* Once its peers have left, only detached sessions remain. */
    CHECK(!scene->service->consumers.count && !kymo_port_producer(scene->service->port, 0));
    KYMO_ARRAY_FOREACH(served, &scene->service->sessions)
        CHECK((*served)->key);
}

void fuzz_one(struct kymo_cursor input)
{
    struct scene scene;
    int listeners[2];
    for (int i = 0; i < 2; i++) {
        snprintf(scene.names[i], sizeof(scene.names[i]), "@kymo-fuzz-%d-%d", getpid(), i);
        CHECK_OK(kymo_ipc_listen(scene.names[i], 0, KYMO_IPC_NO_GROUP, &listeners[i]));
    }
    struct kymo_target target = { KYMO_TARGET_PROCESS, .pid = getpid() };
    const struct kymo_service_options options = { event_base_new(), &target,
                                                  .memory = 64 * KYMO_MIB, .log = ignore };
    CHECK_OK(kymo_service_create(&options, listeners[0], listeners[1], &scene.service));
    play(&scene, input);
    kymo_service_destroy(scene.service);
    event_base_free(options.loop);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return fuzz_mutate_proto(data, size, max_size, seed);
}
