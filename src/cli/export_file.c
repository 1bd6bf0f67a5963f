#include "cli/export_file.h"

#include <inttypes.h>
#include <limits.h>
#include <regex.h>
#include <signal.h>
#include <sys/stat.h>

#include "analysis/view/html.h"
#include "base/file.h"
#include "base/shortage.h"
#include "cli/command.h"
#include "cli/target_options.h"

#define PRIVATE (S_IRUSR | S_IWUSR)

static const struct kymo_export_file *volatile unfinished;

static void remove_unfinished(int number)
{
    if (unfinished)
        unlinkat(unfinished->dir, unfinished->temporary, 0);
    raise(number);
}

static void remove_on_signals(const struct kymo_export_file *file)
{
    static const int numbers[] = { SIGINT, SIGTERM, SIGHUP };
    struct sigaction action = { .sa_handler = remove_unfinished, .sa_flags = SA_RESETHAND }, old;
    unfinished = file;
    for (size_t i = 0; i < KYMO_COUNT(numbers); i++)
        if (sigaction(numbers[i], NULL, &old) == 0 && old.sa_handler == SIG_DFL)
            sigaction(numbers[i], &action, NULL);
}

/* Fills `status`. */
static struct kymo_error *refuse_input(int fd, const char *name, const char *const *traces,
                                       struct stat *status)
{
    if (fstat(fd, status) != 0)
        return kymo_error_from_errno(errno, "cannot write %s", name);
    for (struct stat input; *traces; traces++)
        if (stat(*traces, &input) == 0 && input.st_dev == status->st_dev &&
            input.st_ino == status->st_ino)
            return kymo_error_format(KYMO_ERROR_INVALID,
                                     "%s is the trace being read; choose another name", name);
    return NULL;
}

static struct kymo_error *refuse_other_kind(const struct kymo_export_file *file,
                                            const struct kymo_export_kind *kind)
{
    static char head[64 * KYMO_KIB];
    ssize_t size = pread(file->fd, head, sizeof(head) - 1, 0);
    if (size < 0)
        return kymo_error_from_errno(errno, "cannot read %s", file->name);
    head[size] = 0;
    regex_t signature;
    if (regcomp(&signature, kind->signature, REG_EXTENDED | REG_NOSUB) != 0)
        return kymo_error_no_memory();
    bool matches = !size || regexec(&signature, head, 0, NULL, 0) == 0;
    regfree(&signature);
    return matches ? NULL
                   : kymo_error_format(KYMO_ERROR_INVALID,
                                       "%s exists and is not %s; remove it or choose another name",
                                       file->name, kind->noun);
}

static struct kymo_error *create(struct kymo_export_file *file, const char *path)
{
    struct kymo_user user;
    KYMO_AUTO_FREE char *folder = strndup(path, (size_t)(basename(path) - path));
    KYMO_AUTO_FREE char *temporary = malloc(sizeof("kymo-0123456789abcdef.part"));
    file->base = strdup(basename(path));
    if (!folder || !temporary || !file->base)
        return kymo_error_no_memory();
    struct kymo_error *err = kymo_user_resolve(&user);
    if (!err)
        err = kymo_file_find(folder, &file->dir);
    if (err)
        return kymo_error_wrap(err, "cannot create %s", file->name);

    sprintf(temporary, "kymo-%016" PRIx64 ".part", kymo_hash_u64((uint64_t)getpid()));
    file->fd = openat(file->dir, temporary, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, PRIVATE);
    if (file->fd < 0)
        return kymo_error_from_errno(errno, "cannot create %s", file->name);
    file->temporary = KYMO_TAKE_PTR(temporary);
    remove_on_signals(file);
    kymo_user_give(&user, file->fd, PRIVATE);
    return NULL;
}

/* Rows of a private trace must not become readable by being added to a file that others read. */
static struct kymo_error *narrow(const struct kymo_export_file *file, const struct stat *status,
                                 const char *const *traces)
{
    mode_t mode = status->st_mode & ALLPERMS;
    for (struct stat input; *traces; traces++)
        if (stat(*traces, &input) == 0 && !(input.st_mode & S_IROTH))
            mode &= (input.st_mode & S_IRGRP) && input.st_gid == status->st_gid ? S_IRWXU | S_IRWXG
                                                                                : S_IRWXU;
    if (mode == (status->st_mode & ALLPERMS))
        return NULL;
    if (fchmod(file->fd, mode) != 0)
        return kymo_error_from_errno(errno, "cannot make %s as private as the trace", file->name);
    kymo_say("%s now has mode %o, to be as private as the trace", file->name, mode);
    return NULL;
}

