/*
 * Names stacks and keeps each distinct one once.
 *
 * A stack, its frames and their names never change or move, and live as long as their table. So
 * a block that holds a reference to the table stands alone, and any thread may read its stacks.
 * To bound memory, a table that has grown large is replaced, and goes with its last block.
 *
 * Threads: add to a table and renew it on one thread.
 */
#pragma once

#include "image/unwind.h"

/* The most frames in a stack. */
#define KYMO_STACK_MAX_DEPTH 1024

/* The names of the extra root frame of a stack that is not complete. */
#define KYMO_STACK_CUT_NAME "[cut]"
#define KYMO_STACK_BROKEN_NAME "[unwind failed]"

/* A binary, copied so that the image cache may let go of it. */
struct kymo_stack_module {
    uint32_t id; /* ids count from 1, for each kind of thing in each table */
    enum kymo_binary_kind kind;
    struct kymo_build_id build_id;
    const char *path;
};

struct kymo_stack_frame {
    uint32_t id;
    const struct kymo_stack_module *module;
    uint64_t address; /* where the function starts; with no name, the place itself */
    const char *name; /* outside text, or NULL */
};

struct kymo_stack {
    uint32_t id, depth;
    /* Outermost first. */
    const struct kymo_stack_frame *frames[];
};

struct kymo_stack_table;

/* NULL when out of memory. */
struct kymo_stack_table *kymo_stack_table_create(void);
struct kymo_stack_table *kymo_stack_table_ref(struct kymo_stack_table *table);
void kymo_stack_table_unref(struct kymo_stack_table *table);

/*
 * The stack of `frames`, which are innermost first, as kymo_unwind() gives them; kernel frames go
 * before them. There must be fewer than KYMO_STACK_MAX_DEPTH. NULL when out of memory.
 */
const struct kymo_stack *kymo_stack_table_add(struct kymo_stack_table *table,
                                              const struct kymo_frame *frames, size_t count,
                                              enum kymo_stack_end end);

/* The bytes that stacks have taken since the last call: add them to the next block's. */
size_t kymo_stack_table_take_growth(struct kymo_stack_table *table);

bool kymo_stack_table_exceeds(const struct kymo_stack_table *table, size_t limit);

/*
 * Call after each block is published. It replaces `*table` with an empty one if it holds more
 * than `limit` bytes, and has JIT code named afresh.
 */
void kymo_stack_table_renew(struct kymo_stack_table **table, size_t limit);

/* `lineage` is common to a table and those that replace it; `serial` is the table's own. */
struct kymo_stack_table_identity {
    uint64_t lineage, serial;
};

struct kymo_stack_table_identity kymo_stack_table_identity(const struct kymo_stack_table *table);
