/*
 * The files that a trace runs through, and the functions in them.
 *
 * Ownership: the set owns its files, and each file its functions and a reference to its binary.
 * Threads: add files on one; after that any may ask for descriptors and places.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/array.h"
#include "base/map.h"
#include "image/bounds.h"

/* What a function's name tells of how it moves the stack. */
enum kymo_pt_role {
    KYMO_PT_ORDINARY,
    KYMO_PT_STRIPPED, /* it has bounds, but no symbol to tell which parts belong together */
    KYMO_PT_UNNAMED,  /* it has neither */
    KYMO_PT_SETJMP,
    KYMO_PT_THROWS,         /* ends in a jump to a landing pad */
    KYMO_PT_GOES_ON,        /* likewise, once its caller has cleaned up */
    KYMO_PT_SWITCHES_STACK, /* leaves on another stack */
};

struct kymo_pt_function {
    const char *name;
    /*
     * Equal for two places in one function. Code with no bounds has a name for each address, and
     * one identity for the whole file.
     */
    const void *identity;
    const struct kymo_pt_file *file;
    enum kymo_pt_role role;
    uint32_t number; /* the spool's: 0 until a slice has this name */
};

struct kymo_pt_place {
    struct kymo_pt_function *function; /* NULL if the code is not at hand */
    bool is_entry;                     /* the function's first instruction */
    uint16_t before, after;            /* at least so many bytes around it have that identity */
};

struct kymo_pt_file {
    struct kymo_binary *binary;
    atomic_bool was_missed; /* the trace led into it, and it could not be read */

    /* Private. */
    pthread_mutex_t lock; /* before the image cache's */
    int fd;
    bool was_opened, has_bounds;
    struct kymo_bounds bounds;
    KYMO_ARRAY(struct kymo_pt_place) places;
    struct kymo_map place_numbers; /* by address: 1 + the index */
    struct kymo_map functions;     /* by the hash of a name */
};

/* A zeroed set is empty. */
struct kymo_pt_files {
    KYMO_ARRAY(struct kymo_pt_file *) all;
    struct kymo_map by_serial;
};

void kymo_pt_files_deinit(struct kymo_pt_files *files);

/* NULL when out of memory. */
struct kymo_pt_file *kymo_pt_files_add(struct kymo_pt_files *files, struct kymo_binary *binary);

/* Borrowed, and open for as long as the set lasts; -1 if the file cannot be read. */
int kymo_pt_file_descriptor(struct kymo_pt_file *file);

/* `address` is in the binary. False when out of memory. */
bool kymo_pt_file_place(struct kymo_pt_file *file, uint64_t address, struct kymo_pt_place *out);
