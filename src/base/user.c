#include "base/user.h"

#include <sys/stat.h>
#include <unistd.h>

bool kymo_user_give(const struct kymo_user *user, int fd, mode_t mode)
{
    return fchmod(fd, mode) == 0 && fchown(fd, user->uid, user->gid) == 0;
}
