#include "analysis/view/server.h"

#include <ctype.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>

#include "analysis/view/peer.h"

#define HOSTED_ORIGIN "https://ui.perfetto.dev"
#define OWN_ORIGIN "http://" KYMO_VIEW_ADDRESS
#define UI_PREFIX "ui/"
#define REQUEST_LIMIT 16384
#define FORBIDDEN 403

struct kymo_view_server {
    struct kymo_view_options options;
    struct evhttp *http;
    int trace, ui_folder;
    char root[sizeof("/0123456789abcdef0123456789abcdef/")]; /* the token */
    char name[NAME_MAX + 1];                                 /* of the trace, under it */
    char *url;
};

static const char *header(struct evhttp_request *request, const char *name)
{
    const char *value = evhttp_find_header(evhttp_request_get_input_headers(request), name);
    return value ? value : "";
}

static void add_header(struct evhttp_request *request, const char *name, const char *value)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), name, value);
}

static struct kymo_error *check_sender(const struct kymo_view_server *server,
                                       struct evhttp_request *request)
{
    struct bufferevent *stream =
        evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    uid_t user;
    struct kymo_error *err = kymo_peer_user(bufferevent_getfd(stream), &user);
    if (err)
        return err;
    if (user != server->options.user && user != 0)
        return kymo_error_format(KYMO_ERROR_PERMISSION, "it came from another user, uid %u", user);
    if (strcmp(header(request, "Host"), KYMO_VIEW_ADDRESS) != 0)
        return kymo_error_format(KYMO_ERROR_PERMISSION, "its Host is not " KYMO_VIEW_ADDRESS);
    return NULL;
}

static struct kymo_error *check_origin(const struct kymo_view_server *server,
                                       struct evhttp_request *request)
{
    bool is_hosted = server->ui_folder < 0;
    const char *wanted = is_hosted ? HOSTED_ORIGIN : OWN_ORIGIN;
    const char *origin = header(request, "Origin");
    /* Browsers send no Origin to a page's own server. */
    if (strcmp(origin, wanted) == 0 || (!is_hosted && !*origin))
        return NULL;
    return kymo_error_format(KYMO_ERROR_PERMISSION, "its Origin is not %s", wanted);
}

/* Takes as long however much of the token is right. */
static bool has_token(const struct kymo_view_server *server, const char *path)
{
    size_t size = strlen(server->root);
    if (strlen(path) < size)
        return false;
    unsigned difference = 0;
    for (size_t i = 0; i < size; i++)
        difference |= (unsigned)(path[i] ^ server->root[i]);
    return !difference;
}

/* Takes `fd`. */
static void reply_with_file(struct evhttp_request *request, int fd, uint64_t size, const char *type)
{
    struct evbuffer *body = evhttp_request_get_output_buffer(request);
    evbuffer_set_flags(body, EVBUFFER_FLAG_DRAINS_TO_FD);
    bool added = fd >= 0 && evbuffer_add_file(body, fd, 0, (ev_off_t)size) == 0;
    add_header(request, "Content-Type", type);
    add_header(request, "Cache-Control", "no-store");
    add_header(request, "X-Content-Type-Options", "nosniff");
    add_header(request, "Cross-Origin-Resource-Policy", "same-origin");
    add_header(request, "Referrer-Policy", "no-referrer");
    evhttp_send_reply(request, added ? HTTP_OK : HTTP_INTERNAL, NULL, NULL);
}

static void on_sent(struct evhttp_request *request, void *context)
{
    const struct kymo_view_server *server = context;
    if (evhttp_request_get_response_code(request) == HTTP_OK)
        server->options.sent(server->options.context);
}

static void serve_trace(struct kymo_view_server *server, struct evhttp_request *request)
{
    if (server->ui_folder < 0)
        add_header(request, "Access-Control-Allow-Origin", HOSTED_ORIGIN);
    if (evhttp_request_get_command(request) == EVHTTP_REQ_OPTIONS) {
        /* Some versions of Chrome ask before a public site may reach a local address. */
        add_header(request, "Access-Control-Allow-Private-Network", "true");
        evhttp_send_reply(request, HTTP_NOCONTENT, NULL, NULL);
        return;
    }
    evhttp_request_set_on_complete_cb(request, on_sent, server);
    reply_with_file(request, fcntl(server->trace, F_DUPFD_CLOEXEC, 0), server->options.size,
                    "application/octet-stream");
}

static const char *media_type(const char *name)
{
    static const char *const types[][2] = {
        { ".html", "text/html; charset=utf-8" },
        { ".js", "text/javascript; charset=utf-8" },
        { ".css", "text/css; charset=utf-8" },
        { ".json", "application/json" },
        { ".wasm", "application/wasm" },
        { ".png", "image/png" },
        { ".svg", "image/svg+xml" },
        { ".woff2", "font/woff2" },
    };
    const char *ending = strrchr(name, '.');
    for (size_t i = 0; ending && i < KYMO_COUNT(types); i++)
        if (strcmp(ending, types[i][0]) == 0)
            return types[i][1];
    return "application/octet-stream";
}

