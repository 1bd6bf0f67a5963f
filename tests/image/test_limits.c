/* The limits on symbols, at their values and past them. */
#include <libdeflate.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "image/symbols.h"
#include "tracee.h"

TEST(a_symbol_is_found_behind_a_limited_number_of_others)
{
    for (uint64_t inner = 63; inner <= 64; inner++) {
        struct kymo_symbols symbols = { 0 };
        kymo_symbols_add(&symbols, (struct kymo_symbol){ .start = 1, .size = 1000 }, "outer", 5);
        for (uint64_t i = 0; i < inner; i++)
            kymo_symbols_add(&symbols, (struct kymo_symbol){ .start = 2 + i, .size = 1 }, "i", 1);
        kymo_symbols_sort(&symbols);
        assert_ptr_equal(kymo_symbols_find(&symbols, 500),
                         inner == 63 ? symbols.entries.items : NULL);
        free(symbols.entries.items);
        kymo_buffer_deinit(&symbols.names);
    }
}

static const char *letters(size_t count)
{
    static char text[8192];
    memset(text, 'n', count);
    text[count] = '\0';
    return text;
}

TEST(a_long_symbol_is_cut)
{
    for (size_t size = 4095; size <= 4096; size++) {
        scratch.size = 0;
        kymo_demangle(letters(size), &scratch);
        assert_string_equal(kymo_buffer_text(&scratch), letters(4095));
    }
}

TEST(a_stubs_long_name_is_cut)
{
    for (size_t size = 1024; size <= 1025; size++) {
        assert_true(shell("echo 'void F(void); void g(void) { F(); }' | "
                          "cc -xc -shared -fPIC -DF=%s -o p%zu - && "
                          "objdump -d p%zu | grep 'nnn@plt>:' > address",
                          letters(size), size, size));
        assert_ok(kymo_file_read(AT_FDCWD, "address", KYMO_MIB, &scratch));
        uint64_t stub = strtoull(kymo_buffer_text(&scratch), NULL, 16);
        struct kymo_binary *binary = open_binary(size == 1024 ? "p1024" : "p1025");
        assert_int_equal(strspn(name_at(binary, stub), "n"), 1024);
        assert_string_equal(name_at(binary, stub) + 1024, "@plt");
        kymo_binary_unref(binary);
    }
}

/* Makes p, and a p.debug of this size whose hole takes no memory even when it is read. */
static int link_sparse_debug_file(size_t size)
{
    static const uint8_t zeros[64 * KYMO_KIB];
    int fd = memfd_create("debug", 0);
    assert_true(shell("objcopy --only-keep-debug %s small && cat small >/dev/fd/%d && "
                      "ln -sf /proc/%d/fd/%d p.debug",
                      PROGRAM("no-id"), fd, getpid(), fd));
    assert_int_equal(ftruncate(fd, (off_t)size), 0);
    assert_ok(kymo_file_read(AT_FDCWD, "small", KYMO_MIB, &scratch));

    struct {
        char name[8];
        uint32_t checksum;
    } link = { "p.debug", libdeflate_crc32(0, scratch.data, scratch.size) };
    for (size_t at = scratch.size; at < size; at += sizeof(zeros))
        link.checksum = libdeflate_crc32(link.checksum, zeros, KYMO_MIN(sizeof(zeros), size - at));
    write_file("link", O_TRUNC, &link, sizeof(link));
    assert_true(shell("objcopy -S --add-section .gnu_debuglink=link %s p", PROGRAM("no-id")));
    return fd;
}

TEST(a_huge_debug_file_is_not_checksummed)
{
    uint64_t outer = address_of(PROGRAM("no-id"), "outer");
    for (size_t size = KYMO_GIB; size <= KYMO_GIB + 1; size++) {
        remake_cache((struct kymo_image_options){ 0 });
        int fd = link_sparse_debug_file(size);
        struct kymo_binary *binary = open_binary("p");
        assert_string_equal(name_at(binary, outer), size == KYMO_GIB ? "outer" : "");
        kymo_binary_unref(binary);
        close(fd);
    }
}

