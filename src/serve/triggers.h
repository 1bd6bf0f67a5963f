/*
 * A session's trigger_config: starts it, stops it or asks for a snapshot when a named trigger
 * fires, and fires kmem_activity itself. Threads: the loop thread.
 */
#pragma once

#include "serve/tracing.h"

/* Leaves `*out` NULL if the config has no triggers. Destroy it even after a failure. */
struct kymo_error *kymo_triggers_create(struct kymo_tracing *tracing, struct kymo_triggers **out);
void kymo_triggers_destroy(struct kymo_triggers *triggers);

/* Takes NULL too. It acts later, from the loop, so the port may call it. */
void kymo_triggers_fire(struct kymo_triggers *triggers, const char *name, const char *producer,
                        uid_t user);

/* Lists a hit in the session's trace, if the config has a trigger of that name. */
void kymo_tracing_add_hit(struct kymo_tracing *tracing, const char *name, const char *producer,
                          uid_t user, uint64_t time_ns);
