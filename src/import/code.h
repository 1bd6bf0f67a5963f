/*
 * Finds the code that a perf.data ran among this machine's files, and refuses any other.
 *
 * Ownership: the file is borrowed. Threads: one at a time.
 */
#pragma once

#include "import/perf_file.h"
#include "sources/perf/mappings.h"
#include "sources/perf/stack_table.h"

/* Files that were run and are not here. A zeroed list is empty. */
struct kymo_missing_files {
    struct kymo_map seen;     /* has an entry for each */
    struct kymo_buffer names; /* the first few */
};

void kymo_missing_files_add(struct kymo_missing_files *missing, const char *path);
void kymo_missing_files_deinit(struct kymo_missing_files *missing);

struct kymo_import_code {
    struct kymo_image_cache *cache;
    struct kymo_mappings *mappings;
    struct kymo_missing_files missing; /* of those that stacks ran through */

    /* Private. */
    const struct kymo_perf_file *file;
    struct kymo_binary *vdso;
    uint64_t kernel_text; /* where the recording's kernel began, or 0 */
};

/* `symfs` may be NULL. Deinit even after a failure. */
struct kymo_error *kymo_import_code_init(struct kymo_import_code *code,
                                         const struct kymo_perf_file *file, const char *symfs);
void kymo_import_code_deinit(struct kymo_import_code *code);

/* Follows mappings, forks and execs. */
void kymo_import_code_apply(struct kymo_import_code *code, const struct kymo_perf_record *record);

/* The running kernel, if it is the recording's and lies at the same address; else NULL. */
struct kymo_binary *kymo_import_code_kernel(struct kymo_import_code *code);

void kymo_import_code_note_missing(struct kymo_import_code *code, const struct kymo_stack *stack);
