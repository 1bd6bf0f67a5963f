/* kymo open: shows a trace in Perfetto's UI. */
#include <limits.h>
#include <sys/signalfd.h>

#include "analysis/export/export.h"
#include "analysis/view/server.h"
#include "cli/command.h"
#include "cli/export_file.h"
#include "cli/launch.h"
#include "cli/query_options.h"

/* The UI runs in a browser's tab, which has a few gigabytes, and needs some 200 bytes an event. */
#define MANY_EVENTS 10000000

static const char *ui_folder;
static bool no_browser;

static const struct kymo_option options[] = {
    { "ui", 0, "DIR", "use the copy of the UI in DIR, which needs no network", kymo_option_text,
      &ui_folder },
    { "no-browser", 'n', NULL, "only print the URL", kymo_option_flag, &no_browser },
    { 0 },
};

struct viewing {
    struct event_base *loop;
    struct event *on_signal;
    struct kymo_view_server *server;
    struct kymo_launch browser;
    int signals;
};

static void viewing_deinit(struct viewing *viewing)
{
    kymo_view_server_destroy(viewing->server);
    if (viewing->on_signal)
        event_free(viewing->on_signal);
    if (viewing->loop)
        event_base_free(viewing->loop);
    kymo_close_fd(&viewing->signals);
}

/* The UI says little about a file that is wrong. `*size` is how much of this one is good. */
static struct kymo_error *check_trace(const char *path, uint64_t *size)
{
    KYMO_AUTO(kymo_cli_query_deinit) struct kymo_cli_query query = { 0 };
    struct kymo_export export = { .query = &query.query };
    struct kymo_error *err = kymo_cli_query_init(&query, path);
    if (!err)
        err = kymo_export_check(&export);
    const struct kymo_trace *trace = &export.summary.trace;
    if (!err)
        kymo_export_say_notices(&export.summary);
    if (trace->events > MANY_EVENTS)
        kymo_say("%s events may be too many for a browser; `kymo export --format perfetto` with "
                 "--from, --to or --process cuts a trace down",
                 kymo_count_format(trace->events).text);
    *size = trace->bytes_read;
    kymo_summary_deinit(&export.summary);
    return err;
}

/* The hosted UI keeps the trace in the browser, so the port can be given up. */
static void on_sent(void *context)
{
    struct viewing *viewing = context;
    kymo_say("the browser has the trace");
    if (!ui_folder)
        event_base_loopbreak(viewing->loop);
}

static void on_refused(KYMO_UNUSED void *context, const char *why)
{
    kymo_say("refused a request: %s", why);
}

static void say_how_to_forward(void)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof(host) - 1);
    kymo_say("open that URL in a browser. If the browser is on another machine, first run there:");
    kymo_say("  ssh -N -L %d:" KYMO_VIEW_ADDRESS " %s", KYMO_VIEW_PORT, host);
}

static void on_signal(int fd, KYMO_UNUSED short what, void *context)
{
    struct viewing *viewing = context;
    for (struct signalfd_siginfo info; read(fd, &info, sizeof(info)) == sizeof(info);) {
        if (info.ssi_signo != SIGCHLD)
            event_base_loopbreak(viewing->loop);
        else if (viewing->browser.pid && kymo_launch_reap(&viewing->browser, false) &&
                 kymo_launch_status(&viewing->browser))
            say_how_to_forward();
    }
}

static bool is_set(const char *variable)
{
    const char *value = getenv(variable);
    return value && *value;
}

/* In a session of its own, so that Ctrl-C here does not close the user's browser. */
static bool start_browser(struct viewing *viewing, const struct kymo_user *user)
{
    if (no_browser || !(is_set("BROWSER") || is_set("DISPLAY") || is_set("WAYLAND_DISPLAY")))
        return false;
    const char *argv[] = { "setsid", is_set("BROWSER") ? getenv("BROWSER") : "xdg-open",
                           kymo_view_server_url(viewing->server), NULL };
    int status;
    struct kymo_error *err =
        kymo_launch_fork(&viewing->browser, (char *const *)argv, NULL, 0, user);
    if (!err)
        err = kymo_launch_release(&viewing->browser, &status);
    bool started = !err;
    if (err)
        kymo_say("%s", err->message);
    kymo_error_destroy(err);
    return started;
}

static struct kymo_error *start_loop(struct viewing *viewing)
{
    struct kymo_error *err = kymo_launch_prepare(&viewing->signals);
    if (err)
        return err;
    viewing->loop = event_base_new();
    if (viewing->loop)
        viewing->on_signal =
            event_new(viewing->loop, viewing->signals, EV_READ | EV_PERSIST, on_signal, viewing);
    return kymo_error_unless(viewing->on_signal && event_add(viewing->on_signal, NULL) == 0);
}

static struct kymo_error *run(char **operands, KYMO_UNUSED int *status)
{
    if (!operands[0] || operands[1])
        return kymo_error_format(KYMO_ERROR_INVALID, "name one trace: kymo open TRACE");
    KYMO_AUTO(viewing_deinit) struct viewing viewing = { .signals = -1 };
    struct kymo_view_options served = { .trace = operands[0],
                                        .ui_folder = ui_folder,
                                        .sent = on_sent,
                                        .refused = on_refused,
                                        .context = &viewing };
    struct kymo_user user;
    struct kymo_error *err = kymo_user_resolve(&user);
    served.user = user.uid;
    if (!err)
        err = check_trace(served.trace, &served.size);
    if (!err)
        err = start_loop(&viewing);
    if (!err)
        err = kymo_view_server_create(viewing.loop, &served, &viewing.server);
    if (err)
        return err;

    kymo_print_line("%s", kymo_view_server_url(viewing.server));
    fflush(stdout);
    if (!start_browser(&viewing, &user))
        say_how_to_forward();
    kymo_say(ui_folder ? "serving until Ctrl-C" : "waiting for the browser; Ctrl-C gives up");
    event_base_dispatch(viewing.loop);
    return NULL;
}

const struct kymo_command kymo_command_open = {
    .name = "open",
    .rank = 32,
    .usage = "[OPTION]... TRACE",
    .summary = "show a trace in Perfetto's UI",
    .description =
        "Shows a trace in ui.perfetto.dev. Nothing is uploaded: the UI runs in your\n"
        "browser and fetches the trace from " KYMO_VIEW_ADDRESS ", where kymo serves it to you\n"
        "alone. With no browser here, it prints how to reach it through ssh.\n",
    .examples = "  kymo open trace.pftrace\n"
                "  kymo open --ui ~/perfetto/ui/out/dist trace.pftrace\n",
    .options = { options },
    .run = run,
};
