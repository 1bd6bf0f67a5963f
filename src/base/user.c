#include "base/user.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

bool kymo_user_give(const struct kymo_user *user, int fd, mode_t mode)
{
    return fchmod(fd, mode) == 0 && fchown(fd, user->uid, user->gid) == 0;
}

struct kymo_error *kymo_user_check_output(const struct kymo_user *user, int fd, const char *name)
{
    struct stat status, output;
    struct statfs system;
    if (fstat(fd, &status) < 0 || fstatfs(fd, &system) < 0)
        return kymo_error_from_errno(errno, "cannot write %s", name);
    bool is_friend = status.st_uid == 0 || status.st_uid == geteuid() || status.st_uid == user->uid;
    /* Only root makes devices, and whoever started kymo chose its pipes and its standard output. */
    bool was_given = S_ISCHR(status.st_mode) || system.f_type == PIPEFS_MAGIC ||
                     (fstat(STDOUT_FILENO, &output) == 0 && output.st_dev == status.st_dev &&
                      output.st_ino == status.st_ino);
    if (is_friend || was_given)
        return NULL;
    return kymo_error_format(KYMO_ERROR_PERMISSION,
                             "%s exists and is another user's; remove it or choose another name",
                             name);
}
