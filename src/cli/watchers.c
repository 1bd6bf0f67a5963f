#include "cli/watchers.h"

#include <limits.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/intern.h"
#include "base/units.h"
#include "cli/control_protocol.h"

/* A recorder that takes longer to give its status is taken to be stopped. */
#define STATUS_TIMEOUT_NS (5 * KYMO_SECOND)

static const char *dir;
static uint64_t pid;

const struct kymo_option kymo_watchers_options[] = {
    { "dir", 0, "DIR", "choose the recorder that saves its dumps here", kymo_option_text, &dir },
    { "pid", 'p', "PID", "choose the recorder that has, or that watches, this process id",
      kymo_option_count, &pid },
    { 0 },
};

/* `timeout_ns` holds for each later call too; 0 is none. -1, with errno set, on failure. */
static int connect_to(const char *name, uint64_t timeout_ns, int flags)
{
    struct sockaddr_un address;
    socklen_t length = kymo_control_address(name, &address);
    struct timeval timeout = kymo_timeval(timeout_ns);
    KYMO_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) < 0 ||
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) < 0 ||
        connect(fd, (struct sockaddr *)&address, length) < 0 || fcntl(fd, F_SETFL, 0) < 0)
        return -1;
    return kymo_take_fd(&fd);
}

/* A status holds the folder's absolute path, as valid UTF-8. The folder may be gone. */
static bool saves_in_dir(struct json_object *status)
{
    char folder[PATH_MAX];
    KYMO_AUTO_JSON struct json_object *wanted = kymo_json_string(realpath(dir, folder) ?: dir);
    return wanted && json_object_equal(wanted, json_object_object_get(status, "dir"));
}

static bool is_chosen(struct json_object *status)
{
    if (dir && !saves_in_dir(status))
        return false;
    return !pid || kymo_json_uint(status, "pid") == pid ||
           kymo_json_uint(status, "target_pid") == pid;
}

/*
 * Gets the status, unless the recorder is not ours to ask or does not answer. Anyone can name a
 * socket like a recorder's, so with `own_only` it waits only for those of root and this user.
 * Returns whether a try without that could do more.
 */
static bool probe(struct kymo_watcher *watcher, uint64_t timeout_ns, bool own_only)
{
    KYMO_AUTO_CLOSE int fd = connect_to(watcher->address, timeout_ns, own_only ? SOCK_NONBLOCK : 0);
    if (fd < 0)
        return errno == EAGAIN;
    watcher->user = kymo_control_peer(fd);
    bool is_own = watcher->user == 0 || watcher->user == geteuid();
    bool may_ask = is_own || (geteuid() == 0 && (dir || pid));
    if (!may_ask || (own_only && !is_own))
        return may_ask;
    KYMO_AUTO_JSON struct json_object *request = json_tokener_parse("{\"request\":\"status\"}");
    if (kymo_control_send(fd, request))
        watcher->status = kymo_control_receive(fd);
    return false;
}

/* The sockets whose names fit the options. */
static struct kymo_error *list_sockets(struct kymo_watchers *out)
{
    KYMO_AUTO_BUFFER struct kymo_buffer sockets = { 0 };
    struct kymo_error *err = kymo_file_read(AT_FDCWD, "/proc/net/unix", KYMO_GIB, &sockets);
    if (err)
        return err;
    char resolved[PATH_MAX];
    const char *folder = dir && realpath(dir, resolved) ? resolved : dir;

    /* A recorder's connections are listed under its name too. */
    KYMO_AUTO(kymo_intern_deinit) struct kymo_intern names = { 0 };
    for (const char *at = kymo_buffer_text(&sockets);
         (at = strstr(at, " @" KYMO_CONTROL_PREFIX));) {
        at += strlen(" @");
        struct kymo_watcher watcher = { 0 };
        snprintf(watcher.address, sizeof(watcher.address), "%.*s", (int)strcspn(at, "\n"), at);
        bool is_new;
        if (kymo_control_name_fits(watcher.address, folder, (pid_t)pid) &&
            (!kymo_intern_add(&names, watcher.address, strlen(watcher.address), &is_new) ||
             (is_new && !KYMO_ARRAY_PUSH(out, watcher))))
            return kymo_error_no_memory();
    }
    return NULL;
}

/* Takes the status. `chosen` has room. */
static void sort_out(struct kymo_watcher *watcher, struct kymo_watchers *chosen, size_t *silent)
{
    *silent -= watcher->status != NULL;
    if (watcher->status && is_chosen(watcher->status))
        chosen->items[chosen->count++] = *watcher;
    else
        json_object_put(watcher->status);
    watcher->status = NULL;
}

struct kymo_error *kymo_watchers_find(struct kymo_watchers *watchers)
{
    KYMO_AUTO(kymo_watchers_deinit) struct kymo_watchers sockets = { 0 };
    struct kymo_error *err = list_sockets(&sockets);
    if (err || !KYMO_ARRAY_RESERVE(watchers, sockets.count))
        return err ?: kymo_error_no_memory();

    size_t silent = sockets.count, doubtful = 0;
    KYMO_ARRAY_FOREACH(socket, &sockets) {
        if (probe(socket, STATUS_TIMEOUT_NS, true))
            sockets.items[doubtful++] = *socket;
        sort_out(socket, watchers, &silent);
    }
    /* The others matter only if none of our own will do, and they share one timeout. */
    sockets.count = watchers->count ? 0 : doubtful;
    KYMO_ARRAY_FOREACH(socket, &sockets) {
        probe(socket, STATUS_TIMEOUT_NS / doubtful + KYMO_MICROSECOND, false);
        sort_out(socket, watchers, &silent);
    }
    if (watchers->count)
        return NULL;
    return kymo_error_format(KYMO_ERROR_NOT_FOUND, "found no %sflight recorder of yours; %s",
                             dir || pid ? "such " : "",
                             !silent     ? "start one with kymo watch --dir DIR"
                             : geteuid() ? "one that runs is stopped or another user's: try sudo"
                                         : "one that runs is stopped or another user's: name it "
                                           "with --dir or --pid");
}

void kymo_watchers_deinit(struct kymo_watchers *watchers)
{
    KYMO_ARRAY_FOREACH(watcher, watchers)
        json_object_put(watcher->status);
    free(watchers->items);
}

struct kymo_error *kymo_watcher_ask(const struct kymo_watcher *watcher, struct json_object *request,
                                    struct json_object **reply)
{
    KYMO_AUTO_CLOSE int fd = connect_to(watcher->address, 0, 0);
    bool sent = kymo_control_peer(fd) == watcher->user && kymo_control_send(fd, request);
    *reply = sent ? kymo_control_receive(fd) : NULL;
    if (!*reply)
        return kymo_error_format(KYMO_ERROR_OTHER, "the flight recorder ended before it answered");
    const char *failure = kymo_json_text(*reply, "error");
    return *failure ? kymo_error_format(KYMO_ERROR_OTHER, "%s", failure) : NULL;
}