static void serve_ui(const struct kymo_view_server *server, struct evhttp_request *request,
                     const char *path)
{
    KYMO_AUTO_FREE char *name = evhttp_uridecode(*path ? path : "index.html", false, NULL);
    bool is_inside = name && *name != '/' && *name != '.' && !strstr(name, "/.");
    KYMO_AUTO_CLOSE int fd =
        is_inside ? openat(server->ui_folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    struct stat status;
    if (fd >= 0 && fstat(fd, &status) == 0 && S_ISREG(status.st_mode))
        reply_with_file(request, kymo_take_fd(&fd), (uint64_t)status.st_size, media_type(name));
    else
        evhttp_send_error(request, HTTP_NOTFOUND, NULL);
}

static void on_request(struct evhttp_request *request, void *context)
{
    struct kymo_view_server *server = context;
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    /* The UI probes this port for a trace processor, and must hear that there is none. */
    if (!path || !has_token(server, path)) {
        evhttp_send_error(request, HTTP_NOTFOUND, NULL);
        return;
    }
    path += strlen(server->root);
    struct kymo_error *err = check_sender(server, request);
    if (!err)
        err = check_origin(server, request);
    if (err) {
        server->options.refused(server->options.context, err->message);
        evhttp_send_error(request, FORBIDDEN, "Forbidden");
    } else if (strcmp(path, server->name) == 0) {
        serve_trace(server, request);
    } else if (server->ui_folder >= 0 && strncmp(path, UI_PREFIX, strlen(UI_PREFIX)) == 0) {
        serve_ui(server, request, path + strlen(UI_PREFIX));
    } else {
        evhttp_send_error(request, HTTP_NOTFOUND, NULL);
    }
    kymo_error_destroy(err);
}

/* The UI shows the last part of the URL as the trace's name, and does not decode it. */
static struct kymo_error *choose_url(struct kymo_view_server *server)
{
    uint64_t token[2];
    if (getrandom(token, sizeof(token), 0) != sizeof(token))
        return kymo_error_from_errno(errno, "cannot make a token");
    snprintf(server->root, sizeof(server->root), "/%016" PRIx64 "%016" PRIx64 "/", token[0],
             token[1]);
    snprintf(server->name, sizeof(server->name), "%s", basename(server->options.trace));
    for (char *c = server->name; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr("-.", *c))
            *c = '_';
    int size = server->ui_folder < 0
                   ? asprintf(&server->url, HOSTED_ORIGIN "/#!/?url=" OWN_ORIGIN "%s%s",
                              server->root, server->name)
                   : asprintf(&server->url, OWN_ORIGIN "%s" UI_PREFIX "#!/?url=" OWN_ORIGIN "%s%s",
                              server->root, server->root, server->name);
    if (size >= 0)
        return NULL;
    server->url = NULL;
    return kymo_error_no_memory();
}

static struct kymo_error *open_files(struct kymo_view_server *server)
{
    const struct kymo_view_options *options = &server->options;
    server->trace = open(options->trace, O_RDONLY | O_CLOEXEC);
    if (server->trace < 0)
        return kymo_error_from_errno(errno, "cannot open %s", options->trace);
    if (!options->ui_folder)
        return NULL;
    server->ui_folder = open(options->ui_folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (server->ui_folder < 0)
        return kymo_error_from_errno(errno, "cannot open %s", options->ui_folder);
    if (faccessat(server->ui_folder, "index.html", R_OK, 0) != 0)
        return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                                 "%s has no index.html; name the folder of a built Perfetto UI",
                                 options->ui_folder);
    return NULL;
}

static struct kymo_error *start_listening(struct kymo_view_server *server, struct event_base *loop)
{
    struct sockaddr_in address = { .sin_family = AF_INET,
                                   .sin_port = htons(KYMO_VIEW_PORT),
                                   .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
    KYMO_AUTO_CLOSE int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || evutil_make_listen_socket_reuseable(fd) != 0 ||
        bind(fd, (struct sockaddr *)&address, sizeof(address)) != 0 || listen(fd, SOMAXCONN) != 0)
        return errno == EADDRINUSE
                   ? kymo_error_format(KYMO_ERROR_OTHER,
                                       KYMO_VIEW_ADDRESS " is in use, and Perfetto's UI accepts no "
                                                         "other; stop the other `kymo open`, "
                                                         "trace_processor or ssh that has it")
                   : kymo_error_from_errno(errno, "cannot listen on " KYMO_VIEW_ADDRESS);
    server->http = evhttp_new(loop);
    if (!server->http || evhttp_accept_socket(server->http, fd) != 0)
        return kymo_error_no_memory();
    kymo_take_fd(&fd);
    evhttp_set_allowed_methods(server->http, EVHTTP_REQ_GET | EVHTTP_REQ_OPTIONS);
    evhttp_set_max_headers_size(server->http, REQUEST_LIMIT);
    evhttp_set_max_body_size(server->http, 0);
    evhttp_set_gencb(server->http, on_request, server);
    return NULL;
}

struct kymo_error *kymo_view_server_create(struct event_base *loop,
                                           const struct kymo_view_options *options,
                                           struct kymo_view_server **out)
{
    struct kymo_view_server *server = malloc(sizeof(*server));
    if (!server)
        return kymo_error_no_memory();
    *server = (struct kymo_view_server){ .options = *options, .trace = -1, .ui_folder = -1 };
    struct kymo_error *err = open_files(server);
    if (!err)
        err = choose_url(server);
    if (!err)
        err = start_listening(server, loop);
    if (err)
        kymo_view_server_destroy(server);
    else
        *out = server;
    return err;
}

void kymo_view_server_destroy(struct kymo_view_server *server)
{
    if (!server)
        return;
    if (server->http)
        evhttp_free(server->http);
    kymo_close_fd(&server->trace);
    kymo_close_fd(&server->ui_folder);
    free(server->url);
    free(server);
}

const char *kymo_view_server_url(const struct kymo_view_server *server)
{
    return server->url;
}
