#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "sources/perfetto/ipc.h"

static int open_socket(void)
{
    return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

/* Whether the path holds a socket that nothing listens on. */
static bool is_abandoned(const struct sockaddr_un *address, socklen_t size)
{
    struct stat status;
    if (lstat(address->sun_path, &status) < 0 || !S_ISSOCK(status.st_mode))
        return false;
    KYMO_AUTO_CLOSE int probe = open_socket();
    return probe >= 0 && connect(probe, (const struct sockaddr *)address, size) < 0 &&
           errno == ECONNREFUSED;
}

struct kymo_error *kymo_ipc_listen(const char *name, mode_t mode, int *out)
{
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    size_t length = strlen(name);
    if (!length || length >= sizeof(address.sun_path))
        return kymo_error_format(KYMO_ERROR_LIMIT, "give the socket '%s' a name of 1 to %zu bytes",
                                 name, sizeof(address.sun_path) - 1);
    bool is_path = *name != '@';
    memcpy(address.sun_path + !is_path, name + !is_path, length - !is_path);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length);

    if (is_path && is_abandoned(&address, size))
        unlink(name);
    KYMO_AUTO_CLOSE int fd = open_socket();
    /* Nobody can connect before listen(), so the mode is in time. The umask would cut fchmod's. */
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, size) < 0 ||
        (is_path && fchmodat(AT_FDCWD, name, mode, AT_SYMLINK_NOFOLLOW) < 0) ||
        listen(fd, SOMAXCONN) < 0)
        return kymo_error_from_errno(errno, "cannot listen on %s", name);
    *out = kymo_take_fd(&fd);
    return NULL;
}
