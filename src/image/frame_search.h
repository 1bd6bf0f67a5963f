/*
 * Finds an x86-64 frame where neither call frame information nor a frame pointer leads to it.
 *
 * It searches the stack for the function's return address. A stack also holds stale ones, so a
 * candidate must follow a call that can have led to this function.
 */
#pragma once

#include "base/cursor.h"
#include "image/rules.h"

/* `stack` holds the bytes from `frame`'s stack pointer up. Sets the frame pointer's offset there.
 */
bool kymo_frame_search(struct kymo_space *space, struct kymo_frame frame, struct kymo_cursor stack,
                       uint64_t *offset);

/* A function that may keep no frame pointer. */
struct kymo_bare_frame {
    struct kymo_frame frame;
    struct kymo_cursor stack; /* from its stack pointer up, and below a good frame pointer */
    bool is_leaf;
    const struct kymo_mapping *fp_caller; /* where a good frame pointer leads, or NULL */
};

/* Sets the rule that leaves it. False if it is better left by the frame pointer. */
bool kymo_frame_search_bare(struct kymo_space *space, const struct kymo_bare_frame *bare,
                            struct kymo_rule *rule);
