/* Learns from stacks what the user could change to get better ones. A zeroed one has seen none. */
#pragma once

#include "recorder/source.h"
#include "sources/perf/stack_table.h"

enum kymo_advice_topic {
    KYMO_ADVICE_NODE,
    KYMO_ADVICE_PYTHON,
    KYMO_ADVICE_OTHER_JIT,
    KYMO_ADVICE_TOPICS
};

struct kymo_advice {
    uint64_t stacks, cut;
    /* Stacks in a runtime, and those of them that lack the names of the program that it runs. */
    uint64_t seen[KYMO_ADVICE_TOPICS], unnamed[KYMO_ADVICE_TOPICS];
};

/* The kernel copies no stack of a process that has given up its memory, and no option helps. */
void kymo_advice_observe(struct kymo_advice *advice, const struct kymo_stack *stack, bool had_copy);

/* Adds notes to the summary. `can_copy_more` tells whether a larger stack size would be allowed. */
void kymo_advice_give(const struct kymo_advice *advice, struct kymo_recorder *recorder,
                      bool can_copy_more);
