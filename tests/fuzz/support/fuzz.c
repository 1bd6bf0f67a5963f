#include "fuzz/support/fuzz.h"

#include <json-c/json.h>
#include <limits.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/proc.h"
#include "base/text.h"
#include "image/kernel_namer.h"
#include "recorder/catalog.h"
#include "recorder/foreign_memory.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the sanitizers' own */
int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void *, size_t),
                                              void (*)(const volatile void *));

/* What the thread may still allocate. libFuzzer has threads of its own. */
static _Thread_local int64_t heap_left;
static _Thread_local bool is_running;

uint64_t fuzz_now_ns = FUZZ_START_NS;

FUZZ_REPLACE(clock_gettime);
FUZZ_REPLACE(time);
FUZZ_REPLACE(fstat);
FUZZ_REPLACE(open);
FUZZ_REPLACE(openat);
FUZZ_REPLACE(kymo_catalog_create);
FUZZ_REPLACE(kymo_kernel_namer_open);

int fake_clock_gettime(clockid_t clock, struct timespec *now)
{
    if (!is_running && clock != CLOCK_BOOTTIME)
        return real_clock_gettime(clock, now);
    fuzz_now_ns += KYMO_MICROSECOND;
    *now =
        (struct timespec){ (time_t)(fuzz_now_ns / KYMO_SECOND), (long)(fuzz_now_ns % KYMO_SECOND) };
    return 0;
}

time_t fake_time(time_t *now)
{
    return is_running && !now ? (time_t)(fuzz_now_ns / KYMO_SECOND) : real_time(now);
}

/* libFuzzer learns from each comparison, so a file's number and times must not vary either. */
int fake_fstat(int fd, struct stat *status)
{
    int result = real_fstat(fd, status);
    if (is_running && result == 0 && S_ISREG(status->st_mode)) {
        status->st_ino = 1 + (ino_t)status->st_size;
        status->st_mtim = status->st_ctim = (struct timespec){ 0 };
    }
    return result;
}

int fake_openat(int folder, const char *path, int flags, ...)
{
    char inside[2 * PATH_MAX];
    int own = is_running && fuzz_open ? fuzz_open(path) : -1;
    if (own >= 0)
        return own;
    if (is_running && *path == '/' && strncmp(path, "/proc/self/", strlen("/proc/self/")) != 0) {
        snprintf(inside, sizeof(inside), "root%s", strstr(path, "..") ? "/none" : path);
        return real_openat(AT_FDCWD, inside, flags, 0600);
    }
    return real_openat(folder, path, flags, 0600);
}

int fake_open(const char *path, int flags, ...)
{
    return fake_openat(AT_FDCWD, path, flags);
}

struct kymo_error *fake_kymo_catalog_create(const struct kymo_target *target,
                                            struct kymo_catalog **out)
{
    return fuzz_open ? real_kymo_catalog_create(target, out) : kymo_catalog_create_offline(out);
}

int fake_kymo_kernel_namer_open(void)
{
    return -1;
}

static void on_malloc(KYMO_UNUSED const volatile void *pointer, size_t size)
{
    heap_left -= (int64_t)size;
    if (is_running && heap_left < 0) {
        is_running = false;
        CHECK(!"the heap stays in proportion to the input");
    }
}

static void on_free(const volatile void *pointer)
{
    if (is_running)
        heap_left += (int64_t)malloc_usable_size((void *)pointer);
}

__attribute__((weak)) size_t fuzz_heap_limit(size_t input_size)
{
    return 16 * KYMO_MIB + 256 * input_size;
}

int LLVMFuzzerInitialize(KYMO_UNUSED int *argc, KYMO_UNUSED char ***argv)
{
    /* So that a seeded run repeats. */
    kymo_hash_key = 0x243f6a8885a308d3;
    json_global_set_string_hash(JSON_C_STR_HASH_PERLLIKE);
    kymo_namespaces(); /* before an input can stand in for its files */
    /* The first such mapping opens a descriptor that stays. */
    KYMO_AUTO_CLOSE int fd = kymo_pages_create_file("fuzz", KYMO_FOREIGN_UNIT);
    struct kymo_foreign_memory memory;
    CHECK(kymo_foreign_map(&memory, fd, KYMO_FOREIGN_UNIT));
    kymo_foreign_unmap(&memory);
    __sanitizer_install_malloc_and_free_hooks(on_malloc, on_free);
    return 0;
}

