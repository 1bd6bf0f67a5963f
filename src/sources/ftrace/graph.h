/*
 * The kernel's function graph tracer. Its settings are the whole machine's, and before Linux 6.11
 * only ftrace's main instance can run it. So kymo borrows that instance, only while it is idle, and
 * puts everything back afterwards, even if kymo is killed.
 */
#pragma once

#include <stddef.h>

#include "base/error.h"

/* Functions are named by ftrace's globs. With none, all are meant. */
struct kymo_graph_options {
    char *const *functions; /* only these are recorded */
    char *const *roots;     /* and only during calls of these */
    size_t function_count, root_count;
    unsigned depth; /* the most, or 0 */
};

struct kymo_graph;

/* Switches the main instance off and gives it the tracer. `root`, of tracefs, is borrowed. */
struct kymo_error *kymo_graph_create(int root, const struct kymo_graph_options *options,
                                     struct kymo_graph **out);

/* Close the instance's pipes first. */
void kymo_graph_destroy(struct kymo_graph *graph);
