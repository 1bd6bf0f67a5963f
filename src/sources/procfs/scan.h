/*
 * Finds tasks in /proc: those that are older than the recording and, where the kernel gives no
 * feed of events, all of them.
 *
 * Threads: the loop thread.
 */
#pragma once

#include "base/proc.h"
#include "sources/procfs/lives.h"

/*
 * Enters the target's processes and their threads into the catalog. With `whole_machine`, it
 * enters every other one too. `visit`, which may be NULL, sees each thread of the target.
 */
void kymo_scan(struct kymo_recorder *recorder, bool whole_machine,
               void (*visit)(struct kymo_thread *thread, void *context), void *context);

/* Gives the catalog the arguments of a process of the target. False if there are none yet. */
bool kymo_scan_command(struct kymo_catalog *catalog, pid_t pid);

/* Follows the target by polling. It misses a task that starts and ends between two polls. */
struct kymo_poller {
    struct kymo_lives *lives; /* borrowed */

    /* Private. */
    struct kymo_map tasks; /* by track uuid */
    pid_t last_ids[2];     /* the newest id at the last two polls */
    uint64_t scanned_ns;
};

void kymo_poller_deinit(struct kymo_poller *poller);

/* A quick poll looks only at new and young tasks. */
void kymo_poller_poll(struct kymo_poller *poller, bool quick);
