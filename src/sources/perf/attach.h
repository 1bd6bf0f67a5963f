/*
 * Attaches an event family to a running process tree, so that every thread has the events exactly
 * once: as a member, or by inheritance from the thread that created it.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

#include "base/cpus.h"

struct kymo_attach {
    pid_t pid;
    const struct kymo_cpus *cpus;
    /* Opens the events on a thread. It leaves `*member` 0 for one that is gone or off limits. */
    struct kymo_error *(*join)(void *context, pid_t tid, size_t *member);
    /* Closes them, which also takes them from every thread that has inherited them. */
    void (*leave)(void *context, size_t member);
    void *context;
};

/* `*exact` is false if threads were born so fast that some may have the events twice or not. */
struct kymo_error *kymo_attach_run(const struct kymo_attach *attach, bool *exact);
