#include "sources/procfs/connector.h"

#include <arpa/inet.h>
#include <limits.h>
#include <linux/cn_proc.h>
#include <linux/connector.h>
#include <linux/filter.h>
#include <linux/netlink.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "base/cgroup.h"
#include "base/clock.h"
#include "base/kernel_clock.h"
#include "base/map.h"
#include "base/units.h"
#include "recorder/catalog.h"
#include "recorder/thread.h"

#define SOCKET_BYTES (4 * KYMO_MIB)
#define LAST_REPORT_NS (100 * KYMO_MILLISECOND)
#define BATCH 32
#define READY_AT_EVENTS 1024
#define EVENT_LIMIT 65536
#define COMMANDS_LIMIT (8 * KYMO_MIB)

/* Where the parts of a message are. The event is not aligned. */
#define EVENT_AT (NLMSG_HDRLEN + sizeof(struct cn_msg))
#define FIELD_AT(field) (EVENT_AT + offsetof(struct proc_event, field))

struct kymo_connector {
    struct kymo_source *source;
    const struct kymo_target *target;
    int socket, stop, ready;
    pthread_t thread;
    bool subscribed, running;
    atomic_bool skips_threads;
    char *cgroup;

    /* Held to read the socket, which keeps events in order, but never to read /proc. */
    pthread_mutex_t lock;
    struct kymo_task_events events;
    size_t command_bytes;
    struct kymo_map followed;                  /* the pids that descend from the target */
    struct kymo_map nested;                    /* the target's pids that are in a pid namespace */
    KYMO_ARRAY(struct kymo_task_event) unread; /* those for which /proc has more to tell */
    bool filtered, target_exited;
};

bool kymo_is_crash(int wait_status)
{
    return WIFSIGNALED(wait_status) && kymo_signal_dumps_core(WTERMSIG(wait_status));
}

/* Has the kernel drop the forks and plain exits of threads, so that they wake nobody. */
static void filter_threads(int socket)
{
    /* A fork has the child's ids where an exit has its status. Loads are big-endian. */
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, FIELD_AT(what)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, htonl(PROC_EVENT_COMM), 12, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, htonl(PROC_EVENT_EXIT), 5, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, htonl(PROC_EVENT_FORK), 0, 11),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, FIELD_AT(event_data.fork.child_pid)),
        BPF_STMT(BPF_MISC | BPF_TAX, 0),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, FIELD_AT(event_data.fork.child_tgid)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_X, 0, 7, 6),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, FIELD_AT(event_data.exit.exit_code)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 0, 5),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, FIELD_AT(event_data.exit.process_pid)),
        BPF_STMT(BPF_MISC | BPF_TAX, 0),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, FIELD_AT(event_data.exit.process_tgid)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_X, 0, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, 0),
        BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
    };
    struct sock_fprog program = { KYMO_COUNT(code), code };
    setsockopt(socket, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof(program));
}

static bool parse(const struct proc_event *from, struct kymo_task_event *event)
{
    /* All but a fork open with the same two ids. */
    *event = (struct kymo_task_event){ .pid = from->event_data.exec.process_tgid,
                                       .tid = from->event_data.exec.process_pid };
    switch (from->what) {
    case PROC_EVENT_FORK:
        *event = (struct kymo_task_event){ KYMO_TASK_FORK, from->event_data.fork.child_tgid,
                                           from->event_data.fork.child_pid,
                                           .parent_pid = from->event_data.fork.parent_tgid,
                                           .parent_tid = from->event_data.fork.parent_pid };
        return true;
    case PROC_EVENT_EXEC:
        event->kind = KYMO_TASK_EXEC;
        return true;
    case PROC_EVENT_COMM:
        event->kind = KYMO_TASK_NAME;
        memcpy(event->name, from->event_data.comm.comm, sizeof(event->name) - 1);
        return true;
    case PROC_EVENT_UID:
        event->kind = KYMO_TASK_USER;
        event->user = from->event_data.id.r.ruid;
        return event->pid == event->tid;
    case PROC_EVENT_EXIT:
        event->kind = KYMO_TASK_EXIT;
        event->wait_status = (int)from->event_data.exit.exit_code;
        return true;
    default:
        return false;
    }
}

