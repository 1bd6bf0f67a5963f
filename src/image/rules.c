#include "image/rules.h"

#include "base/shortage.h"
#include "image/cfi.h"

/* What libdw keeps for a function it has looked up: its entry and a node of a search tree. */
#define LIBDW_BYTES_PER_FUNCTION 96
/* The least that an entry of .eh_frame takes. */
#define MIN_ENTRY_BYTES 24
/* How long the code at a program's entry point is taken to be, when nothing says. */
#define ENTRY_CODE_BYTES 96
#define TRAMPOLINE_BYTES 9 /* on x86-64, and one more than on arm64 */
#define MAX_PLT_SECTIONS 4

struct range {
    uint64_t start, size;
};

struct kymo_rule_table {
    struct kymo_table table;
    struct kymo_image *image; /* borrowed from whoever holds the lock */
    Elf *elf;
    Dwarf_CFI *cfi; /* of .eh_frame */
    Dwarf *dwarf;   /* for .debug_frame, which few files have */
    size_t cfi_bytes, plt_count;
    bool has_index, is_go;
    struct range plts[MAX_PLT_SECTIONS];
    struct kymo_map by_address, by_hash; /* to a rule's index, from 1 */
    KYMO_ARRAY(struct kymo_rule) rules;
};

static const struct kymo_rule no_rule = { .kind = KYMO_RULE_NONE };

/* Returns how much libdw will read, or 0 if there is no .eh_frame. */
static unsigned __int128 scan_sections(struct kymo_rule_table *rules)
{
    unsigned __int128 bytes = 0;
    bool found = false;
    GElf_Shdr header;
    const char *name;
    for (Elf_Scn *at = NULL; (at = kymo_elf_next_section(rules->elf, at, &header, &name));) {
        if (strncmp(name, ".eh_frame", strlen(".eh_frame")) == 0)
            bytes += header.sh_size;
        found |= strcmp(name, ".eh_frame") == 0;
        rules->has_index |= strcmp(name, ".eh_frame_hdr") == 0;
        rules->is_go |= strcmp(name, ".go.buildinfo") == 0;
        if (kymo_elf_is_plt(name) && rules->plt_count < MAX_PLT_SECTIONS)
            rules->plts[rules->plt_count++] = (struct range){ header.sh_addr, header.sh_size };
    }
    /* With no sections at all, it goes by the program headers, and reads the file up to twice. */
    if (!elf_nextscn(rules->elf, NULL))
        return (unsigned __int128)rules->image->info.st_size * 2;
    return found ? bytes : 0;
}

/* libdw would read and inflate every debug section, so the others are hidden from it. */
static void load_debug_frame(struct kymo_rule_table *rules)
{
    uint64_t bytes = 0;
    GElf_Shdr header;
    GElf_Chdr packed;
    const char *name;
    for (Elf_Scn *at = NULL; (at = kymo_elf_next_section(rules->elf, at, &header, &name));) {
        if (!bytes && strcmp(name, ".debug_frame") == 0 && header.sh_size <= KYMO_ELF_MAX_TABLE) {
            bytes = gelf_getchdr(at, &packed) ? packed.ch_size : header.sh_size;
        } else if (header.sh_type != SHT_STRTAB || strstr(name, "debug")) {
            header.sh_type = SHT_NOBITS;
            gelf_update_shdr(at, &header);
        }
    }
    if (bytes && bytes <= KYMO_ELF_MAX_TABLE &&
        (rules->dwarf = dwarf_begin_elf(rules->elf, DWARF_C_READ, NULL))) {
        rules->cfi_bytes += bytes;
        rules->has_index = false;
    }
}

static void forget_cfi(struct kymo_rule_table *rules)
{
    dwarf_cfi_end(KYMO_TAKE_PTR(rules->cfi));
    dwarf_end(KYMO_TAKE_PTR(rules->dwarf));
    kymo_elf_close(&rules->elf);
    rules->cfi_bytes = 0;
}

static void load_rules(struct kymo_table *table, struct kymo_image *image)
{
    struct kymo_rule_table *rules = (struct kymo_rule_table *)table;
    KYMO_AUTO_CLOSE int fd = kymo_binary_descriptor(&image->binary);
    rules->image = image;
    rules->elf = kymo_elf_open(fd);
    unsigned __int128 bytes = scan_sections(rules);
    if (bytes && bytes <= KYMO_ELF_MAX_TABLE)
        rules->cfi = dwarf_getcfi_elf(rules->elf);
    if (rules->elf && !rules->cfi)
        kymo_shortage_note(errno);
    rules->cfi_bytes = rules->cfi ? (size_t)bytes : 0;
    load_debug_frame(rules);
    elf_cntl(rules->elf, ELF_C_FDDONE);
    if (!kymo_image_is_intact(image, fd))
        forget_cfi(rules);
}

