#include <event2/event.h>
#include <linux/major.h>
#include <malloc.h>
#include <poll.h>
#include <sys/stat.h>

#include "base/file.h"
#include "recorder/foreign.h"
#include "serve/registry.h"
#include "serve/triggers.h"

#define PIPE_CHECK_MS 100
#define NULL_MINOR 3

static void destroy_served(struct kymo_served *served)
{
    served->abandoned = true;
    kymo_readout_deinit(&served->readout);
    kymo_tracing_destroy(served->tracing);
    kymo_foreign_close(&served->fd, served->user);
    free(served->key);
    free(served);
}

static void remove_served(struct kymo_served *served)
{
    struct kymo_service *service = served->service;
    size_t i = 0;
    while (service->sessions.items[i] != served)
        i++;
    memmove(&service->sessions.items[i], &service->sessions.items[i + 1],
            (--service->sessions.count - i) * sizeof(void *));
    destroy_served(served);
    malloc_trim(0);
    if (service->winding_down && !service->sessions.count)
        event_base_loopbreak(service->options.loop);
}

static void on_changed(void *context)
{
    struct kymo_served *served = context;
    KYMO_ARRAY_FOREACH(consumer, &served->service->consumers)
        if ((*consumer)->served == served || (*consumer)->clone.peer)
            kymo_consumer_update(*consumer);
    if (served->consumer || served->tracing->stage != KYMO_TRACING_ENDED)
        return;
    if (served->tracing->failure)
        served->service->options.log("session %llu: %s", (unsigned long long)served->id,
                                     served->tracing->failure->message);
    /* A detached session's buffers wait for whoever attaches. */
    if (!served->key || served->tracing->options.destination || served->service->winding_down)
        remove_served(served);
}

static void on_warning(void *context, const char *text)
{
    const struct kymo_served *served = context;
    served->service->options.log("session %llu: %s", (unsigned long long)served->id, text);
}

static void on_snapshot_due(void *context, const struct kymo_hit *hit)
{
    const struct kymo_served *served = context;
    if (served->consumer)
        kymo_consumer_snapshot_due(served->consumer, hit);
}

static struct kymo_served *served_of(struct kymo_destination *destination)
{
    return KYMO_CONTAINER_OF(destination, struct kymo_served, destination);
}

static struct kymo_error *open_file(struct kymo_destination *destination, int *fd,
                                    const char **name)
{
    struct kymo_served *served = served_of(destination);
    served->fd_flags = fcntl(served->fd, F_GETFL);
    *fd = served->fd;
    *name = "the trace file";
    if (fcntl(served->fd, F_SETFL, served->fd_flags | O_NONBLOCK) < 0)
        return kymo_error_from_errno(errno, "cannot write the trace file");
    return NULL;
}

/* A pipe that nobody reads holds up its own session, but not the end of the service. */
static bool await_pipe(void *destination)
{
    const struct kymo_served *served = served_of(destination);
    if (errno != EAGAIN || served->abandoned)
        return false;
    poll(&(struct pollfd){ .fd = served->fd, .events = POLLOUT }, 1, PIPE_CHECK_MS);
    return true;
}

static struct kymo_error *close_file(struct kymo_destination *destination,
                                     KYMO_UNUSED bool complete)
{
    struct kymo_served *served = served_of(destination);
    fcntl(served->fd, F_SETFL, served->fd_flags);
    if (close(kymo_take_fd(&served->fd)))
        return kymo_error_from_errno(errno, "cannot write the trace file");
    return NULL;
}

/* The service opens a path only for those who could do so themselves. */
static struct kymo_error *create_output(const struct kymo_consumer *consumer, const char *path,
                                        int *fd)
{
    if (consumer->peer->user && consumer->peer->user != geteuid())
        return kymo_error_format(KYMO_ERROR_PERMISSION,
                                 "output_path is only for the user that kymo runs as; remove it "
                                 "and pass the file with -o");
    if (*path != '/')
        return kymo_error_format(KYMO_ERROR_INVALID, "give output_path as an absolute path");
    KYMO_AUTO_FREE char *folder = strndup(path, (size_t)(basename(path) - path));
    KYMO_AUTO_CLOSE int dir = -1;
    struct kymo_error *err = folder ? kymo_file_find(folder, &dir) : kymo_error_no_memory();
    if (err)
        return kymo_error_wrap(err, "cannot create %s", path);
    kymo_foreign_close(fd, consumer->peer->user);
    *fd = openat(dir, basename(path), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    return *fd < 0 ? kymo_error_from_errno(errno, "cannot create %s", path) : NULL;
}

/* Sockets and devices but /dev/null may act on the rights of whoever writes to them. */
static bool is_plain_output(int fd)
{
    struct statx status;
    if (fd < 0 || statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE, &status) < 0)
        return false;
    return S_ISREG(status.stx_mode) || S_ISFIFO(status.stx_mode) ||
           (S_ISCHR(status.stx_mode) && status.stx_rdev_major == MEM_MAJOR &&
            status.stx_rdev_minor == NULL_MINOR);
}

