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

/* The same for a function that keeps no frame pointer: sets the rule that leaves it. */
bool kymo_frame_search_bare(struct kymo_space *space, struct kymo_frame frame, bool is_leaf,
                            struct kymo_cursor stack, struct kymo_rule *rule);
