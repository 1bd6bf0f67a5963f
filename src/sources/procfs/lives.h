/*
 * The lives of the target's processes: a slice for each, and the `crash` trigger.
 *
 * Ownership: the source is borrowed. Threads: the loop thread.
 */
#pragma once

#include "base/map.h"
#include "recorder/catalog.h"
#include "recorder/source.h"

struct kymo_lives {
    struct kymo_source *source;
    struct kymo_rule *crash; /* or NULL */
    uint64_t earliest_ns;    /* when the command was let go, if there is one */
    bool told_statuses;      /* a feed reports every exit status */

    /* Private. */
    struct kymo_map open; /* by track uuid */
    size_t pidfd_count;
    uint64_t published_ns;
};

void kymo_lives_deinit(struct kymo_lives *lives);

/* Follows a process if it is in the target. The first `begin_ns` that is not 0 is its start. */
void kymo_lives_follow(struct kymo_lives *lives, pid_t pid, uint64_t time_ns, uint64_t begin_ns);

/* Its main thread is exiting. Unless a feed will tell the status, this tries to find it. */
void kymo_lives_note_end(struct kymo_lives *lives, pid_t pid, uint64_t time_ns);

/* This thread took the signal that the process dies of. The status follows any core dump. */
void kymo_lives_note_crash(struct kymo_lives *lives, pid_t pid, pid_t tid, uint64_t time_ns);

/* One of the process's threads has exited with this status. */
void kymo_lives_note_status(struct kymo_lives *lives, pid_t pid, pid_t tid, int wait_status,
                            uint64_t time_ns);

/*
 * Publishes the lives that have ended and, where a trace ends, those that have not. The feeds have
 * been read up to `complete_ns`.
 */
void kymo_lives_flush(struct kymo_lives *lives, enum kymo_flush flush, uint64_t complete_ns);
