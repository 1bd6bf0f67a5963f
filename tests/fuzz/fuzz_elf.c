/*
 * A traced program's files, and a sample of its stack: the ELF layout, unwind rules, symbols, debug
 * files and a JIT's perf map. The input's fields describe them.
 */
#include <elf.h>
#include <sys/stat.h>

#include "fuzz/support/fuzz.h"
#include "image/origin.h"
#include "image/unwind.h"

enum field {
    SECTION = 1, /* 1: name, 2: type, 3: flags, 4: address, 5: link, 6: entry size, 7: bytes */
    POKE,        /* 1: offset, 2: bytes; in the finished file */
    SAMPLE,      /* 1: pc, 2: fp, 3: lr, 4: a word of stack, 5: one of the chain (both repeated) */
    IS_ARM,
    PERF_MAP,
};

#define SECTIONS_MAX 32
#define HEADERS_SIZE 0x100
/* Sections with an address below this lie at that offset. The others follow. */
#define LOADED_SIZE 0x1000
#define LOAD_ADDRESS 0x10000
#define JIT_ADDRESS 0x20000
#define STACK_ADDRESS 0x7000
#define DEPTH_MAX 64

static struct fuzz_file program, perf_map;

FUZZ_REPLACE(kymo_origin_open);

/* The program is also its own debug file. */
int fake_kymo_origin_open(KYMO_UNUSED const struct kymo_origin *origin, const char *path)
{
    return strstr(path, ".build-id") ? -1 : dup(strstr(path, "perf-") ? perf_map.fd : program.fd);
}

static Elf64_Shdr add_section(struct kymo_buffer *file, struct kymo_buffer *names,
                              const struct kymo_wire_field *at)
{
    Elf64_Shdr header = { .sh_name = (uint32_t)names->size,
                          .sh_type = (uint32_t)at[2].value,
                          .sh_flags = at[3].value,
                          .sh_addr = at[4].value,
                          .sh_offset = at[4].value,
                          .sh_size = kymo_cursor_left(&at[7].bytes),
                          .sh_link = (uint32_t)at[5].value,
                          .sh_addralign = 4,
                          .sh_entsize = at[6].value };
    kymo_buffer_append(names, at[1].bytes.at, kymo_cursor_left(&at[1].bytes));
    kymo_buffer_append(names, "", 1);
    if (header.sh_addr >= HEADERS_SIZE && header.sh_addr < LOADED_SIZE) {
        fuzz_poke(file->data, LOADED_SIZE, header.sh_addr, at[7].bytes);
    } else {
        header.sh_offset = file->size;
        kymo_buffer_append(file, at[7].bytes.at, header.sh_size);
        kymo_buffer_append(file, &(uint64_t){ 0 }, -file->size % 8);
    }
    return header;
}

static struct fuzz_file make_program(struct kymo_cursor input, bool is_arm)
{
    static const uint8_t zeros[LOADED_SIZE];
    KYMO_AUTO_BUFFER struct kymo_buffer file = { 0 };
    KYMO_AUTO_BUFFER struct kymo_buffer names = { 0 };
    Elf64_Shdr sections[SECTIONS_MAX + 1] = { 0 };
    uint16_t count = 1;
    kymo_buffer_append(&file, zeros, sizeof(zeros));
    kymo_buffer_append(&names, "", 1);
    struct kymo_cursor pokes = input;
    KYMO_WIRE_FOREACH(field, &input)
        if (field.number == SECTION && count < SECTIONS_MAX)
            sections[count++] = add_section(&file, &names, kymo_wire_parse(field.bytes).at);
    sections[count++] =
        (Elf64_Shdr){ .sh_type = SHT_STRTAB, .sh_offset = file.size, .sh_size = names.size };
    kymo_buffer_append(&file, names.data, names.size);
    kymo_buffer_append(&file, zeros, -file.size % 8);

