/* The symbols of generated code, from the /tmp/perf-PID.map that its runtime appends to. */
#include <fcntl.h>
#include <stdio.h>

#include "image/registry.h"
#include "image/symbols.h"

#define MAX_UNSORTED 512

int kymo_jit_map_open(struct kymo_image *image)
{
    KYMO_AUTO_CLOSE int fd = kymo_registry_descriptor(image);
    if (fd >= 0 || !image->inner_pid)
        return kymo_take_fd(&fd);

    char path[32];
    (void)snprintf(path, sizeof(path), "/tmp/perf-%d.map", image->inner_pid);
    fd = kymo_origin_open(image->origin, path);

    /* Anyone can write to /tmp, and maps outlive the process that had the pid before. */
    struct stat info;
    if (fd < 0 || fstat(fd, &info) < 0 || info.st_mtime < image->process_start ||
        (info.st_uid != kymo_origin_user(image->origin) && info.st_uid != 0))
        return -1;
    int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    kymo_registry_keep_open(image, kymo_take_fd(&fd));
    return copy;
}

/* "START SIZE name", both in hexadecimal. */
static void parse_line(struct kymo_symbols *symbols, const char *line)
{
    uint64_t start = kymo_parse_hex(&line);
    if (*line++ != ' ')
        return;
    uint64_t size = kymo_parse_hex(&line);
    if (*line++ == ' ' && *line && size && size <= KYMO_SYMBOL_MAX_SIZE)
        kymo_symbols_add(symbols, (struct kymo_symbol){ .start = start, .size = size }, line,
                         strlen(line));
}

void kymo_symbols_update_jit(struct kymo_symbols *symbols, struct kymo_image *image)
{
    KYMO_AUTO_CLOSE int fd = kymo_jit_map_open(image);
    struct stat info;
    if (fd < 0 || fstat(fd, &info) < 0 || (uint64_t)info.st_size == symbols->read_bytes)
        return;
    if ((uint64_t)info.st_size < symbols->read_bytes)
        kymo_symbols_reset(symbols);

    symbols->newest_wins = true;
    kymo_symbols_read_lines(symbols, fd, KYMO_ELF_MAX_TABLE, parse_line);
    if (symbols->entries.count - symbols->sorted > MAX_UNSORTED)
        kymo_symbols_sort(symbols);
}
