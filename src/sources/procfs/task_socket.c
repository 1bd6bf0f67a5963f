#include "sources/procfs/task_socket.h"

#include <arpa/inet.h>
#include <linux/cn_proc.h>
#include <linux/connector.h>
#include <linux/filter.h>
#include <linux/netlink.h>
#include <sys/socket.h>

#include "base/kernel_clock.h"
#include "base/units.h"

#define SOCKET_BYTES (4 * KYMO_MIB)

/* Where the parts of a message are. The event is not aligned. */
#define EVENT_AT (NLMSG_HDRLEN + sizeof(struct cn_msg))
#define FIELD_AT(field) (EVENT_AT + offsetof(struct proc_event, field))

static bool send_request(int fd, enum proc_cn_mcast_op request)
{
    struct nlmsghdr header = { .nlmsg_len = EVENT_AT + sizeof(request), .nlmsg_type = NLMSG_DONE };
    struct cn_msg message = { .id = { CN_IDX_PROC, CN_VAL_PROC }, .len = sizeof(request) };
    struct iovec parts[] = {
        { &header, NLMSG_HDRLEN },
        { &message, sizeof(message) },
        { &request, sizeof(request) },
    };
    return sendmsg(fd, &(struct msghdr){ .msg_iov = parts, .msg_iovlen = 3 }, 0) >= 0;
}

/* The kernel answers before the send returns, or, inside a container, never. */
static int read_answer(int fd)
{
    uint8_t bytes[EVENT_AT + sizeof(struct proc_event)];
    while (recv(fd, bytes, sizeof(bytes), MSG_DONTWAIT) == sizeof(bytes)) {
        struct proc_event event;
        memcpy(&event, bytes + EVENT_AT, sizeof(event));
        if (event.what == PROC_EVENT_NONE)
            return (int)event.event_data.ack.err;
    }
    return EPERM;
}

struct kymo_error *kymo_task_socket_open(int *fd)
{
    if (!kymo_namespaces()->kernel_pids)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "the kernel reports no exit statuses into a pid namespace; run "
                                 "kymo on the host, with --cgroup");
    KYMO_AUTO_CLOSE int opened = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_CONNECTOR);
    struct sockaddr_nl address = { .nl_family = AF_NETLINK, .nl_groups = CN_IDX_PROC };
    bool asked = opened >= 0 && bind(opened, (struct sockaddr *)&address, sizeof(address)) == 0 &&
                 send_request(opened, PROC_CN_MCAST_LISTEN);
    int failure = asked ? read_answer(opened) : errno;
    if (failure == EPERM && geteuid() != 0)
        return kymo_error_format(KYMO_ERROR_PERMISSION,
                                 "the kernel reports exit statuses only to root; run with sudo");
    if (failure)
        return kymo_error_from_errno(failure, "the kernel's process connector needs CAP_NET_ADMIN "
                                              "and the host's network namespace");

    int size = SOCKET_BYTES;
    if (setsockopt(opened, SOL_SOCKET, SO_RCVBUFFORCE, &size, sizeof(size)) < 0)
        setsockopt(opened, SOL_SOCKET, SO_RCVBUF, &size, sizeof(size));
    *fd = kymo_take_fd(&opened);
    return NULL;
}

void kymo_task_socket_close(int *fd)
{
    /* Older kernels go on building events for a listener that merely closed its socket. */
    if (*fd >= 0)
        send_request(*fd, PROC_CN_MCAST_IGNORE);
    kymo_close_fd(fd);
}

void kymo_task_socket_filter(int fd, bool on)
{
    /* A fork has the child's ids where an exit has its status. Loads are big-endian. */
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, FIELD_AT(what)),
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
    setsockopt(fd, SOL_SOCKET, on ? SO_ATTACH_FILTER : SO_DETACH_FILTER, &program, sizeof(program));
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
    case PROC_EVENT_COREDUMP:
        event->kind = KYMO_TASK_CRASH;
        return true;
    case PROC_EVENT_EXIT:
        event->kind = KYMO_TASK_EXIT;
        event->wait_status = (int)from->event_data.exit.exit_code;
        return true;
    default:
        return false;
    }
}

void kymo_task_socket_read(int fd, struct kymo_task_batch *batch)
{
    uint8_t bytes[KYMO_TASK_BATCH][EVENT_AT + sizeof(struct proc_event)];
    struct sockaddr_nl senders[KYMO_TASK_BATCH];
    struct iovec parts[KYMO_TASK_BATCH];
    struct mmsghdr messages[KYMO_TASK_BATCH];
    for (size_t i = 0; i < KYMO_TASK_BATCH; i++) {
        parts[i] = (struct iovec){ bytes[i], sizeof(bytes[i]) };
        messages[i].msg_hdr =
            (struct msghdr){ &senders[i], sizeof(senders[i]), &parts[i], .msg_iovlen = 1 };
    }
    int count = recvmmsg(fd, messages, KYMO_TASK_BATCH, MSG_DONTWAIT, NULL);
    batch->count = 0;
    batch->overflowed = count < 0 && errno == ENOBUFS;
    batch->more = batch->overflowed || count == KYMO_TASK_BATCH;

    uint64_t offset_ns = count > 0 ? kymo_kernel_clock_offset_ns() : 0;
    for (int i = 0; i < count; i++) {
        if (senders[i].nl_pid != 0 || messages[i].msg_len < sizeof(bytes[i]))
            continue;
        struct proc_event raw;
        memcpy(&raw, bytes[i] + EVENT_AT, sizeof(raw));
        if (parse(&raw, &batch->events[batch->count]))
            batch->events[batch->count++].time_ns = raw.timestamp_ns + offset_ns;
    }
}
