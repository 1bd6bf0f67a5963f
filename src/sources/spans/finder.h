/*
 * Finds the instrumented programs of the target: those that say hello on a socket when they load
 * or fork, and, by looking through /proc, those that were running already or could not.
 *
 * Threads: the loop.
 */
#pragma once

#include "sources/spans/producer.h"

struct kymo_finder;

struct kymo_finder_client {
    /* Whether the memfd with this inode is attached already. */
    bool (*knows)(void *context, ino_t inode);
    /* Takes an attached producer. */
    void (*adopt)(void *context, struct kymo_producer *producer);
    /* Whether a user may have another producer. */
    bool (*admits)(void *context, uid_t user);
    void *context;
};

/* Starts listening. The terms are borrowed. A launcher forks between this and the first scan. */
struct kymo_error *kymo_finder_create(struct kymo_recorder *recorder,
                                      const struct kymo_terms *terms,
                                      struct kymo_finder_client client, struct kymo_finder **out);
void kymo_finder_destroy(struct kymo_finder *finder);

/* Takes every hello that has been sent, without waiting for the loop to notice. */
void kymo_finder_listen(struct kymo_finder *finder);

/* Looks at the processes that are new or due another look. */
void kymo_finder_scan(struct kymo_finder *finder);

/* In procfs.c, for finder.c: */

/* Calls `visit` with a borrowed descriptor for each memfd of libkymo. */
void kymo_proc_each_memfd(pid_t pid, const struct kymo_finder_client *client,
                          void (*visit)(void *context, int fd), void *context);
