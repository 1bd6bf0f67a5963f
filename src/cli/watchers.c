#include "cli/watchers.h"

#include <limits.h>

#include "base/file.h"
#include "base/intern.h"
#include "base/units.h"
#include "cli/control_protocol.h"

/* A recorder that takes longer to give its status is taken to be stopped. */
#define STATUS_TIMEOUT_SECONDS 5

static const char *dir;
static uint64_t pid;

const struct kymo_option kymo_watchers_options[] = {
    { "dir", 0, "DIR", "choose the recorder that saves its dumps here", kymo_option_text, &dir },
    { "pid", 'p', "PID", "choose the recorder that has, or that watches, this process id",
      kymo_option_count, &pid },
    { 0 },
};

/* Connects, with a timeout on everything that follows if `seconds` is not 0; -1 on failure. */
static int connect_to(const char *name, time_t seconds)
{
    struct sockaddr_un address;
    socklen_t length = kymo_control_address(name, &address);
    struct timeval timeout = { .tv_sec = seconds };
    KYMO_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) < 0 ||
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) < 0 ||
        connect(fd, (struct sockaddr *)&address, length) < 0)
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

/* Gets the status, unless the recorder is not ours to ask or does not answer. */
static void probe(struct kymo_watcher *watcher)
{
    KYMO_AUTO_CLOSE int fd = connect_to(watcher->address, STATUS_TIMEOUT_SECONDS);
    watcher->user = kymo_control_peer(fd);
    bool trusted =
        watcher->user == 0 || watcher->user == geteuid() || (geteuid() == 0 && (dir || pid));
    KYMO_AUTO_JSON struct json_object *request = json_tokener_parse("{\"request\":\"status\"}");
    if (fd >= 0 && trusted && kymo_control_send(fd, request))
        watcher->status = kymo_control_receive(fd);
}

struct kymo_error *kymo_watchers_find(struct kymo_watchers *watchers)
{
    KYMO_AUTO_BUFFER struct kymo_buffer sockets = { 0 };
    struct kymo_error *err = kymo_file_read(AT_FDCWD, "/proc/net/unix", KYMO_GIB, &sockets);
    if (err)
        return err;

    /* A recorder's connections are listed under its name too. */
    KYMO_AUTO(kymo_intern_deinit) struct kymo_intern names = { 0 };
    unsigned silent = 0;
    for (const char *at = kymo_buffer_text(&sockets);
         (at = strstr(at, " @" KYMO_CONTROL_PREFIX));) {
        at += strlen(" @");
        struct kymo_watcher watcher = { 0 };
        snprintf(watcher.address, sizeof(watcher.address), "%.*s", (int)strcspn(at, "\n"), at);
        bool is_new;
        if (!kymo_intern_add(&names, watcher.address, strlen(watcher.address), &is_new) ||
            !KYMO_ARRAY_RESERVE(watchers, 1))
            return kymo_error_no_memory();
        if (is_new)
            probe(&watcher);
        silent += is_new && !watcher.status;
        if (watcher.status && is_chosen(watcher.status))
            watchers->items[watchers->count++] = watcher;
        else
            json_object_put(watcher.status);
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
    KYMO_AUTO_CLOSE int fd = connect_to(watcher->address, 0);
    bool sent = kymo_control_peer(fd) == watcher->user && kymo_control_send(fd, request);
    *reply = sent ? kymo_control_receive(fd) : NULL;
    if (!*reply)
        return kymo_error_format(KYMO_ERROR_OTHER, "the flight recorder ended before it answered");
    const char *failure = kymo_json_text(*reply, "error");
    return *failure ? kymo_error_format(KYMO_ERROR_OTHER, "%s", failure) : NULL;
}
