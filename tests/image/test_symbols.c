#include <dlfcn.h>
#include <elf.h>

#include "image/elf_file.h"
#include "image/kernel_namer.h"
#include "image/symbols.h"
#include "tracee.h"

static void assert_names(const char *path, const char *original, const char *symbol,
                         const char *expected)
{
    struct kymo_binary *binary = open_binary(path);
    assert_string_equal(name_at(binary, address_of(original, symbol) + 1), expected);
    kymo_binary_unref(binary);
}

TEST(every_function_that_nm_lists_is_found)
{
    struct kymo_binary *binary = open_binary(PROGRAM("static"));
    assert_true(shell("nm -S %s | grep -E '^\\S+ \\S+ [tTWi] ' > list", PROGRAM("static")));
    KYMO_AUTO_BUFFER struct kymo_buffer list = { 0 };
    assert_ok(kymo_file_read(AT_FDCWD, "list", 16 * KYMO_MIB, &list));

    size_t count = 0;
    for (const char *line = kymo_buffer_text(&list); *line; line = strchr(line, '\n') + 1) {
        char *rest;
        uint64_t start = strtoull(line, &rest, 16), size = strtoull(rest, NULL, 16), found = 0;
        assert_true(kymo_binary_symbol(binary, start + size - 1, &scratch, &found));
        assert_in_range(found, start, start + size - 1);

        /* It may be an alias, but nm must list it there. */
        char wanted[200];
        (void)snprintf(wanted, sizeof(wanted), " %s\n", kymo_buffer_text(&scratch));
        const char *listed = kymo_buffer_text(&list);
        bool agrees = false;
        for (const char *at = listed; !agrees && (at = strstr(at, wanted)); at++)
            agrees =
                strtoull(at - strlen("0000000000000000 0000000000000000 T"), NULL, 16) == found;
        assert_true(agrees);
        count++;
    }
    assert_true(count > 500);
    assert_string_equal(name_at(binary, address_of(PROGRAM("static"), "__libc_malloc")), "malloc");
    assert_string_equal(name_at(binary, address_of(PROGRAM("static"), "sink")), "");
    kymo_binary_unref(binary);
}

TEST(a_stripped_library_has_its_exported_names)
{
    const char *library = KYMO_BIN_DIR "/libimage-leaf.so";
    assert_true(shell("strip -o l %s", library));
    assert_names("l", library, "leaf", "leaf");
    assert_names("l", library, "frame_dummy", "");
}

TEST(minidebuginfo_is_read)
{
    assert_true(shell("objcopy --only-keep-debug %s d && objcopy -S -K outer d && xz d && "
                      "objcopy -S --add-section .gnu_debugdata=d.xz %s p && head -c 100 d.xz > cut "
                      "&& objcopy -S --add-section .gnu_debugdata=cut %s bad",
                      PROGRAM("pie"), PROGRAM("pie"), PROGRAM("pie")));
    assert_names("p", PROGRAM("pie"), "outer", "outer");
    assert_names("p", PROGRAM("pie"), "middle", "");
    assert_names("bad", PROGRAM("pie"), "outer", "");
}

TEST(a_debuglink_is_followed_and_checked)
{
    static const char *const programs[] = { PROGRAM("pie"), PROGRAM("no-id") };
    static const struct {
        const char *change, *expected;
    } rows[] = {
        { "true", "outer" },
        { "mkdir .debug && mv p.debug .debug", "outer" },
        { "cp " PROGRAM("pointers") " p.debug", "" },
        { "rm p.debug && mkfifo p.debug", "" },
    };
    for (size_t i = 0; i < KYMO_COUNT(programs) * KYMO_COUNT(rows); i++) {
        const char *program = programs[i % 2];
        assert_true(shell("rm -rf p p.debug .debug && objcopy --only-keep-debug %s p.debug && "
                          "objcopy -S --add-gnu-debuglink=p.debug %s p && %s",
                          program, program, rows[i / 2].change));
        assert_names("p", program, "outer", rows[i / 2].expected);
    }
}