static void push(struct kymo_connector *connector, struct kymo_task_event *event)
{
    struct kymo_task_events *events = &connector->events;
    if (connector->command_bytes + event->command_size > COMMANDS_LIMIT) {
        free(KYMO_TAKE_PTR(event->command));
        event->command_size = 0;
    }
    if (events->count < EVENT_LIMIT && KYMO_ARRAY_PUSH(events, *event)) {
        connector->command_bytes += event->command_size;
    } else {
        free(event->command);
        events->lost++;
    }
    if (events->count % READY_AT_EVENTS == 0 || kymo_is_crash(event->wait_status))
        eventfd_write(connector->ready, 1);
}

static void inherit(struct kymo_map *pids, const struct kymo_task_event *fork)
{
    if (kymo_map_get_number(pids, (uint64_t)fork->parent_pid))
        kymo_map_put_number(pids, (uint64_t)fork->pid, 1);
    else
        kymo_map_remove(pids, (uint64_t)fork->pid);
}

static void accept_event(struct kymo_connector *connector, struct kymo_task_event *event)
{
    uint64_t pid = (uint64_t)event->pid;
    if (event->pid == event->tid && event->kind == KYMO_TASK_FORK) {
        inherit(&connector->followed, event);
        inherit(&connector->nested, event);
    } else if (event->pid == event->tid && event->kind == KYMO_TASK_EXIT) {
        connector->target_exited |= event->pid == connector->target->pid;
        kymo_map_remove(&connector->followed, pid);
        kymo_map_remove(&connector->nested, pid);
    }
    push(connector, event);

    bool wanted = event->kind == KYMO_TASK_EXEC ||
                  (event->kind == KYMO_TASK_FORK && kymo_map_get_number(&connector->nested, pid));
    if (wanted && connector->unread.count < READY_AT_EVENTS)
        (void)KYMO_ARRAY_PUSH(&connector->unread, *event);
}

/* Reads some messages. False once there are no more. */
static bool receive(struct kymo_connector *connector)
{
    uint8_t bytes[BATCH][EVENT_AT + sizeof(struct proc_event)];
    struct sockaddr_nl senders[BATCH];
    struct iovec parts[BATCH];
    struct mmsghdr messages[BATCH];
    for (size_t i = 0; i < BATCH; i++) {
        parts[i] = (struct iovec){ bytes[i], sizeof(bytes[i]) };
        messages[i].msg_hdr =
            (struct msghdr){ &senders[i], sizeof(senders[i]), &parts[i], .msg_iovlen = 1 };
    }
    int count = recvmmsg(connector->socket, messages, BATCH, MSG_DONTWAIT, NULL);
    if (count < 0 && errno == ENOBUFS) {
        connector->events.lost++;
        return true;
    }

    uint64_t offset_ns = kymo_kernel_clock_offset_ns();
    for (int i = 0; i < count; i++) {
        struct proc_event raw;
        struct kymo_task_event event;
        if (senders[i].nl_pid != 0 || messages[i].msg_len < sizeof(bytes[i]))
            continue;
        memcpy(&raw, bytes[i] + EVENT_AT, sizeof(raw));
        if (parse(&raw, &event)) {
            event.time_ns = raw.timestamp_ns + offset_ns;
            accept_event(connector, &event);
        }
    }
    return count == BATCH;
}

static bool is_in_target(const struct kymo_connector *connector, pid_t pid, bool followed)
{
    char cgroup[PATH_MAX];
    if (connector->cgroup)
        return kymo_cgroup_of(pid, cgroup, sizeof(cgroup)) &&
               kymo_cgroup_contains(connector->cgroup, cgroup);
    return followed || connector->target->kind == KYMO_TARGET_MACHINE;
}

/* Adds what only /proc knows to a copy of an event. False if there was nothing. */
static bool catch_details(const struct kymo_connector *connector, struct kymo_task_event *event,
                          bool followed)
{
    bool exec = event->kind == KYMO_TASK_EXEC;
    bool in_target = !exec || is_in_target(connector, event->pid, followed);
    if (exec && in_target) {
        char command[KYMO_COMMAND_LIMIT];
        size_t size = kymo_proc_read(event->pid, 0, "cmdline", command, sizeof(command));
        event->command = size ? malloc(size) : NULL;
        if (event->command)
            memcpy(event->command, command, event->command_size = size);
    }
    struct kymo_task_stat stat;
    if (exec && !connector->skips_threads && kymo_task_stat_read(event->pid, event->pid, &stat))
        memcpy(event->name, stat.name, sizeof(event->name));
    struct kymo_task_status status;
    if (in_target && kymo_task_status_read(event->tid, &status))
        event->inner_tid = status.inner_tid;
    return event->command || *event->name || event->inner_tid;
}

