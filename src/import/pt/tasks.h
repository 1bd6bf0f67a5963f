/*
 * What a hardware trace leaves out: which thread ran on a CPU, and what code it had mapped.
 *
 * Ownership: the catalog is borrowed. A zeroed struct with its catalog set is empty.
 * Threads: tell it everything on one, in time order; after that any may look things up.
 */
#pragma once

#include "image/space.h"
#include "import/pt/functions.h"
#include "recorder/catalog.h"

struct kymo_pt_mapping {
    uint64_t start, end, offset, bias;
    struct kymo_pt_file *file; /* NULL for memory with no file */
};

/*
 * Mappings, of which a later one hides an earlier one. A process gets a new layout only when code
 * is replaced, so that a coarse clock cannot make a library seem to be used before it was loaded.
 */
struct kymo_pt_layout {
    KYMO_ARRAY(struct kymo_pt_mapping) mappings;
    const void *owner; /* the process that may add to it; its children share it until they do */
    uint32_t program;  /* differs after each exec */
};

struct kymo_pt_task {
    struct kymo_thread *thread;
    uint32_t index; /* in `all` */
    struct kymo_pt_process *process;
    uint64_t exit_ns; /* or 0 */
};

/* From `time_ns` on, `value` holds. */
struct kymo_pt_change {
    uint64_t time_ns;
    void *value;
};

struct kymo_pt_history {
    struct kymo_pt_change *items;
    size_t count, capacity;
};

struct kymo_pt_tasks {
    struct kymo_catalog *catalog;
    struct kymo_pt_files files;
    KYMO_ARRAY(struct kymo_pt_task *) all;
    bool failed; /* memory ran out */

    /* Private. */
    struct kymo_map by_tid, processes, cpus;
    KYMO_ARRAY(struct kymo_pt_process *) all_processes;
    KYMO_ARRAY(struct kymo_pt_layout *) layouts;
    uint32_t programs;
};

void kymo_pt_tasks_deinit(struct kymo_pt_tasks *tasks);

/* The thread that has these ids now; NULL for ids that name none. */
struct kymo_pt_task *kymo_pt_tasks_see(struct kymo_pt_tasks *tasks, pid_t pid, pid_t tid,
                                       uint64_t time_ns);

/* A new process. With a `parent_pid` of 0 it has nothing mapped. */
void kymo_pt_tasks_fork(struct kymo_pt_tasks *tasks, pid_t parent_pid, pid_t pid, uint64_t time_ns);
void kymo_pt_tasks_exec(struct kymo_pt_tasks *tasks, pid_t pid, uint64_t time_ns);
void kymo_pt_tasks_map(struct kymo_pt_tasks *tasks, pid_t pid, uint64_t time_ns,
                       const struct kymo_mapping *mapping);

/* A `task` of NULL says that a thread left the CPU, and not who came. */
void kymo_pt_tasks_switch(struct kymo_pt_tasks *tasks, uint32_t cpu, uint64_t time_ns,
                          struct kymo_pt_task *task);

/* The last thread that had this id, or NULL. */
struct kymo_pt_task *kymo_pt_tasks_find(const struct kymo_pt_tasks *tasks, pid_t tid);

/* The tasks that ran on a CPU, or NULL if none is known to have. */
const struct kymo_pt_history *kymo_pt_tasks_on(const struct kymo_pt_tasks *tasks, uint32_t cpu);

/* The index of the change that holds at `time_ns`; the first one if all are later. */
size_t kymo_pt_history_at(const struct kymo_pt_history *history, uint64_t time_ns);

const struct kymo_pt_layout *kymo_pt_task_layout(const struct kymo_pt_task *task, uint64_t time_ns);

/* NULL if nothing is mapped there. */
const struct kymo_pt_mapping *kymo_pt_layout_find(const struct kymo_pt_layout *layout,
                                                  uint64_t address);
