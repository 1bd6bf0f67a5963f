/*
 * The inside of the catalog, shared by its files.
 *
 * A group is a process from fork to exit, a program is its public entry between two execs, and
 * a task is a thread. Tasks are found by id, and a group through its main task.
 *
 * Locking: only the loop thread changes anything, so it reads freely. It holds `lock` to change
 * what the writers in catalog_write.c read, and nobody holds it across a system call.
 */
#pragma once

#include <pthread.h>

#include "base/clock.h"
#include "base/map.h"
#include "base/proc.h"
#include "recorder/catalog.h"

/* A task goes on running, and being mentioned, for a moment after its exit is reported. */
#define EXIT_GRACE_NS (20 * KYMO_MILLISECOND)
#define STILL_ALIVE UINT64_MAX

struct task {
    struct kymo_thread entry;
    struct group *group;
    struct task *older; /* the previous holder of the id */
    uint64_t start_ns;  /* never changes: all its packets carry this time */
    uint64_t end_ns;
    uint64_t named_ns;   /* when `name` was true */
    uint64_t checked_ns; /* when the kernel last confirmed the entry */
    uint64_t version;
    char name[KYMO_TASK_NAME_SIZE];
    atomic_uint references;
    uint16_t charged;     /* a bit for each source whose blocks have paid for it */
    bool start_known : 1; /* a fork was reported: `start_ns` is no mere first mention */
    bool end_known : 1;   /* likewise, an exit */
    bool from_proc : 1;   /* `start_ns` is within a tick of the truth */
};

/* With its part of the map, which is between a quarter and half full. */
#define TASK_BYTES (sizeof(struct task) + 4 * sizeof(struct kymo_map_entry))

struct program {
    struct kymo_process entry;
    struct group *group;
    struct program *older;
    uint64_t since_ns;
    char name[KYMO_TASK_NAME_SIZE];
    atomic_uint references;
};

/* A thread of a process that is in a pid namespace below kymo's. */
struct alias {
    pid_t tid, inner_tid; /* the latter is 0 until known */
    uint64_t start_ns;
    uint64_t end_ns; /* 0 until its exit has been looked up */
};

struct group {
    struct kymo_catalog *catalog;
    struct task *main;
    struct program *program; /* the latest */
    struct group *parent;
    uint64_t track_uuid, version;
    uint64_t birth_ns; /* its fork, if one was reported */
    uint64_t end_ns;   /* the latest exit of a task */
    char *command;
    size_t command_size;
    uint64_t command_ns; /* when `command` was true */
    KYMO_ARRAY(struct alias) aliases;
    unsigned tasks, live_tasks, children;
    uid_t user;
    bool in_target;
    bool stale;    /* forked or exec'd since /proc was read */
    bool unplaced; /* stands in for a thread whose process is unknown */
    bool written;  /* from then on Perfetto would take another parent for another process */
    bool retired;  /* kept only to name its children's parent */
    enum {
        NESTING_UNKNOWN,
        NESTING_NONE,
        NESTING_NESTED
    } nesting;
    bool claims_our_pid; /* it has said that its pid is the one that we know it by */
};

/* What is left of a thread that was forgotten early, so that a late mention keeps its track. */
struct tombstone {
    pid_t tid, pid;
    uint32_t uuid_low, end_ms;
};
#define TOMBSTONES 16384

struct kymo_catalog {
    const struct kymo_target *target;
    pthread_mutex_t lock;
    struct kymo_map tasks; /* by id, the latest holder */
    uint64_t last_uuid, version, written_version;
    uint64_t prunes, pruned_ns;
    char *cgroup;        /* the target, as /proc/PID/cgroup spells it */
    size_t added;        /* tasks, since the last prune */
    size_t exited_limit; /* 0 unless it was set */
    uint64_t exits_ns;   /* the latest that was reported */
    bool asked;          /* for a prune, since the last */
    bool root_seen;
    bool offline; /* its ids mean nothing in /proc */
    char own_name[KYMO_TASK_NAME_SIZE];
    char own_command[KYMO_COMMAND_LIMIT];
    size_t own_command_size;
    struct tombstone tombstones[TOMBSTONES]; /* by id */
};

static inline bool task_is_main(const struct task *task)
{
    return task->group->main == task;
}

/* catalog.c */
struct task *kymo_catalog_find(const struct kymo_catalog *catalog, pid_t tid, uint64_t time_ns);
struct task *kymo_catalog_task(struct kymo_catalog *catalog, pid_t pid, pid_t tid,
                               uint64_t time_ns);
struct group *kymo_catalog_group(struct kymo_catalog *catalog, pid_t pid, uint64_t time_ns);
struct task *kymo_catalog_exhume(struct kymo_catalog *catalog, pid_t pid, pid_t tid,
                                 uint64_t time_ns);

/* catalog_entries.c: these take the lock and do no I/O. */
struct task *kymo_task_add(struct group *group, pid_t tid, uint64_t start_ns, uint64_t uuid);
struct group *kymo_group_add(struct kymo_catalog *catalog, pid_t pid, uint64_t start_ns);
struct program *kymo_program_add(struct group *group, uint64_t since_ns);
struct program *kymo_group_program(const struct group *group, uint64_t time_ns);
void kymo_task_set_name(struct task *task, const char *name, uint64_t time_ns);
void kymo_task_set_end(struct task *task, uint64_t end_ns);
void kymo_group_set_parent(struct group *group, struct group *parent);
void kymo_group_set_birth(struct group *group, uint64_t birth_ns);
void kymo_group_set_user(struct group *group, uid_t user);
void kymo_group_set_command(struct group *group, const char *command, size_t size,
                            uint64_t time_ns);
void kymo_group_admit(struct group *group);
/* A main task's memory includes its group's. */
size_t kymo_task_bytes(const struct task *task);
/* The caller has unlinked the task, and frees a main task after the others. */
void kymo_task_free(struct task *task);

/* catalog_target.c */
struct kymo_error *kymo_catalog_find_target(struct kymo_catalog *catalog);
/* Decides whether a group is in the target. `parent` may be NULL. */
void kymo_group_place(struct group *group, const struct group *parent);
/* Brings the owner, membership and command of a live group up to date from /proc. */
void kymo_group_refresh(struct group *group);
/* Whether the name is kymo's own, on a command that has yet to exec. */
bool kymo_task_is_misnamed(const struct task *task, const char *name);

/* catalog_nested.c */
void kymo_group_add_alias(struct group *group, const struct task *task);
void kymo_group_prune_aliases(struct group *group);
