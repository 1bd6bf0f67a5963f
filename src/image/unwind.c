#include "image/unwind.h"

#include "image/frame_search.h"
#include "image/rules.h"

/* A frame pointer further than this above the stack pointer is some other value. */
#define MAX_FRAME_BYTES (64 * KYMO_MIB)
/* The kernel's default limit on a call chain, less room for its own frames. */
#define LONG_CHAIN 100

enum outcome {
    STEPPED,
    AT_START,
    PAST_COPY,
    NEEDS_FP, /* the rule is based on a frame pointer that was not given */
    LOST,
};

struct walk {
    struct kymo_space *space;
    const struct kymo_stack_sample *sample;
    bool is_arm;
    uint64_t address_mask;

    /* The frame being looked at: */
    uint64_t pc;
    uint64_t bases[KYMO_BASE_COUNT];
    uint32_t known;   /* a bit for each base */
    bool interrupted; /* `pc` is the next instruction to run, not a return address */
    bool followed_fp; /* it was reached through a frame pointer */
    bool in_go;
    bool keeps_fp; /* its function is known to, so there is nothing to guess */
    struct kymo_frame frame;
    const struct kymo_rule *rule;
    struct kymo_rule guessed_rule;

    /* Neighbouring frames are mostly in one mapping. */
    struct kymo_mapping mapping;
    struct kymo_rule_table *rules; /* locked, or NULL */
};

static const struct kymo_rule frame_pointer_rule = {
    .cfa = { 16, KYMO_BASE_FP, false },
    .pc = { -8, KYMO_BASE_CFA, true },
    .fp = { -16, KYMO_BASE_CFA, true },
    .bx = { .base = KYMO_BASE_UNKNOWN },
};

void kymo_registers_from_perf(enum kymo_machine machine, uint64_t mask, const uint64_t *values,
                              struct kymo_registers *out)
{
    uint64_t by_bit[64] = { 0 };
    for (; mask; mask &= mask - 1)
        by_bit[__builtin_ctzll(mask)] = *values++;

    if (machine == KYMO_MACHINE_ARM64) {
        *out = (struct kymo_registers){
            .fp = by_bit[29], .lr = by_bit[30], .sp = by_bit[31], .pc = by_bit[32]
        };
        return;
    }
    /* perf's order is ax, bx, cx, dx, si, di, bp, sp, ip, then r8 to r15 from bit 16. */
    *out = (struct kymo_registers){
        .fp = by_bit[6],
        .sp = by_bit[7],
        .pc = by_bit[8],
        .general = { by_bit[0], by_bit[3], by_bit[2], by_bit[1], by_bit[4], by_bit[5] },
    };
    memcpy(out->general + 8, by_bit + 16, 8 * sizeof(*by_bit));
}

static inline bool read_word(const struct kymo_stack_sample *sample, uint64_t address,
                             uint64_t *word)
{
    uint64_t offset = address - sample->registers.sp;
    if (offset >= sample->stack_size || sample->stack_size - offset < sizeof(*word))
        return false;
    memcpy(word, (const uint8_t *)sample->stack + offset, sizeof(*word));
    return true;
}

static inline bool knows(const struct walk *walk, unsigned base)
{
    return walk->known >> base & 1;
}

static inline void set_base(struct walk *walk, unsigned base, uint64_t value)
{
    walk->bases[base] = value;
    walk->known |= 1U << base;
}

static bool enter_mapping(struct walk *walk, uint64_t address)
{
    const struct kymo_mapping *mapping = kymo_space_find(walk->space, address);
    if (!mapping)
        return false;
    walk->mapping = *mapping;
    kymo_rule_table_unlock(KYMO_TAKE_PTR(walk->rules));
    struct kymo_image *image = kymo_image_of(mapping->binary);
    if (image && image->layout.machine == (walk->is_arm ? EM_AARCH64 : EM_X86_64))
        walk->rules = kymo_rule_table_lock(image);
    return true;
}

/* Whether the terms hold, of a rule that is not call frame information throughout. */
static inline bool lacks_frame_record(const struct walk *walk, const struct kymo_rule *rule)
{
    uint64_t record = walk->bases[KYMO_BASE_SP] + (uint64_t)rule->cfa.offset - 16;
    if (rule->kind == KYMO_RULE_GO)
        return rule->cfa.base == KYMO_BASE_SP && walk->bases[KYMO_BASE_FP] != record;
    return rule->kind == KYMO_RULE_FRAMELESS;
}