TEST(the_debug_folder_is_searched_in_the_root_of_the_process)
{
    assert_true(shell("id=$(readelf -n %s | sed -n 's|.*Build ID: \\(..\\)|\\1/|p') && "
                      "mkdir -p usr/lib/debug/.build-id/${id%%/*} && strip -o p %s && "
                      "objcopy --only-keep-debug %s usr/lib/debug/.build-id/$id.debug",
                      PROGRAM("pie"), PROGRAM("pie"), PROGRAM("pie")));
    remake_cache((struct kymo_image_options){ .root = "." });
    struct kymo_mapping_report report = report_of("p");
    report.path = "/p";
    struct kymo_binary *binary = binary_for(DEAD_PID, getuid(), report);
    assert_string_equal(name_at(binary, address_of(PROGRAM("pie"), "outer")), "outer");
}

TEST(a_build_id_and_an_address_can_be_named_later)
{
    assert_true(shell("mkdir -p s/deep && strip -o s/a %s && cp s/a s/z && mkfifo s/pipe && "
                      "objcopy --only-keep-debug %s s/deep/any",
                      PROGRAM("pie"), PROGRAM("pie")));
    remake_cache((struct kymo_image_options){ .folders = (const char *[]){ "s", NULL } });
    struct kymo_binary *stripped = open_binary("s/a");
    struct kymo_build_id build_id = stripped->build_id;
    kymo_binary_unref(stripped);

    struct kymo_binary *found = kymo_binary_find(cache, &build_id);
    assert_string_equal(found->path, "s/deep/any");
    assert_string_equal(name_at(found, address_of(PROGRAM("pie"), "outer")), "outer");
    assert_names("s/a", PROGRAM("pie"), "outer", "outer");
    kymo_binary_unref(found);
    build_id.bytes[3] ^= 1;
    assert_null(kymo_binary_find(cache, &build_id));
}

TEST(the_vdso_has_names)
{
    void *vdso = dlopen("linux-vdso.so.1", RTLD_NOW | RTLD_NOLOAD);
    void *function = dlsym(vdso, "__vdso_clock_gettime");
    function = function ? function : dlsym(vdso, "__kernel_clock_gettime");
    struct kymo_space *space = kymo_space_create(cache, getpid(), getuid());
    assert_ok(kymo_space_load(space));
    struct kymo_frame frame = kymo_space_resolve(space, (uintptr_t)function);
    assert_non_null(strstr(name_at(frame.binary, frame.address), "clock_gettime"));
    kymo_space_destroy(space);
}

/* What getauxval() reads: the vector that follows the first environment. */
static char **first_environment;

static Elf64_auxv_t *vdso_entry(void)
{
    char **end = first_environment;
    while (*end)
        end++;
    for (Elf64_auxv_t *entry = (void *)(end + 1); entry->a_type != AT_NULL; entry++)
        if (entry->a_type == AT_SYSINFO_EHDR)
            return entry;
    return NULL;
}

TEST(a_process_loads_even_if_we_have_no_vdso)
{
    Elf64_auxv_t *entry = vdso_entry();
    skip_unless(entry, "a vDSO");
    uint64_t vdso = entry->a_un.a_val;
    entry->a_un.a_val = 0;
    struct kymo_space *space = kymo_space_create(cache, getpid(), getuid());
    struct kymo_error *err = kymo_space_load(space);
    entry->a_un.a_val = vdso;
    assert_ok(err);
    struct kymo_frame frame = kymo_space_resolve(space, vdso);
    assert_string_equal(frame.binary->path, "[vdso]");
    assert_int_equal(frame.binary->kind, KYMO_BINARY_MISSING);
    kymo_space_destroy(space);
}

