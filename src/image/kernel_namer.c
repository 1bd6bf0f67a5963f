#include "image/kernel_namer.h"

#include <linux/bpf.h>
#include <string.h>
#include <sys/syscall.h>

#include "base/macros.h"

/* Newer than the headers of Linux 5.10. */
enum {
    PROGRAM_TYPE_SYSCALL = 31,
    HELPER_SNPRINTF = 165
};

#define TEXT (-KYMO_KERNEL_NAME_SIZE) /* where these two are on the program's stack */
#define ADDRESS (TEXT - 8)

#define INSTRUCTION(...) ((struct bpf_insn){ __VA_ARGS__ })
#define SET(to, number) INSTRUCTION(BPF_ALU64 | BPF_MOV | BPF_K, to, 0, 0, number)
#define COPY(to, from) INSTRUCTION(BPF_ALU64 | BPF_MOV | BPF_X, to, from, 0, 0)
#define ON_STACK(to, offset) \
    COPY(to, BPF_REG_10), INSTRUCTION(BPF_ALU64 | BPF_ADD, to, 0, 0, offset)
#define LOAD(to, base, offset) INSTRUCTION(BPF_LDX | BPF_MEM | BPF_DW, to, base, offset, 0)
#define STORE(base, offset, from) INSTRUCTION(BPF_STX | BPF_MEM | BPF_DW, base, from, offset, 0)

static int bpf(enum bpf_cmd command, union bpf_attr *attributes)
{
    return (int)syscall(SYS_bpf, command, attributes, sizeof(*attributes));
}

/* The verifier takes a format only from a frozen map. */
static int create_format(void)
{
    static const char format[8] = "%pS";
    static const uint32_t key;
    union bpf_attr attributes;
    memset(&attributes, 0, sizeof(attributes));
    attributes.map_type = BPF_MAP_TYPE_ARRAY;
    attributes.key_size = sizeof(key);
    attributes.value_size = sizeof(format);
    attributes.max_entries = 1;
    attributes.map_flags = BPF_F_RDONLY_PROG;
    KYMO_AUTO_CLOSE int map = bpf(BPF_MAP_CREATE, &attributes);

    memset(&attributes, 0, sizeof(attributes));
    attributes.map_fd = (uint32_t)map;
    attributes.key = (uintptr_t)&key;
    attributes.value = (uintptr_t)format;
    if (map < 0 || bpf(BPF_MAP_UPDATE_ELEM, &attributes) < 0)
        return -1;
    attributes.key = attributes.value = 0;
    return bpf(BPF_MAP_FREEZE, &attributes) < 0 ? -1 : kymo_take_fd(&map);
}

int kymo_kernel_namer_open(void)
{
    KYMO_AUTO_CLOSE int format = create_format();
    if (format < 0)
        return -1;

    /* bpf_snprintf(text, sizeof(text), format, &address, 8), on the stack as it requires. */
    const struct bpf_insn call[] = {
        COPY(BPF_REG_6, BPF_REG_1),
        LOAD(BPF_REG_0, BPF_REG_6, offsetof(struct kymo_kernel_name, address)),
        STORE(BPF_REG_10, ADDRESS, BPF_REG_0),
        ON_STACK(BPF_REG_1, TEXT),
        SET(BPF_REG_2, KYMO_KERNEL_NAME_SIZE),
        INSTRUCTION(BPF_LD | BPF_DW, BPF_REG_3, BPF_PSEUDO_MAP_VALUE, 0, format),
        INSTRUCTION(0), /* the second half of that: offset 0 in the map's value */
        ON_STACK(BPF_REG_4, ADDRESS),
        SET(BPF_REG_5, 8),
        INSTRUCTION(BPF_JMP | BPF_CALL, 0, 0, 0, HELPER_SNPRINTF),
    };
    struct bpf_insn program[KYMO_COUNT(call) + KYMO_KERNEL_NAME_SIZE / 4 + 1];
    struct bpf_insn *end = mempcpy(program, call, sizeof(call));
    for (int at = 0; at < KYMO_KERNEL_NAME_SIZE; at += 8) {
        *end++ = LOAD(BPF_REG_1, BPF_REG_10, (int16_t)(TEXT + at));
        *end++ =
            STORE(BPF_REG_6, (int16_t)(offsetof(struct kymo_kernel_name, text) + at), BPF_REG_1);
    }
    *end++ = INSTRUCTION(BPF_JMP | BPF_EXIT, 0, 0, 0, 0);

    union bpf_attr attributes;
    memset(&attributes, 0, sizeof(attributes));
    attributes.prog_type = PROGRAM_TYPE_SYSCALL;
    attributes.prog_flags = BPF_F_SLEEPABLE;
    attributes.insns = (uintptr_t)program;
    attributes.insn_cnt = (uint32_t)(end - program);
    attributes.license = (uintptr_t) "GPL";
    memcpy(attributes.prog_name, "kymo_namer", sizeof("kymo_namer"));
    return bpf(BPF_PROG_LOAD, &attributes);
}

bool kymo_kernel_namer_run(int namer, struct kymo_kernel_name *name)
{
    union bpf_attr attributes;
    memset(&attributes, 0, sizeof(attributes));
    attributes.test.prog_fd = (uint32_t)namer;
    attributes.test.ctx_in = (uintptr_t)name;
    attributes.test.ctx_size_in = sizeof(*name);
    bool named = bpf(BPF_PROG_TEST_RUN, &attributes) == 0 && (int32_t)attributes.test.retval > 0;
    name->text[sizeof(name->text) - 1] = '\0';
    return named;
}
