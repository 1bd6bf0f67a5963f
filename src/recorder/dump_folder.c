#include "recorder/dump_folder.h"

#include <dirent.h>
#include <fnmatch.h>
#include <linux/close_range.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "base/file.h"
#include "base/intern.h"

/* Names are kymo-TIME-TRIGGERS.pftrace, or kymo-TIME-TRIGGERS-uidN.pftrace for another user's. */
#define PREFIX "kymo-"
#define TIME_FORMAT "%Y%m%dT%H%M%S"
#define TIME_LENGTH (sizeof("20270102T030405.678Z") - 1)
#define USER_MARK "-uid"
#define EXTENSION ".pftrace"
#define PARTIAL ".kymo.partial"

#define STAMP_TEXT "kymo dump"
#define STAMP_TAG KYMO_PROTO_TAG(PB_PACKET_KYMO_DUMP, KYMO_WIRE_BYTES)

/* The packet that opens every dump: a file without it is never removed. */
static const struct {
    uint8_t packet_tag, packet_size, tag[3], text_size;
    char text[sizeof(STAMP_TEXT) - 1];
} stamp = {
    KYMO_PROTO_TAG(PB_TRACE_PACKET, KYMO_WIRE_BYTES),
    sizeof(stamp) - 2,
    { (STAMP_TAG & 0x7f) | 0x80, (STAMP_TAG >> 7 & 0x7f) | 0x80, STAMP_TAG >> 14 },
    sizeof(stamp.text),
    STAMP_TEXT,
};
_Static_assert(STAMP_TAG >> 14 && !(STAMP_TAG >> 21), "the tag is a varint of three bytes");

struct dump {
    char *name;
    uint64_t bytes;
    uid_t user;
    bool newest; /* of one of its triggers, for its user */
    bool in_use; /* someone holds a lock on it */
};

struct dumps {
    KYMO_ARRAY(struct dump) list;
    struct kymo_map bytes_by_user; /* plus one */
    uint64_t bytes;
};

static void dumps_deinit(struct dumps *dumps)
{
    KYMO_ARRAY_FOREACH(dump, &dumps->list)
        free(dump->name);
    free(dumps->list.items);
    kymo_map_deinit(&dumps->bytes_by_user);
}

static const char *triggers_of(const char *name)
{
    return name + strlen(PREFIX) + TIME_LENGTH + 1;
}

