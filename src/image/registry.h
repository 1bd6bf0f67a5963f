/*
 * Finds binaries again by their identity, and keeps their descriptors under a limit.
 *
 * An open descriptor is what keeps a deleted file readable, so binaries that nothing refers to
 * are the first to go, and deleted files the last. Safe from many threads.
 */
#pragma once

#include "image/internal.h"

void kymo_registry_init(struct kymo_registry *registry, size_t descriptor_limit);
void kymo_registry_deinit(struct kymo_registry *registry);
void kymo_registry_trim(struct kymo_registry *registry);

uint64_t kymo_registry_file_key(dev_t device, uint64_t inode);

/* A reference to the image with this key, or NULL. */
struct kymo_image *kymo_registry_get(struct kymo_registry *registry, uint64_t key);

/*
 * Files `image` under `key`, in place of `stale`, which may be NULL. Consumes the reference to
 * `image` and returns one to the image that has the key, which is another if it came first.
 */
struct kymo_image *kymo_registry_put(struct kymo_registry *registry, uint64_t key,
                                     struct kymo_image *image, const struct kymo_image *stale);

/* Consumes `fd` as the image's descriptor. */
void kymo_registry_keep_open(struct kymo_image *image, int fd);

/* A copy of the image's descriptor, or -1 if it has none. */
int kymo_registry_descriptor(struct kymo_image *image);

void kymo_registry_close(struct kymo_image *image);