/* From here on, the ids that a nested process's threads have inside are worth catching. */
static void mark_nested(struct kymo_connector *connector, pid_t pid)
{
    kymo_map_put_number(&connector->nested, (uint64_t)pid, 1);
    if (connector->filtered)
        setsockopt(connector->socket, SOL_SOCKET, SO_DETACH_FILTER, &(int){ 0 }, sizeof(int));
    connector->filtered = false;
}

static void *run(void *argument)
{
    struct kymo_connector *connector = argument;
    /* Where that is allowed: it races against programs that live for under a millisecond. */
    pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){ 1 });

    struct pollfd fds[] = { { connector->socket, POLLIN, 0 }, { connector->stop, POLLIN, 0 } };
    while (poll(fds, KYMO_COUNT(fds), -1) >= 0 && !fds[1].revents) {
        pthread_mutex_lock(&connector->lock);
        receive(connector);
        for (size_t i = 0; i < connector->unread.count; i++) {
            struct kymo_task_event event = connector->unread.items[i];
            bool followed = kymo_map_get_number(&connector->followed, (uint64_t)event.pid);
            pthread_mutex_unlock(&connector->lock);
            bool caught = catch_details(connector, &event, followed);
            pthread_mutex_lock(&connector->lock);
            if (event.inner_tid)
                mark_nested(connector, event.pid);
            if (caught)
                push(connector, &event);
        }
        connector->unread.count = 0;
        pthread_mutex_unlock(&connector->lock);
    }
    return NULL;
}

static bool send_request(int socket, enum proc_cn_mcast_op request)
{
    struct nlmsghdr header = { .nlmsg_len = EVENT_AT + sizeof(request), .nlmsg_type = NLMSG_DONE };
    struct cn_msg message = { .id = { CN_IDX_PROC, CN_VAL_PROC }, .len = sizeof(request) };
    struct iovec parts[] = {
        { &header, NLMSG_HDRLEN },
        { &message, sizeof(message) },
        { &request, sizeof(request) },
    };
    return sendmsg(socket, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 3 }, 0) >= 0;
}

/* The kernel answers before the send returns, or, inside a container, never. */
static int read_answer(int socket)
{
    uint8_t bytes[EVENT_AT + sizeof(struct proc_event)];
    while (recv(socket, bytes, sizeof(bytes), MSG_DONTWAIT) == sizeof(bytes)) {
        struct proc_event event;
        memcpy(&event, bytes + EVENT_AT, sizeof(event));
        if (event.what == PROC_EVENT_NONE)
            return (int)event.event_data.ack.err;
    }
    return EPERM;
}

static struct kymo_error *subscribe(struct kymo_connector *connector)
{
    if (!kymo_namespaces()->kernel_pids)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "the kernel reports no exit statuses into a pid namespace; run "
                                 "kymo on the host, with --cgroup");
    int fd = connector->socket = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_CONNECTOR);
    struct sockaddr_nl address = { .nl_family = AF_NETLINK, .nl_groups = CN_IDX_PROC };
    int failure = fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0 ||
                          !send_request(fd, PROC_CN_MCAST_LISTEN)
                      ? errno
                      : read_answer(fd);
    if (failure == EPERM && geteuid() != 0)
        return kymo_error_format(KYMO_ERROR_PERMISSION,
                                 "the kernel reports exit statuses only to root; run with sudo");
    if (failure)
        return kymo_error_from_errno(failure, "cannot use the kernel's process connector, which "
                                              "needs the host's network and user namespaces");
    connector->subscribed = true;

    int size = SOCKET_BYTES;
    if (setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &size, sizeof(size)) < 0)
        setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &size, sizeof(size));
    return NULL;
}

struct kymo_error *kymo_connector_create(struct kymo_source *source, struct kymo_connector **out)
{
    struct kymo_connector *connector = malloc(sizeof(*connector));
    if (!connector)
        return kymo_error_no_memory();
    *connector = (struct kymo_connector){
        .source = source,
        .target = kymo_recorder_target(source->recorder),
        .socket = -1,
        .stop = eventfd(0, EFD_CLOEXEC),
        .ready = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
    };
    pthread_mutex_init(&connector->lock, NULL);

