/*
 * What every fuzz target includes.
 *
 * A target defines fuzz_one(). Besides a crash, a sanitizer's report or a failed CHECK, it is a
 * finding if one input leaves a descriptor open, or takes more of the heap than fuzz_heap_limit().
 *
 * A target must do the same for the same input, so it keeps no state between calls. It sees nothing
 * of the host: the clocks are made up, a catalog knows only what it is told, and absolute paths
 * outside /proc/self lead into the folder root/, which holds the FILES of the target's seeds.
 */
#pragma once

#include <stdio.h>

#include "base/buffer.h"
#include "base/cursor.h"
#include "base/error.h"
#include "base/units.h"
#include "trace/reader/wire.h"

void fuzz_one(struct kymo_cursor input);

/* By default 16 MiB, and 256 bytes for each of the input's. A target may define its own. */
size_t fuzz_heap_limit(size_t input_size);

/*
 * A target may define this, to open a file of its own in place of `path`, or return -1. Its catalog
 * then reads /proc as a real one does.
 */
__attribute__((weak)) int fuzz_open(const char *path);

/* Every clock starts here for each input, and moves on by a microsecond when it is read. */
#define FUZZ_START_NS UINT64_C(1000000000000)
extern uint64_t fuzz_now_ns;

/*
 * At the start of a line: calls to `function` from other files go to fake_`function` instead, which
 * the target defines. The original is real_`function`.
 */
#define FUZZ_REPLACE(function)                                         \
    __typeof__(function) fake_##function __asm__("__wrap_" #function); \
    __typeof__(function) real_##function __asm__("__real_" #function)

#define CHECK(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
#define CHECK_OK(err) fuzz_check_ok(__FILE__, __LINE__, err)

_Noreturn void fuzz_fail(const char *file, int line, const char *what);
void fuzz_check_ok(const char *file, int line, struct kymo_error *err);

/* Whether `err` is set. Destroys it, after checking that it does not blame a lack of memory. */
bool fuzz_refused(struct kymo_error *err);

/* Takes the bytes that follow a 16-bit length, or as many as are left. */
struct kymo_cursor fuzz_take(struct kymo_cursor *input);

/* Copies as many of the bytes as fit between `offset`, which wraps around, and `size`. */
void fuzz_poke(void *memory, size_t size, uint64_t offset, struct kymo_cursor bytes);

/* A copy with a NUL after it, on the heap, where a read past its end is caught. */
char *fuzz_text(struct kymo_cursor bytes);

/* A file in memory, for code that takes a path or a descriptor. */
struct fuzz_file {
    int fd;
    char path[32];
};

#define FUZZ_AUTO_FILE KYMO_AUTO(fuzz_file_close)

struct fuzz_file fuzz_file_create(struct kymo_cursor contents);
void fuzz_file_read(const struct fuzz_file *file, struct kymo_buffer *out);
void fuzz_file_close(struct fuzz_file *file);

/* Checks for valid UTF-8 with no control character but newlines: what a terminal may be shown. */
void fuzz_check_printable(const void *text, size_t size);

/* libFuzzer calls this instead of its own mutator, if a target defines it. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

/* A mutator for protobuf: changes one field, at any depth, and mends the lengths around it. */
size_t fuzz_mutate_proto(uint8_t *data, size_t size, size_t max_size, unsigned seed);