    const struct {
        Elf64_Ehdr file;
        Elf64_Phdr segment;
    } headers = {
        { "\177ELF\2\1\1", ET_DYN, is_arm ? EM_AARCH64 : EM_X86_64, EV_CURRENT, LOADED_SIZE - 8,
          sizeof(Elf64_Ehdr), file.size, 0, sizeof(Elf64_Ehdr), sizeof(Elf64_Phdr), 1,
          sizeof(Elf64_Shdr), count, count - 1 },
        { PT_LOAD, PF_R | PF_X, 0, 0, 0, LOADED_SIZE, LOADED_SIZE, 0x1000 },
    };
    memcpy(file.data, &headers, sizeof(headers));
    kymo_buffer_append(&file, sections, count * sizeof(*sections));
    KYMO_WIRE_FOREACH(field, &pokes) {
        struct kymo_wire_message poke = kymo_wire_parse(field.bytes);
        /* Offsets from the end reach the section headers, wherever those are. */
        uint64_t offset = poke.at[1].value;
        if (field.number == POKE)
            fuzz_poke(file.data, file.size, offset & 1 ? file.size - offset / 2 : offset / 2,
                      poke.at[2].bytes);
    }
    return fuzz_file_create(kymo_cursor_over(file.data, file.size));
}

static void unwind(struct kymo_space *space, struct kymo_cursor fields, bool is_arm)
{
    struct kymo_wire_message registers = kymo_wire_parse(fields);
    KYMO_AUTO_BUFFER struct kymo_buffer stack = { 0 };
    uint64_t chain[DEPTH_MAX];
    struct kymo_stack_sample sample = {
        .machine = is_arm ? KYMO_MACHINE_ARM64 : KYMO_MACHINE_X86_64,
        .registers = { registers.at[1].value, STACK_ADDRESS, registers.at[2].value,
                       registers.at[3].value },
        .chain = chain,
    };
    KYMO_WIRE_FOREACH(field, &fields) {
        if (field.number == 4)
            kymo_buffer_append(&stack, &field.value, sizeof(field.value));
        if (field.number == 5 && sample.chain_count < DEPTH_MAX)
            chain[sample.chain_count++] = field.value;
    }
    KYMO_AUTO_FREE char *exact = fuzz_text(kymo_cursor_over(stack.data, stack.size));
    sample.stack = exact;
    sample.stack_size = stack.size;

    struct kymo_frame frames[DEPTH_MAX], again[DEPTH_MAX];
    enum kymo_stack_end end;
    size_t depth = kymo_unwind(space, &sample, frames, DEPTH_MAX, &end);
    CHECK(depth >= 1 && depth <= DEPTH_MAX);
    /* Rules that were kept must say what they said when they were compiled. */
    CHECK(kymo_unwind(space, &sample, again, DEPTH_MAX, &end) == depth);
    CHECK(memcmp(frames, again, depth * sizeof(*frames)) == 0);

    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    for (size_t i = 0; i < depth; i++) {
        uint64_t start;
        if (kymo_binary_symbol(frames[i].binary, frames[i].address, &name, &start))
            CHECK(frames[i].address - start <= INT32_MAX && name.size <= 64 * KYMO_KIB);
    }
}

void fuzz_one(struct kymo_cursor input)
{
    struct kymo_wire_message settings = kymo_wire_parse(input);
    bool is_arm = settings.at[IS_ARM].value;
    program = make_program(input, is_arm);
    perf_map = fuzz_file_create(settings.at[PERF_MAP].bytes);

    struct kymo_image_cache *cache;
    struct stat status;
    CHECK_OK(kymo_image_cache_create(NULL, &cache));
    struct kymo_space *space = kymo_space_create(cache, 100, geteuid());
    CHECK(space && fstat(program.fd, &status) == 0);
    CHECK(kymo_space_map(space, &(struct kymo_mapping_report){ LOAD_ADDRESS, LOADED_SIZE, 0, "/a",
                                                               .device = status.st_dev,
                                                               .inode = status.st_ino }));
    CHECK(kymo_space_map(space, &(struct kymo_mapping_report){ JIT_ADDRESS, 0x1000, .path = "" }));
    KYMO_WIRE_FOREACH(field, &input)
        if (field.number == SAMPLE)
            unwind(space, field.bytes, is_arm);
    kymo_space_destroy(space);
    kymo_image_cache_destroy(cache);
    fuzz_file_close(&program);
    fuzz_file_close(&perf_map);
}

/* A compressed section may say that it is as large as the limit on a table. */
size_t fuzz_heap_limit(size_t input_size)
{
    return 272 * KYMO_MIB + 256 * input_size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return fuzz_mutate_proto(data, size, max_size, seed);
}
