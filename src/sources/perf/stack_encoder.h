/*
 * Writes stacks as Perfetto's interned mappings, frames and call stacks, each once in a trace.
 *
 * Each line of stack tables has a packet sequence of its own, whose state is cleared when the
 * table is replaced. A zeroed encoder is ready. Threads: that of the output.
 */
#pragma once

#include "base/map.h"
#include "sources/perf/stack_table.h"
#include "trace/writer.h"

struct kymo_stack_encoder {
    struct kymo_map sequences; /* by lineage */
};

struct kymo_stack_sequence {
    uint32_t id;
    /* Private. */
    uint64_t serial;
    struct kymo_buffer written; /* three flags for each id: of a module, a frame and a stack */
};

void kymo_stack_encoder_deinit(struct kymo_stack_encoder *encoder);

/*
 * The sequence for packets that use the stacks of `table`; NULL, which the writer is told of, when
 * out of memory. `defaults` is the sequence's TracePacketDefaults, or NULL.
 */
struct kymo_stack_sequence *kymo_stack_encoder_select(struct kymo_stack_encoder *encoder,
                                                      struct kymo_writer *writer,
                                                      const struct kymo_stack_table *table,
                                                      const struct kymo_buffer *defaults);

/* Adds to the open packet what the sequence lacks of `stack`, whose iid is then its id. */
void kymo_stack_sequence_intern(struct kymo_stack_sequence *sequence, struct kymo_writer *writer,
                                const struct kymo_stack *stack);