static struct kymo_error *refuse_planted(const struct kymo_export_file *file, int found,
                                         const struct kymo_export_kind *kind)
{
    struct kymo_user user;
    struct kymo_error *err = kymo_user_resolve(&user);
    err = err ?: kymo_user_check_output(&user, found, file->name);

    /* SQLite reads, and writes to, whatever has these names beside a database. */
    static const char *const companions[] = { "-journal", "-wal", "-shm" };
    char path[PATH_MAX + sizeof("-journal")];
    if (err || !kind->is_added_to || !realpath(file->name, path))
        return err;
    char *end = path + strlen(path);
    for (size_t i = 0; !err && i < KYMO_COUNT(companions); i++) {
        stpcpy(end, companions[i]);
        KYMO_AUTO_CLOSE int fd = open(path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        err = fd < 0 ? NULL : kymo_user_check_output(&user, fd, path);
    }
    return err;
}

static struct kymo_error *open_existing(struct kymo_export_file *file, int found,
                                        const struct kymo_export_kind *kind,
                                        const char *const *traces)
{
    struct stat status, output;
    struct kymo_error *err = refuse_input(found, file->name, traces, &status);
    if (err)
        return err;
    bool is_regular = S_ISREG(status.st_mode);
    if (!is_regular && kind->is_added_to)
        return kymo_error_format(KYMO_ERROR_INVALID, "%s needs a regular file, and %s is not one",
                                 kind->noun, file->name);
    if (!kind->is_added_to && fstat(STDOUT_FILENO, &output) == 0 &&
        output.st_dev == status.st_dev && output.st_ino == status.st_ino) {
        file->fd = dup(STDOUT_FILENO);
        return file->fd < 0 ? kymo_error_from_errno(errno, "cannot write %s", file->name) : NULL;
    }

    /* Anything else is replaced by a new file, which its old owner cannot reach. */
    if ((!is_regular || kind->is_added_to) && (err = refuse_planted(file, found, kind)))
        return err;

    char same_file[32];
    snprintf(same_file, sizeof(same_file), "/proc/self/fd/%d", found);
    file->fd = open(same_file, (is_regular ? O_RDWR : O_WRONLY) | O_CLOEXEC | O_NOCTTY);
    if (file->fd < 0)
        return kymo_error_from_errno(errno, "cannot write %s", file->name);
    err = is_regular ? refuse_other_kind(file, kind) : NULL;
    if (err || !is_regular)
        return err;
    if (kind->is_added_to)
        return narrow(file, &status, traces);

    kymo_close_fd(&file->fd);
    KYMO_AUTO_FREE char *target = realpath(same_file, NULL);
    file->replaces = true;
    return target ? create(file, target)
                  : kymo_error_from_errno(errno, "cannot replace %s", file->name);
}

struct kymo_error *kymo_export_file_init(struct kymo_export_file *file, const char *path,
                                         const struct kymo_export_kind *kind,
                                         const char *const *traces)
{
    bool is_standard = !path || strcmp(path, "-") == 0;
    *file = (struct kymo_export_file){ .fd = -1,
                                       .dir = -1,
                                       .name = is_standard ? "standard output" : path };
    if (is_standard && (kind->is_added_to || (!kind->is_text && isatty(STDOUT_FILENO))))
        return kymo_error_format(KYMO_ERROR_INVALID, "%s needs a file; name one with -o",
                                 kind->noun);
    if (is_standard)
        return open_existing(file, STDOUT_FILENO, kind, traces);
    if (!*basename(path))
        return kymo_error_format(KYMO_ERROR_INVALID, "'%s' is not the name of a file", path);

    KYMO_AUTO_CLOSE int found = -1;
    struct kymo_error *err = kymo_file_find(path, &found);
    if (!err)
        return open_existing(file, found, kind, traces);
    if (err->errnum != ENOENT)
        return err;
    kymo_error_destroy(err);
    return create(file, path);
}

struct kymo_error *kymo_export_file_commit(struct kymo_export_file *file)
{
    if (close(kymo_take_fd(&file->fd)) != 0)
        return kymo_error_from_errno(errno, "cannot write %s", file->name);
    if (!file->temporary || kymo_shortage_count())
        return kymo_shortage_error();
    struct stat status;
    if (!file->replaces && fstatat(file->dir, file->base, &status, AT_SYMLINK_NOFOLLOW) == 0)
        return kymo_error_from_errno(EEXIST, "cannot create %s", file->name);
    if (renameat(file->dir, file->temporary, file->dir, file->base) != 0)
        return kymo_error_from_errno(errno, "cannot create %s", file->name);
    unfinished = NULL;
    free(KYMO_TAKE_PTR(file->temporary));
    return NULL;
}

void kymo_export_file_deinit(struct kymo_export_file *file)
{
    if (file->temporary)
        unlinkat(file->dir, file->temporary, 0);
    unfinished = NULL;
    kymo_close_fd(&file->fd);
    kymo_close_fd(&file->dir);
    free(file->temporary);
    free(file->base);
}

void kymo_export_say_notices(const struct kymo_summary *summary)
{
    KYMO_AUTO_BUFFER struct kymo_buffer notices = { 0 };
    kymo_summary_notices(summary, &notices);
    for (const char *line = kymo_buffer_text(&notices); *line; line = strchr(line, '\n') + 1)
        kymo_say("%s: %.*s", summary->path, (int)strcspn(line, "\n"), line);
}

struct kymo_error *kymo_export_file_save_html(const char *path, const struct kymo_summary *summary)
{
    static const struct kymo_export_kind kind = { .noun = "one of kymo's pages",
                                                  .signature = "^<!doctype html>\n<!-- kymo",
                                                  .is_text = true };
    KYMO_AUTO_BUFFER struct kymo_buffer page = { 0 };
    KYMO_AUTO(kymo_export_file_deinit) struct kymo_export_file file;
    struct kymo_error *err =
        kymo_export_file_init(&file, path, &kind, (const char *[]){ summary->path, NULL });
    if (!err)
        err = kymo_html_render(summary, &page);
    if (err)
        return err;
    if (!kymo_fd_write_all(file.fd, page.data, page.size))
        return kymo_error_from_errno(errno, "cannot write %s", file.name);
    kymo_export_say_notices(summary);
    return kymo_export_file_commit(&file);
}
