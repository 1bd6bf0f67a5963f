/*
 * A ring in the kernel for one CPU. It belongs to an event of its own, because an event that is
 * mapped cannot be moved to another ring; those that write to it are redirected to `fd`.
 */
#pragma once

#include "base/error.h"
#include "sources/perf/ring.h"

struct kymo_perf_output {
    int fd; /* readable whenever `wake_bytes` more have been written */
    unsigned cpu;
    struct kymo_perf_ring ring;
};

/* `size` is a power of two, of a page or more. KYMO_ERROR_LIMIT if that much cannot be locked. */
struct kymo_error *kymo_perf_output_init(struct kymo_perf_output *output, unsigned cpu, size_t size,
                                         size_t wake_bytes);
void kymo_perf_output_deinit(struct kymo_perf_output *output);

/* How many bytes of rings this process may lock for each CPU; SIZE_MAX if it has no limit. */
size_t kymo_perf_output_allowance(void);

/* The largest size of a ring that is no more than `bytes`, or else the smallest there is. */
size_t kymo_perf_output_size(size_t bytes);
