/* A wait's stack as people read it. Each function replaces the contents of `out` and returns them.
 */
#pragma once

#include "sources/perf/stack_table.h"

/* The system call, or else the kernel function, and the program's function: "futex in flush". */
const char *kymo_wait_title(const struct kymo_stack *stack, struct kymo_buffer *out);

/* A line for each frame, innermost first. The kernel's end in " [k]". */
const char *kymo_wait_lines(const struct kymo_stack *stack, struct kymo_buffer *out);