/* The sum of the lowest few unused descriptors, which rises if one of them is left open. */
static int unused_descriptors(void)
{
    int fds[8], sum = 0;
    for (size_t i = 0; i < KYMO_COUNT(fds); i++)
        sum += fds[i] = dup(STDERR_FILENO);
    for (size_t i = 0; i < KYMO_COUNT(fds); i++)
        kymo_close_fd(&fds[i]);
    return sum;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    int unused = unused_descriptors();
    heap_left = (int64_t)fuzz_heap_limit(size);
    fuzz_now_ns = FUZZ_START_NS;
    is_running = true;
    fuzz_one(kymo_cursor_over(data, size));
    is_running = false;
    CHECK(unused_descriptors() == unused);
    return 0;
}

void fuzz_fail(const char *file, int line, const char *what)
{
    fprintf(stderr, "%s:%d: check failed: %s\n", file, line, what);
    abort();
}

void fuzz_check_ok(const char *file, int line, struct kymo_error *err)
{
    if (err)
        fuzz_fail(file, line, err->message);
}

bool fuzz_refused(struct kymo_error *err)
{
    if (!err)
        return false;
    CHECK(err->code != KYMO_ERROR_NO_MEMORY && *err->message);
    kymo_error_destroy(err);
    return true;
}

struct kymo_cursor fuzz_take(struct kymo_cursor *input)
{
    size_t size = kymo_cursor_u16(input);
    struct kymo_cursor taken = kymo_cursor_over(input->at, KYMO_MIN(size, kymo_cursor_left(input)));
    input->at = taken.end;
    return taken;
}

void fuzz_poke(void *memory, size_t size, uint64_t offset, struct kymo_cursor bytes)
{
    offset %= size;
    if (bytes.at)
        memcpy((uint8_t *)memory + offset, bytes.at,
               KYMO_MIN(kymo_cursor_left(&bytes), size - offset));
}

char *fuzz_text(struct kymo_cursor bytes)
{
    size_t size = kymo_cursor_left(&bytes);
    char *text = calloc(1, size + 1);
    CHECK(text);
    return size ? memcpy(text, bytes.at, size) : text;
}

struct fuzz_file fuzz_file_create(struct kymo_cursor contents)
{
    struct fuzz_file file = { .fd = memfd_create("fuzz", MFD_CLOEXEC) };
    size_t size = kymo_cursor_left(&contents);
    CHECK(file.fd >= 0 && (!size || pwrite(file.fd, contents.at, size, 0) == (ssize_t)size));
    snprintf(file.path, sizeof(file.path), "/proc/self/fd/%d", file.fd);
    return file;
}

void fuzz_file_read(const struct fuzz_file *file, struct kymo_buffer *out)
{
    CHECK_OK(kymo_file_read(AT_FDCWD, file->path, 1024 * KYMO_MIB, out));
}

void fuzz_file_close(struct fuzz_file *file)
{
    kymo_close_fd(&file->fd);
}

void fuzz_check_printable(const void *text, size_t size)
{
    KYMO_AUTO_BUFFER struct kymo_buffer escaped = { 0 };
    for (struct kymo_cursor rest = kymo_cursor_over(text, size); rest.at < rest.end; rest.at++) {
        const uint8_t *end = memchr(rest.at, '\n', kymo_cursor_left(&rest));
        size_t length = end ? (size_t)(end - rest.at) : kymo_cursor_left(&rest);
        escaped.size = 0;
        kymo_text_append_printable(&escaped, rest.at, length);
        CHECK(escaped.size == length);
        rest.at += length - !end;
    }
}
