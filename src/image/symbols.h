/*
 * The functions of one binary, by address, and the loaders that fill such a table.
 *
 * A loader that fails, or runs out of memory, leaves what it had read. Threads: under the table's
 * lock.
 */
#pragma once

#include "image/internal.h"

#define KYMO_SYMBOL_MAX_SIZE ((UINT32_C(1) << 31) - 1)

struct kymo_symbol {
    uint64_t start;
    uint32_t size : 31;
    uint32_t open_ended : 1; /* it ends at the next symbol, if that is before `size` */
    uint32_t name;           /* an offset into the names */
};

struct kymo_symbols {
    struct kymo_table table;
    KYMO_ARRAY(struct kymo_symbol) entries;
    size_t sorted; /* entries after these are newer, and in the order they came */
    struct kymo_buffer names;
    bool newest_wins;             /* over symbols that overlap it; else the innermost does */
    uint64_t read_bytes, read_ns; /* of a source that grows */
    int namer;                    /* the kernel's (kernel_namer.h), or -1 */
};

void kymo_symbols_reset(struct kymo_symbols *symbols);

/* Copies `length` bytes of `name`. */
void kymo_symbols_add(struct kymo_symbols *symbols, struct kymo_symbol symbol, const char *name,
                      size_t length);
void kymo_symbols_sort(struct kymo_symbols *symbols);
const struct kymo_symbol *kymo_symbols_find(const struct kymo_symbols *symbols, uint64_t address);

/*
 * Calls `parse` with each whole line of `fd` from `read_bytes` on, without the newline.
 * Adds what it consumed to `read_bytes`, and stops when that passes `limit`.
 */
void kymo_symbols_read_lines(struct kymo_symbols *symbols, int fd, uint64_t limit,
                             void (*parse)(struct kymo_symbols *symbols, const char *line));

/* Steps over a hexadecimal number, with or without "0x". Faster than strtoull(). */
uint64_t kymo_parse_hex(const char **text);

void kymo_symbols_load_elf(struct kymo_symbols *symbols, struct kymo_image *image);

/* These two bring the table up to date for a search. */
void kymo_symbols_update_kernel(struct kymo_symbols *symbols, uint64_t address);
void kymo_symbols_update_jit(struct kymo_symbols *symbols, struct kymo_image *image);

/* Reads text in the format of /proc/kallsyms. */
void kymo_symbols_load_kallsyms(struct kymo_symbols *symbols, int fd);

/* The descriptor of a JIT's perf-PID.map, which is kept open once it exists; or -1. */
int kymo_jit_map_open(struct kymo_image *image);

/* Appends a C++ or Rust name as its source spells it, without parameters; any other as it is. */
void kymo_demangle(const char *symbol, struct kymo_buffer *out);
