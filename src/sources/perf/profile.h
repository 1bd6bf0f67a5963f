/*
 * Turns the sample records of one event into blocks of named stacks. It needs no recorder, so it
 * serves recordings as well as live rings. Stack bytes go no further than this.
 *
 * Each user's samples have blocks and a stack table of their own.
 *
 * Ownership: the kernel is borrowed; blocks outlive the builder. Threads: one at a time.
 */
#pragma once

#include "recorder/block.h"
#include "sources/perf/event.h"
#include "sources/perf/record.h"
#include "sources/perf/stack_table.h"

struct kymo_profile;

struct kymo_profile_config {
    const struct kymo_perf_event *event; /* copied */
    enum kymo_machine machine;
    struct kymo_binary *kernel; /* names kernel frames; NULL leaves them unknown */
    size_t table_limit;         /* for kymo_stack_table_renew() */
};

/* NULL when out of memory. */
struct kymo_profile *kymo_profile_create(const struct kymo_profile_config *config);
void kymo_profile_destroy(struct kymo_profile *profile);

/* Unwinds and keeps a sample. Its stack is valid until the next flush; NULL when out of memory. */
const struct kymo_stack *kymo_profile_add(struct kymo_profile *profile,
                                          const struct kymo_perf_record *record,
                                          struct kymo_space *space, uid_t user);

/* Whether this user's table of stacks is past its limit, which only a flush replaces. */
bool kymo_profile_is_full(const struct kymo_profile *profile, uid_t user);

/*
 * Passes a block of each user's samples to `publish`, and with it the reference. Returns how many
 * samples were lost for want of memory.
 */
uint64_t kymo_profile_flush(struct kymo_profile *profile,
                            void (*publish)(void *context, struct kymo_block *block),
                            void *context);