/* Finds the frame and the rule for `pc`. False if no code is mapped there. */
static inline bool locate(struct walk *walk)
{
    uint64_t address = walk->pc - !walk->interrupted;
    const struct kymo_mapping *mapping = &walk->mapping;
    walk->rule = &frame_pointer_rule;
    walk->in_go = walk->keeps_fp = false;
    if (address - mapping->start >= mapping->end - mapping->start &&
        !enter_mapping(walk, address)) {
        walk->frame = (struct kymo_frame){ NULL, address };
        return false;
    }
    if (!walk->rules) {
        walk->frame = kymo_space_resolve(walk->space, address);
        return true;
    }

    walk->frame = (struct kymo_frame){ mapping->binary, address - mapping->bias };
    const struct kymo_rule *rule = kymo_rule_table_find(walk->rules, walk->frame.address);
    if (rule->kind < KYMO_RULE_NONE || (walk->interrupted && lacks_frame_record(walk, rule)))
        walk->rule = rule;
    walk->in_go = rule->kind == KYMO_RULE_GO;
    walk->keeps_fp = walk->in_go && (!walk->interrupted || rule->cfa.base == KYMO_BASE_SP);
    /* No call comes before a handler's return address. */
    if (rule->kind == KYMO_RULE_SIGNAL)
        walk->frame.address = walk->pc - mapping->bias;
    return true;
}

static inline enum outcome evaluate(const struct walk *walk, struct kymo_term term, uint64_t *value)
{
    if (!knows(walk, term.base))
        return term.base == KYMO_BASE_FP ? NEEDS_FP : LOST;
    *value = walk->bases[term.base] + (uint64_t)term.offset;
    if (!term.load || read_word(walk->sample, *value, value))
        return STEPPED;
    return *value - walk->bases[KYMO_BASE_SP] < MAX_FRAME_BYTES ? PAST_COPY : LOST;
}

/* The caller's value of a register that callees preserve. */
static inline bool restore(const struct walk *walk, struct kymo_term term, uint16_t base,
                           uint64_t *value)
{
    /* gcc does not note a pop, so in an epilogue the rule names a slot that is not in the frame. */
    uint64_t slot = walk->bases[term.base] + (uint64_t)term.offset;
    bool popped = term.load && knows(walk, term.base) && walk->interrupted &&
                  walk->rule->kind == KYMO_RULE_CALL &&
                  (slot < walk->sample->registers.sp || slot >= walk->bases[KYMO_BASE_CFA]);
    return evaluate(walk, popped ? (struct kymo_term){ .base = base } : term, value) == STEPPED;
}

/* An arm64 frame record may be anywhere in its frame, so following one leaves the sp too low. */
static void correct_arm_sp(struct walk *walk)
{
    const struct kymo_rule *rule = walk->rule;
    uint64_t *sp = &walk->bases[KYMO_BASE_SP], record = walk->bases[KYMO_BASE_FP];
    if (rule->kind == KYMO_RULE_CALL && rule->cfa.base == KYMO_BASE_SP &&
        rule->fp.base == KYMO_BASE_CFA)
        *sp = KYMO_MAX(*sp, record - (uint64_t)rule->fp.offset - (uint64_t)rule->cfa.offset);

    /* Above a signal frame, the kernel puts a record with the same x29 and x30. */
    uint64_t fp, lr, saved_fp, saved_lr;
    if (rule->kind != KYMO_RULE_SIGNAL || !read_word(walk->sample, record, &fp) ||
        !read_word(walk->sample, record + 8, &lr))
        return;
    while (evaluate(walk, rule->fp, &saved_fp) == STEPPED &&
           evaluate(walk, rule->bx, &saved_lr) == STEPPED && (saved_fp != fp || saved_lr != lr))
        *sp += 16;
}

/* Moves to the caller, or leaves the frame as it is. */
static inline enum outcome step(struct walk *walk)
{
    const struct kymo_rule *rule = walk->rule;
    bool by_fp = rule == &frame_pointer_rule, is_signal = rule->kind == KYMO_RULE_SIGNAL;
    if (rule->kind == KYMO_RULE_OUTERMOST ||
        (by_fp && walk->followed_fp && !walk->bases[KYMO_BASE_FP]))
        return AT_START;

    uint64_t cfa = 0, pc = 0, fp = 0, bx = 0;
    if (walk->is_arm && walk->followed_fp)
        correct_arm_sp(walk);
    enum outcome outcome = evaluate(walk, rule->cfa, &cfa);
    if (outcome != STEPPED)
        return outcome;
    cfa += (uint64_t)rule->cfa_addend;
    /* Only an interrupted function can have no frame, and only a signal can change stacks. */
    if (cfa < walk->bases[KYMO_BASE_SP] + !walk->interrupted && !is_signal)
        return LOST;
    set_base(walk, KYMO_BASE_CFA, cfa);
    if ((outcome = evaluate(walk, rule->pc, &pc)) != STEPPED)
        return outcome;
    if (!pc)
        return by_fp && !walk->followed_fp ? LOST : AT_START;

    bool has_fp = restore(walk, rule->fp, KYMO_BASE_FP, &fp);
    bool has_bx = restore(walk, rule->bx, KYMO_BASE_BX, &bx);
    walk->known = 0;
    set_base(walk, KYMO_BASE_SP, cfa);
    if (has_fp)
        set_base(walk, KYMO_BASE_FP, fp);
    if (has_bx)
        set_base(walk, walk->is_arm && is_signal ? KYMO_BASE_LR : KYMO_BASE_BX, bx);
    walk->pc = pc & walk->address_mask;
    walk->interrupted = is_signal;
    /* A guessed arm64 leaf may have moved its sp all the same. */
    walk->followed_fp = by_fp || (walk->is_arm && rule == &walk->guessed_rule);
    return STEPPED;
}

