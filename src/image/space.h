/*
 * The executable mappings of one process, and the way to its files.
 *
 * A file is opened when its mapping is reported and kept open, so report mappings soon, while the
 * process lives. It is opened through /proc/PID/map_files, or inside the process's root with the
 * process's rights, and it is used only if it is the file that the kernel named.
 *
 * Threads: one at a time for each space. Spaces that were forked from one another are independent.
 */
#pragma once

#include "image/binary.h"

struct kymo_space;

/* A mapping as the kernel reports it. What is not known is zero. */
struct kymo_mapping_report {
    uint64_t start, size, offset;
    const char *path; /* "", "//anon" and the like for memory with no file */
    dev_t device;
    uint64_t inode, generation;
    struct kymo_build_id build_id;
    uint64_t time_ns; /* when it was mapped: a file written since is refused */
    bool by_inode;    /* in a recording too, a file with no build id must have this inode */
};

struct kymo_mapping {
    uint64_t start, end, offset;
    uint64_t bias;              /* a run-time address less this is an address in the binary */
    struct kymo_binary *binary; /* NULL for memory with no file */
};

/* A place in code. */
struct kymo_frame {
    struct kymo_binary *binary; /* borrowed until the space changes; NULL if nothing is mapped */
    uint64_t address;           /* in the binary; the run-time address if there is none */
};

/*
 * An empty space. `user` gives the rights to use if the process is already gone. With a `pid` of 0
 * it describes a recording made elsewhere: files come from the cache's root and folders, and only
 * build ids are checked, unless a report asks for more. NULL when out of memory.
 */
struct kymo_space *kymo_space_create(struct kymo_image_cache *cache, pid_t pid, uid_t user);

/* The space of a child, in constant time. NULL when out of memory. */
struct kymo_space *kymo_space_fork(const struct kymo_space *parent, pid_t pid);
void kymo_space_destroy(struct kymo_space *space);

/* Drops every mapping. The process's root is remembered, in case it exits before it is seen. */
void kymo_space_exec(struct kymo_space *space);

/* Adds a mapping, which replaces or splits those it overlaps. False when out of memory. */
bool kymo_space_map(struct kymo_space *space, const struct kymo_mapping_report *report);

/* Adds the executable mappings that /proc/PID/maps lists, for a process that is already running. */
struct kymo_error *kymo_space_load(struct kymo_space *space);

/* In order of address, and borrowed until the space changes. */
const struct kymo_mapping *kymo_space_mappings(const struct kymo_space *space, size_t *count);
const struct kymo_mapping *kymo_space_find(const struct kymo_space *space, uint64_t address);

/* Memory with no file resolves to the process's own KYMO_BINARY_JIT. */
struct kymo_frame kymo_space_resolve(struct kymo_space *space, uint64_t address);
