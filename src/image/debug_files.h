/*
 * Finds the files that hold a stripped binary's symbols. Each is checked by build id or checksum.
 *
 * Every function that opens gives a descriptor for the caller to close, or -1. Safe from many
 * threads.
 */
#pragma once

#include "image/internal.h"

/* The folders that the user named. They are walked once, at the first search. */
struct kymo_folders;

enum kymo_want {
    KYMO_WANT_SYMBOLS, /* the copy with a symbol table, if there is one */
    KYMO_WANT_CODE,    /* never a separate debug file */
};

struct kymo_error *kymo_folders_create(const char *const *paths, struct kymo_folders **out);
void kymo_folders_destroy(struct kymo_folders *folders);

/* Searches the folders, then /usr/lib/debug. Sets `path`. */
int kymo_folders_open(struct kymo_folders *folders, const struct kymo_build_id *build_id,
                      enum kymo_want want, struct kymo_buffer *path);

/* The separate debug file, by build id or by .gnu_debuglink. `elf` may be NULL. */
int kymo_debug_file_open(struct kymo_image *image, Elf *elf);

/* The ELF file that is compressed into .gnu_debugdata (MiniDebugInfo). */
int kymo_debug_data_open(Elf *elf);
