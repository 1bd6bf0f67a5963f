/* The symbols of an ELF file: its own tables, its debug files and its PLT stubs. */
#include "base/cursor.h"
#include "image/debug_files.h"
#include "image/symbols.h"

#define MAX_NAMES (2 * KYMO_ELF_MAX_TABLE)
#define MAX_STUB_NAME 1024

static Elf_Scn *section_of_type(Elf *elf, unsigned type, GElf_Shdr *header)
{
    const char *name;
    Elf_Scn *section = NULL;
    while ((section = kymo_elf_next_section(elf, section, header, &name)) &&
           header->sh_type != type)
        ;
    return section;
}

/* Reads a string table straight into the names, which saves copying megabytes. */
static bool append_strings(struct kymo_buffer *names, Elf *elf, int fd, size_t index)
{
    GElf_Shdr header;
    if (!gelf_getshdr(elf_getscn(elf, index), &header) || header.sh_type != SHT_STRTAB ||
        header.sh_size > KYMO_ELF_MAX_TABLE)
        return false;
    uint8_t *at = kymo_buffer_reserve(names, header.sh_size + 1);
    if (!at || pread(fd, at, header.sh_size, (off_t)header.sh_offset) != (ssize_t)header.sh_size)
        return false;
    at[header.sh_size] = '\0';
    names->size += header.sh_size + 1;
    return true;
}

/* Assembly often gives no size. Such a symbol reaches at most to the end of its section. */
static uint64_t open_size(Elf *elf, const GElf_Sym *symbol, const char *name)
{
    GElf_Shdr header;
    if (name[0] == '$' || name[0] == '.' || /* Arm's mapping symbols, and local labels */
        !gelf_getshdr(elf_getscn(elf, symbol->st_shndx), &header) ||
        !(header.sh_flags & SHF_EXECINSTR) || symbol->st_value - header.sh_addr >= header.sh_size)
        return 0;
    return header.sh_addr + header.sh_size - symbol->st_value;
}

/* False if the file has no table of this type. */
static bool add_table(struct kymo_symbols *symbols, Elf *elf, int fd, unsigned table_type)
{
    GElf_Shdr header;
    Elf_Data *data = kymo_elf_data(section_of_type(elf, table_type, &header));
    size_t base = symbols->names.size;
    if (!data || !append_strings(&symbols->names, elf, fd, header.sh_link))
        return false;

    GElf_Sym found;
    for (int i = 0; gelf_getsym(data, i, &found); i++) {
        unsigned type = GELF_ST_TYPE(found.st_info);
        if ((type != STT_FUNC && type != STT_GNU_IFUNC && type != STT_NOTYPE) ||
            found.st_shndx == SHN_UNDEF || !found.st_name ||
            base + found.st_name >= symbols->names.size)
            continue;
        /* With exported symbols alone, the next one says nothing of where a function ends. */
        uint64_t size = found.st_size;
        if (!size && table_type == SHT_SYMTAB)
            size = open_size(elf, &found, (char *)symbols->names.data + base + found.st_name);
        struct kymo_symbol symbol = { found.st_value, KYMO_MIN(size, KYMO_SYMBOL_MAX_SIZE),
                                      !found.st_size, (uint32_t)(base + found.st_name) };
        if (size && !KYMO_ARRAY_PUSH(&symbols->entries, symbol))
            break;
    }
    return true;
}

/* Consumes `fd`. */
static bool add_other_file(struct kymo_symbols *symbols, int fd)
{
    KYMO_AUTO_CLOSE int owned = fd;
    KYMO_AUTO_ELF Elf *elf = kymo_elf_open(owned);
    return add_table(symbols, elf, owned, SHT_SYMTAB);
}

/* The GOT slot that the x86-64 stub at `address` jumps through, or 0. */
static uint64_t slot_of_x86_stub(struct kymo_cursor code, uint64_t address)
{
    static const uint8_t endbr64[] = { 0xf3, 0x0f, 0x1e, 0xfa }, bnd = 0xf2;
    const uint8_t *start = code.at;
    if (memcmp(code.at, endbr64, sizeof(endbr64)) == 0)
        code.at += sizeof(endbr64);
    code.at += *code.at == bnd;
    if (kymo_cursor_u16(&code) != 0x25ff) /* jmp *disp32(%rip) */
        return 0;
    int32_t displacement = (int32_t)kymo_cursor_u32(&code);
    return address + (uint64_t)(code.at - start) + (uint64_t)displacement;
}

/* The same for `adrp x16, page; ldr x17, [x16, offset]`. */
static uint64_t slot_of_arm_stub(struct kymo_cursor code, uint64_t address)
{
    uint32_t adrp = kymo_cursor_u32(&code), ldr = kymo_cursor_u32(&code);
    if ((adrp & 0x9f00001f) != 0x90000010 || (ldr & 0xffc003ff) != 0xf9400211)
        return 0;
    uint64_t pages = (adrp >> 5 & 0x7ffff) << 2 | (adrp >> 29 & 3);
    pages = (pages ^ 1U << 20) - (1U << 20); /* 21 bits, signed */
    return (address & ~UINT64_C(0xfff)) + (pages << 12) + (uint64_t)(ldr >> 10 & 0xfff) * 8;
}

