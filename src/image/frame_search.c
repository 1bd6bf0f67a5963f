#include "image/frame_search.h"

#define PROLOGUE_BYTES 64
#define MAX_CODE_READ 4096
#define MAX_BARE_FRAME (8 * KYMO_KIB)
/* Beyond this, a call to the function is no proof unless its prologue agrees. */
#define SMALL_FRAME 512
/* What a function may have pushed for a call, beyond its prologue. */
#define MAX_ARGUMENT_BYTES 32
#define LONGEST_CALL 7
/* How far a function with no symbol is taken to reach. */
#define NAMELESS_REACH (16 * KYMO_KIB)

enum call {
    NO_CALL,
    CALLS_ANY,  /* through a pointer, or another function, which may have jumped on to this one */
    CALLS_NEAR, /* just before this function, which has no symbol to say where it starts */
    CALLS_THIS,
    STARTS_THREAD, /* through a pointer, with nothing above it on the stack */
};

struct function {
    struct kymo_frame frame;
    struct kymo_buffer name; /* empty if it has no symbol */
    uint64_t start;          /* with no symbol: the target of the last CALLS_NEAR */
    uint64_t depth;          /* from the frame pointer to the stack pointer, at least */
    bool sets_fp, depth_is_fixed;
};

static int32_t read_int32(const uint8_t *bytes)
{
    int32_t value;
    memcpy(&value, bytes, sizeof(value));
    return value;
}

struct prologue {
    uint64_t depth;     /* how far it takes the stack pointer down */
    uint8_t pushed[16]; /* for each register: 1 if it was pushed first, 2 if second, ... */
};

/* The registers that callees preserve, by their number in an instruction. */
enum {
    RBX = 3,
    RBP = 5,
    R12 = 12,
};

/* Compilers put other instructions between the pushes, so this looks at every byte. */
static struct prologue read_prologue(const uint8_t *start, const uint8_t *end)
{
    struct prologue prologue = { 0 };
    uint8_t pushes = 0;
    uint64_t locals = 0;
    for (const uint8_t *at = start; at < end && !locals; at++) {
        unsigned number = (at[0] & 7U) + (at > start && at[-1] == 0x41 ? 8 : 0);
        bool is_push = (at[0] & 0xf8) == 0x50 && (number == RBX || number == RBP || number >= R12);
        if (is_push && !prologue.pushed[number])
            prologue.pushed[number] = ++pushes;
        else if (memcmp(at, "\x48\x83\xec", 3) == 0) /* sub $N, %rsp */
            locals = at[3];
        else if (memcmp(at, "\x48\x81\xec", 3) == 0)
            locals = (uint32_t)read_int32(at + 3);
    }
    prologue.depth = (locals & ~UINT64_C(7)) + 8 * (uint64_t)pushes;
    return prologue;
}

/* Reads how the function has moved the stack pointer on its way to this place. */
static void measure_frame(struct function *function)
{
    uint8_t code[MAX_CODE_READ + LONGEST_CALL] = { 0 };
    size_t size = KYMO_MIN(function->frame.address - function->start + 1, MAX_CODE_READ);
    kymo_image_read(kymo_image_of(function->frame.binary), function->start, code, size);
    const uint8_t *at = memmem(code, size, "\x48\x89\xe5", 3), *end = code + size - 1;
    if (!at)
        return;

    /* rbp was saved before, so that byte is now part of some other instruction. */
    struct prologue rest = read_prologue(at + 3, KYMO_MIN(end, at + PROLOGUE_BYTES));
    function->depth = rest.depth - (rest.pushed[RBP] ? 8 : 0);
    function->sets_fp = at > code && at[-1] == 0x55; /* push %rbp: else it may be any pointer */
    function->depth_is_fixed = true;
    for (; at < end; at++) /* sub %reg, %rsp; and $N, %rsp */
        if (((at[0] & 0xfb) == 0x48 && at[1] == 0x29 && (at[2] & 0xc7) == 0xc4) ||
            memcmp(at, "\x48\x83\xe4", 3) == 0)
            function->depth_is_fixed = false;
}

/* Whether a `call *operand` ends at `end`. */
static bool follows_indirect_call(const uint8_t *end)
{
    for (int length = 2; length <= LONGEST_CALL; length++) {
        const uint8_t *code = end - length;
        int mode = code[1] >> 6, memory = code[1] & 7;
        bool has_index = mode != 3 && memory == 4;
        bool is_wide = mode == 2 || (mode == 0 && (has_index ? code[2] & 7 : memory) == 5);
        if (code[0] == 0xff && (code[1] & 0x38) == 0x10 &&
            length == 2 + has_index + (is_wide ? 4 : mode == 1))
            return true;
    }
    return false;
}

static enum call direct_call(struct function *function, struct kymo_binary *binary, uint64_t target)
{
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    bool named = kymo_binary_symbol(binary, target, &name, NULL);
    const char *stub = strstr(kymo_buffer_text(&name), "@plt");
    bool is_near = binary == function->frame.binary;

    if (stub && name.size == function->name.size + strlen(stub) && function->name.size &&
        memcmp(name.data, function->name.data, function->name.size) == 0)
        return CALLS_THIS;
    if (function->name.size)
        return is_near && target == function->start ? CALLS_THIS : CALLS_ANY;
    is_near &= !named && function->frame.address - target < NAMELESS_REACH;
    if (!is_near)
        return CALLS_ANY;
    function->start = target;
    return CALLS_NEAR;
}

