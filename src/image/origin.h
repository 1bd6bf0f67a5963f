/*
 * A process's view of the file system: its root and its rights. It outlives the process.
 *
 * Ownership: counted by reference, and shared by the processes that have the same view.
 * Threads: safe from many.
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>
#include <sys/types.h>

#include "base/error.h"

struct kymo_origin;

struct kymo_origins {
    pthread_mutex_t lock; /* takes no other */
    LIST_HEAD(, kymo_origin) all;
    int root; /* the recorder's */
    size_t descriptors, descriptor_limit;
};

struct kymo_error *kymo_origins_init(struct kymo_origins *origins, const char *root,
                                     size_t descriptor_limit);
void kymo_origins_deinit(struct kymo_origins *origins);

/* The view of a live process, and the pid it knows itself by; NULL if it cannot be had. */
struct kymo_origin *kymo_origin_of_process(struct kymo_origins *origins, pid_t pid,
                                           pid_t *inner_pid);

/* The recorder's root, with the rights that `user` has in no group. NULL when out of memory. */
struct kymo_origin *kymo_origin_of_user(struct kymo_origins *origins, uid_t user);

struct kymo_origin *kymo_origin_ref(struct kymo_origin *origin);
void kymo_origin_unref(struct kymo_origin *origin);

uid_t kymo_origin_user(const struct kymo_origin *origin);

/* Opens a regular file for reading, or gives -1. No link or ".." leads out of the root. */
int kymo_origin_open(const struct kymo_origin *origin, const char *path);

/*
 * Opens the regular file at `path` for reading, or gives -1. A FIFO or a device is never opened,
 * nor a file other than `inode`, unless that is 0.
 */
int kymo_open_regular(const char *path, uint64_t inode);
