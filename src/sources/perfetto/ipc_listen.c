/* Others may write to a socket's folder, so each step names a descriptor and not the path. */
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "base/file.h"
#include "sources/perfetto/ipc.h"

/* Less than an address holds, which leaves room for the way through /proc. */
#define FILE_NAME_MAX 80

static int open_socket(void)
{
    return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

/* The address of a file in a folder, or with no `name`, of the descriptor itself. */
static struct sockaddr_un address_at(int fd, const char *name)
{
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    snprintf(address.sun_path, sizeof(address.sun_path), "/proc/self/fd/%d%s%.*s", fd,
             name ? "/" : "", FILE_NAME_MAX, name ?: "");
    return address;
}

/* An O_PATH descriptor; -1 unless the file is itself a socket. */
static int open_socket_file(int folder, const char *name, struct stat *status)
{
    KYMO_AUTO_CLOSE int fd = openat(folder, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    return fd >= 0 && fstat(fd, status) == 0 && S_ISSOCK(status->st_mode) ? kymo_take_fd(&fd) : -1;
}

/* Whether the file is a socket that nothing listens on. */
static bool is_abandoned(int folder, const char *name)
{
    struct stat status;
    KYMO_AUTO_CLOSE int file = open_socket_file(folder, name, &status);
    KYMO_AUTO_CLOSE int probe = file < 0 ? -1 : open_socket();
    struct sockaddr_un address = address_at(file, NULL);
    return probe >= 0 && connect(probe, (struct sockaddr *)&address, sizeof(address)) < 0 &&
           errno == ECONNREFUSED;
}

/* The file is born with the socket's mode, less the umask. */
static bool bind_at(int socket, int folder, const char *name, mode_t mode)
{
    if (is_abandoned(folder, name))
        unlinkat(folder, name, 0);
    struct sockaddr_un address = address_at(folder, name);
    mode_t mask = umask(0);
    bool bound = fchmod(socket, mode) == 0 &&
                 bind(socket, (struct sockaddr *)&address, sizeof(address)) == 0;
    umask(mask);
    return bound;
}

/* Another file may have taken the socket's place by now. */
static bool give_to_group(int folder, const char *name, mode_t mode, gid_t group)
{
    struct stat status;
    KYMO_AUTO_CLOSE int file = open_socket_file(folder, name, &status);
    errno = ESTALE;
    return file >= 0 && status.st_uid == geteuid() && status.st_nlink == 1 &&
           !(status.st_mode & ALLPERMS & ~mode) &&
           fchownat(file, "", (uid_t)-1, group, AT_EMPTY_PATH) == 0;
}

static struct kymo_error *open_folder(const char *path, int *out)
{
    KYMO_AUTO_FREE char *folder = strndup(path, (size_t)(basename(path) - path));
    return folder ? kymo_file_find(folder, out) : kymo_error_no_memory();
}

static struct kymo_error *bind_path(int socket, const char *path, mode_t mode, gid_t group)
{
    KYMO_AUTO_CLOSE int folder = -1;
    struct kymo_error *err = open_folder(path, &folder);
    if (err)
        return kymo_error_wrap(err, "cannot listen on %s", path);
    if (!bind_at(socket, folder, basename(path), mode))
        return kymo_error_from_errno(errno, "cannot listen on %s", path);
    if (group == KYMO_IPC_NO_GROUP || give_to_group(folder, basename(path), mode, group))
        return NULL;
    err = kymo_error_from_errno(errno, "cannot give %s to group %u", path, group);
    unlinkat(folder, basename(path), 0);
    return err;
}

static struct kymo_error *bind_abstract(int socket, const char *name)
{
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    size_t length = strlen(name);
    memcpy(address.sun_path + 1, name + 1, length - 1);
    if (bind(socket, (struct sockaddr *)&address,
             (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length)) < 0)
        return kymo_error_from_errno(errno, "cannot listen on %s", name);
    return NULL;
}

struct kymo_error *kymo_ipc_listen(const char *name, mode_t mode, gid_t group, int *out)
{
    size_t most = sizeof((struct sockaddr_un){ 0 }.sun_path) - 1;
    if (!*name || strlen(name) > most || (*name != '@' && strlen(basename(name)) > FILE_NAME_MAX))
        return kymo_error_format(KYMO_ERROR_LIMIT,
                                 "give the socket '%s' a name of 1 to %zu bytes, with at most %d "
                                 "after its folder",
                                 name, most, FILE_NAME_MAX);
    KYMO_AUTO_CLOSE int fd = open_socket();
    if (fd < 0)
        return kymo_error_from_errno(errno, "cannot listen on %s", name);
    struct kymo_error *err =
        *name == '@' ? bind_abstract(fd, name) : bind_path(fd, name, mode, group);
    if (err)
        return err;
    if (listen(fd, SOMAXCONN) < 0)
        return kymo_error_from_errno(errno, "cannot listen on %s", name);
    *out = kymo_take_fd(&fd);
    return NULL;
}

void kymo_ipc_unlink(const char *name)
{
    KYMO_AUTO_CLOSE int folder = -1;
    if (*name != '@')
        kymo_error_destroy(open_folder(name, &folder));
    if (folder >= 0)
        unlinkat(folder, basename(name), 0);
}
