#include "cli/trace_file.h"

#include <dirent.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/cursor.h"
#include "base/file.h"

#define EXTENSION ".pftrace"
#define PART_DIGITS 4
#define OPEN_FLAGS (O_WRONLY | O_CLOEXEC | O_NOCTTY)

/* Whether a file starts as a trace does: with a packet that another, or the end, follows. */
static bool holds_trace(int fd, uint64_t size)
{
    enum {
        PACKET_TAG = KYMO_PROTO_TAG(PB_TRACE_PACKET, KYMO_WIRE_BYTES)
    };
    uint8_t head[1 + KYMO_VARINT_MAX] = { 0 }, next = PACKET_TAG;
    if (pread(fd, head, sizeof(head), 0) <= 0)
        return false;
    struct kymo_cursor cursor = kymo_cursor_over(head, sizeof(head));
    bool tagged = kymo_cursor_u8(&cursor) == PACKET_TAG;
    uint64_t length = kymo_cursor_varint(&cursor);
    uint64_t end = (uint64_t)(cursor.at - head) + length;
    return tagged && length <= size && end <= size && pread(fd, &next, 1, (off_t)end) >= 0 &&
           next == PACKET_TAG;
}

/* Opens what `name` already is, without changing it. */
static struct kymo_error *open_existing(const char *name, const struct kymo_user *user, int *out)
{
    KYMO_AUTO_CLOSE int found = -1;
    struct kymo_error *err = kymo_file_find(name, &found);
    if (err)
        return err;
    struct stat target;
    if (fstat(found, &target) < 0)
        return kymo_error_from_errno(errno, "cannot write %s", name);
    err = kymo_user_check_output(user, found, name);
    if (err)
        return err;

    char same_file[32];
    snprintf(same_file, sizeof(same_file), "/proc/self/fd/%d", found);
    bool regular = S_ISREG(target.st_mode);
    KYMO_AUTO_CLOSE int fd = open(same_file, regular ? O_RDWR | O_CLOEXEC : OPEN_FLAGS);
    if (fd < 0)
        return kymo_error_from_errno(errno, "cannot write %s", name);
    if (regular && target.st_size && !holds_trace(fd, (uint64_t)target.st_size))
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "%s exists and is not a trace; remove it or choose another name",
                                 name);
    *out = kymo_take_fd(&fd);
    return NULL;
}

static const char *extension_of(const char *path)
{
    const char *dot = strrchr(basename(path), '.');
    return dot ? dot : path + strlen(path);
}

/* Sets `name` from the path, the copy's number (from 1) and the part's. */
static bool choose_name(struct kymo_trace_file *file)
{
    const char *extension = extension_of(file->path);
    struct kymo_buffer name = { 0 };
    kymo_buffer_printf(&name, "%.*s", (int)(extension - file->path), file->path);
    if (file->copy > 1)
        kymo_buffer_printf(&name, "-%u", file->copy);
    if (file->part)
        kymo_buffer_printf(&name, ".%0*u", PART_DIGITS, file->part);
    kymo_buffer_printf(&name, "%s%c", extension, 0);
    free(file->name);
    file->name = (char *)name.data;
    return !name.failed;
}

/* Whether `name` is a later part of the same series as the current name, which is a first part's.
 */
static bool is_later_part(const struct kymo_trace_file *file, const char *name)
{
    const char *first = basename(file->name), *extension = extension_of(file->path);
    size_t stem = strlen(first) - strlen(extension) - PART_DIGITS;
    if (strncmp(name, first, stem) != 0)
        return false;
    size_t digits = strspn(name + stem, "0123456789");
    return digits >= PART_DIGITS && strcmp(name + stem + digits, extension) == 0 &&
           strcmp(name, first) != 0;
}

