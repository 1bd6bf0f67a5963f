#include "shm/protocol.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct flock lock_range(enum kymo_lock lock)
{
    return (struct flock){ .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = lock, .l_len = 1 };
}

bool kymo_lock_take(int fd, enum kymo_lock lock)
{
    struct flock range = lock_range(lock);
    return fcntl(fd, F_OFD_SETLK, &range) == 0;
}

void kymo_lock_release(int fd, enum kymo_lock lock)
{
    struct flock range = lock_range(lock);
    range.l_type = F_UNLCK;
    fcntl(fd, F_OFD_SETLK, &range);
}

bool kymo_lock_is_held(int fd, enum kymo_lock lock)
{
    struct flock range = lock_range(lock);
    return fcntl(fd, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

int64_t kymo_boottime_offset_ns(void)
{
    static const char label[] = "boottime";
    char text[128] = "";
    int fd = open("/proc/self/timens_offsets", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    char *at = read(fd, text, sizeof(text) - 1) > 0 ? strstr(text, label) : NULL;
    close(fd);
    if (!at)
        return 0;
    int64_t seconds = strtoll(at + strlen(label), &at, 10);
    return seconds * 1000000000 + strtoll(at, NULL, 10);
}

bool kymo_categories_select(const char list[KYMO_CATEGORIES_SIZE], const char *category)
{
    bool matched = false, selected = true;
    const char *end = list + strnlen(list, KYMO_CATEGORIES_SIZE);
    for (const char *at = list, *comma; at < end; at = comma + 1) {
        comma = memchr(at, ',', (size_t)(end - at));
        comma = comma ? comma : end;
        if (comma == at)
            continue;
        bool includes = *at != '-';
        at += !includes;
        bool is_prefix = comma > at && comma[-1] == '*';
        size_t size = (size_t)(comma - at) - is_prefix;
        if (strnlen(category, size + !is_prefix) == size && memcmp(category, at, size) == 0) {
            matched = true;
            selected = includes;
        } else if (includes && !matched) {
            selected = false;
        }
    }
    return selected;
}

socklen_t kymo_socket_address(enum kymo_socket which, uint32_t number, struct sockaddr_un *out)
{
    static const char names[][16] = { "kymo-recording-", "kymo-machine-", "kymo-bell-",
                                      "kymo-door-", "kymo-group-" };
    *out = (struct sockaddr_un){ .sun_family = AF_UNIX };
    /* No snprintf: this runs after a fork and in signal handlers. */
    char *at = mempcpy(out->sun_path + 1, names[which], strlen(names[which]));
    for (int shift = 28; shift >= 0; shift -= 4)
        *at++ = "0123456789abcdef"[number >> shift & 15];
    return (socklen_t)(at - (char *)out);
}

int kymo_socket_connect(enum kymo_socket which, uint32_t number)
{
    struct sockaddr_un address;
    socklen_t size = kymo_socket_address(which, number, &address);
    int type = which == KYMO_SOCKET_BELL ? SOCK_DGRAM : SOCK_SEQPACKET;
    int fd = socket(AF_UNIX, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, size)) {
        int cause = errno;
        close(fd);
        errno = cause;
        return -1;
    }
    return fd;
}

uint32_t kymo_door_recorder(void)
{
    struct sockaddr_un found = { 0 }, wanted;
    socklen_t size = sizeof(found) - 1;
    if (getsockname(KYMO_DOOR_FD, (struct sockaddr *)&found, &size) ||
        size != kymo_socket_address(KYMO_SOCKET_DOOR, 0, &wanted))
        return 0;
    uint32_t recorder = (uint32_t)strtoul((char *)&found + size - 8, NULL, 16);
    kymo_socket_address(KYMO_SOCKET_DOOR, recorder, &wanted);
    return memcmp(&found, &wanted, size) == 0 ? recorder : 0;
}

bool kymo_socket_ring(uint32_t recorder)
{
    int fd = kymo_socket_connect(KYMO_SOCKET_BELL, recorder);
    if (fd >= 0) {
        send(fd, "", 1, MSG_NOSIGNAL);
        close(fd);
        return true;
    }
    return recorder && kymo_door_recorder() == recorder &&
           (send(KYMO_DOOR_FD, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT) > 0 || errno == EAGAIN);
}
