/*
 * Counts the times that this process ran out of memory or descriptors.
 *
 * Much of a recorder carries on without what it could not get: a name, a symbol table, a poll.
 * This count is why that is never silent. The command's own allocations all come here (see
 * cli/allocations.c), as do errors made of a want of descriptors. Other failures need a call.
 *
 * Threads: any. Nothing here allocates.
 */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Ignores an errno of any other kind. */
void kymo_shortage_note(int errnum);

/* Returns `fd`, the result of a call that makes a descriptor, after noting why it failed. */
static inline int kymo_shortage_check_fd(int fd)
{
    if (fd < 0)
        kymo_shortage_note(errno);
    return fd;
}

uint64_t kymo_shortage_count(void);

/* "memory", "descriptors" or both: what has run out since that time. NULL if nothing has. */
const char *kymo_shortage_since(uint64_t time_ns);

/* For work that must be exact or fail: an error if anything has run out, else NULL. */
struct kymo_error *kymo_shortage_error(void);

/* A message for the result of kymo_shortage_since(). */
#define KYMO_SHORTAGE_FORMAT "ran out of %s, so some events or names may be missing"
