/* Does numbered jobs on several threads, and takes their results in order on the caller's. */
#pragma once

#include "base/error.h"

struct kymo_pt_jobs {
    size_t count;
    unsigned threads; /* the caller's included */
    void *context;
    /* `worker` is below `threads`, and has one job at a time. NULL when out of memory. */
    void *(*work)(void *context, unsigned worker, size_t index);
    /* Owns the result. An error ends the run. */
    struct kymo_error *(*take)(void *context, size_t index, void *result);
    void (*discard)(void *result);
};

/* At most a few results for each thread wait at any time. */
struct kymo_error *kymo_pt_jobs_run(const struct kymo_pt_jobs *jobs);