static void remove_trace(int dir, const char *name)
{
    struct stat status;
    if (fstatat(dir, name, &status, AT_SYMLINK_NOFOLLOW) < 0 || !S_ISREG(status.st_mode))
        return;
    KYMO_AUTO_CLOSE int fd = openat(dir, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (holds_trace(fd, (uint64_t)status.st_size))
        unlinkat(dir, name, 0);
}

/* Whether an earlier recording left later parts under the name, which would mix with the new. */
static bool find_later_parts(const struct kymo_trace_file *file, bool remove_them)
{
    KYMO_AUTO_FREE struct dirent **entries = NULL;
    int count = scandirat(file->dir, ".", &entries, NULL, NULL);
    bool found = false;
    for (int i = 0; i < count; i++) {
        bool is_part = is_later_part(file, entries[i]->d_name);
        if (is_part && remove_them)
            remove_trace(file->dir, entries[i]->d_name);
        found |= is_part;
        free(entries[i]);
    }
    return found;
}

static struct kymo_error *open_next(struct kymo_trace_file *file)
{
    for (;; file->copy++) {
        if (!choose_name(file))
            return kymo_error_no_memory();
        if (file->part == 1 && !file->named && find_later_parts(file, false))
            continue;
        file->fd = openat(file->dir, basename(file->name), OPEN_FLAGS | O_CREAT | O_EXCL,
                          S_IRUSR | S_IWUSR);
        file->created = file->fd >= 0;
        if (file->created)
            return NULL;
        if (errno != EEXIST)
            return kymo_error_from_errno(errno, "cannot create %s", file->name);
        if (file->named)
            return open_existing(file->name, file->user, &file->fd);
    }
}

static struct kymo_error *open_part(struct kymo_destination *destination, int *fd,
                                    const char **name)
{
    struct kymo_trace_file *file =
        KYMO_CONTAINER_OF(destination, struct kymo_trace_file, destination);
    if (file->fd < 0) {
        file->part++;
        struct kymo_error *err = open_next(file);
        if (err)
            return err;
    }
    file->created = false;
    if (file->part == 1 && file->named)
        find_later_parts(file, true);

    struct stat status;
    if (fstat(file->fd, &status) == 0 && S_ISREG(status.st_mode)) {
        if (status.st_size && ftruncate(file->fd, 0) < 0)
            return kymo_error_from_errno(errno, "cannot overwrite %s", file->name);
        kymo_user_give(file->user, file->fd, S_IRUSR | S_IWUSR);
    }
    *fd = file->fd;
    *name = file->name;
    return NULL;
}

static struct kymo_error *close_part(struct kymo_destination *destination,
                                     KYMO_UNUSED bool complete)
{
    struct kymo_trace_file *file =
        KYMO_CONTAINER_OF(destination, struct kymo_trace_file, destination);
    if (close(kymo_take_fd(&file->fd)) < 0)
        return kymo_error_from_errno(errno, "cannot write %s", file->name);
    return NULL;
}

struct kymo_error *kymo_trace_file_init(struct kymo_trace_file *file, const char *path,
                                        bool in_parts, const struct kymo_user *user)
{
    *file = (struct kymo_trace_file){
        .destination = { .open = open_part, .close = close_part },
        .path = path ? path : "trace" EXTENSION,
        .user = user,
        .copy = 1,
        .part = in_parts,
        .named = path,
        .dir = -1,
        .fd = -1,
    };
    if (path && strcmp(path, "-") == 0)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "to write the trace to standard output, use -o /dev/stdout");
    if (!*basename(file->path))
        return kymo_error_format(KYMO_ERROR_INVALID, "'%s' is not the name of a file", file->path);
    KYMO_AUTO_FREE char *folder = strndup(file->path, (size_t)(basename(file->path) - file->path));
    if (!folder)
        return kymo_error_no_memory();
    struct kymo_error *err = kymo_file_find(folder, &file->dir);
    if (err)
        return kymo_error_wrap(err, "cannot create %s", file->path);
    err = open_next(file);
    if (err)
        return err;
    file->first_name = strdup(file->name);
    return file->first_name ? NULL : kymo_error_no_memory();
}

void kymo_trace_file_deinit(struct kymo_trace_file *file)
{
    if (file->created)
        unlinkat(file->dir, basename(file->name), 0);
    kymo_close_fd(&file->dir);
    kymo_close_fd(&file->fd);
    free(file->first_name);
    free(file->name);
}