static struct kymo_cursor rest_of_stack(const struct walk *walk)
{
    struct kymo_cursor stack = kymo_cursor_over(walk->sample->stack, walk->sample->stack_size);
    kymo_cursor_bytes(&stack, walk->bases[KYMO_BASE_SP] - walk->sample->registers.sp);
    return stack;
}

/*
 * Assembly, start files and musl often have no CFI, and no frame pointer either. A good frame
 * pointer may then be a caller's, and following it would leave out the frames in between.
 */
static void guess_rule(struct walk *walk)
{
    uint64_t caller, fp = walk->bases[KYMO_BASE_FP], sp = walk->bases[KYMO_BASE_SP];
    enum outcome outcome = evaluate(walk, (struct kymo_term){ 8, KYMO_BASE_FP, true }, &caller);
    const struct kymo_mapping *above =
        outcome == STEPPED && fp >= sp ? kymo_space_find(walk->space, caller) : NULL;
    if (walk->followed_fp && (above || outcome == PAST_COPY || !fp))
        return;

    struct kymo_bare_frame bare = { walk->frame, rest_of_stack(walk), walk->interrupted, above };
    if (above)
        bare.stack.end = bare.stack.at + (fp - sp);
    if (kymo_frame_search_bare(walk->space, &bare, &walk->guessed_rule))
        walk->rule = &walk->guessed_rule;
}

/*
 * An arm64 leaf makes no frame record, and newer vDSOs have no CFI to say so. A function that has
 * one has either the record's address in its link register, or one of its own.
 */
static void guess_arm_leaf(struct walk *walk)
{
    uint64_t lr = walk->bases[KYMO_BASE_LR] & walk->address_mask, saved;
    const struct kymo_mapping *caller = kymo_space_find(walk->space, lr);
    if (walk->interrupted && knows(walk, KYMO_BASE_LR) && caller &&
        caller->binary != walk->frame.binary &&
        evaluate(walk, (struct kymo_term){ 8, KYMO_BASE_FP, true }, &saved) == STEPPED &&
        (saved & walk->address_mask) != lr) {
        walk->guessed_rule = kymo_rule_frameless(EM_AARCH64, 0);
        walk->rule = &walk->guessed_rule;
    }
}

/* Whether a frame pointer leads up the copied stack from a frame that ends at `cfa`. */
static bool leads_up(const struct walk *walk, uint64_t fp, uint64_t cfa)
{
    uint64_t word;
    return fp >= cfa && read_word(walk->sample, fp, &word);
}

/* Go's assembly may put rbp to other use once it has saved it, which its DWARF does not tell. */
static void restore_go_fp(struct walk *walk)
{
    uint64_t cfa = walk->bases[KYMO_BASE_SP] + (uint64_t)walk->rule->cfa.offset, saved;
    if (!leads_up(walk, walk->bases[KYMO_BASE_FP], cfa) &&
        read_word(walk->sample, cfa - 16, &saved) && leads_up(walk, saved, cfa))
        set_base(walk, KYMO_BASE_FP, saved);
}

static bool recover_fp(struct walk *walk)
{
    uint64_t sp = walk->bases[KYMO_BASE_SP], offset;
    if (walk->is_arm || !walk->rules ||
        !kymo_frame_search(walk->space, walk->frame, rest_of_stack(walk), &offset))
        return false;
    set_base(walk, KYMO_BASE_FP, sp + offset);
    return true;
}

/* Whether the next entry of a frame-pointer chain is this frame's caller. */
static bool keeps_frame_record(const struct walk *walk)
{
    const struct kymo_rule *rule = walk->rule;
    if (!walk->is_arm)
        return rule->cfa.base == KYMO_BASE_FP;
    return rule->fp.load && rule->pc.load && rule->pc.offset == rule->fp.offset + 8;
}

