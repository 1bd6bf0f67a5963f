/*
 * The image cache: the one way to the code of traced programs and to the tables made from it.
 *
 * A section (file, offset, size) at a load address has a small id. Equal sections share one
 * mapping, made on first use. Mappings, and the symbol and unwind tables of files, are evicted
 * least recently used to stay under a byte limit; the one in use always stays.
 *
 * Ownership: destroy the cache after every space, file reference and pin that came from it.
 *
 * Threads: every function may be called from any thread. Reads of mapped sections on different
 * threads share no lock and write no common memory.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

struct kymo_image_cache;
struct kymo_binary;

/* Zero gives each field's default. The strings are copied. */
struct kymo_image_options {
    size_t memory_limit;        /* 256 MiB */
    size_t descriptor_limit;    /* a quarter of RLIMIT_NOFILE, and at most 4,096 */
    const char *root;           /* "/": holds the files of spaces that have no live process */
    const char *const *folders; /* searched by build id, at any depth; ends with NULL */
};

struct kymo_image_usage {
    size_t bytes; /* of mappings and tables */
    size_t ids, mappings, tables, binaries, descriptors;
    uint64_t evictions;
};

struct kymo_section {
    struct kymo_binary *binary;
    uint64_t offset, size; /* in the file */
    uint64_t address;      /* where it is loaded */
};

/* A section's bytes. They stay valid through eviction, release and clear, until unpinned. */
struct kymo_pin {
    const uint8_t *bytes; /* pages that the file has lost since read as zeros */
    size_t size;
    void *owner;
};

/* `options` may be NULL. */
struct kymo_error *kymo_image_cache_create(const struct kymo_image_options *options,
                                           struct kymo_image_cache **out);
void kymo_image_cache_destroy(struct kymo_image_cache *cache);

/*
 * Closes the files that nothing has referred to since the previous call. Call it every ten
 * seconds or so in a long run, so that deleted files and old mounts are let go.
 */
void kymo_image_cache_trim(struct kymo_image_cache *cache);

/* Releases every id. */
void kymo_image_cache_clear(struct kymo_image_cache *cache);

struct kymo_image_usage kymo_image_cache_usage(struct kymo_image_cache *cache);

/*
 * Ids start at 1, and one that was released is reused. Adding an equal section gives the same id,
 * which then needs one more release. A section is clipped to the end of its file.
 */
struct kymo_error *kymo_section_add(struct kymo_image_cache *cache,
                                    const struct kymo_section *section, uint32_t *id);
struct kymo_error *kymo_section_release(struct kymo_image_cache *cache, uint32_t id);

/* The id of an equal section, or 0. */
uint32_t kymo_section_find(struct kymo_image_cache *cache, const struct kymo_section *section);

/* `out->binary` is borrowed from the id. */
struct kymo_error *kymo_section_lookup(struct kymo_image_cache *cache, uint32_t id,
                                       struct kymo_section *out);

/* Copies up to `*size` bytes from `address`, and lowers `*size` if the section ends first. */
struct kymo_error *kymo_section_read(struct kymo_image_cache *cache, uint32_t id, uint64_t address,
                                     void *bytes, size_t *size);

struct kymo_error *kymo_section_pin(struct kymo_image_cache *cache, uint32_t id,
                                    struct kymo_pin *out);
void kymo_section_unpin(struct kymo_pin *pin);