static size_t rules_bytes(const struct kymo_table *table)
{
    const struct kymo_rule_table *rules = (const struct kymo_rule_table *)table;
    /* With no index, libdw keeps every function that it passes on the way. */
    size_t functions = rules->cfi_bytes / MIN_ENTRY_BYTES;
    if (rules->has_index)
        functions = KYMO_MIN(functions, rules->by_address.count);
    return rules->cfi_bytes + functions * LIBDW_BYTES_PER_FUNCTION +
           (rules->by_address.capacity + rules->by_hash.capacity) * sizeof(struct kymo_map_entry) +
           rules->rules.capacity * sizeof(struct kymo_rule);
}

static void deinit_rules(struct kymo_table *table)
{
    struct kymo_rule_table *rules = (struct kymo_rule_table *)table;
    forget_cfi(rules);
    kymo_map_deinit(&rules->by_address);
    kymo_map_deinit(&rules->by_hash);
    free(rules->rules.items);
}

struct kymo_rule_table *kymo_rule_table_lock(struct kymo_image *image)
{
    static const struct kymo_table_type type = { KYMO_TABLE_RULES, sizeof(struct kymo_rule_table),
                                                 load_rules, rules_bytes, deinit_rules };
    return (struct kymo_rule_table *)kymo_table_lock(image, &type);
}

void kymo_rule_table_unlock(struct kymo_rule_table *rules)
{
    if (rules)
        kymo_table_unlock(rules->image, &rules->table);
}

struct kymo_rule kymo_rule_frameless(unsigned machine, int32_t pushed)
{
    struct kymo_rule rule = { .cfa = { pushed + 8, KYMO_BASE_SP, false },
                              .pc = { -8, KYMO_BASE_CFA, true },
                              .fp = { .base = KYMO_BASE_FP },
                              .bx = { .base = KYMO_BASE_BX },
                              .kind = KYMO_RULE_FRAMELESS };
    if (machine == EM_AARCH64) {
        rule.cfa.offset = 0;
        rule.pc = (struct kymo_term){ .base = KYMO_BASE_LR };
    }
    return rule;
}

/* Reads the registers that the kernel saved for a signal handler, in its struct rt_sigframe. */
static struct kymo_rule signal_frame(unsigned machine)
{
    enum {
        X86 = 40,
        ARM = 128 + 176 + 8
    }; /* from the stack pointer to the first register */
    if (machine == EM_AARCH64)
        return (struct kymo_rule){ .cfa = { ARM + 31 * 8, KYMO_BASE_SP, true },
                                   .pc = { ARM + 32 * 8, KYMO_BASE_SP, true },
                                   .fp = { ARM + 29 * 8, KYMO_BASE_SP, true },
                                   .bx = { ARM + 30 * 8, KYMO_BASE_SP, true },
                                   .kind = KYMO_RULE_SIGNAL };
    return (struct kymo_rule){ .cfa = { X86 + 15 * 8, KYMO_BASE_SP, true },
                               .pc = { X86 + 16 * 8, KYMO_BASE_SP, true },
                               .fp = { X86 + 10 * 8, KYMO_BASE_SP, true },
                               .bx = { X86 + 11 * 8, KYMO_BASE_SP, true },
                               .kind = KYMO_RULE_SIGNAL };
}

#define STARTS_WITH(code, bytes) (memcmp(code, bytes, sizeof(bytes) - 1) == 0)

/* A handler's caller, like any other, is looked up one byte before its return address. */
bool kymo_returns_from_signal(unsigned machine, const uint8_t *code)
{
    static const char x86[] = "\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05"; /* mov $15, %rax; syscall */
    static const char arm[] = "\x68\x11\x80\xd2\x01\x00\x00\xd4";     /* mov x8, 139; svc 0 */
    if (machine == EM_AARCH64)
        return STARTS_WITH(code, arm) || STARTS_WITH(code + 1, arm);
    return STARTS_WITH(code, x86) || STARTS_WITH(code + 1, x86);
}

bool kymo_starts_thread(const uint8_t *end)
{
    return STARTS_WITH(end - 6,
                       "\x31\xed\x5f\x41\xff\xd1"); /* xor %ebp, %ebp; pop %rdi; call *%r9 */
}

/* Spots the instructions before a frame pointer is set up and after it is taken down. */
static struct kymo_rule rule_from_code(unsigned machine, const uint8_t *code)
{
    if (machine == EM_AARCH64)
        return STARTS_WITH(code, "\xc0\x03\x5f\xd6") ? kymo_rule_frameless(machine, 0)
                                                     : no_rule; /* ret */
    /* push %rbp, ret, endbr64 */
    if (code[0] == 0x55 || code[0] == 0xc3 || STARTS_WITH(code, "\xf3\x0f\x1e\xfa"))
        return kymo_rule_frameless(machine, 0);
    return STARTS_WITH(code, "\x48\x89\xe5") ? kymo_rule_frameless(machine, 8)
                                             : no_rule; /* mov %rsp, %rbp */
}

