/* Weights by thread and stack, and the views made of them. A zeroed profile is empty. */
#pragma once

#include "analysis/walk.h"

struct kymo_weight {
    struct kymo_trace_thread *thread;
    kymo_stack_id stack;
    uint64_t count, ns; /* samples and the time they stand for, or waits and their length */
    uint64_t weight; /* what shares go by: the sum of the samples' own periods, or else `count` */
};

struct kymo_weights {
    KYMO_ARRAY(struct kymo_weight) entries;
    uint64_t count, ns, weight; /* in all */
    struct kymo_map places;
};

void kymo_weights_deinit(struct kymo_weights *profile);

/* Adds one sample or wait, whose `period` may be 0. False when out of memory. */
bool kymo_weights_add(struct kymo_weights *profile, struct kymo_trace_thread *thread,
                      kymo_stack_id stack, uint64_t ns, uint64_t period);

/* An entry's time. Where samples have periods of their own, it is shared out by those. */
uint64_t kymo_weights_time(const struct kymo_weights *profile, const struct kymo_weight *entry);

struct kymo_function {
    kymo_string_id name;
    uint64_t self, total; /* the weight in it, and in it or what it called */
    uint64_t self_ns;
    /* The heaviest entry that ends in it. */
    const struct kymo_weight *heaviest;
};

struct kymo_functions {
    struct kymo_function *items;
    size_t count, capacity;
};

/* By `self`, highest first. `out` starts zeroed; free its items. False when out of memory. */
bool kymo_weights_functions(const struct kymo_weights *profile, const struct kymo_trace *trace,
                            struct kymo_functions *out);

struct kymo_tree_node {
    kymo_string_id name;
    uint32_t parent; /* always a lower index */
    bool in_kernel;
    uint64_t weight, ns; /* with all below it */
};

struct kymo_tree {
    struct kymo_tree_node *items;
    size_t count, capacity;
};

/*
 * For flame graphs: node 0 is the root, its children are processes by name, and theirs are
 * functions by name. `out` starts zeroed; free its items. False when out of memory.
 */
bool kymo_weights_tree(const struct kymo_weights *profile, const struct kymo_trace *trace,
                       struct kymo_tree *out);

/*
 * Appends where a stack is in a few names, innermost first: "futex < pthread_mutex_lock < put". Of
 * the kernel's frames it keeps only the way in, and it leaves out the C library's inner helpers.
 */
void kymo_stack_describe(const struct kymo_trace *trace, kymo_stack_id stack, size_t names,
                         struct kymo_buffer *out);

/* The same for a sample, in which the innermost frame always matters. */
void kymo_stack_describe_running(const struct kymo_trace *trace, kymo_stack_id stack, size_t names,
                                 struct kymo_buffer *out);

/* Whether a thread that is blocked there is probably just waiting for work. */
bool kymo_stack_looks_idle(const struct kymo_trace *trace, kymo_stack_id stack);

/* What waits are grouped by: the stack less the kernel's frames, unless it has no others. */
kymo_stack_id kymo_stack_place(const struct kymo_trace *trace, kymo_stack_id stack);
