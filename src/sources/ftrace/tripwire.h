/*
 * Sleeps until a thread enters reclaim or compaction, and then stays quiet until it is armed
 * again, so that a storm of them costs nothing.
 *
 * Threads: the loop thread only.
 */
#pragma once

#include "base/error.h"
#include "base/proc.h"

struct event_base;
struct kymo_tripwire;

/* Called once for each arming, with some of the threads concerned, from any CPUs. */
typedef void kymo_tripped(void *context, const struct kymo_pids *tids);

/* It starts disarmed. */
struct kymo_error *kymo_tripwire_create(struct event_base *loop, kymo_tripped *tripped,
                                        void *context, struct kymo_tripwire **out);
void kymo_tripwire_destroy(struct kymo_tripwire *wire);

/* What happened before this call trips nothing. */
void kymo_tripwire_arm(struct kymo_tripwire *wire);

/* Call at intervals, to take in the CPUs that have come online. */
void kymo_tripwire_tick(struct kymo_tripwire *wire);

/* The tracepoints at which a thread begins and ends a stall, and what to call the stall. */
struct kymo_stall_kind {
    const char *begin, *end, *name;
};

#define KYMO_STALL_KINDS 3
extern const struct kymo_stall_kind kymo_stall_kinds[KYMO_STALL_KINDS];
