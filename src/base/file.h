/* Whole-file reads and writes. `dir` is a descriptor for relative paths, or AT_FDCWD. */
#pragma once

#include <fcntl.h>

#include "base/buffer.h"
#include "base/error.h"

/* Replaces the contents of `out`. A file of more than `limit` bytes is an error. */
struct kymo_error *kymo_file_read(int dir, const char *path, size_t limit, struct kymo_buffer *out);

/* The same for the rest of an open file. */
struct kymo_error *kymo_fd_read(int fd, const char *name, size_t limit, struct kymo_buffer *out);

/* Replaces the contents of a file that exists, such as a setting of the kernel. */
struct kymo_error *kymo_file_write(int dir, const char *path, const char *text);

/*
 * Gives an O_PATH descriptor of a place to write to. It follows only the symbolic links that are
 * root's or the caller's own, so no other user can redirect the write.
 */
struct kymo_error *kymo_file_find(const char *path, int *out);

/* Opens a file with no name, for reading and writing, in $TMPDIR or else /var/tmp. */
struct kymo_error *kymo_file_temporary(int *out);

/* Goes on after short writes and signals. False, with errno set, on failure. */
bool kymo_fd_write_all(int fd, const void *bytes, size_t size);
