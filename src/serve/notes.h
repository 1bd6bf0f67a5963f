/* What the service itself says in a session's trace. Threads: the loop thread. */
#pragma once

#include "serve/tracing.h"

/* How to write the session's trace. Call it just before taking the first block. */
struct kymo_output_options kymo_tracing_output(struct kymo_tracing *tracing);

/*
 * A block with what has not been said yet: the config, triggers and warnings. With `stats`, the
 * statistics too. NULL when out of memory.
 */
struct kymo_block *kymo_tracing_notes(struct kymo_tracing *tracing, bool stats);

/* Counts what a source has lost to full buffers since this was last asked. */
uint64_t kymo_tracing_take_lost(struct kymo_tracing *tracing, unsigned source);

/* Appends a TraceStats as this field, or bare if it is 0. */
void kymo_tracing_stats(const struct kymo_tracing *tracing, uint32_t field,
                        struct kymo_buffer *out);
