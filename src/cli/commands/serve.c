/* kymo serve: one process in place of traced, traced_probes and traced_perf. */
#include <event2/event.h>
#include <grp.h>
#include <sys/signalfd.h>

#include "cli/command.h"
#include "cli/reserve.h"
#include "cli/session.h"
#include "recorder/thread.h"
#include "serve/service.h"
#include "serve/sockets.h"

/* After a signal, consumers have this long to read their traces. */
#define WIND_DOWN_NS (15 * KYMO_SECOND)

static struct kymo_service_options chosen = { .log = kymo_say };

static struct kymo_error *parse_group(const char *text, KYMO_UNUSED void *place)
{
    const struct group *group = getgrnam(text);
    uint64_t id = group ? group->gr_gid : 0;
    struct kymo_error *err = group ? NULL : kymo_number_parse(text, 0, UINT32_MAX - 1, &id);
    if (err) {
        kymo_error_destroy(err);
        return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                                 "there is no group '%s'; give a name or a number", text);
    }
    chosen.has_group = true;
    chosen.group = (gid_t)id;
    return NULL;
}

static const struct kymo_option options[] = {
    { "group", 0, "GROUP", "let this group record too (default: only root and kymo's user)",
      parse_group, NULL },
    { "memory", 0, "SIZE", "allow all buffers this much (default: half the machine's)",
      kymo_option_memory, &chosen.memory },
    { 0 },
};

struct daemon {
    struct kymo_target target;
    struct event_base *loop;
    struct event *on_signal;
    int signal_fd;
    struct kymo_service_socket producers, consumers;
    struct kymo_service *service;
    bool told_to_stop;
};

static void daemon_deinit(struct daemon *daemon)
{
    kymo_service_socket_close(&daemon->producers);
    kymo_service_socket_close(&daemon->consumers);
    kymo_service_destroy(daemon->service);
    if (daemon->on_signal)
        event_free(daemon->on_signal);
    if (daemon->loop)
        event_base_free(daemon->loop);
    kymo_close_fd(&daemon->signal_fd);
}

static void on_signal(evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct daemon *daemon = context;
    for (struct signalfd_siginfo signal; read(fd, &signal, sizeof(signal)) == sizeof(signal);) {
        if (signal.ssi_signo == SIGCHLD || signal.ssi_signo == SIGUSR1 ||
            signal.ssi_signo == SIGUSR2)
            continue;
        struct timeval grace = kymo_timeval(daemon->told_to_stop ? 0 : WIND_DOWN_NS);
        daemon->told_to_stop = true;
        if (event_base_loopexit(daemon->loop, &grace))
            event_base_loopbreak(daemon->loop);
        kymo_service_wind_down(daemon->service);
    }
}

static struct kymo_error *open_service(struct daemon *daemon)
{
    KYMO_AUTO_CLOSE int producers = -1, consumers = -1;
    struct kymo_error *err =
        kymo_service_socket_open(&daemon->producers, KYMO_SOCKET_PRODUCER, NULL, &producers);
    if (!err)
        err = kymo_service_socket_open(&daemon->consumers, KYMO_SOCKET_CONSUMER,
                                       chosen.has_group ? &chosen.group : NULL, &consumers);
    if (err)
        return err;
    chosen.loop = daemon->loop;
    chosen.target = &daemon->target;
    chosen.memory = chosen.memory ?: kymo_memory_most();
    return kymo_service_create(&chosen, kymo_take_fd(&producers), kymo_take_fd(&consumers),
                               &daemon->service);
}

static struct kymo_error *run(char **operands, KYMO_UNUSED int *status)
{
    if (*operands)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "serve runs no command; try kymo record -c CONFIG -- %s",
                                 *operands);
    kymo_heap_tune();
    KYMO_AUTO(daemon_deinit) struct daemon daemon = { .signal_fd = -1 };
    struct kymo_user user;
    struct kymo_error *err = kymo_target_resolve(operands, true, &daemon.target, &user);
    err = err ?: kymo_launch_prepare(&daemon.signal_fd);
    err = err ?: kymo_loop_create(&daemon.loop);
    if (err)
        return err;
    daemon.on_signal =
        event_new(daemon.loop, daemon.signal_fd, EV_READ | EV_PERSIST, on_signal, &daemon);
    if (!daemon.on_signal || event_add(daemon.on_signal, NULL))
        return kymo_error_no_memory();
    if ((err = open_service(&daemon)))
        return err;
    kymo_say_without_waiting();
    kymo_say("serving producers on %s and consumers on %s", daemon.producers.name,
             daemon.consumers.name);
    event_base_dispatch(daemon.loop);
    return NULL;
}

const struct kymo_command kymo_command_serve = {
    .name = "serve",
    .rank = 85,
    .usage = "[OPTION]...",
    .summary = "stand in for Perfetto's daemons, for its client and its SDK",
    .description =
        "Takes the place of traced, traced_probes and traced_perf, on their sockets or those\n"
        "that PERFETTO_PRODUCER_SOCK_NAME and PERFETTO_CONSUMER_SOCK_NAME name. kymo's own\n"
        "sources cover the machine, unless -p or --cgroup narrows them.\n",
    .examples = "  sudo kymo serve --group tracing &\n"
                "  perfetto --txt -c config.txtpb -o trace.pftrace\n",
    .options = { options, kymo_target_options },
    .run = run,
};
