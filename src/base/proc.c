#include "base/proc.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/shortage.h"
#include "base/units.h"

/* The kernel gives its first pid namespace this inode number. */
#define FIRST_PID_NAMESPACE 0xEFFFFFFCU
#define FLAG_EXITING 0x4U
#define MAX_FILE (256 * KYMO_MIB)

static struct kymo_namespaces namespaces;

/* Each of these files comes whole in one read. */
static size_t read_text(int fd, char *text, size_t capacity)
{
    ssize_t got = fd < 0 ? 0 : TEMP_FAILURE_RETRY(read(fd, text, capacity - 1));
    size_t length = got > 0 ? (size_t)got : 0;
    text[length] = '\0';
    return length;
}

/* It lists the task's groups, before much else, and there may be 65,536. */
static const char *read_status(int fd, struct kymo_buffer *out)
{
    out->size = 0;
    for (size_t room = 4 * KYMO_KIB, got = room - 1; got == room - 1; out->size += got) {
        char *at = (char *)kymo_buffer_reserve(out, room);
        if (!at)
            return "";
        got = read_text(fd, at, room);
    }
    return (const char *)out->data;
}

static int64_t clock_offset(const char *offsets, const char *clock)
{
    const char *line = strstr(offsets, clock);
    if (!line)
        return 0;
    char *rest;
    int64_t seconds = strtoll(line + strlen(clock), &rest, 10);
    return seconds * (int64_t)KYMO_SECOND + strtoll(rest, NULL, 10);
}

static void find_namespaces(void)
{
    struct stat pids;
    namespaces.kernel_pids = stat("/proc/self/ns/pid", &pids) == 0
                                 ? pids.st_ino == FIRST_PID_NAMESPACE
                                 : access("/proc/self/ns", F_OK) == 0;

    KYMO_AUTO_BUFFER struct kymo_buffer whole = { 0 };
    struct kymo_task_status self;
    KYMO_AUTO_CLOSE int status = open("/proc/self/status", O_RDONLY | O_CLOEXEC);
    namespaces.own_proc =
        kymo_task_status_parse(read_status(status, &whole), &self) && !self.inner_tid;

    char text[256];
    KYMO_AUTO_CLOSE int offsets = open("/proc/self/timens_offsets", O_RDONLY | O_CLOEXEC);
    read_text(offsets, text, sizeof(text));
    namespaces.boottime_offset_ns = clock_offset(text, "boottime");
    namespaces.monotonic_offset_ns = clock_offset(text, "monotonic");
}

const struct kymo_namespaces *kymo_namespaces(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_namespaces);
    return &namespaces;
}

uint64_t kymo_proc_tick_ns(void)
{
    return KYMO_SECOND / (uint64_t)sysconf(_SC_CLK_TCK);
}

int kymo_proc_open(pid_t pid, pid_t tid, const char *name)
{
    if (!kymo_namespaces()->own_proc) {
        errno = ESRCH;
        return -1;
    }
    char path[96];
    if (tid)
        snprintf(path, sizeof(path), "/proc/%d/task/%d/%s", pid, tid, name);
    else
        snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
    return kymo_shortage_check_fd(open(path, O_RDONLY | O_CLOEXEC));
}

size_t kymo_proc_read(pid_t pid, pid_t tid, const char *name, char *text, size_t capacity)
{
    KYMO_AUTO_CLOSE int fd = kymo_proc_open(pid, tid, name);
    return read_text(fd, text, capacity);
}

char *kymo_proc_read_all(pid_t pid, pid_t tid, const char *name, struct kymo_buffer *out)
{
    KYMO_AUTO_CLOSE int dir = kymo_proc_open(pid, tid, ".");
    if (dir < 0)
        return NULL;
    struct kymo_error *err = kymo_file_read(dir, name, MAX_FILE, out);
    if (!err)
        kymo_buffer_append(out, "", 1);
    char *text = err || out->failed ? NULL : (char *)out->data;
    kymo_error_destroy(err);
    return text;
}

const char *kymo_proc_status(pid_t tid, struct kymo_buffer *out)
{
    KYMO_AUTO_CLOSE int fd = kymo_proc_open(tid, 0, "status");
    return read_status(fd, out);
}

