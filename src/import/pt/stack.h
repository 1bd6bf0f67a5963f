/*
 * Rebuilds one thread's stack from its moves, and spools the slices (docs/intel-pt.md).
 *
 * A trace holds no stack pointer, so frames are matched by address and by function.
 * Threads: one at a time for all the stacks that share a spool.
 */
#pragma once

#include "import/pt/path.h"
#include "import/pt/spool.h"

/* Past these, the thread's slices end and start afresh. */
#define KYMO_PT_DEPTH_MAX ((size_t)1 << 18)
#define KYMO_PT_CALLERS_MAX ((size_t)1 << 16)

/* What all stacks share. Zero all but the first two. */
struct kymo_pt_slicer {
    struct kymo_pt_spool *spool;
    uint64_t min_duration_ns;
    uint64_t gaps;
    bool failed; /* memory ran out */
    /* Private: the slices that are no function's, by the kind of move that begins them. */
    struct kymo_pt_function marks[KYMO_PT_TICK];
};

enum kymo_pt_frame_kind {
    KYMO_PT_FRAME_CALLED,
    KYMO_PT_FRAME_HANDLER,  /* of a signal */
    KYMO_PT_FRAME_RESTORER, /* what the handler returned to */
};

struct kymo_pt_frame {
    struct kymo_pt_function *function;
    uint64_t begin_ns;
    uint64_t site; /* the instruction that called it or that it interrupted; 0 if unknown */
    enum kymo_pt_frame_kind kind;
    bool is_inferred; /* it was running when the stretch started */
    bool is_setjmp;   /* it, or a function that it replaced */
};

/* Where setjmp returned, and how many frames there were then. */
struct kymo_pt_landing {
    uint64_t address;
    size_t depth;
};

/* Zero it and set the lane's track. */
struct kymo_pt_stack {
    struct kymo_pt_lane lane;
    uint64_t time_ns; /* of its last move */

    /* Private. */
    KYMO_ARRAY(struct kymo_pt_frame) frames;
    size_t shown; /* the outer frames whose slices have been begun */
    KYMO_ARRAY(struct kymo_pt_landing) landings;
    size_t stretch, callers;
    uint64_t stretch_ns;
    struct kymo_pt_move pause; /* what stopped the trace, if `is_paused` */
    bool is_paused;
};

void kymo_pt_stack_deinit(struct kymo_pt_stack *stack);

/* `offset_ns` is added to each move's time. A move before the last is made at the last's time. */
void kymo_pt_stack_follow(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                          const struct kymo_pt_move *moves, size_t count, uint64_t offset_ns);

/* Ends every slice. The thread may then go on, as if its trace had just started. */
void kymo_pt_stack_end(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer);
