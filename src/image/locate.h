/*
 * Finds the file behind a process's mapping, and proves that it is the one the kernel named.
 *
 * Threads: one at a time for each locator.
 */
#pragma once

#include "image/internal.h"

/* What is known of a process. It owns its origin. */
struct kymo_locator {
    struct kymo_image_cache *cache;
    struct kymo_origin *origin; /* as last seen, or the parent's; NULL before that */
    pid_t pid, inner_pid;
    pid_t survivor; /* a thread that outlived the main one, or 0 */
    uid_t user;
    uint64_t first_seen_ns; /* the time of its first mapping, or 0 */
};

/* Looks at the process's root and rights again; keeps the old ones if it is gone. */
void kymo_locator_refresh(struct kymo_locator *locator);

/* These give a reference, or NULL when out of memory. A file not found is KYMO_BINARY_MISSING. */
struct kymo_image *kymo_locate_file(struct kymo_locator *locator,
                                    const struct kymo_mapping_report *report);
struct kymo_image *kymo_locate_jit(struct kymo_locator *locator);
