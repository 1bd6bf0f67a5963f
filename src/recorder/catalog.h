/*
 * The names that blocks leave out: processes and threads, and how they relate.
 *
 * An entry stays while its task lives, while a block holds a reference to it, or until the
 * recorder has pruned past its exit. Sources are reduced one after another, so reports arrive
 * somewhat out of time order; each carries its time, and a reused id is a new entry.
 *
 * Threads: change and look up on the loop thread. Any thread may read the public fields of an
 * entry, drop a reference, or call the functions that take a writer. Only the atomic fields
 * change. Every reference must be dropped before the catalog is destroyed.
 */
#pragma once

#include <stdatomic.h>
#include <sys/types.h>

#include "recorder/target.h"
#include "trace/writer.h"

/* Longer command lines are cut. */
#define KYMO_COMMAND_LIMIT ((size_t)32768)

/* The owner of a process that was gone, with its ancestors, before kymo could look. */
#define KYMO_USER_UNKNOWN ((uid_t)-1)

struct kymo_catalog;

/* One program run by one process: an exec starts a new entry, on the same track. */
struct kymo_process {
    pid_t pid;
    uint32_t exec_count;
    uint64_t start_ns;
    uint64_t track_uuid; /* even */
    _Atomic uid_t user;
    atomic_bool in_target; /* may become true later, and then stays so */
};

struct kymo_thread {
    pid_t pid, tid;
    uint64_t track_uuid; /* even; a main thread keeps it across exec */
};

/* The target is borrowed. */
struct kymo_error *kymo_catalog_create(const struct kymo_target *target, struct kymo_catalog **out);

/* For the tasks of an earlier recording: it knows only what it is told. Do not prune it. */
struct kymo_error *kymo_catalog_create_offline(struct kymo_catalog **out);
void kymo_catalog_destroy(struct kymo_catalog *catalog);

/*
 * The entry that had this id at `time_ns`, made from /proc if it is new. Borrowed until the loop
 * next runs; NULL when out of memory. A `pid` of 0 asks the catalog to find the thread's process;
 * a thread that is gone without a trace then stands as a process of its own, outside the tree.
 */
struct kymo_process *kymo_catalog_process(struct kymo_catalog *catalog, pid_t pid,
                                          uint64_t time_ns);
struct kymo_thread *kymo_catalog_thread(struct kymo_catalog *catalog, pid_t pid, pid_t tid,
                                        uint64_t time_ns);

/* The recorder's id for the thread that knows itself as `inner_tid`, or 0 if it cannot tell. */
pid_t kymo_catalog_outer_tid(struct kymo_catalog *catalog, pid_t pid, pid_t inner_tid,
                             uint64_t time_ns);

/* What sources have seen. Saying a thing twice is harmless. */
void kymo_catalog_note_fork(struct kymo_catalog *catalog, pid_t parent_pid, pid_t pid, pid_t tid,
                            uint64_t time_ns);
void kymo_catalog_note_exec(struct kymo_catalog *catalog, pid_t pid, const char *name,
                            uint64_t time_ns);
void kymo_catalog_note_name(struct kymo_catalog *catalog, pid_t pid, pid_t tid, const char *name,
                            uint64_t time_ns);
void kymo_catalog_note_exit(struct kymo_catalog *catalog, pid_t pid, pid_t tid, uint64_t time_ns);

/* Like kymo_catalog_note_fork(), with the thread that made the call: its name is inherited. */
void kymo_catalog_note_clone(struct kymo_catalog *catalog, pid_t parent_pid, pid_t parent_tid,
                             pid_t pid, pid_t tid, uint64_t time_ns);

/* The NUL-separated arguments that a process had at `time_ns`. Kept only within the target. */
void kymo_catalog_note_command(struct kymo_catalog *catalog, pid_t pid, const char *arguments,
                               size_t size, uint64_t time_ns);

/* A process has changed its real user id. */
void kymo_catalog_note_user(struct kymo_catalog *catalog, pid_t pid, uid_t user, uint64_t time_ns);

/* A thread's id in its own pid namespace. */
void kymo_catalog_note_inner_tid(struct kymo_catalog *catalog, pid_t pid, pid_t tid,
                                 pid_t inner_tid, uint64_t time_ns);

/* What a process says its pid is. */
void kymo_catalog_note_own_pid(struct kymo_catalog *catalog, pid_t pid, pid_t own_pid,
                               uint64_t time_ns);

/*
 * Puts a process and its descendants in the target, for a source that has proof: the process
 * holds the recording's token, or inherited an event that was opened on the target.
 */
void kymo_catalog_vouch(struct kymo_catalog *catalog, pid_t pid, uint64_t time_ns);

/* Calls `visit`, which may not use the catalog, for each live process of the target. */
void kymo_catalog_each_in_target(struct kymo_catalog *catalog,
                                 void (*visit)(struct kymo_process *process, void *context),
                                 void *context);

/*
 * Forgets the entries that exited before `horizon_ns` and that no block refers to, and notices
 * exits that no source reported. Past a user's share of memory, that user's oldest go early.
 * Returns in how long kymo_catalog_wants_prune() will be true at this rate, or UINT64_MAX.
 */
uint64_t kymo_catalog_prune(struct kymo_catalog *catalog, uint64_t horizon_ns);

/* What one user's exited tasks may take, in bytes. */
size_t kymo_catalog_user_share(void);

/* Bounds all users' shares together, though never below the size of one. */
void kymo_catalog_limit_exited(struct kymo_catalog *catalog, size_t bytes);

/*
 * True, once, when so many tasks have come since the last prune that an early tick would save
 * memory: streaming outputs write them, and then they can go.
 */
bool kymo_catalog_wants_prune(struct kymo_catalog *catalog);

struct kymo_process *kymo_process_ref(struct kymo_process *process);
void kymo_process_unref(struct kymo_process *process);
struct kymo_thread *kymo_thread_ref(struct kymo_thread *thread);
void kymo_thread_unref(struct kymo_thread *thread);

/* On the loop thread: a thread's process and its latest name, both borrowed. */
struct kymo_process *kymo_thread_process(struct kymo_thread *thread);
const char *kymo_thread_name(const struct kymo_thread *thread);

/*
 * On the loop thread: what to add to the `bytes` of a block that refers to the thread, since the
 * entry and its process cannot be pruned meanwhile. Only the first block of each source pays.
 */
size_t kymo_thread_charge(struct kymo_thread *thread, unsigned source);

/* On the loop thread: the latest name of a process's main thread, borrowed. */
const char *kymo_process_name(const struct kymo_process *process);

/* On the loop thread: the NUL-separated arguments, borrowed; NULL if they are not kept. */
const char *kymo_process_command(const struct kymo_process *process, size_t *size);

/* Whether the process is in a pid namespace below kymo's, as far as is known. */
bool kymo_process_is_nested(const struct kymo_process *process);

/* On the loop thread: when the last known thread exited, or 0 while there is one. */
uint64_t kymo_process_end_ns(const struct kymo_process *process);

/* Writes the descriptor of the entry's track (for a thread, its process's too). */
void kymo_process_describe(const struct kymo_process *process, struct kymo_writer *writer);
void kymo_thread_describe(const struct kymo_thread *thread, struct kymo_writer *writer);

/*
 * Writes the process tree of the entries that have changed since `*version` (0 at first) and were
 * alive at or after `from_ns`, and advances `*version`. Without `arguments`, a command line ends
 * after its program.
 */
void kymo_catalog_write_changes(struct kymo_catalog *catalog, uint64_t from_ns, bool arguments,
                                struct kymo_writer *writer, uint64_t *version);
