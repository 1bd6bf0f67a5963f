/*
 * The path that a program took, as pt-step writes it and pt-encode reads it: a file of steps in
 * the order they ran. A step of kind MAP or NAME is followed by one struct path_text.
 */
#pragma once

#include <stdint.h>

enum path_kind {
    /* Instructions. */
    PATH_PLAIN,
    PATH_NOT_TAKEN,
    PATH_TAKEN,
    PATH_JUMP,
    PATH_INDIRECT_JUMP,
    PATH_CALL,
    PATH_INDIRECT_CALL,
    PATH_RETURN,
    PATH_SYSCALL,
    /* What the kernel did between them. */
    PATH_SIGNAL, /* `from` was about to run, and `to` is the handler */
    PATH_FORK,   /* of a thread or process; `from` and `to` are the parent's pid and tid */
    PATH_EXIT,
    PATH_NAME, /* at an exec */
    PATH_MAP,  /* of code at [from, to) */
};

struct path_step {
    uint64_t from, to;
    int32_t pid, tid;
    /* The frames on the real stack afterwards, less those that were there at the start. */
    int32_t depth;
    uint8_t kind;
    uint8_t size; /* of a call */
};

struct path_text {
    uint64_t offset, inode;
    uint32_t major, minor;
    uint8_t build_id[20];
    uint32_t build_id_size;
    char text[464];
};
