/*
 * Gives the kernel's records in a perf.data, parsed and in time order.
 *
 * perf writes each CPU's ring in turn, and marks the end of each round. A record is older than
 * anything two rounds later, so only two rounds wait here at once.
 */
#pragma once

#include "import/perf_file.h"

/* `event` indexes the file's events; it is SIZE_MAX for a sample that names none of them. */
typedef struct kymo_error *kymo_replay_visit(void *context, size_t event,
                                             struct kymo_perf_record *record);

/* It stops at the first error. If the records end in the middle of one, the file is truncated. */
struct kymo_error *kymo_replay(struct kymo_perf_file *file, kymo_replay_visit *visit,
                               void *context);
