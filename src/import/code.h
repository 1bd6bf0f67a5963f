/*
 * Finds the code that a perf.data ran among this machine's files, and refuses any other.
 *
 * Ownership: the file is borrowed. Threads: one at a time.
 */
#pragma once

#include "import/perf_file.h"
#include "sources/perf/mappings.h"
#include "sources/perf/stack_table.h"

struct kymo_import_code {
    struct kymo_mappings *mappings;
    /* Of the files that stacks ran through and that are not here: how many, and the first few. */
    size_t missing_count;
    struct kymo_buffer missing_names;

    /* Private. */
    const struct kymo_perf_file *file;
    struct kymo_image_cache *cache;
    struct kymo_binary *vdso;
    uint64_t kernel_text; /* where the recording's kernel began, or 0 */
    struct kymo_map missing;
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
