/*
 * The insides of the image cache and its binaries, for this folder alone.
 *
 * Lock order: a table of rules', one of symbols', the registry's, the residents', the origins'.
 * Dropping a reference to a binary can take the residents' write lock.
 */
#pragma once

#include <sys/stat.h>

#include "base/map.h"
#include "image/elf_file.h"
#include "image/origin.h"
#include "image/resident.h"
#include "image/space.h"

/* Something derived from a binary, and the first member of its own struct. */
struct kymo_table {
    struct kymo_resident resident;
    pthread_mutex_t lock;
    const struct kymo_table_type *type;
    size_t charged_bytes;
    bool loaded;
};

enum kymo_table_slot {
    KYMO_TABLE_SYMBOLS,
    KYMO_TABLE_RULES,
    KYMO_TABLE_SLOTS,
};

struct kymo_image;

struct kymo_table_type {
    enum kymo_table_slot slot;
    size_t size;
    void (*load)(struct kymo_table *table, struct kymo_image *image);
    size_t (*bytes)(const struct kymo_table *table);
    void (*deinit)(struct kymo_table *table);
};

/* All that the cache knows of a binary. */
struct kymo_image {
    struct kymo_binary binary;
    struct kymo_image_cache *cache;
    atomic_size_t references;
    struct kymo_layout layout;
    struct stat info;           /* when it was opened */
    struct kymo_origin *origin; /* where it, and its debug files, are found; may be NULL */
    pid_t inner_pid;            /* of a JIT's process */
    time_t process_start;       /* of the same, on the wall clock */

    /* Under the residents' lock: */
    struct kymo_resident *tables[KYMO_TABLE_SLOTS];

    /* Under the registry's lock: */
    int fd;
    TAILQ_ENTRY(kymo_image) open_link;
    size_t keys; /* each holds a reference */
    bool wanted; /* since the last trim */

    char path[];
};

/* The binaries that can be found again, and their descriptors. */
struct kymo_registry {
    pthread_mutex_t lock;
    struct kymo_map images;        /* by the hash of each identity they are known by */
    TAILQ_HEAD(, kymo_image) open; /* least recently used first */
    size_t descriptors, descriptor_limit, sweep_at;
    atomic_size_t image_count;
    _Atomic uint64_t last_serial;
};

struct kymo_section_node;

/* Under the residents' lock. */
struct kymo_sections {
    KYMO_ARRAY(struct kymo_section_node *) by_id; /* id 1 comes first; NULL when free */
    KYMO_ARRAY(uint32_t) free_ids;
    struct kymo_map placed, extents;
};

struct kymo_image_cache {
    struct kymo_residents residents;
    struct kymo_sections sections;
    struct kymo_registry registry;
    struct kymo_origins origins;
    struct kymo_folders *folders;
    struct kymo_image *kernel;
};

static inline struct kymo_image *kymo_image_of(struct kymo_binary *binary)
{
    return (struct kymo_image *)binary;
}

/* A binary with no file and no key yet, or NULL. */
struct kymo_image *kymo_image_create(struct kymo_image_cache *cache, enum kymo_binary_kind kind,
                                     const char *path);
void kymo_image_unref(struct kymo_image *image);

/* The one image of the file `fd`, which is consumed. NULL if `fd` is -1 or memory ran out. */
struct kymo_image *kymo_image_of_file(struct kymo_image_cache *cache, int fd, const char *path,
                                      struct kymo_origin *origin);

/* Whether `fd` is this image's file, with the contents that it was first seen with. */
bool kymo_image_is_intact(const struct kymo_image *image, int fd);

/* Copies the code at `address`, and returns how many bytes there were. */
size_t kymo_image_read(struct kymo_image *image, uint64_t address, void *bytes, size_t size);

/* The table, loaded and locked, or NULL when out of memory. The caller holds the image. */
struct kymo_table *kymo_table_lock(struct kymo_image *image, const struct kymo_table_type *type);

/* Also charges the cache for what the table has grown by. */
void kymo_table_unlock(struct kymo_image *image, struct kymo_table *table);