/* Leaves `*fd` open only if the trace goes there. */
static struct kymo_error *choose_file(const struct kymo_consumer *consumer,
                                      const Kymo__Tc__TraceConfig *config, int *fd)
{
    if (!config->write_into_file) {
        kymo_foreign_close(fd, consumer->peer->user);
        return NULL;
    }
    if (config->output_path && *config->output_path)
        return create_output(consumer, config->output_path, fd);
    if (!is_plain_output(*fd))
        return kymo_error_format(
            KYMO_ERROR_INVALID, "write_into_file needs a regular file or a pipe; name one with -o");
    return NULL;
}

/* A snapshot keeps its blocks while the ring goes on, so room for one is set aside at the start. */
static uint64_t snapshot_room(const Kymo__Tc__TraceConfig *config)
{
    bool snaps = kymo_config_trigger_mode(config) == KYMO__TC__TRIGGERS__MODE__CLONE_SNAPSHOT;
    return snaps ? kymo_config_memory(config) : 0;
}

/* What a session's clones have not taken of that. */
static uint64_t unspent_room(const struct kymo_served *origin)
{
    uint64_t room = snapshot_room(origin->tracing->config);
    KYMO_ARRAY_FOREACH(served, &origin->service->sessions)
        if ((*served)->origin == origin->id)
            room -= KYMO_MIN(room, kymo_store_bytes(&(*served)->tracing->store));
    return room;
}

/* `set_aside` is what a session has already been charged for this. */
static struct kymo_error *check_room(const struct kymo_service *service, uint64_t needed,
                                     uint64_t set_aside)
{
    if (service->winding_down)
        return kymo_error_format(KYMO_ERROR_OTHER, "kymo serve is stopping");
    if (service->sessions.count == KYMO_SERVICE_SESSIONS_MAX)
        return kymo_error_format(KYMO_ERROR_LIMIT, "there are %d sessions already; end one",
                                 KYMO_SERVICE_SESSIONS_MAX);
    uint64_t used = 0, most = service->options.memory + set_aside;
    KYMO_ARRAY_FOREACH(served, &service->sessions) {
        const struct kymo_tracing *tracing = (*served)->tracing;
        used += (*served)->origin ? kymo_store_bytes(&tracing->store)
                                  : kymo_config_memory(tracing->config) + unspent_room(*served);
    }
    uint64_t left = most - KYMO_MIN(used, most);
    if (needed > left)
        return kymo_error_format(KYMO_ERROR_LIMIT,
                                 "the buffers and any snapshot of them need %s and %s is left; "
                                 "shrink them, or raise the --memory of kymo serve",
                                 kymo_size_format(needed).text, kymo_size_format(left).text);
    return NULL;
}

static struct kymo_error *check_name(const struct kymo_service *service, const char *name)
{
    KYMO_ARRAY_FOREACH(served, &service->sessions) {
        const char *other = (*served)->tracing->config->unique_session_name;
        bool is_leaving = !(*served)->consumer && !(*served)->key;
        if (name && *name && other && !(*served)->origin && !is_leaving && !strcmp(name, other))
            return kymo_error_format(KYMO_ERROR_INVALID,
                                     "a session named %s exists already; end it, or choose another "
                                     "unique_session_name",
                                     name);
    }
    return NULL;
}

/* Makes a session with no tracing yet, and its options. NULL when out of memory. */
static struct kymo_served *prepare(struct kymo_consumer *consumer,
                                   struct kymo_tracing_options *options)
{
    struct kymo_service *service = consumer->service;
    struct kymo_served *served =
        KYMO_ARRAY_RESERVE(&service->sessions, 1) ? malloc(sizeof(*served)) : NULL;
    if (!served)
        return NULL;
    *served = (struct kymo_served){
        .service = service,
        .consumer = consumer,
        .id = ++service->last_id,
        .user = consumer->peer->user,
        .destination = { open_file, close_file, await_pipe },
        .fd = -1,
    };
    *options = (struct kymo_tracing_options){
        .loop = service->options.loop,
        .port = service->port,
        .target = service->options.target,
        .id = served->id,
        .context = served,
        .changed = on_changed,
        .warn = on_warning,
        .snapshot_due = on_snapshot_due,
    };
    return served;
}