/* Repeats the kernel's walk over the copy, to find this frame's caller in its chain; or 0. */
static size_t join_chain(const struct walk *walk)
{
    const struct kymo_stack_sample *sample = walk->sample;
    if (!knows(walk, KYMO_BASE_FP) || !keeps_frame_record(walk))
        return 0;
    uint64_t record = sample->registers.fp;
    for (size_t i = 1; i < sample->chain_count; i++) {
        if (record == walk->bases[KYMO_BASE_FP])
            return i;
        if (!read_word(sample, record, &record))
            break;
    }
    return 0;
}

static bool is_named(struct kymo_frame frame, const char *wanted)
{
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    return kymo_binary_symbol(frame.binary, frame.address, &name, NULL) &&
           strcmp(kymo_buffer_text(&name), wanted) == 0;
}

/* A C library that cannot be unwound ends a stack in its start routine. */
static bool ends_in_start_routine(const struct kymo_frame *frames, size_t count)
{
    return count > 1 &&
           (is_named(frames[count - 2], "main") || is_named(frames[count - 1], "start_thread"));
}

static enum kymo_stack_end finish_from_chain(struct walk *walk, struct kymo_frame *frames,
                                             size_t capacity, size_t *count)
{
    const struct kymo_stack_sample *sample = walk->sample;
    size_t next = join_chain(walk);
    if (!next)
        return KYMO_STACK_CUT;

    walk->interrupted = false;
    while (next < sample->chain_count && keeps_frame_record(walk)) {
        walk->pc = sample->chain[next++] & walk->address_mask;
        if (*count == capacity || !locate(walk))
            return KYMO_STACK_CUT;
        frames[(*count)++] = walk->frame;
    }
    /* With no information at all, the end of a short chain is the end of the stack. */
    if (walk->rule->kind == KYMO_RULE_OUTERMOST ||
        (walk->rule == &frame_pointer_rule && sample->chain_count < LONG_CHAIN))
        return KYMO_STACK_COMPLETE;
    return ends_in_start_routine(frames, *count) ? KYMO_STACK_COMPLETE : KYMO_STACK_CUT;
}

/*
 * An arm64 return address may carry a signature in the bits that addresses do not use. Kernels use
 * from 36 to 52 of them, and put the vDSO near the top.
 */
static uint64_t arm_address_mask(const struct kymo_space *space)
{
    size_t count;
    const struct kymo_mapping *mappings = kymo_space_mappings(space, &count);
    return count ? UINT64_MAX >> __builtin_clzll((mappings[count - 1].end - 1) | 1) : UINT64_MAX;
}

static void start(struct walk *walk)
{
    walk->address_mask = walk->is_arm ? arm_address_mask(walk->space) : UINT64_MAX;
    const struct kymo_registers *registers = &walk->sample->registers;
    memcpy(walk->bases, registers->general, sizeof(registers->general));
    walk->bases[KYMO_BASE_FP] = registers->fp;
    walk->bases[KYMO_BASE_SP] = registers->sp;
    walk->bases[KYMO_BASE_LR] = registers->lr;
    for (unsigned base = 0; base < KYMO_BASE_CFA; base++)
        walk->known |= (uint32_t)(walk->bases[base] != 0) << base;
    walk->pc = registers->pc;
    walk->interrupted = true;
}

size_t kymo_unwind(struct kymo_space *space, const struct kymo_stack_sample *sample,
                   struct kymo_frame *frames, size_t capacity, enum kymo_stack_end *end)
{
    struct walk walk = { .space = space,
                         .sample = sample,
                         .is_arm = sample->machine == KYMO_MACHINE_ARM64 };
    start(&walk);

    size_t count = 0;
    enum outcome outcome = STEPPED;
    while (outcome == STEPPED && count < capacity) {
        if (!locate(&walk) && count) {
            outcome = LOST;
            break;
        }
        frames[count++] = walk.frame;
        if (walk.rule == &frame_pointer_rule && walk.rules && !walk.keeps_fp)
            (walk.is_arm ? guess_arm_leaf : guess_rule)(&walk);
        else if (walk.rule->kind == KYMO_RULE_GO)
            restore_go_fp(&walk);
        do
            outcome = step(&walk);
        while (outcome == NEEDS_FP && recover_fp(&walk));
    }

    /* Go's runtime works on a stack of its own, from which frame pointers lead to the goroutine's.
     */
    if (outcome == PAST_COPY || (outcome == LOST && walk.in_go))
        *end = finish_from_chain(&walk, frames, capacity, &count);
    else if (outcome == STEPPED)
        *end = KYMO_STACK_CUT;
    else
        *end = outcome == AT_START || ends_in_start_routine(frames, count) ? KYMO_STACK_COMPLETE
                                                                           : KYMO_STACK_BROKEN;
    kymo_rule_table_unlock(walk.rules);
    return count;
}
