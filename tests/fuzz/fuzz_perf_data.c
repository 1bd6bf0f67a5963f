/*
 * A perf.data, with or without Intel PT, or else bare Intel PT packets, through `kymo import` and
 * into a trace. It is made as support/perf_records.h says, and further fields are options.
 */
#include <stdarg.h>
#include <sys/mman.h>

#include "base/file.h"
#include "fuzz/support/perf_records.h"
#include "fuzz/support/stage.h"
#include "import/import.h"

enum {
    IS_BARE = 9,
    PIECE_SIZE,
    MIN_DURATION,
};

static struct fuzz_file in, out;
static void *mapped;
static bool is_complete;

FUZZ_REPLACE(mmap);
FUZZ_REPLACE(munmap);
FUZZ_REPLACE(madvise);
FUZZ_REPLACE(kymo_file_temporary);

struct kymo_error *fake_kymo_file_temporary(int *fd)
{
    *fd = fuzz_file_create((struct kymo_cursor){ 0 }).fd;
    return NULL;
}

/* On the heap, a read just past the end of the file is caught. */
void *fake_mmap(void *address, size_t size, int access, int flags, int fd, off_t offset)
{
    if (fd != in.fd || mapped)
        return real_mmap(address, size, access, flags, fd, offset);
    CHECK((mapped = malloc(size)) && pread(fd, mapped, size, offset) == (ssize_t)size);
    return mapped;
}

/* Pages of a file can be dropped and read again, but not those of the heap. */
int fake_madvise(KYMO_UNUSED void *address, KYMO_UNUSED size_t size, KYMO_UNUSED int advice)
{
    return 0;
}

int fake_munmap(void *address, size_t size)
{
    if (address != mapped)
        return real_munmap(address, size);
    free(KYMO_TAKE_PTR(mapped));
    return 0;
}

static struct kymo_error *open_output(KYMO_UNUSED struct kymo_destination *destination, int *fd,
                                      const char **name)
{
    *fd = out.fd;
    *name = out.path;
    return NULL;
}

static struct kymo_error *close_output(KYMO_UNUSED struct kymo_destination *destination,
                                       bool complete)
{
    /* Even a damaged file leaves a valid trace. */
    fuzz_check_trace(&out);
    is_complete = complete;
    return NULL;
}

static KYMO_PRINTF(1, 2) void say(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    CHECK(vsnprintf(NULL, 0, format, arguments) > 0);
    va_end(arguments);
}

void fuzz_one(struct kymo_cursor input)
{
    KYMO_AUTO_BUFFER struct kymo_buffer bytes = { 0 };
    fuzz_perf_append(&bytes, input);
    in = fuzz_file_create(kymo_cursor_over(bytes.data, bytes.size));
    out = fuzz_file_create((struct kymo_cursor){ 0 });
    is_complete = false;
    struct kymo_destination destination = { .open = open_output, .close = close_output };
    struct kymo_wire_message settings = kymo_wire_parse(input);
    struct kymo_pt_raw raw = { (const char *[]){ "/pt@0x10000" }, 1, "6/85/4", "2000", "3", "4/2" };
    struct kymo_import_options options = {
        .fd = in.fd,
        .name = "perf.data",
        .raw = settings.at[IS_BARE].value ? &raw : NULL,
        .pt = { 1, settings.at[MIN_DURATION].value, (uint16_t)settings.at[PIECE_SIZE].value },
        .destination = &destination,
        .say = say,
    };
    bool is_refused = fuzz_refused(kymo_import_perf(&options));
    CHECK(is_refused != is_complete);
    fuzz_file_close(&in);
    fuzz_file_close(&out);
}

/* A zstd frame may ask for a window of 128 MiB. */
size_t fuzz_heap_limit(size_t input_size)
{
    return 160 * KYMO_MIB + 256 * input_size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return fuzz_mutate_proto(data, size, max_size, seed);
}