/* Maps each GOT slot of a section of stubs to its stub, as the address and then the size. */
static void find_stubs(Elf_Scn *section, const GElf_Shdr *header, unsigned machine,
                       struct kymo_map *stubs)
{
    const Elf_Data *data = kymo_elf_data(section);
    size_t size = header->sh_entsize == 8 ? 8 : 16;
    size_t step = machine == EM_AARCH64 ? 4 : size;
    for (size_t at = 0; data && at + size <= data->d_size; at += step) {
        struct kymo_cursor code = kymo_cursor_over((uint8_t *)data->d_buf + at, size);
        uint64_t address = header->sh_addr + at;
        uint64_t slot = machine == EM_AARCH64 ? slot_of_arm_stub(code, address)
                                              : slot_of_x86_stub(code, address);
        if (slot)
            kymo_map_put_number(stubs, slot, address << 8 | size);
    }
}

/* The function whose address a relocation puts in its slot, or NULL. */
static const char *target_of(const struct kymo_symbols *symbols, Elf *elf, size_t table,
                             const GElf_Rela *relocation)
{
    int index = (int)GELF_R_SYM(relocation->r_info);
    if (!index) { /* an indirect function of this file, named by its resolver */
        const struct kymo_symbol *own = kymo_symbols_find(symbols, (uint64_t)relocation->r_addend);
        return own ? (const char *)symbols->names.data + own->name : NULL;
    }
    Elf_Scn *section = elf_getscn(elf, table);
    GElf_Shdr header, strings;
    GElf_Sym symbol;
    if (!gelf_getshdr(section, &header) || !gelf_getsym(kymo_elf_data(section), index, &symbol) ||
        !gelf_getshdr(elf_getscn(elf, header.sh_link), &strings) ||
        strings.sh_size > KYMO_ELF_MAX_TABLE || (strings.sh_flags & SHF_COMPRESSED))
        return NULL;
    return elf_strptr(elf, header.sh_link, symbol.st_name);
}

static void name_stubs(struct kymo_symbols *symbols, Elf *elf, Elf_Scn *relocations, size_t table,
                       struct kymo_map *stubs)
{
    Elf_Data *data = kymo_elf_data(relocations);
    GElf_Rela relocation;
    for (int i = 0; symbols->names.size < MAX_NAMES && gelf_getrela(data, i, &relocation); i++) {
        uint64_t stub = (uintptr_t)kymo_map_remove(stubs, relocation.r_offset);
        const char *target = stub ? target_of(symbols, elf, table, &relocation) : NULL;
        if (!target)
            continue;
        char name[MAX_STUB_NAME + sizeof("@plt")];
        size_t length = strnlen(target, MAX_STUB_NAME);
        memcpy(name, target, length);
        name[length] = '\0';
        length = (size_t)(stpcpy(strchrnul(name, '@'), "@plt") - name);
        kymo_symbols_add(symbols, (struct kymo_symbol){ .start = stub >> 8, .size = stub & 0xff },
                         name, length);
    }
}

static void add_stubs(struct kymo_symbols *symbols, Elf *elf, unsigned machine)
{
    if (machine != EM_X86_64 && machine != EM_AARCH64)
        return;
    KYMO_AUTO(kymo_map_deinit) struct kymo_map stubs = { 0 };
    GElf_Shdr header;
    const char *name;
    /* One budget for all, since any number of sections may have these names. */
    uint64_t budget = KYMO_ELF_MAX_TABLE;

    for (Elf_Scn *at = NULL; (at = kymo_elf_next_section(elf, at, &header, &name));) {
        if (kymo_elf_is_plt(name) && header.sh_size <= budget) {
            budget -= header.sh_size;
            find_stubs(at, &header, machine, &stubs);
        }
    }
    for (Elf_Scn *at = NULL; (at = kymo_elf_next_section(elf, at, &header, &name));) {
        if (header.sh_type == SHT_RELA && (header.sh_flags & SHF_ALLOC) && stubs.count &&
            header.sh_size <= budget) {
            budget -= header.sh_size;
            name_stubs(symbols, elf, at, header.sh_link, &stubs);
        }
    }
}

void kymo_symbols_load_elf(struct kymo_symbols *symbols, struct kymo_image *image)
{
    KYMO_AUTO_CLOSE int fd = kymo_binary_descriptor(&image->binary);
    KYMO_AUTO_ELF Elf *elf = kymo_elf_open(fd);

    if (!add_table(symbols, elf, fd, SHT_SYMTAB) &&
        !add_other_file(symbols, kymo_debug_file_open(image, elf))) {
        /* MiniDebugInfo leaves out what is exported. */
        add_table(symbols, elf, fd, SHT_DYNSYM);
        add_other_file(symbols, kymo_debug_data_open(elf));
    }
    kymo_symbols_sort(symbols);
    add_stubs(symbols, elf, image->layout.machine);
    kymo_symbols_sort(symbols);

    if (fd >= 0 && !kymo_image_is_intact(image, fd))
        kymo_symbols_reset(symbols);
}
