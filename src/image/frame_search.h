/*
 * Recovers the x86-64 frame pointer of a thread that shows only its sp and pc.
 *
 * It searches the stack for the function's return address. A stack also holds stale ones, so a
 * candidate must follow a call that can have led to this function.
 */
#pragma once

#include "base/cursor.h"
#include "image/space.h"

/* `stack` holds the bytes from `frame`'s stack pointer up. Sets the frame pointer's offset there.
 */
bool kymo_frame_search(struct kymo_space *space, struct kymo_frame frame, struct kymo_cursor stack,
                       uint64_t *offset);
