/*
 * The `procs` source: tells the catalog of every fork, exec, rename and exit, records the lives of
 * the target's processes, and watches for crashes.
 *
 * It uses what the kernel allows. perf's task records name even the shortest process. The process
 * connector adds arguments and exit statuses, or does it all. Polling /proc is the last resort.
 */
#pragma once

#include "recorder/source.h"

/* Which feeds may be used, for tests and for kernels that misbehave. */
enum kymo_procs_feed {
    KYMO_PROCS_ANY,
    KYMO_PROCS_PERF,
    KYMO_PROCS_CONNECTOR,
    KYMO_PROCS_POLL,
};

struct kymo_error *kymo_procs_create(struct kymo_recorder *recorder, enum kymo_procs_feed feed,
                                     struct kymo_source **out);