TEST(kallsyms_is_parsed)
{
    static const char text[] = "0000000000000000 A hidden\n"
                               "ffffffff81000000 T _text\n"
                               "ffffffff81000000 T startup\n"
                               "ffffffff81000100 t __pfx_schedule\n"
                               "ffffffff81000110 W schedule\n"
                               "ffffffff82000000 D jiffies\n"
                               "ffffffffc0200000 t late\t[ext4]\n"
                               "ffffffffc0100000 t early\t[bpf]\n"
                               "ffffffffc03\n";
    static const struct {
        uint64_t address;
        const char *name;
    } rows[] = { { 5, "" },
                 { 0xffffffff8100010f, "startup" },
                 { 0xffffffff81000110, "schedule" },
                 { 0xffffffff82000000, "" },
                 { 0xffffffffc0100010, "early" },
                 { 0xffffffffc0200010, "late" } };
    write_file("k", 0, text, strlen(text));
    KYMO_AUTO_CLOSE int fd = open("k", O_RDONLY | O_CLOEXEC);
    struct kymo_symbols symbols = { 0 };
    kymo_symbols_load_kallsyms(&symbols, fd);
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        const struct kymo_symbol *found = kymo_symbols_find(&symbols, rows[i].address);
        assert_string_equal(found ? (char *)symbols.names.data + found->name : "", rows[i].name);
    }
    free(symbols.entries.items);
    kymo_buffer_deinit(&symbols.names);
}

TEST(the_running_kernel_has_names)
{
    struct kymo_binary *kernel = kymo_binary_kernel(cache);
    assert_int_equal(kymo_image_cache_usage(cache).tables, 0);
    static const char *const names[] = { "do_exit", "vfs_read", "schedule", "do_exit" };
    for (size_t i = 0; i < KYMO_COUNT(names); i++) {
        assert_true(shell("grep -m1 ' %s$' /proc/kallsyms > line", names[i]));
        assert_ok(kymo_file_read(AT_FDCWD, "line", 100, &scratch));
        uint64_t address = strtoull(kymo_buffer_text(&scratch), NULL, 16);
        assert_string_equal(name_at(kernel, address + 8), address ? names[i] : "");
    }
}

TEST(asking_the_kernel_agrees_with_kallsyms)
{
    struct kymo_symbols listed = { .namer = kymo_kernel_namer_open() };
    skip_unless(listed.namer >= 0, "the right to load BPF programs");
    kymo_close_fd(&listed.namer);
    kymo_symbols_update_kernel(&listed, 0);
    assert_true(listed.entries.count > 10000);

    /* The lowest addresses are the kernel's own text, which stays. Aliases may differ. */
    for (size_t i = 1; i < 10000; i += 7) {
        const struct kymo_symbol *symbol = &listed.entries.items[i];
        uint64_t start = 0;
        assert_true(kymo_binary_symbol(kymo_binary_kernel(cache), symbol->start, &scratch, &start));
        assert_int_equal(start, symbol->start);
        const char *name = (char *)listed.names.data + symbol->name;
        if (symbol[-1].start != start && symbol[1].start != start && !strstr(name, "__pi_"))
            assert_string_equal(kymo_buffer_text(&scratch), name);
    }
    assert_string_equal(name_at(kymo_binary_kernel(cache), 0x400000), "");
    assert_in_range(kymo_image_cache_usage(cache).bytes, 1, 8 * KYMO_KIB);
    free(listed.entries.items);
    kymo_buffer_deinit(&listed.names);
}