static enum call call_before(struct kymo_space *space, struct function *function, uint64_t word)
{
    const struct kymo_mapping *mapping = kymo_space_find(space, word);
    if (!mapping || !mapping->binary)
        return mapping ? CALLS_ANY : NO_CALL;
    uint64_t address = word - mapping->bias;
    uint8_t code[LONGEST_CALL + KYMO_CODE_BYTES] = { 0 };
    const uint8_t *end = code + LONGEST_CALL;
    kymo_image_read(kymo_image_of(mapping->binary), address - LONGEST_CALL, code, sizeof(code));

    if (kymo_starts_thread(end))
        return STARTS_THREAD;
    if (end[-5] == 0xe8)
        return direct_call(function, mapping->binary, address + (uint64_t)read_int32(end - 4));
    return follows_indirect_call(end) || kymo_returns_from_signal(EM_X86_64, end) ? CALLS_ANY
                                                                                  : NO_CALL;
}

static bool search(struct kymo_space *space, struct function *function, struct kymo_cursor stack,
                   uint64_t *offset)
{
    bool is_first = true;
    kymo_cursor_bytes(&stack, function->depth + 8);

    for (*offset = function->depth; kymo_cursor_left(&stack) >= 8; *offset += 8) {
        enum call call = call_before(space, function, kymo_cursor_u64(&stack));
        bool expected_here = function->depth_is_fixed && *offset == function->depth;
        if (call == CALLS_THIS ||
            (is_first && (call == CALLS_NEAR || (call != NO_CALL && expected_here))))
            return true;
        /* Once the real one may have been passed over, only proof will do. */
        is_first &= call == NO_CALL;
    }
    return false;
}

bool kymo_frame_search(struct kymo_space *space, struct kymo_frame frame, struct kymo_cursor stack,
                       uint64_t *offset)
{
    struct function function = { .frame = frame };
    if (kymo_binary_symbol(frame.binary, frame.address, &function.name, &function.start))
        measure_frame(&function);
    bool found = search(space, &function, stack, offset);
    kymo_buffer_deinit(&function.name);
    return found;
}

/* The part of the prologue that has run. */
static struct prologue prologue_so_far(const struct function *function)
{
    uint8_t code[PROLOGUE_BYTES + LONGEST_CALL] = { 0 };
    kymo_image_read(kymo_image_of(function->frame.binary), function->start, code, sizeof(code));
    uint64_t size = KYMO_MIN(function->frame.address - function->start, PROLOGUE_BYTES);
    return read_prologue(code, code + size);
}

static struct kymo_rule rule_from_prologue(const struct prologue *prologue, uint64_t offset)
{
    struct kymo_rule rule = kymo_rule_frameless(EM_X86_64, (int32_t)offset);
    if (prologue->pushed[RBP])
        rule.fp = (struct kymo_term){ -8 - 8 * prologue->pushed[RBP], KYMO_BASE_CFA, true };
    if (prologue->pushed[RBX])
        rule.bx = (struct kymo_term){ -8 - 8 * prologue->pushed[RBX], KYMO_BASE_CFA, true };
    return rule;
}

static bool search_bare(struct kymo_space *space, struct function *function,
                        const struct kymo_bare_frame *bare, struct kymo_rule *rule)
{
    struct kymo_cursor stack = bare->stack;
    bool is_named = function->name.size, is_first = true;
    struct prologue prologue = is_named ? prologue_so_far(function) : (struct prologue){ 0 };
    uint64_t last = is_named ? prologue.depth + SMALL_FRAME : MAX_BARE_FRAME;
    if (!bare->fp_caller && prologue.depth > KYMO_MAX(kymo_cursor_left(&stack), SMALL_FRAME)) {
        *rule = rule_from_prologue(&prologue, prologue.depth); /* which cuts the stack here */
        return true;
    }

    for (uint64_t offset = 0; offset <= last && kymo_cursor_left(&stack) >= 8; offset += 8) {
        enum call call = call_before(space, function, kymo_cursor_u64(&stack));
        if (call == NO_CALL)
            continue;
        if (call == CALLS_NEAR)
            prologue = prologue_so_far(function);
        if ((is_named || call == CALLS_NEAR) && offset - prologue.depth <= MAX_ARGUMENT_BYTES) {
            *rule = rule_from_prologue(&prologue, offset);
            return true;
        }
        /* A stale address needs a slot that was never written, and a leaf's top two have none. */
        bool likely = (bare->is_leaf && offset <= 8) || (call == STARTS_THREAD && is_first) ||
                      (call == CALLS_THIS && offset < SMALL_FRAME);
        if (likely && !bare->fp_caller) {
            *rule = kymo_rule_frameless(EM_X86_64, (int32_t)offset);
            return true;
        }
        is_first = false;
    }
    return false;
}

bool kymo_frame_search_bare(struct kymo_space *space, const struct kymo_bare_frame *bare,
                            struct kymo_rule *rule)
{
    struct function function = { .frame = bare->frame };
    bool keeps_fp;
    if (kymo_binary_symbol(bare->frame.binary, bare->frame.address, &function.name,
                           &function.start)) {
        measure_frame(&function);
        keeps_fp = function.sets_fp;
    } else {
        /* A file is mostly built one way, and the function that owns the record keeps one. */
        keeps_fp = bare->fp_caller && bare->fp_caller->binary == bare->frame.binary;
    }
    bool found = !keeps_fp && search_bare(space, &function, bare, rule);
    kymo_buffer_deinit(&function.name);
    return found;
}
