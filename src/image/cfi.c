#include "image/cfi.h"

#include <dwarf.h>

#include "base/shortage.h"

enum {
    X86_PC = 16,
    ARM_FP = 29,
    ARM_LR = 30,
    ARM_SP = 31,
    CONSTANT = KYMO_BASE_COUNT, /* a base that is always 0 */
    MAX_DEPTH = 8,
};

/* What an expression has computed so far: `base + offset`, or `*(base + offset) + addend`. */
struct value {
    unsigned base;
    bool load;
    uint64_t offset, addend;
};

struct evaluation {
    unsigned machine;
    uint64_t address;
    struct value stack[MAX_DEPTH];
    size_t depth;
};

static struct value constant(uint64_t number)
{
    return (struct value){ .base = CONSTANT, .offset = number };
}

static struct value register_value(const struct evaluation *evaluation, uint64_t number)
{
    unsigned base = KYMO_BASE_UNKNOWN;
    if (evaluation->machine == EM_AARCH64) {
        base = number == ARM_FP ? KYMO_BASE_FP : base;
        base = number == ARM_LR ? KYMO_BASE_LR : base;
        base = number == ARM_SP ? KYMO_BASE_SP : base;
    } else if (number == X86_PC) {
        /* The PLT's rule tests the low bits of the pc, which loading does not change. */
        return constant(evaluation->address);
    } else if (number < X86_PC) {
        base = (unsigned)number;
    }
    return (struct value){ .base = base };
}

static struct value plus(struct value value, uint64_t number)
{
    *(value.load ? &value.addend : &value.offset) += number;
    return value;
}

static bool push(struct evaluation *evaluation, struct value value)
{
    if (evaluation->depth == MAX_DEPTH)
        return false;
    evaluation->stack[evaluation->depth++] = value;
    return true;
}

static bool load(struct value *value)
{
    if (value->load)
        return false;
    value->load = true;
    return true;
}

static bool combine(uint8_t operation, struct value *left, struct value right)
{
    if (right.base != CONSTANT || right.load)
        return false;
    if (operation == DW_OP_plus || operation == DW_OP_minus) {
        *left = plus(*left, operation == DW_OP_plus ? right.offset : -right.offset);
        return true;
    }
    if (operation == DW_OP_and)
        left->offset &= right.offset;
    else if (operation == DW_OP_ge)
        left->offset = (int64_t)left->offset >= (int64_t)right.offset;
    else if (operation == DW_OP_shl && right.offset < 64)
        left->offset <<= right.offset;
    else
        return false;
    return left->base == CONSTANT && !left->load;
}

static bool execute(struct evaluation *evaluation, const Dwarf_Op *op)
{
    uint8_t atom = op->atom;
    if (atom >= DW_OP_lit0 && atom <= DW_OP_lit31)
        return push(evaluation, constant((uint64_t)atom - DW_OP_lit0));
    if (atom >= DW_OP_const1u && atom <= DW_OP_consts)
        return push(evaluation, constant(op->number));
    if (atom >= DW_OP_breg0 && atom <= DW_OP_breg31)
        return push(evaluation,
                    plus(register_value(evaluation, (uint64_t)atom - DW_OP_breg0), op->number));
    if (atom == DW_OP_bregx)
        return push(evaluation, plus(register_value(evaluation, op->number), op->number2));
    if (atom == DW_OP_regx)
        return push(evaluation, register_value(evaluation, op->number));
    if (atom == DW_OP_call_frame_cfa)
        return push(evaluation, (struct value){ .base = KYMO_BASE_CFA });
    if (!evaluation->depth)
        return false;

    struct value *top = &evaluation->stack[evaluation->depth - 1];
    if (atom == DW_OP_plus_uconst)
        return combine(DW_OP_plus, top, constant(op->number));
    if (atom == DW_OP_deref)
        return load(top);
    if (atom == DW_OP_stack_value)
        return true;
    return --evaluation->depth && combine(atom, top - 1, *top);
}

/* A location names where a value is kept, unless its last operation makes it the value itself. */
static bool evaluate(struct evaluation *evaluation, const Dwarf_Op *ops, size_t count,
                     bool is_location, struct kymo_term *term, int32_t *addend)
{
    evaluation->depth = 0;
    for (size_t i = 0; i < count; i++)
        if (!execute(evaluation, &ops[i]))
            return false;
    if (!evaluation->depth)
        return false;

    struct value value = evaluation->stack[evaluation->depth - 1];
    uint8_t last = ops[count - 1].atom;
    if (is_location && last != DW_OP_stack_value && last != DW_OP_regx && !load(&value))
        return false;
    if (value.base == CONSTANT || (int64_t)value.offset != (int32_t)value.offset ||
        (int64_t)value.addend != (addend ? (int32_t)value.addend : 0))
        return false;
    *term = (struct kymo_term){ (int32_t)value.offset, (uint16_t)value.base, value.load };
    if (addend)
        *addend = (int32_t)value.addend;
    return true;
}

/*
 * The rule for a register that callees preserve. No rule means that it is unchanged, though libdw
 * calls that undefined for rbx.
 */
static struct kymo_term compile_register(struct evaluation *evaluation, Dwarf_Frame *frame,
                                         int number, bool *undefined)
{
    struct kymo_term term = { .base = KYMO_BASE_UNKNOWN };
    Dwarf_Op room[3], *ops;
    size_t count;
    if (dwarf_frame_register(frame, number, room, &ops, &count) < 0)
        return term;
    if (undefined)
        *undefined = !count && ops;

    unsigned same = register_value(evaluation, (uint64_t)number).base;
    if (count)
        evaluate(evaluation, ops, count, true, &term, NULL);
    else if (same != CONSTANT)
        term.base = (uint16_t)same;
    return term;
}

bool kymo_cfi_compile(Dwarf_CFI *cfi, unsigned machine, uint64_t address, struct kymo_rule *out)
{
    KYMO_AUTO_FREE Dwarf_Frame *frame = NULL;
    errno = 0;
    if (!cfi || dwarf_cfi_addrframe(cfi, address, &frame) < 0) {
        kymo_shortage_note(errno);
        return false;
    }

    struct evaluation evaluation = { .machine = machine, .address = address };
    bool is_signal = false, outermost = false, is_arm = machine == EM_AARCH64;
    int return_register = dwarf_frame_info(frame, NULL, NULL, &is_signal);
    if (return_register < 0)
        return false;
    *out = (struct kymo_rule){
        .pc = compile_register(&evaluation, frame, return_register, &outermost),
        .fp = compile_register(&evaluation, frame, is_arm ? ARM_FP : KYMO_BASE_FP, NULL),
        .bx = compile_register(&evaluation, frame, KYMO_BASE_BX, NULL),
        .kind = is_signal ? KYMO_RULE_SIGNAL : KYMO_RULE_CALL,
    };
    if (outermost) {
        out->kind = KYMO_RULE_OUTERMOST;
        return true;
    }

    Dwarf_Op *ops;
    size_t count;
    return dwarf_frame_cfa(frame, &ops, &count) == 0 &&
           evaluate(&evaluation, ops, count, false, &out->cfa, &out->cfa_addend) &&
           out->cfa.base < KYMO_BASE_CFA && out->pc.base != KYMO_BASE_UNKNOWN;
}
