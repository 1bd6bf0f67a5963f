/*
 * The file that a command writes a trace to, or its numbered parts.
 *
 * Traces are private to their owner. Only a trace that the user named is overwritten, and only
 * once there is something to write; a link is followed only if it is the user's own.
 */
#pragma once

#include "base/user.h"
#include "recorder/stream.h"

struct kymo_trace_file {
    struct kymo_destination destination;
    char *first_name, *name; /* of the first part and of the current one */

    /* Private. */
    const char *path;
    const struct kymo_user *user;
    unsigned part; /* from 1; 0 without parts */
    unsigned copy; /* which of the default names, from 1 */
    bool named;
    bool created; /* and not yet written */
    int dir, fd;
};

/*
 * Opens the first file, so that a failure comes early. With no `path` it takes the first free of
 * trace.pftrace, trace-2.pftrace and so on. Deinit even after a failure.
 */
struct kymo_error *kymo_trace_file_init(struct kymo_trace_file *file, const char *path,
                                        bool in_parts, const struct kymo_user *user);

/* Removes a file that it created and that was never written. */
void kymo_trace_file_deinit(struct kymo_trace_file *file);
