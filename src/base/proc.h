/*
 * What /proc says about a task, and which namespaces kymo itself is in.
 *
 * A task may vanish at any moment, so failure is ordinary and has no message. Everything fails
 * when /proc belongs to another pid namespace, since its ids would name other tasks.
 * Threads: any.
 */
#pragma once

#include <sys/types.h>

#include "base/buffer.h"

/* The kernel's limit on a task's name, with its NUL. */
#define KYMO_TASK_NAME_SIZE 16

struct kymo_namespaces {
    /*
     * Whether ids in tracepoints and BPF programs are kymo's own. If not, they name other tasks
     * here and must not be recorded. perf records and socket credentials are always translated.
     */
    bool kernel_pids;
    bool own_proc; /* /proc shows kymo's own pid namespace */
    /* What clock_gettime() adds here to the times in perf records, tracepoints and BPF. */
    int64_t boottime_offset_ns, monotonic_offset_ns;
};

/* Found once; never NULL. */
const struct kymo_namespaces *kymo_namespaces(void);

struct kymo_task_stat {
    char name[KYMO_TASK_NAME_SIZE];
    char state;
    pid_t parent_pid;
    bool is_exiting;
    int wait_status;   /* of one that is exiting, if kymo may inspect it; else 0 */
    uint64_t start_ns; /* rounded down to kymo_proc_tick_ns() */
};

struct kymo_task_status {
    pid_t pid;
    pid_t inner_tid; /* in the task's own pid namespace; 0 if that is kymo's */
    uid_t user;      /* real */
};

/* The unit of the times in /proc. */
uint64_t kymo_proc_tick_ns(void);

/* Opens /proc/PID/task/TID/NAME, or /proc/PID/NAME if `tid` is 0; -1 on failure. */
int kymo_proc_open(pid_t pid, pid_t tid, const char *name);

/* Reads the start of that file and ends it with a NUL. Returns its length; 0 on failure. */
size_t kymo_proc_read(pid_t pid, pid_t tid, const char *name, char *text, size_t capacity);

/* Replaces the contents of `out` with all of that file, and returns its text; NULL on failure. */
char *kymo_proc_read_all(pid_t pid, pid_t tid, const char *name, struct kymo_buffer *out);

/* The same for a task's status, at less cost; "" on failure. */
const char *kymo_proc_status(pid_t tid, struct kymo_buffer *out);

bool kymo_task_stat_parse(const char *text, struct kymo_task_stat *out);
bool kymo_task_stat_read(pid_t pid, pid_t tid, struct kymo_task_stat *out);
bool kymo_task_status_parse(const char *text, struct kymo_task_status *out);
bool kymo_task_status_read(pid_t tid, struct kymo_task_status *out);

/* The id that the kernel gave out last, or 0. Listing /proc costs far more. */
pid_t kymo_proc_newest_pid(void);

struct kymo_pids {
    pid_t *items;
    size_t count, capacity;
};

/* Replaces the contents of `out` with the threads of `pid`, or with all processes if it is 0. */
bool kymo_proc_list(pid_t pid, struct kymo_pids *out);

/* Whether dying of this signal is a crash. */
bool kymo_signal_dumps_core(int signal);
