/* The netlink socket of the kernel's process connector, and its messages. Threads: any. */
#pragma once

#include "base/error.h"
#include "base/proc.h"

#define KYMO_TASK_BATCH 32

struct kymo_task_event {
    enum kymo_task_event_kind {
        KYMO_TASK_FORK,
        KYMO_TASK_EXEC,
        KYMO_TASK_NAME,
        KYMO_TASK_USER,
        KYMO_TASK_CRASH, /* the thread took a signal that dumps core, whether or not one is kept */
        KYMO_TASK_EXIT,
    } kind;
    pid_t pid, tid;
    pid_t parent_pid, parent_tid;   /* FORK, of a process */
    pid_t inner_tid;                /* FORK and EXEC: in a pid namespace, where it was caught */
    uid_t user;                     /* USER */
    int wait_status;                /* EXIT */
    char name[KYMO_TASK_NAME_SIZE]; /* NAME; EXEC where it was caught */
    char *command;                  /* EXEC in the target, where it was caught; owned */
    size_t command_size;
    uint64_t time_ns;
    bool is_repeat; /* a second report of the event, with what was caught */
};

struct kymo_task_batch {
    struct kymo_task_event events[KYMO_TASK_BATCH];
    size_t count;
    bool overflowed; /* the kernel dropped some, and does not say how many */
    bool more;       /* the socket may not be empty yet */
};

/* `*fd` must start as -1. */
struct kymo_error *kymo_task_socket_open(int *fd);
void kymo_task_socket_close(int *fd);

/*
 * Has the kernel drop the forks and plain exits of threads, so that they wake nobody. Renames still
 * come, since perf misses those on a CPU that has only just come online.
 */
void kymo_task_socket_filter(int fd, bool on);

/* Does not wait. */
void kymo_task_socket_read(int fd, struct kymo_task_batch *batch);