static int open_saved(const struct kymo_dump_folder *folder, const char *name)
{
    return openat(folder->dir, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
}

/* The size of the dump with this name, or 0 if the file is not one. */
static uint64_t size_of_dump(const struct kymo_dump_folder *folder, const char *name, bool *in_use)
{
    struct stat status;
    if (fnmatch(PREFIX "????????T??????.???Z-*" EXTENSION, name, 0) != 0 ||
        fstatat(folder->dir, name, &status, AT_SYMLINK_NOFOLLOW) < 0 || !S_ISREG(status.st_mode))
        return 0;
    KYMO_AUTO_CLOSE int fd = open_saved(folder, name);
    char head[sizeof(stamp)];
    if (read(fd, head, sizeof(head)) != sizeof(head) || memcmp(head, &stamp, sizeof(head)) != 0)
        return 0;
    struct flock lock = { .l_type = F_WRLCK };
    *in_use = fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    return (uint64_t)status.st_size;
}

static bool charge(struct dumps *dumps, uid_t user, uint64_t bytes)
{
    dumps->bytes += bytes;
    uint64_t before = kymo_map_get_number(&dumps->bytes_by_user, user);
    return kymo_map_put_number(&dumps->bytes_by_user, user, (before ? before : 1) + bytes);
}

static bool add_dump(struct dumps *dumps, const char *name, uint64_t bytes, bool in_use)
{
    const char *mark = strstr(triggers_of(name), USER_MARK);
    uid_t user = mark ? (uid_t)strtoul(mark + strlen(USER_MARK), NULL, 10) : 0;
    char *copy = KYMO_ARRAY_RESERVE(&dumps->list, 1) ? strdup(name) : NULL;
    if (!copy)
        return false;
    dumps->list.items[dumps->list.count++] = (struct dump){ copy, bytes, user, false, in_use };
    return charge(dumps, user, bytes);
}

static bool mark_newest(struct dumps *dumps)
{
    KYMO_AUTO(kymo_intern_deinit) struct kymo_intern seen = { 0 };
    for (size_t i = dumps->list.count; i--;) {
        struct dump *dump = &dumps->list.items[i];
        for (const char *trigger = triggers_of(dump->name);; trigger++) {
            char key[NAME_MAX + 16];
            int length = (int)strcspn(trigger, "+-.");
            bool added;
            snprintf(key, sizeof(key), "%u %.*s", dump->user, length, trigger);
            if (!kymo_intern_add(&seen, key, strlen(key), &added))
                return false;
            dump->newest |= added;
            trigger += length;
            if (*trigger != '+')
                break;
        }
    }
    return true;
}

/* Oldest first, which is the order of their names. */
static bool list_dumps(const struct kymo_dump_folder *folder, struct dumps *dumps)
{
    KYMO_AUTO_FREE struct dirent **entries = NULL;
    int count = scandirat(folder->dir, ".", &entries, NULL, alphasort);
    bool listed = count >= 0;
    for (int i = 0; i < count; i++) {
        bool in_use;
        uint64_t bytes = size_of_dump(folder, entries[i]->d_name, &in_use);
        listed = listed && (!bytes || add_dump(dumps, entries[i]->d_name, bytes, in_use));
        free(entries[i]);
    }
    return listed && mark_newest(dumps);
}

/* The oldest of the user who holds the most; a trigger's newest only when no other is left. */
static struct dump *next_to_remove(const struct dumps *dumps, const char *spared)
{
    struct dump *chosen = NULL;
    uint64_t chosen_held = 0;
    KYMO_ARRAY_FOREACH(dump, &dumps->list) {
        uint64_t held = kymo_map_get_number(&dumps->bytes_by_user, dump->user);
        if (dump->bytes && !dump->in_use && strcmp(dump->name, spared) != 0 &&
            (!chosen || (dump->newest == chosen->newest ? held > chosen_held : chosen->newest))) {
            chosen = dump;
            chosen_held = held;
        }
    }
    return chosen;
}

static void enforce_limit(const struct kymo_dump_folder *folder)
{
    KYMO_AUTO(dumps_deinit) struct dumps dumps = { 0 };
    if (!list_dumps(folder, &dumps))
        return;
    for (struct dump *dump;
         dumps.bytes > folder->limit_bytes && (dump = next_to_remove(&dumps, folder->name));) {
        unlinkat(folder->dir, dump->name, 0);
        charge(&dumps, dump->user, -dump->bytes);
        dump->bytes = 0;
    }
}

static struct kymo_dump_folder *folder_of(struct kymo_destination *destination)
{
    return KYMO_CONTAINER_OF(destination, struct kymo_dump_folder, destination);
}

/* Spares each trigger's newest dump, since the new one may not fit whatever is removed. */
static bool make_room(void *destination)
{
    const struct kymo_dump_folder *folder = folder_of(destination);
    int errnum = errno;
    KYMO_AUTO(dumps_deinit) struct dumps dumps = { 0 };
    bool is_full = errnum == ENOSPC || errnum == EDQUOT;
    struct dump *dump = is_full && list_dumps(folder, &dumps) ? next_to_remove(&dumps, "") : NULL;
    bool removed = dump && !dump->newest && unlinkat(folder->dir, dump->name, 0) == 0;
    errno = errnum;
    return removed;
}

static struct kymo_error *publish(struct kymo_dump_folder *folder)
{
    if (fsync(folder->fd) < 0 || renameat(folder->dir, PARTIAL, folder->dir, folder->name) < 0)
        return kymo_error_from_errno(errno, "cannot write a dump in %s", folder->path);
    folder->bytes = (uint64_t)lseek(folder->fd, 0, SEEK_CUR);
    kymo_close_fd(&folder->fd); /* listing the folder needs a descriptor too */
    enforce_limit(folder);
    fsync(folder->dir);
    return NULL;
}

static struct kymo_error *close_dump(struct kymo_destination *destination, bool complete)
{
    struct kymo_dump_folder *folder = folder_of(destination);
    struct kymo_error *err = complete ? publish(folder) : NULL;
    if (err || !complete)
        unlinkat(folder->dir, PARTIAL, 0);
    kymo_close_fd(&folder->fd);
    return err;
}

/* Finds the folder at `path`, after creating it and any missing one above it. */
static struct kymo_error *make_folders(const char *path, const struct kymo_user *owner, int *out)
{
    struct kymo_error *err = kymo_file_find(*path == '/' ? "/" : ".", out);
    for (const char *part = path; !err && *(part += strspn(part, "/"));
         part += strcspn(part, "/")) {
        KYMO_AUTO_CLOSE int parent = kymo_take_fd(out);
        KYMO_AUTO_FREE char *prefix = strndup(path, (size_t)(strchrnul(part, '/') - path));
        if (!prefix)
            return kymo_error_no_memory();
        const char *name = prefix + (part - path);
        if (mkdirat(parent, name, S_IRWXU) == 0) {
            KYMO_AUTO_CLOSE int fd = openat(parent, name, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
            kymo_user_give(owner, fd, S_IRWXU);
        } else if (errno != EEXIST) {
            return kymo_error_from_errno(errno, "cannot create the folder %s", prefix);
        }
        err = kymo_file_find(prefix, out);
    }
    return err;
}

static struct kymo_error *open_locked(const char *path, const struct kymo_user *owner, int *out)
{
    KYMO_AUTO_CLOSE int found = -1;
    struct kymo_error *err = make_folders(path, owner, &found);
    if (err)
        return err;

    KYMO_AUTO_CLOSE int dir = openat(found, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (dir < 0 || faccessat(dir, ".", W_OK | X_OK, AT_EACCESS) < 0)
        return kymo_error_from_errno(errno, "cannot save dumps in %s", path);
    if (flock(dir, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "another kymo watch saves its dumps in %s; choose another folder",
                                 path);
    *out = kymo_take_fd(&dir);
    return NULL;
}

/* Someone who collects the dumps may have removed the folder, or moved it away. */
static struct kymo_error *follow_path(const struct kymo_dump_folder *folder)
{
    struct stat held, named;
    if (fstat(folder->dir, &held) == 0 && stat(folder->path, &named) == 0 &&
        held.st_dev == named.st_dev && held.st_ino == named.st_ino)
        return NULL;
    KYMO_AUTO_CLOSE int dir = -1;
    struct kymo_error *err = open_locked(folder->path, folder->owner, &dir);
    /* The number stays, since the loop thread uses it meanwhile. */
    if (!err && dup3(dir, folder->dir, O_CLOEXEC) < 0)
        return kymo_error_from_errno(errno, "cannot save dumps in %s", folder->path);
    return err;
}

/*
 * Gives this thread, which ends with its dump, a copy of the table of descriptors without standard
 * input and output. A spare descriptor would not do: another thread could take its place first.
 */
static bool free_descriptors(void)
{
    return errno == EMFILE && fcntl(STDOUT_FILENO, F_GETFD) >= 0 &&
           syscall(SYS_close_range, STDIN_FILENO, STDOUT_FILENO, CLOSE_RANGE_UNSHARE) == 0;
}

static bool start_file(struct kymo_dump_folder *folder)
{
    unlinkat(folder->dir, PARTIAL, 0);
    kymo_close_fd(&folder->fd);
    folder->fd =
        openat(folder->dir, PARTIAL, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    return folder->fd >= 0 && kymo_fd_write_all(folder->fd, &stamp, sizeof(stamp));
}

static struct kymo_error *open_dump(struct kymo_destination *destination, int *fd,
                                    const char **name)
{
    struct kymo_dump_folder *folder = folder_of(destination);
    struct kymo_error *err = follow_path(folder);
    if (err)
        return err;
    while (!start_file(folder)) {
        if (free_descriptors() || make_room(destination))
            continue;
        err = kymo_error_from_errno(errno, "cannot write a dump in %s", folder->path);
        return kymo_error_first(err, close_dump(destination, false));
    }
    kymo_user_give(folder->owner, folder->fd, S_IRUSR | S_IWUSR);
    *fd = folder->fd;
    *name = "the dump";
    return NULL;
}

struct kymo_error *kymo_dump_folder_init(struct kymo_dump_folder *folder, const char *path,
                                         uint64_t limit_bytes, const struct kymo_user *owner)
{
    *folder = (struct kymo_dump_folder){
        .destination = { open_dump, close_dump, make_room },
        .owner = owner,
        .limit_bytes = limit_bytes,
        .dir = -1,
        .fd = -1,
    };
    struct kymo_error *err = open_locked(path, owner, &folder->dir);
    if (err)
        return err;
    if (!realpath(path, folder->path))
        return kymo_error_from_errno(errno, "cannot save dumps in %s", path);
    unlinkat(folder->dir, PARTIAL, 0); /* left by a recorder that was killed */
    return NULL;
}

void kymo_dump_folder_deinit(struct kymo_dump_folder *folder)
{
    kymo_close_fd(&folder->dir);
    kymo_close_fd(&folder->fd);
}

int kymo_dump_folder_hold(const struct kymo_dump_folder *folder)
{
    int fd = open_saved(folder, folder->name);
    /* Not flock(), which the hook may use itself. */
    fcntl(fd, F_OFD_SETLK, &(struct flock){ .l_type = F_RDLCK });
    return fd;
}

void kymo_dump_folder_name(struct kymo_dump_folder *folder, uint64_t time_ns, const char *triggers,
                           uid_t user)
{
    char mark[32] = "";
    if (user && user != folder->owner->uid)
        snprintf(mark, sizeof(mark), USER_MARK "%u", user);
    /* Another dump can have the name after the clock was set back, or within a millisecond. */
    do {
        snprintf(folder->name, sizeof(folder->name), PREFIX "%s-%s%s" EXTENSION,
                 kymo_wall_time(time_ns, TIME_FORMAT).text, triggers, mark);
        time_ns += KYMO_MILLISECOND;
    } while (faccessat(folder->dir, folder->name, F_OK, AT_SYMLINK_NOFOLLOW) == 0);
}
