/*
 * Undoes a change to the machine however kymo ends. A small process, which only waits for kymo to
 * end, does so if kymo does not.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Set the first four fields and zero the rest. */
struct kymo_undoer {
    const char *name; /* of the process */
    /* Sees `context` as it was at the start, and of kymo's descriptors only `kept_fd`. */
    void (*undo)(const void *context);
    const void *context;
    int kept_fd; /* or -1 */

    /* Private. */
    pid_t pid;
    int lifeline; /* the process acts when this closes */
};

/* Call it before making the change. False, with errno set, on failure. */
bool kymo_undoer_start(struct kymo_undoer *undoer);

/* Undoes the change now, if it was started. */
void kymo_undoer_finish(struct kymo_undoer *undoer);
