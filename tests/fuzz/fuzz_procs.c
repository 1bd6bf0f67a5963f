/*
 * The process connector's netlink messages and the text of /proc and cgroups, through the `procs`
 * and `system` sources and into a trace. The input's fields are steps.
 */
#include <linux/connector.h>
#include <linux/netlink.h>
#include <sys/socket.h>

#include "base/array.h"
#include "fuzz/support/stage.h"
#include "recorder/thread.h"
#include "sources/procfs/procs.h"
#include "sources/procfs/system.h"
#include "sources/procfs/task_socket.h"

enum step {
    /* 1: kind, 2: time, 3: name, 4: sender, 5: bytes to cut, 6: word of its data (repeated) */
    MESSAGE = 1,
    TEXT,     /* 1: one of `names`, 2: its contents from now on, 3: only for this id */
    FLUSH,    /* 1: evictions */
    OVERFLOW, /* of the socket */
    WATCH,
    MACHINE,
};

#define WORD 6

static const char *const names[] = {
    "stat",    "status",     "statm",          "cmdline",  "schedstat", "cgroup",    "mountinfo",
    "cpu.max", "memory.max", "memory.current", "cpu.stat", "meminfo",   "diskstats",
};

static KYMO_ARRAY(struct kymo_wire_message) texts;
static KYMO_ARRAY(struct kymo_cursor) messages;
static size_t delivered;
static bool overflowed;

int fuzz_open(const char *path)
{
    for (size_t i = texts.count; i--;) {
        const struct kymo_wire_field *at = texts.items[i].at;
        char folder[32];
        snprintf(folder, sizeof(folder), "/%d/", (int)at[3].value);
        if (strcmp(basename(path), names[at[1].value % KYMO_COUNT(names)]) == 0 &&
            (!at[3].value || strstr(path, folder)))
            return fuzz_file_create(at[2].bytes).fd;
    }
    return -1;
}

FUZZ_REPLACE(kymo_task_socket_open);
FUZZ_REPLACE(kymo_source_watch);
FUZZ_REPLACE(kymo_thread_start);
FUZZ_REPLACE(getpid);
FUZZ_REPLACE(recvmmsg);

struct kymo_error *fake_kymo_task_socket_open(KYMO_UNUSED int *fd)
{
    return NULL;
}

struct kymo_error *fake_kymo_source_watch(KYMO_UNUSED struct kymo_source *source,
                                          KYMO_UNUSED int fd)
{
    return NULL;
}

static void *do_nothing(void *argument)
{
    return argument;
}

/* The loop thread then reads every message, so a run repeats. */
struct kymo_error *fake_kymo_thread_start(const char *name, KYMO_UNUSED void *(*run)(void *),
                                          void *argument, pthread_t *out)
{
    return real_kymo_thread_start(name, do_nothing, argument, out);
}

pid_t fake_getpid(void)
{
    return FUZZ_PID - 1;
}

static void deliver(struct kymo_cursor fields, struct mmsghdr *to)
{
    struct kymo_wire_message message = kymo_wire_parse(fields);
    KYMO_AUTO_BUFFER struct kymo_buffer bytes = { 0 };
    kymo_buffer_append(&bytes, (char[NLMSG_HDRLEN + sizeof(struct cn_msg)]){ 0 },
                       NLMSG_HDRLEN + sizeof(struct cn_msg));
    kymo_buffer_append(&bytes, (uint64_t[]){ message.at[1].value, message.at[2].value }, 16);
    KYMO_WIRE_FOREACH(field, &fields)
        if (field.number == WORD)
            kymo_buffer_append(&bytes, &field.value, sizeof(uint32_t));
    kymo_buffer_append(&bytes, message.at[3].bytes.at, kymo_cursor_left(&message.at[3].bytes));

    const struct iovec *room = to->msg_hdr.msg_iov;
    memset(room->iov_base, 0, room->iov_len);
    fuzz_poke(room->iov_base, room->iov_len, 0, kymo_cursor_over(bytes.data, bytes.size));
    to->msg_len = (unsigned)(room->iov_len - message.at[5].value % room->iov_len);
    ((struct sockaddr_nl *)to->msg_hdr.msg_name)->nl_pid = (uint32_t)message.at[4].value;
}

int fake_recvmmsg(KYMO_UNUSED int fd, struct mmsghdr *to, unsigned room, KYMO_UNUSED int flags,
                  KYMO_UNUSED struct timespec *timeout)
{
    unsigned count = 0;
    while (!overflowed && count < room && delivered < messages.count)
        deliver(messages.items[delivered++], &to[count++]);
    errno = overflowed ? ENOBUFS : EAGAIN;
    overflowed = false;
    return count ? (int)count : -1;
}

static void start(struct fuzz_stage *stage, const struct kymo_wire_field *options)
{
    static const char *const rules[] = { "crash", NULL };
    struct kymo_source *procs, *system;
    fuzz_stage_init(stage, options[WATCH].value ? rules : NULL);
    if (options[MACHINE].value)
        stage->target = (struct kymo_target){ .kind = KYMO_TARGET_MACHINE };
    CHECK_OK(kymo_procs_create(stage->recorder, KYMO_PROCS_CONNECTOR, &procs));
    CHECK_OK(kymo_system_create(stage->recorder, KYMO_TICK_NS, &system));
    fuzz_stage_add(stage, procs);
    fuzz_stage_add(stage, system);
    fuzz_stage_start(stage);
}

void fuzz_one(struct kymo_cursor input)
{
    struct kymo_wire_message options = kymo_wire_parse(input);
    struct fuzz_stage stage = { 0 };
    texts.count = messages.count = delivered = overflowed = 0;
    KYMO_WIRE_FOREACH(step, &input) {
        if (step.number == MESSAGE)
            CHECK(KYMO_ARRAY_PUSH(&messages, step.bytes));
        if (step.number == TEXT)
            CHECK(KYMO_ARRAY_PUSH(&texts, kymo_wire_parse(step.bytes)));
        overflowed |= step.number == OVERFLOW;
        if (step.number == FLUSH && !stage.recorder)
            start(&stage, options.at);
        if (step.number == FLUSH) {
            stage.evictions = kymo_wire_parse(step.bytes).at[1].value;
            fuzz_stage_flush(&stage, KYMO_FLUSH_TICK);
        }
    }
    if (stage.recorder)
        fuzz_stage_finish(&stage);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return fuzz_mutate_proto(data, size, max_size, seed);
}