TEST(names_are_demangled)
{
    static const struct {
        const char *symbol, *name;
    } rows[] = {
        { "main", "main" },
        { "memcpy@@GLIBC_2.14", "memcpy" },
        { "_ZN3foo3barEi", "foo::bar" },
        { "_ZN3foo3barEi.cold", "foo::bar" },
        { "_Znwm@plt", "operator new@plt" },
        { "_ZNSt6vectorIiSaIiEE9push_backERKi",
          "std::vector<int, std::allocator<int> >::push_back" },
        { "_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write" },
        { "_ZN4core3fmt5write17h0123456789abcdefE.llvm.42", "core::fmt::write" },
        { "_RNvCs1234_7mycrate3foo", "mycrate::foo" },
        { "_Znot mangled", "_Znot mangled" },
        { "_R", "_R" },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        scratch.size = 0;
        kymo_demangle(rows[i].symbol, &scratch);
        assert_string_equal(kymo_buffer_text(&scratch), rows[i].name);
    }
}

TEST(a_name_that_doubles_at_each_level_is_cut_short)
{
    KYMO_AUTO_BUFFER struct kymo_buffer symbol = { 0 };
    kymo_buffer_printf(&symbol, "_ZN1fI1pIiiE");
    for (const char *previous = "123456789ABCDEFGHIJKLMNOPQRSTUVWXY"; *previous; previous++)
        kymo_buffer_printf(&symbol, "S0_IS%c_S%c_E", *previous, *previous);
    kymo_buffer_printf(&symbol, "E1gEv");
    kymo_demangle(kymo_buffer_text(&symbol), &scratch);
    assert_int_equal(scratch.size, 4096);
}

static void damage(struct kymo_buffer *file, uint64_t *seed)
{
    for (uint64_t left = 1 + random_below(seed, 12); left; left--) {
        /* The headers, and the section table, hold most of what can mislead. */
        size_t near = random_below(seed, 2500), where = random_below(seed, 3);
        size_t at = where == 0 ? near : random_below(seed, file->size);
        at = where == 1 ? file->size - 1 - near : at;
        file->data[at] = random_below(seed, 2) ? 0xff : (uint8_t)random_below(seed, 256);
    }
    if (random_below(seed, 10) == 0)
        file->size = 1 + random_below(seed, file->size);
}

TEST(a_malformed_file_does_no_harm)
{
    assert_true(shell("objcopy -g %s whole", PROGRAM("shared")));
    uint64_t seed = 3, outer = address_of("whole", "outer"), stack[16];
    size_t named = 0, rounds = 600;
    for (size_t round = 0; round < rounds; round++) {
        assert_ok(kymo_file_read(AT_FDCWD, "whole", KYMO_MIB, &scratch));
        damage(&scratch, &seed);
        unlink("p");
        write_file("p", 0, scratch.data, scratch.size);

        struct kymo_space *space = kymo_space_create(cache, DEAD_PID, getuid());
        struct kymo_mapping_report report = report_of("p");
        assert_true(kymo_space_map(space, &report));
        named += strcmp(name_at(kymo_space_resolve(space, BASE).binary, outer), "outer") == 0;
        for (size_t i = 0; i < KYMO_COUNT(stack); i++)
            stack[i] = BASE + outer - 0x400 + random_below(&seed, 0x500);
        for (size_t i = 0; i < KYMO_COUNT(stack); i++)
            stack_text(space, &(struct kymo_stack_sample){ KYMO_MACHINE_NATIVE,
                                                           { .pc = stack[i], .sp = 4096 },
                                                           stack,
                                                           .stack_size = sizeof(stack) });
        kymo_space_destroy(space);
    }
    assert_in_range(named, rounds / 4, rounds - 1);
}

enum stretch {
    SEGMENTS,
    NOTES,
    NAMES
};