bool kymo_task_stat_parse(const char *text, struct kymo_task_stat *out)
{
    /* Fields as proc(5) numbers them. */
    enum {
        STATE = 3,
        PARENT = 4,
        FLAGS = 9,
        START = 22,
        EXIT_CODE = 52
    };

    /* The name may hold anything, brackets too. */
    const char *name = strchr(text, '('), *at = strrchr(text, ')');
    if (!name || !at || at < name || at[1] != ' ')
        return false;
    *out = (struct kymo_task_stat){ .state = at[2] };
    memcpy(out->name, name + 1, KYMO_MIN((size_t)(at - name - 1), sizeof(out->name) - 1));
    /* A worker's name is shown with the queue that it happened to serve last. */
    if (strncmp(out->name, "kworker/", 8) == 0 && strchr(out->name, ':'))
        out->name[strcspn(out->name, "-+")] = '\0';

    int field = STATE;
    for (at++; (at = strchr(at + 1, ' '));) {
        field++;
        if (field == PARENT)
            out->parent_pid = (pid_t)strtol(at, NULL, 10);
        else if (field == FLAGS)
            out->is_exiting = strtoul(at, NULL, 10) & FLAG_EXITING;
        else if (field == START)
            out->start_ns = strtoull(at, NULL, 10) * kymo_proc_tick_ns();
        else if (field == EXIT_CODE)
            out->wait_status = (int)strtol(at, NULL, 10);
    }
    return field >= START;
}

bool kymo_task_stat_read(pid_t pid, pid_t tid, struct kymo_task_stat *out)
{
    char text[1536];
    return kymo_proc_read(pid, tid, "stat", text, sizeof(text)) && kymo_task_stat_parse(text, out);
}

bool kymo_task_status_parse(const char *text, struct kymo_task_status *out)
{
    /* The kernel escapes a newline in the name, so each of these starts a real line. */
    const char *pid = strstr(text, "\nTgid:"), *user = strstr(text, "\nUid:");
    if (!pid || !user)
        return false;
    *out = (struct kymo_task_status){
        .pid = (pid_t)strtol(pid + strlen("\nTgid:"), NULL, 10),
        .user = (uid_t)strtoul(user + strlen("\nUid:"), NULL, 10),
    };

    const char *ids = strstr(user, "\nNSpid:\t");
    if (ids) {
        ids += strlen("\nNSpid:\t");
        const char *last = memrchr(ids, '\t', strcspn(ids, "\n"));
        out->inner_tid = last ? (pid_t)strtol(last, NULL, 10) : 0;
    }
    return out->pid > 0;
}

bool kymo_task_status_read(pid_t tid, struct kymo_task_status *out)
{
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    return kymo_task_status_parse(kymo_proc_status(tid, &text), out);
}

pid_t kymo_proc_newest_pid(void)
{
    char text[128];
    KYMO_AUTO_CLOSE int fd = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
    read_text(fd, text, sizeof(text));
    const char *last = strrchr(text, ' ');
    return last ? (pid_t)strtol(last, NULL, 10) : 0;
}

bool kymo_proc_list(pid_t pid, struct kymo_pids *out)
{
    out->count = 0;
    KYMO_AUTO_CLOSE int dir = -1;
    if (pid)
        dir = kymo_proc_open(pid, 0, "task");
    else if (kymo_namespaces()->own_proc)
        dir = kymo_shortage_check_fd(open("/proc", O_RDONLY | O_CLOEXEC));

    _Alignas(struct dirent64) char entries[16384];
    ssize_t size = -1;
    while (dir >= 0 && (size = getdents64(dir, entries, sizeof(entries))) > 0) {
        for (ssize_t at = 0; at < size;) {
            const struct dirent64 *entry = (const void *)(entries + at);
            pid_t id = (pid_t)strtol(entry->d_name, NULL, 10);
            if (id > 0 && !KYMO_ARRAY_PUSH(out, id))
                return false;
            at += entry->d_reclen;
        }
    }
    return size == 0;
}

bool kymo_signal_dumps_core(int signal)
{
    static const uint32_t signals = 1U << SIGQUIT | 1U << SIGILL | 1U << SIGTRAP | 1U << SIGABRT |
                                    1U << SIGBUS | 1U << SIGFPE | 1U << SIGSEGV | 1U << SIGXCPU |
                                    1U << SIGXFSZ | 1U << SIGSYS;
    return signal > 0 && signal < 32 && signals >> signal & 1;
}
