/* The `stacks` source: samples of where the target's threads run, unwound and named. */
#pragma once

#include "recorder/source.h"

/* The most stack that the kernel copies into one sample. */
#define KYMO_STACKS_MAX_COPY ((size_t)65528)

struct kymo_process;

/* Zero gives each field's default. */
struct kymo_stacks_options {
    const char *event;
    uint64_t frequency, period; /* at most one of them */
    uint64_t stack_size;
    bool paused;
    /* Keeps only the samples of processes that this, called on the loop thread, says yes to. */
    bool (*wants)(const void *context, const struct kymo_process *process);
    const void *context;
};

struct kymo_error *kymo_stacks_create(struct kymo_recorder *recorder,
                                      const struct kymo_stacks_options *options,
                                      struct kymo_source **out);

/* An error if the kernel does not allow that many samples a second. */
struct kymo_error *kymo_stacks_check_frequency(uint64_t frequency);

struct kymo_stacks_sizes {
    size_t stack, ring, ring_limit;
    uint64_t frequency; /* no more than was asked for, and safe from loss in such a ring */
};

/* `stack_size` is what the user asked for, or 0; `allowance` is what each CPU's rings may lock. */
struct kymo_stacks_sizes kymo_stacks_plan(uint64_t frequency, size_t stack_size, size_t cpus,
                                          size_t allowance);