/* Makes a sparse copy of a program, whose headers claim that much of one thing. */
static void stretch(enum stretch what, uint64_t amount)
{
    assert_ok(kymo_file_read(AT_FDCWD, PROGRAM("pie"), 16 * KYMO_MIB, &scratch));
    Elf64_Ehdr *header = (void *)scratch.data;
    Elf64_Phdr *segments = (void *)(scratch.data + header->e_phoff);
    Elf64_Shdr *sections = (void *)(scratch.data + header->e_shoff);
    for (size_t i = 0; i < header->e_shnum; i++) {
        if (what == NAMES && sections[i].sh_type == SHT_SYMTAB)
            sections[sections[i].sh_link].sh_size = amount;
    }
    for (size_t i = 0; i < header->e_phnum; i++) {
        if (what == NOTES && segments[i].p_type == PT_GNU_STACK)
            segments[i] = (Elf64_Phdr){ .p_type = PT_NOTE, .p_filesz = amount };
    }
    size_t table_size = header->e_phnum * sizeof(*segments);
    if (what == SEGMENTS) {
        header->e_phoff = (scratch.size + 7) / 8 * 8;
        header->e_phnum = (uint16_t)amount;
    }
    unlink("p");
    write_file("p", 0, scratch.data, scratch.size);
    KYMO_AUTO_CLOSE int fd = open("p", O_WRONLY);
    assert_int_equal(pwrite(fd, segments, table_size, (off_t)header->e_phoff), table_size);
    assert_int_equal(ftruncate(fd, (off_t)(scratch.size + amount + KYMO_MIB)), 0);
}

TEST(a_file_past_a_limit_lacks_only_what_that_held)
{
    static const struct {
        uint64_t amount;
        const char *name;
        enum stretch what;
        bool has_build_id;
    } rows[] = {
        { 1024, "outer", SEGMENTS, true },      { 1025, "", SEGMENTS, false },
        { 3 * KYMO_MIB, "outer", NOTES, true }, { 4 * KYMO_MIB, "outer", NOTES, false },
        { KYMO_MIB, "outer", NAMES, true },     { 512 * KYMO_MIB + 1, "", NAMES, true },
    };
    uint64_t outer = address_of(PROGRAM("pie"), "outer");
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        stretch(rows[i].what, rows[i].amount);
        struct kymo_binary *binary = open_binary("p");
        if (strcmp(name_at(binary, outer), rows[i].name) != 0 ||
            (binary->build_id.size != 0) != rows[i].has_build_id)
            fail_msg("row %zu: '%s', and a build id of %d bytes", i, name_at(binary, outer),
                     (int)binary->build_id.size);
        kymo_binary_unref(binary);
    }
}

TEST(segments_are_counted_in_the_files_byte_order)
{
    for (uint16_t count = 9; count; count = count == 9 ? 0xff00 : 0) {
        Elf64_Ehdr header = { .e_ident = { ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64,
                                           ELFDATA2MSB, EV_CURRENT },
                              .e_phnum = htobe16(count) };
        unlink("p");
        write_file("p", 0, &header, sizeof(header));
        KYMO_AUTO_CLOSE int fd = open("p", O_RDONLY);
        KYMO_AUTO_ELF Elf *elf = kymo_elf_open(fd);
        assert_int_equal(elf != NULL, count == 9);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CACHE_TEST(every_function_that_nm_lists_is_found),
        CACHE_TEST(a_stripped_library_has_its_exported_names),
        CACHE_TEST(minidebuginfo_is_read),
        CACHE_TEST(a_debuglink_is_followed_and_checked),
        CACHE_TEST(the_debug_folder_is_searched_in_the_root_of_the_process),
        CACHE_TEST(a_build_id_and_an_address_can_be_named_later),
        CACHE_TEST(the_vdso_has_names),
        CACHE_TEST(a_process_loads_even_if_we_have_no_vdso),
        CACHE_TEST(kallsyms_is_parsed),
        CACHE_TEST(the_running_kernel_has_names),
        CACHE_TEST(asking_the_kernel_agrees_with_kallsyms),
        CACHE_TEST(names_are_demangled),
        CACHE_TEST(a_name_that_doubles_at_each_level_is_cut_short),
        CACHE_TEST(a_malformed_file_does_no_harm),
        CACHE_TEST(segments_are_counted_in_the_files_byte_order),
        CACHE_TEST(a_file_past_a_limit_lacks_only_what_that_held),
    };
    first_environment = argv + argc + 1;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
