#include "cli/control_protocol.h"

#include <inttypes.h>
#include <libdeflate.h>
#include <stdio.h>
#include <string.h>

#include "base/hash.h"
#include "base/shortage.h"
#include "base/units.h"
#include "recorder/foreign.h"

#define MESSAGE_MAX (128 * KYMO_KIB)

static uint32_t checksum(const char *dir)
{
    return libdeflate_crc32(0, dir, strlen(dir));
}

void kymo_control_name(const char *dir, pid_t target, char name[KYMO_CONTROL_NAME_SIZE])
{
    /* The last part cannot be guessed, so no one can take the name first. */
    snprintf(name, KYMO_CONTROL_NAME_SIZE, KYMO_CONTROL_PREFIX "p%d/p%d/d%08x/%016" PRIx64,
             getpid(), target, checksum(dir), kymo_hash_u64(0));
}

bool kymo_control_name_fits(const char *name, const char *dir, pid_t pid)
{
    char by_dir[16], by_pid[16];
    snprintf(by_dir, sizeof(by_dir), "/d%08x/", dir ? checksum(dir) : 0);
    snprintf(by_pid, sizeof(by_pid), "/p%d/", pid);
    return (!dir || strstr(name, by_dir)) && (!pid || strstr(name, by_pid));
}

socklen_t kymo_control_address(const char *name, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){ .sun_family = AF_UNIX };
    size_t length = strnlen(name, sizeof(address->sun_path) - 1);
    memcpy(address->sun_path + 1, name, length);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
}

uid_t kymo_control_peer(int fd)
{
    struct ucred peer;
    socklen_t size = sizeof(peer);
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.uid : (uid_t)-1;
}

bool kymo_control_send(int fd, struct json_object *message)
{
    const char *text = kymo_json_print(message, JSON_C_TO_STRING_PLAIN);
    return text && send(fd, text, strlen(text), MSG_NOSIGNAL) >= 0;
}

struct json_object *kymo_control_receive(int fd)
{
    char text[MESSAGE_MAX + 1];
    ssize_t size = TEMP_FAILURE_RETRY(
        kymo_foreign_receive(fd, kymo_control_peer(fd), text, MESSAGE_MAX, NULL));
    if (size <= 0)
        return NULL;
    text[size] = '\0';
    errno = 0;
    struct json_object *message = json_tokener_parse(text);
    if (!message)
        kymo_shortage_note(errno);
    return message;
}
