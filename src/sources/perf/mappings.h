/*
 * Follows the executable mappings of many processes through their perf records.
 *
 * It keeps what an exec or a new mapping replaced for a while, so a stack can be unwound against
 * the mappings of its own moment even after later records have been applied.
 *
 * Ownership: the cache and the catalog are borrowed. Threads: one at a time.
 */
#pragma once

#include "image/space.h"
#include "recorder/catalog.h"
#include "sources/perf/record.h"

struct kymo_mappings;

/*
 * With a catalog the processes are this machine's, and /proc fills in what records have not told.
 * With NULL they are those of a recording. NULL when out of memory.
 */
struct kymo_mappings *kymo_mappings_create(struct kymo_image_cache *cache,
                                           struct kymo_catalog *catalog);
void kymo_mappings_destroy(struct kymo_mappings *mappings);

/* For a recording: a file that has no build id in its record must have the record's inode. */
void kymo_mappings_check_inodes(struct kymo_mappings *mappings);

/* Give it records in time order. It uses MMAP, MMAP2, COMM, FORK, EXIT and LOST. */
void kymo_mappings_apply(struct kymo_mappings *mappings, const struct kymo_perf_record *record);

/*
 * The space of a process at `time_ns`, borrowed until the next apply or prune. One that nothing is
 * known of has an empty space.
 */
struct kymo_space *kymo_mappings_space(struct kymo_mappings *mappings, pid_t pid, uint64_t time_ns);

/*
 * Forgets what was replaced, and the processes that exited, before `horizon_ns`. With `thorough`
 * it also looks for processes whose exit no record told of.
 */
void kymo_mappings_prune(struct kymo_mappings *mappings, uint64_t horizon_ns, bool thorough);

/* How many spaces it holds. */
size_t kymo_mappings_count(const struct kymo_mappings *mappings);
