/*
 * A binary is whatever holds code: an ELF file, the vDSO, the kernel or a process's JIT memory.
 *
 * An address in a binary is the one that its symbols use, and that addr2line takes: the ELF
 * virtual address in a file or the vDSO, the run-time address in the kernel or JIT memory, and the
 * file offset in a file that could not be opened. So (binary, address) is the same for one
 * instruction in every process.
 *
 * Ownership: counted by reference. The public fields never change. Safe from many threads.
 */
#pragma once

#include <sys/types.h>

#include "base/buffer.h"
#include "image/cache.h"

#define KYMO_BUILD_ID_MAX 32

struct kymo_build_id {
    uint8_t size; /* 0 when there is none */
    uint8_t bytes[KYMO_BUILD_ID_MAX];
};

enum kymo_binary_kind {
    KYMO_BINARY_FILE,    /* also the vDSO */
    KYMO_BINARY_MISSING, /* gone, unreadable or replaced before it was first seen */
    KYMO_BINARY_KERNEL,
    KYMO_BINARY_JIT, /* its names come late and change, so do not keep them for long */
};

struct kymo_binary {
    enum kymo_binary_kind kind;
    uint64_t serial;  /* from 1, never reused within a cache */
    const char *path; /* as first seen, or "[vdso]", "[kernel]", "[jit]"; outside text */
    struct kymo_build_id build_id;
};

struct kymo_binary *kymo_binary_ref(struct kymo_binary *binary);
void kymo_binary_unref(struct kymo_binary *binary);

/* Opens a regular file that the user named, with the caller's own rights. It need not be ELF. */
struct kymo_error *kymo_binary_open(struct kymo_image_cache *cache, const char *path,
                                    struct kymo_binary **out);

/* The file with this build id in the cache's folders or /usr/lib/debug, or NULL. Owned. */
struct kymo_binary *kymo_binary_find(struct kymo_image_cache *cache,
                                     const struct kymo_build_id *build_id);

/* The running kernel, borrowed from the cache. Nothing is read until a name is asked for. */
struct kymo_binary *kymo_binary_kernel(struct kymo_image_cache *cache);

/* The vDSO of this machine's 64-bit processes, or NULL. Owned. */
struct kymo_binary *kymo_binary_vdso(struct kymo_image_cache *cache);

/*
 * A descriptor of the very file that was checked, for a library that opens /proc/self/fd/N
 * itself; -1 if the file is gone or has changed. The caller closes it.
 */
int kymo_binary_descriptor(struct kymo_binary *binary);

/*
 * Replaces the contents of `name` with the demangled name of the function at `address`, and sets
 * `*start`, if given, to where that begins. False if there is no name. The first call for a binary
 * loads its symbols. Names are outside text.
 */
bool kymo_binary_symbol(struct kymo_binary *binary, uint64_t address, struct kymo_buffer *name,
                        uint64_t *start);

struct kymo_range {
    uint64_t start, end;
};

/*
 * Addresses around `address` in a file that all have its function, or that all have none. The range
 * is empty if that cannot be told.
 */
struct kymo_range kymo_binary_symbol_range(struct kymo_binary *binary, uint64_t address);
