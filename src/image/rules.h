/*
 * How to find a frame's caller, compiled from DWARF call frame information once for each address.
 *
 * Only what a chain of callers depends on is kept: the canonical frame address (CFA), which is
 * the caller's stack pointer, the return address, and the two registers that a CFA is based on
 * across calls. Threads: under the table's lock.
 */
#pragma once

#include "image/internal.h"

/* 0 to 15 are x86-64's general registers, by DWARF number. */
enum kymo_base {
    KYMO_BASE_BX = 3,
    KYMO_BASE_FP = 6,
    KYMO_BASE_SP = 7,
    KYMO_BASE_LR = 16,
    KYMO_BASE_CFA,
    KYMO_BASE_UNKNOWN,
    KYMO_BASE_COUNT,
};

/* base + offset, or the word at that address. */
struct kymo_term {
    int32_t offset;
    uint16_t base;
    uint16_t load;
};

enum kymo_rule_kind {
    KYMO_RULE_CALL,      /* the terms hold */
    KYMO_RULE_SIGNAL,    /* they hold, and the next frame was interrupted, not calling */
    KYMO_RULE_OUTERMOST, /* there is no caller */
    KYMO_RULE_NONE,      /* no information: try the frame pointer */
    KYMO_RULE_FRAMELESS, /* the same, but the terms hold if this instruction is the next to run */
    KYMO_RULE_GO,        /* the frame pointer holds, once the function has made its frame record */
};

/* Interned as bytes, so it has no padding. */
struct kymo_rule {
    struct kymo_term cfa, pc, fp;
    struct kymo_term bx; /* on arm64, the link register in a signal frame */
    int32_t cfa_addend;  /* added after the load */
    uint32_t kind;
};

struct kymo_rule_table;

/* The rules of an ELF file for x86-64 or arm64; NULL when out of memory. */
struct kymo_rule_table *kymo_rule_table_lock(struct kymo_image *image);
void kymo_rule_table_unlock(struct kymo_rule_table *rules);

/* Valid until the next call. */
const struct kymo_rule *kymo_rule_table_find(struct kymo_rule_table *rules, uint64_t address);

/* The rule where a function has no frame, and has pushed `pushed` bytes. */
struct kymo_rule kymo_rule_frameless(unsigned machine, int32_t pushed);

/* As much code as is ever looked at. */
#define KYMO_CODE_BYTES 16

/* Whether `code` calls rt_sigreturn, at its first byte or its second. */
bool kymo_returns_from_signal(unsigned machine, const uint8_t *code);

/* Whether the six bytes before `end` are the call by which x86-64 musl starts a thread. */
bool kymo_starts_thread(const uint8_t *end);
