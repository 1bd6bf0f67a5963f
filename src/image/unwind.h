/*
 * Turns a thread's registers and a copy of the top of its stack into frames.
 *
 * It follows DWARF call frame information, compiled once for each address and kept in the image
 * cache, and frame pointers where there is none. It never reads the process's memory.
 *
 * Threads: as for the space.
 */
#pragma once

#include "image/space.h"

enum kymo_machine {
    KYMO_MACHINE_X86_64,
    KYMO_MACHINE_ARM64,
};

/* KYMO_PERF_REGISTERS is the sample_regs_user that unwinding can use. */
#ifdef __aarch64__
#define KYMO_MACHINE_NATIVE KYMO_MACHINE_ARM64
#define KYMO_PERF_REGISTERS UINT64_C(0x1e0000000)
#else
#define KYMO_MACHINE_NATIVE KYMO_MACHINE_X86_64
#define KYMO_PERF_REGISTERS UINT64_C(0xff01ff)
#endif

/* Only `pc` and `sp` are needed. Any other register is 0 when not known. */
struct kymo_registers {
    uint64_t pc, sp;
    uint64_t fp;          /* rbp or x29 */
    uint64_t lr;          /* x30 */
    uint64_t general[16]; /* x86-64's, by DWARF number; rbp and rsp are not read from here */
};

struct kymo_stack_sample {
    enum kymo_machine machine;
    struct kymo_registers registers;
    const void *stack; /* the bytes from `sp` up */
    size_t stack_size;
    /* Optional: the user part of the kernel's frame-pointer call chain, from `pc`, no markers. */
    const uint64_t *chain;
    size_t chain_count;
};

enum kymo_stack_end {
    KYMO_STACK_COMPLETE, /* it reaches the routine that started the thread */
    KYMO_STACK_CUT,      /* it is deeper than the copied bytes, or than the room for frames */
    KYMO_STACK_BROKEN,   /* the caller of its last frame cannot be found */
};

/* Reads the `values` of a 64-bit PERF_SAMPLE_REGS_USER: one for each bit of `mask`. */
void kymo_registers_from_perf(enum kymo_machine machine, uint64_t mask, const uint64_t *values,
                              struct kymo_registers *out);

/*
 * Fills `frames`, innermost first, and returns their number: at least 1, if `capacity` is. A
 * caller's address lies inside its call instruction, so every frame is named as it is.
 */
size_t kymo_unwind(struct kymo_space *space, const struct kymo_stack_sample *sample,
                   struct kymo_frame *frames, size_t capacity, enum kymo_stack_end *end);