    struct kymo_error *err = connector->stop < 0 || connector->ready < 0
                                 ? kymo_error_from_errno(errno, "cannot create an eventfd")
                                 : subscribe(connector);
    if (!err)
        err = kymo_source_watch(source, connector->ready);
    if (!err && connector->target->kind == KYMO_TARGET_CGROUP)
        err = kymo_cgroup_name(connector->target->cgroup, &connector->cgroup);
    if (!err)
        err = kymo_thread_start("kymo-procs", run, connector, &connector->thread);
    connector->running = !err;
    if (err)
        kymo_connector_destroy(connector);
    else
        *out = connector;
    return err;
}

void kymo_connector_destroy(struct kymo_connector *connector)
{
    if (!connector)
        return;
    if (connector->running) {
        eventfd_write(connector->stop, 1);
        pthread_join(connector->thread, NULL);
    }
    /* Older kernels go on building events for a listener that merely closed its socket. */
    if (connector->subscribed)
        send_request(connector->socket, PROC_CN_MCAST_IGNORE);
    kymo_close_fd(&connector->socket);
    kymo_close_fd(&connector->stop);
    if (connector->ready >= 0)
        kymo_source_unwatch(connector->source, connector->ready);
    kymo_close_fd(&connector->ready);
    kymo_task_events_deinit(&connector->events);
    kymo_map_deinit(&connector->followed);
    kymo_map_deinit(&connector->nested);
    free(connector->unread.items);
    free(connector->cgroup);
    pthread_mutex_destroy(&connector->lock);
    free(connector);
}

void kymo_connector_skip_threads(struct kymo_connector *connector)
{
    pthread_mutex_lock(&connector->lock);
    connector->skips_threads = connector->filtered = true;
    filter_threads(connector->socket);
    pthread_mutex_unlock(&connector->lock);
}

void kymo_connector_follow(struct kymo_connector *connector, pid_t pid, bool nested)
{
    pthread_mutex_lock(&connector->lock);
    kymo_map_put_number(&connector->followed, (uint64_t)pid, 1);
    if (nested)
        mark_nested(connector, pid);
    pthread_mutex_unlock(&connector->lock);
}

static void clear(struct kymo_task_events *events)
{
    KYMO_ARRAY_FOREACH(event, events)
        free(event->command);
    events->count = events->lost = 0;
}

void kymo_connector_await_exit(struct kymo_connector *connector)
{
    pid_t pid = connector->target->pid;
    struct kymo_task_stat stat;
    if (!pid || (kymo_task_stat_read(pid, pid, &stat) && !stat.is_exiting))
        return;
    uint64_t deadline_ns = kymo_clock_now() + LAST_REPORT_NS;
    for (bool exited = false; !exited && kymo_clock_now() < deadline_ns;) {
        pthread_mutex_lock(&connector->lock);
        receive(connector);
        exited = connector->target_exited;
        pthread_mutex_unlock(&connector->lock);
        if (!exited)
            usleep(100);
    }
}

static int compare_times(const void *left, const void *right)
{
    const struct kymo_task_event *a = left, *b = right;
    return KYMO_COMPARE(a->time_ns, b->time_ns);
}

void kymo_connector_take(struct kymo_connector *connector, uint64_t until_ns,
                         struct kymo_task_events *events)
{
    clear(events);
    pthread_mutex_lock(&connector->lock);
    while (receive(connector) && connector->events.count < EVENT_LIMIT) {
    }
    size_t kept = 0;
    KYMO_ARRAY_FOREACH(event, &connector->events) {
        if (event->time_ns <= until_ns && KYMO_ARRAY_PUSH(events, *event))
            connector->command_bytes -= event->command_size;
        else
            connector->events.items[kept++] = *event;
    }
    connector->events.count = kept;
    events->lost = connector->events.lost;
    connector->events.lost = 0;
    pthread_mutex_unlock(&connector->lock);
    if (events->count)
        qsort(events->items, events->count, sizeof(*events->items), compare_times);
}

void kymo_task_events_deinit(struct kymo_task_events *events)
{
    clear(events);
    free(events->items);
}