/* A lazy x86-64 stub pushes and jumps to the first one, which pushes and jumps again. */
static int32_t pushed_in_plt(const uint8_t *code)
{
    if (STARTS_WITH(code, "\xff\x25") && STARTS_WITH(code + 6, "\x0f\x1f\x40"))
        return 16;
    return code[0] == 0xe9 || STARTS_WITH(code, "\xff\x35") ? 8 : 0;
}

/* After mcall, the frame pointer is that of a goroutine which may be running elsewhere. */
static bool is_go_root(struct kymo_image *image, uint64_t address)
{
    static const char *const roots[] = { "runtime.goexit.abi0", "runtime.mstart.abi0",
                                         "runtime.mcall" };
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    kymo_binary_symbol(&image->binary, address, &name, NULL);
    for (size_t i = 0; i < KYMO_COUNT(roots); i++)
        if (strcmp(kymo_buffer_text(&name), roots[i]) == 0)
            return true;
    return false;
}

/* Go's .debug_frame tells neither where rbp is saved nor where the runtime changes stacks. */
static struct kymo_rule compile_go(struct kymo_rule_table *rules, uint64_t address,
                                   const uint8_t *code)
{
    if (is_go_root(rules->image, address))
        return (struct kymo_rule){ .kind = KYMO_RULE_OUTERMOST };
    struct kymo_rule rule;
    if (!kymo_cfi_compile(dwarf_getcfi(rules->dwarf), EM_X86_64, address, &rule))
        rule = rule_from_code(EM_X86_64, code);
    rule.kind = KYMO_RULE_GO;
    return rule;
}

static struct kymo_rule compile(struct kymo_rule_table *rules, uint64_t address)
{
    struct kymo_image *image = rules->image;
    unsigned machine = image->layout.machine;
    struct kymo_rule rule;
    bool is_go = rules->is_go && machine == EM_X86_64;
    bool described =
        kymo_cfi_compile(rules->cfi, machine, address, &rule) ||
        (!is_go && kymo_cfi_compile(dwarf_getcfi(rules->dwarf), machine, address, &rule));
    /* What arm64's vDSO says of its signal frame, if anything, leaves out the interrupted pc. */
    if (described && (machine != EM_AARCH64 || rule.kind != KYMO_RULE_SIGNAL))
        return rule;

    /* A thread that is in rt_sigreturn has its pc just after the trampoline. */
    uint8_t code[KYMO_CODE_BYTES] = { 0 }, before[KYMO_CODE_BYTES] = { 0 };
    kymo_image_read(image, address, code, sizeof(code));
    kymo_image_read(image, address - TRAMPOLINE_BYTES, before, sizeof(before));
    if (kymo_returns_from_signal(machine, code) || kymo_returns_from_signal(machine, before))
        return signal_frame(machine);
    if ((image->layout.entry && address - image->layout.entry < ENTRY_CODE_BYTES) ||
        (machine == EM_X86_64 && kymo_starts_thread(before + TRAMPOLINE_BYTES + 1)))
        return (struct kymo_rule){ .kind = KYMO_RULE_OUTERMOST };
    for (size_t i = 0; i < rules->plt_count; i++)
        if (address - rules->plts[i].start < rules->plts[i].size)
            return kymo_rule_frameless(machine, pushed_in_plt(code));
    return is_go ? compile_go(rules, address, code) : rule_from_code(machine, code);
}

/* A program has few distinct rules, so they stay in the CPU's cache. 0 when out of memory. */
static uint64_t intern(struct kymo_rule_table *rules, const struct kymo_rule *rule)
{
    uint64_t hash = kymo_hash_bytes(rule, sizeof(*rule));
    uint64_t index = kymo_map_get_number(&rules->by_hash, hash);
    if (index && memcmp(&rules->rules.items[index - 1], rule, sizeof(*rule)) == 0)
        return index;
    if (!KYMO_ARRAY_PUSH(&rules->rules, *rule))
        return 0;
    kymo_map_put_number(&rules->by_hash, hash, rules->rules.count);
    return rules->rules.count;
}

const struct kymo_rule *kymo_rule_table_find(struct kymo_rule_table *rules, uint64_t address)
{
    uint64_t index = kymo_map_get_number(&rules->by_address, address);
    if (KYMO_UNLIKELY(!index)) {
        struct kymo_rule rule = compile(rules, address);
        if (!(index = intern(rules, &rule)))
            return &no_rule;
        kymo_map_put_number(&rules->by_address, address, index);
    }
    return &rules->rules.items[index - 1];
}
