/* The arm64 paths, on any machine: clang builds the programs, and QEMU runs them. */
#include "image/elf_file.h"
#include "tracee.h"

#define SOURCES KYMO_TESTS_DIR "/programs/image/"
#define CLANG "clang --target=aarch64-linux-gnu -O2 -nostdlib -fuse-ld=lld "

static void need_tools(void)
{
    skip_unless(shell("which clang ld.lld qemu-aarch64 > tools"), "clang, lld and qemu-user");
}

/* Maps the code of a file, as the kernel would. */
static void map_at(struct kymo_space *space, const char *path, uint64_t base)
{
    KYMO_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct kymo_layout layout;
    kymo_layout_read(fd, &layout);
    KYMO_ARRAY_FOREACH(segment, &layout.segments) {
        struct kymo_mapping_report report = report_of(path);
        report.start = base + (segment->address & -4096UL);
        report.offset = segment->offset & -4096UL;
        report.size = 8192;
        assert_true(!segment->executable || kymo_space_map(space, &report));
    }
    free(layout.segments.items);
}

static struct kymo_space *space_at(const char *path, uint64_t base)
{
    struct kymo_space *space = kymo_space_create(cache, DEAD_PID, getuid());
    map_at(space, path, base);
    return space;
}

TEST(a_stack_is_followed_through_a_signal_frame)
{
    static const char *const builds[] = {
        "-fasynchronous-unwind-tables -fomit-frame-pointer",
        "-fasynchronous-unwind-tables -fno-omit-frame-pointer",
        "-fasynchronous-unwind-tables -fomit-frame-pointer -mbranch-protection=standard",
        "-fno-asynchronous-unwind-tables -fno-unwind-tables -fno-omit-frame-pointer",
        "-fno-asynchronous-unwind-tables -fno-unwind-tables -fomit-frame-pointer -g",
    };
    need_tools();
    for (size_t i = 0; i < KYMO_COUNT(builds); i++) {
        assert_true(shell("rm -f p && " CLANG "-static %s -o p " SOURCES "arm64_calls.c " SOURCES
                          "arm64_start.S && qemu-aarch64 ./p > dump",
                          builds[i]));
        KYMO_AUTO_BUFFER struct kymo_buffer dump = { 0 };
        assert_ok(kymo_file_read(AT_FDCWD, "dump", KYMO_MIB, &dump));

        uint64_t values[4];
        memcpy(values, dump.data, sizeof(values));
        struct kymo_stack_sample sample = { .machine = KYMO_MACHINE_ARM64,
                                            .stack = dump.data + sizeof(values),
                                            .stack_size = dump.size - sizeof(values) };
        kymo_registers_from_perf(KYMO_MACHINE_ARM64, 0x1e0000000, values, &sample.registers);
        struct kymo_space *space = space_at("p", 0);
        assert_string_equal(stack_text(space, &sample),
                            " dump_stack with_alloca on_signal sigreturn"
                            " signal_self middle outer _start COMPLETE");
        kymo_space_destroy(space);
    }
}

TEST(a_plt_stub_is_named_and_returns_through_the_link_register)
{
    need_tools();
    assert_true(shell(CLANG "-shared -fPIC -o l " SOURCES "arm64_calls.c && llvm-objdump -d l | "
                            "grep '<dump_stack@plt>:' > stub"));
    assert_ok(kymo_file_read(AT_FDCWD, "stub", 100, &scratch));
    uint64_t stub = strtoull(kymo_buffer_text(&scratch), NULL, 16);

    struct kymo_space *space = space_at("l", 0);
    struct kymo_stack_sample sample = {
        .machine = KYMO_MACHINE_ARM64,
        .registers = { .pc = stub + 12,
                       .sp = 4096,
                       .fp = 4096,
                       .lr = address_of("l", "outer") + 16 },
    };
    assert_string_equal(stack_text(space, &sample), " dump_stack@plt outer CUT");
    kymo_space_destroy(space);
}

TEST(a_signature_is_stripped_whatever_the_width_of_addresses)
{
    static const unsigned widths[] = { 36, 39, 42, 47, 48, 52 };
    need_tools();
    assert_true(shell(CLANG "-shared -fPIC -o l " SOURCES "arm64_calls.c"));
    for (size_t i = 0; i < KYMO_COUNT(widths); i++) {
        uint64_t top = UINT64_C(1) << widths[i], base = top - KYMO_MIB;
        uint64_t signature = (UINT64_C(1) << 55) - top;
        struct kymo_space *space = space_at("l", base);
        struct kymo_stack_sample sample = {
            .machine = KYMO_MACHINE_ARM64,
            .registers = { .pc = base + address_of("l", "middle"),
                           .sp = 4096,
                           .fp = 4096,
                           .lr = (base + address_of("l", "outer") + 16) | signature },
        };
        assert_string_equal(stack_text(space, &sample), " middle outer CUT");
        kymo_space_destroy(space);
    }
}

TEST(a_leaf_with_no_frame_information_keeps_its_caller_in_another_file)
{
    need_tools();
    assert_true(shell(CLANG "-shared -fPIC -fno-asynchronous-unwind-tables -fno-unwind-tables "
                            "-o bare " SOURCES "arm64_calls.c && cp bare other"));
    struct kymo_space *space = space_at("bare", 0);
    map_at(space, "other", KYMO_MIB);
    uint64_t caller = KYMO_MIB + address_of("other", "outer") + 16;
    uint64_t record[2] = { 0, KYMO_MIB + address_of("other", "with_alloca") + 16 };
    struct kymo_stack_sample sample = {
        .machine = KYMO_MACHINE_ARM64,
        .registers = { .pc = address_of("bare", "middle") + 4,
                       .sp = 4096,
                       .fp = 4096,
                       .lr = caller },
        .stack = record,
        .stack_size = sizeof(record),
    };
    assert_string_equal(stack_text(space, &sample), " middle outer with_alloca COMPLETE");
    record[1] = caller; /* now the record is the function's own */
    assert_string_equal(stack_text(space, &sample), " middle outer COMPLETE");
    kymo_space_destroy(space);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CACHE_TEST(a_stack_is_followed_through_a_signal_frame),
        CACHE_TEST(a_plt_stub_is_named_and_returns_through_the_link_register),
        CACHE_TEST(a_signature_is_stripped_whatever_the_width_of_addresses),
        CACHE_TEST(a_leaf_with_no_frame_information_keeps_its_caller_in_another_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
