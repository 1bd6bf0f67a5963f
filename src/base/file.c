#include "base/file.h"

#include <sys/stat.h>

struct kymo_error *kymo_file_read(int dir, const char *path, size_t limit, struct kymo_buffer *out)
{
    out->size = 0;
    KYMO_AUTO_CLOSE int fd = openat(dir, path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
    if (fd < 0)
        return kymo_error_from_errno(errno, "cannot open %s", path);

    while (out->size <= limit) {
        uint8_t *at = kymo_buffer_reserve(out, 4096);
        if (!at)
            return kymo_error_no_memory();
        ssize_t got = TEMP_FAILURE_RETRY(read(fd, at, out->capacity - out->size - 1));
        if (got < 0)
            return kymo_error_from_errno(errno, "cannot read %s", path);
        if (got == 0)
            return NULL;
        out->size += (size_t)got;
    }
    return kymo_error_format(KYMO_ERROR_LIMIT, "%s is larger than the limit of %zu bytes", path,
                             limit);
}

struct kymo_error *kymo_file_write(int dir, const char *path, const char *text)
{
    KYMO_AUTO_CLOSE int fd = openat(dir, path, O_WRONLY | O_TRUNC | O_CLOEXEC | O_NOCTTY);
    if (fd < 0 || !kymo_fd_write_all(fd, text, strlen(text)))
        return kymo_error_from_errno(errno, "cannot write %s", path);
    return NULL;
}

struct kymo_error *kymo_file_find(const char *path, int *out)
{
    KYMO_AUTO_FREE char *parts = strdup(path);
    if (!parts)
        return kymo_error_no_memory();

    KYMO_AUTO_CLOSE int fd = open(*path == '/' ? "/" : ".", O_PATH | O_CLOEXEC);
    char *rest = NULL;
    for (char *part = strtok_r(parts, "/", &rest); part; part = strtok_r(NULL, "/", &rest)) {
        KYMO_AUTO_CLOSE int parent = kymo_take_fd(&fd);
        struct stat status;
        fd = openat(parent, part, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        if (fd < 0 || fstat(fd, &status) < 0)
            return kymo_error_from_errno(errno, "cannot open %s", path);
        if (!S_ISLNK(status.st_mode))
            continue;
        if (status.st_uid != 0 && status.st_uid != geteuid())
            return kymo_error_format(KYMO_ERROR_PERMISSION,
                                     "in %s, '%s' is another user's symbolic link; give the path "
                                     "that it leads to",
                                     path, part);
        close(fd);
        fd = openat(parent, part, O_PATH | O_CLOEXEC);
    }
    if (fd < 0)
        return kymo_error_from_errno(errno, "cannot open %s", path);
    *out = kymo_take_fd(&fd);
    return NULL;
}

bool kymo_fd_write_all(int fd, const void *bytes, size_t size)
{
    for (const uint8_t *at = bytes; size;) {
        ssize_t wrote = TEMP_FAILURE_RETRY(write(fd, at, size));
        if (wrote < 0)
            return false;
        at += wrote;
        size -= (size_t)wrote;
    }
    return true;
}
