/* What the tests of src/image share: a cache and a folder for each test, and ways to fill them. */
#pragma once

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

#include "unit.h"

#include "base/clock.h"
#include "base/file.h"
#include "base/units.h"
#include "image/space.h"

#define CACHE_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
#define PROGRAM(name) KYMO_BIN_DIR "/image-" name
/* Above any pid that the kernel gives out. */
#define DEAD_PID 0x7ffffff0
#define NOBODY 65534

static struct kymo_image_cache *cache;
static struct kymo_buffer scratch;
static char folder[32];

/* Runs a shell command in the test's folder, and returns whether it succeeded. */
static inline KYMO_PRINTF(1, 2) bool shell(const char *format, ...)
{
    char command[2048];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(command, sizeof(command), format, arguments);
    va_end(arguments);
    return system(command) == 0; /* NOLINT(cert-env33-c): the tests' own commands */
}

static inline void skip_unless(bool condition, const char *need)
{
    if (!condition) {
        print_message("needs %s\n", need);
        skip();
    }
}

static inline void remake_cache(struct kymo_image_options options)
{
    kymo_image_cache_destroy(KYMO_TAKE_PTR(cache));
    assert_ok(kymo_image_cache_create(&options, &cache));
}

static inline int set_up(KYMO_UNUSED void **state)
{
    remake_cache((struct kymo_image_options){ 0 });
    (void)snprintf(folder, sizeof(folder), "/tmp/kymo-image-XXXXXX");
    return mkdtemp(folder) ? chdir(folder) : -1;
}

static inline int tear_down(KYMO_UNUSED void **state)
{
    kymo_image_cache_destroy(KYMO_TAKE_PTR(cache));
    kymo_buffer_deinit(&scratch);
    scratch = (struct kymo_buffer){ 0 };
    return chdir("/") == 0 && shell("rm -rf %s", folder) ? 0 : -1;
}

static inline void write_file(const char *path, int flags, const void *bytes, size_t size)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0755);
    assert_true(kymo_fd_write_all(fd, bytes, size));
    close(fd);
}

static inline struct kymo_binary *open_binary(const char *path)
{
    struct kymo_binary *binary = NULL;
    assert_ok(kymo_binary_open(cache, path, &binary));
    return binary;
}

static inline uint8_t pattern_at(uint64_t offset)
{
    return (uint8_t)(offset % 251);
}

/* A file whose every byte is pattern_at() its offset. */
static inline struct kymo_binary *patterned_binary(const char *path, size_t size)
{
    scratch.size = 0;
    for (size_t i = 0; i < size; i++)
        kymo_buffer_append(&scratch, &(uint8_t){ pattern_at(i) }, 1);
    write_file(path, O_TRUNC, scratch.data, size);
    return open_binary(path);
}

/* "" if there is none. Valid until the next call. */
static inline const char *name_at(struct kymo_binary *binary, uint64_t address)
{
    kymo_binary_symbol(binary, address, &scratch, NULL);
    return kymo_buffer_text(&scratch);
}

/* Where nm, an outside judge, says that a symbol is. */
static inline uint64_t address_of(const char *path, const char *symbol)
{
    assert_true(shell("nm %s | grep ' %s$' > address", path, symbol));
    assert_ok(kymo_file_read(AT_FDCWD, "address", KYMO_MIB, &scratch));
    return strtoull(kymo_buffer_text(&scratch), NULL, 16);
}

/* What the kernel would report for a mapping of all of this file, which is then at BASE. */
#define BASE UINT64_C(0x7000000000)
static inline struct kymo_mapping_report report_of(const char *path)
{
    static char whole[PATH_MAX];
    struct stat info;
    assert_int_equal(stat(path, &info), 0);
    return (struct kymo_mapping_report){ .start = BASE,
                                         .size = (uint64_t)info.st_size,
                                         .path = realpath(path, whole),
                                         .device = info.st_dev,
                                         .inode = info.st_ino };
}

/* The binary that a new space finds for a mapping. It stays in the cache while the test runs. */
static inline struct kymo_binary *binary_for(pid_t pid, uid_t user,
                                             struct kymo_mapping_report report)
{
    struct kymo_space *space = kymo_space_create(cache, pid, user);
    assert_true(kymo_space_map(space, &report));
    struct kymo_binary *binary = kymo_space_resolve(space, report.start).binary;
    kymo_space_destroy(space);
    return binary;
}
