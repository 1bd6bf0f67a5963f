#include "base/file.h"

#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/vfs.h>

/* In one path, as in the kernel. */
#define LINKS_MAX 40

struct kymo_error *kymo_fd_read(int fd, const char *name, size_t limit, struct kymo_buffer *out)
{
    out->size = 0;
    while (out->size <= limit) {
        uint8_t *at = kymo_buffer_reserve(out, 4096);
        if (!at)
            return kymo_error_no_memory();
        ssize_t got = TEMP_FAILURE_RETRY(read(fd, at, out->capacity - out->size - 1));
        if (got < 0)
            return kymo_error_from_errno(errno, "cannot read %s", name);
        if (got == 0)
            return NULL;
        out->size += (size_t)got;
    }
    return kymo_error_format(KYMO_ERROR_LIMIT, "%s is larger than the limit of %zu bytes", name,
                             limit);
}

struct kymo_error *kymo_file_read(int dir, const char *path, size_t limit, struct kymo_buffer *out)
{
    out->size = 0;
    KYMO_AUTO_CLOSE int fd = openat(dir, path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
    return fd < 0 ? kymo_error_from_errno(errno, "cannot open %s", path)
                  : kymo_fd_read(fd, path, limit, out);
}

struct kymo_error *kymo_file_write(int dir, const char *path, const char *text)
{
    KYMO_AUTO_CLOSE int fd = openat(dir, path, O_WRONLY | O_TRUNC | O_CLOEXEC | O_NOCTTY);
    if (fd < 0 || !kymo_fd_write_all(fd, text, strlen(text)))
        return kymo_error_from_errno(errno, "cannot write %s", path);
    return NULL;
}

/*
 * Replaces `*fd`, a link in `parent`, with where to go on from, and puts its text before `rest`.
 * The kernel would follow every link that the text passes through, whoever made it.
 */
static bool enter_link(int parent, const char *name, int *fd, char rest[PATH_MAX])
{
    struct statfs system;
    char text[PATH_MAX];
    ssize_t size = readlinkat(*fd, "", text, sizeof(text));
    if (size < 0 || fstatfs(*fd, &system) < 0)
        return false;
    kymo_close_fd(fd);
    /* Those in /proc lead straight to an open file, which may have no path. */
    if (system.f_type == PROC_SUPER_MAGIC)
        return (*fd = openat(parent, name, O_PATH | O_CLOEXEC)) >= 0;
    if ((size_t)size + strlen(rest) >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return false;
    }
    memmove(rest + size, rest, strlen(rest) + 1);
    memcpy(rest, text, (size_t)size);
    return (*fd = openat(parent, *rest == '/' ? "/" : ".", O_PATH | O_CLOEXEC)) >= 0;
}

struct kymo_error *kymo_file_find(const char *path, int *out)
{
    char rest[PATH_MAX], name[PATH_MAX];
    if (snprintf(rest, sizeof(rest), "%s", path) >= PATH_MAX)
        return kymo_error_from_errno(ENAMETOOLONG, "cannot open %s", path);

    KYMO_AUTO_CLOSE int fd = open(*path == '/' ? "/" : ".", O_PATH | O_CLOEXEC);
    const char *part;
    for (int links = 0; fd >= 0 && *(part = rest + strspn(rest, "/"));) {
        size_t length = strcspn(part, "/");
        *(char *)mempcpy(name, part, length) = '\0';
        memmove(rest, part + length, strlen(part + length) + 1);

        KYMO_AUTO_CLOSE int parent = kymo_take_fd(&fd);
        struct stat status;
        fd = openat(parent, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        if (fd < 0 || fstat(fd, &status) < 0)
            return kymo_error_from_errno(errno, "cannot open %s", path);
        if (!S_ISLNK(status.st_mode))
            continue;
        if (status.st_uid != 0 && status.st_uid != geteuid())
            return kymo_error_format(KYMO_ERROR_PERMISSION,
                                     "in %s, '%s' is another user's symbolic link; give the path "
                                     "that it leads to",
                                     path, name);
        errno = ELOOP;
        if (++links > LINKS_MAX || !enter_link(parent, name, &fd, rest))
            return kymo_error_from_errno(errno, "cannot open %s", path);
    }
    if (fd < 0)
        return kymo_error_from_errno(errno, "cannot open %s", path);
    *out = kymo_take_fd(&fd);
    return NULL;
}

struct kymo_error *kymo_file_temporary(int *out)
{
    const char *folder = secure_getenv("TMPDIR");
    folder = folder && *folder ? folder : "/var/tmp";
    *out = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (*out >= 0)
        return NULL;
    return kymo_error_from_errno(
        errno, "cannot make a temporary file in %s (TMPDIR chooses the folder)", folder);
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