static struct kymo_error *enter(struct kymo_served *served, struct kymo_error *err)
{
    if (err) {
        destroy_served(served);
        return err;
    }
    served->service->sessions.items[served->service->sessions.count++] = served;
    served->consumer->served = served;
    served->consumer->told_started = false;
    return NULL;
}

struct kymo_error *kymo_served_create(struct kymo_consumer *consumer, Kymo__Tc__TraceConfig *config,
                                      int fd)
{
    struct kymo_error *err =
        kymo_config_check(config)
            ?: check_room(consumer->service, kymo_config_memory(config) + snapshot_room(config), 0);
    err = err ?: check_name(consumer->service, config->unique_session_name);
    err = err ?: choose_file(consumer, config, &fd);
    struct kymo_tracing_options options;
    struct kymo_served *served = err ? NULL : prepare(consumer, &options);
    if (!served) {
        kymo_config_destroy(config);
        kymo_foreign_close(&fd, consumer->peer->user);
        return err ?: kymo_error_no_memory();
    }
    served->fd = fd;
    options.destination = fd < 0 ? NULL : &served->destination;
    return enter(served, kymo_tracing_create(&options, config, &served->tracing));
}

struct kymo_error *kymo_served_clone(struct kymo_consumer *consumer, const struct kymo_served *from)
{
    struct kymo_error *err =
        check_room(consumer->service, kymo_store_bytes(&from->tracing->store), unspent_room(from));
    struct kymo_tracing_options options;
    struct kymo_served *served = err ? NULL : prepare(consumer, &options);
    if (!served)
        return err ?: kymo_error_no_memory();
    served->origin = from->id;
    return enter(served, kymo_tracing_clone(from->tracing, &options, &served->tracing));
}

void kymo_served_release(struct kymo_consumer *consumer, char *key)
{
    struct kymo_served *served = KYMO_TAKE_PTR(consumer->served);
    if (!served)
        return;
    served->consumer = NULL;
    served->key = key;
    served->readout.call.peer = NULL;
    consumer->end.peer = NULL;
    KYMO_ARRAY_FOREACH(flush, &consumer->flushes)
        kymo_ipc_fail(flush->call);
    consumer->flushes.count = 0;
    if (!key)
        kymo_tracing_stop(served->tracing, served->tracing->options.destination);
    kymo_tracing_poke(served->tracing);
}

static void on_trigger(void *context, const struct kymo_producer *producer, const char *name)
{
    const struct kymo_service *service = context;
    KYMO_ARRAY_FOREACH(served, &service->sessions)
        kymo_triggers_fire((*served)->tracing->triggers, name, producer->name ?: "",
                           producer->user);
}

struct kymo_error *kymo_service_create(const struct kymo_service_options *options,
                                       int producer_listener, int consumer_listener,
                                       struct kymo_service **out)
{
    KYMO_AUTO_CLOSE int producers = producer_listener, consumers = consumer_listener;
    struct kymo_service *service = calloc(1, sizeof(*service));
    if (!service)
        return kymo_error_no_memory();
    service->options = *options;
    const struct kymo_port_options port = { options->loop, service, .trigger = on_trigger };
    struct kymo_error *err = kymo_port_create(&port, kymo_take_fd(&producers), &service->port);
    if (!err)
        err = kymo_ipc_host_create(&kymo_consumer_port, service, kymo_take_fd(&consumers),
                                   options->loop, &service->host);
    if (err)
        kymo_service_destroy(service);
    else
        *out = service;
    return err;
}

void kymo_service_destroy(struct kymo_service *service)
{
    if (!service)
        return;
    kymo_ipc_host_destroy(service->host);
    while (service->sessions.count)
        destroy_served(service->sessions.items[--service->sessions.count]);
    kymo_port_destroy(service->port);
    free(service->sessions.items);
    free(service->consumers.items);
    free(service);
}

void kymo_service_wind_down(struct kymo_service *service)
{
    service->winding_down = true;
    KYMO_ARRAY_FOREACH(served, &service->sessions) {
        kymo_tracing_stop((*served)->tracing, true);
        kymo_tracing_poke((*served)->tracing);
    }
    if (!service->sessions.count)
        event_base_loopbreak(service->options.loop);
}