TEST(a_file_is_opened_with_a_limited_number_of_groups)
{
    static struct tracee tracee;
    skip_unless(geteuid() == 0, "root");
    uint64_t outer = address_of(PROGRAM("pie"), "outer");
    assert_true(shell("chmod 755 . && objcopy --only-keep-debug %s p.debug && chmod 640 p.debug && "
                      "objcopy -S --add-gnu-debuglink=p.debug %s p && chmod 755 p",
                      PROGRAM("pie"), PROGRAM("pie")));
    tracee_start(&tracee, (const char *[]){ "sh", "-c",
                                            "exec setpriv --reuid=65534 --regid=65534 "
                                            "--groups=$(seq -s, 1025) ./p",
                                            NULL });
    kymo_space_destroy(tracee.space);
    for (gid_t group = 1024; group <= 1025; group++) {
        remake_cache((struct kymo_image_options){ 0 });
        assert_int_equal(chown("p.debug", 0, group), 0);
        assert_string_equal(name_at(binary_for(tracee.pid, NOBODY, report_of("p")), outer),
                            group == 1024 ? "outer" : "");
    }
    tracee_kill(&tracee);
}

TEST(the_memory_of_mappings_is_limited_by_default)
{
    assert_true(shell("truncate -s 1G huge"));
    struct kymo_binary *file = open_binary("huge");
    for (uint64_t count = 1; count <= 20; count++) {
        uint32_t id;
        struct kymo_section section = { file, count * 16 * KYMO_MIB, 16 * KYMO_MIB, 0 };
        assert_ok(kymo_section_add(cache, &section, &id));
        assert_ok(kymo_section_read(cache, id, 0, &(uint8_t){ 0 }, &(size_t){ 1 }));
        assert_int_equal(kymo_image_cache_usage(cache).bytes, KYMO_MIN(count, 16) * 16 * KYMO_MIB);
    }
    kymo_binary_unref(file);
}

/* A quarter of the cache's descriptors are kept for roots. */
TEST(open_files_are_limited_by_default)
{
    static const size_t rows[][2] = { { 256, 64 / 4 * 3 }, { 17000, 4096 / 4 * 3 } };
    static struct kymo_binary *files[4096];
    struct rlimit before;
    getrlimit(RLIMIT_NOFILE, &before);
    skip_unless(before.rlim_max >= 17000, "a `ulimit -Hn` of 17,000");
    for (size_t row = 0; row < KYMO_COUNT(rows); row++) {
        size_t kept = rows[row][1];
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){ rows[row][0], before.rlim_max });
        remake_cache((struct kymo_image_options){ 0 });
        for (size_t i = 0; i <= kept; i++) {
            char path[32];
            (void)snprintf(path, sizeof(path), "f%zu", i);
            files[i] = patterned_binary(path, 1);
            assert_int_equal(kymo_image_cache_usage(cache).descriptors, KYMO_MIN(i + 1, kept));
        }
        for (size_t i = 0; i <= kept; i++)
            kymo_binary_unref(files[i]);
    }
    setrlimit(RLIMIT_NOFILE, &before);
}

TEST(a_long_build_id_is_not_used)
{
    for (int size = 32; size <= 36; size += 4) {
        assert_true(
            shell("echo | cc -xc -shared -Wl,--build-id=0x%0*d -o p%d -", 2 * size, 1, size));
        struct kymo_binary *binary = open_binary(size == 32 ? "p32" : "p36");
        assert_int_equal(binary->build_id.size, size == 32 ? 32 : 0);
        kymo_binary_unref(binary);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CACHE_TEST(a_symbol_is_found_behind_a_limited_number_of_others),
        CACHE_TEST(a_long_symbol_is_cut),
        CACHE_TEST(a_stubs_long_name_is_cut),
        CACHE_TEST(a_huge_debug_file_is_not_checksummed),
        CACHE_TEST(a_file_is_opened_with_a_limited_number_of_groups),
        CACHE_TEST(the_memory_of_mappings_is_limited_by_default),
        CACHE_TEST(open_files_are_limited_by_default),
        CACHE_TEST(a_long_build_id_is_not_used),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
