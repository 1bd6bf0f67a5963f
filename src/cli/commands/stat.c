/* kymo stat: totals of perf events over a whole process family. */
#include <poll.h>

#include "cli/command.h"
#include "cli/session.h"
#include "cli/stat_report.h"
#include "recorder/source.h"
#include "sources/perf/monitor.h"

#define USUAL_EVENTS                                                              \
    "task-clock,context-switches,cpu-migrations,page-faults,cycles,instructions," \
    "branches,branch-misses"

static struct kymo_strings lists;
static uint64_t duration_ns;
static bool json;

static const struct kymo_option options[] = {
    { "event", 'e', "LIST", "count these, separated by commas; repeatable", kymo_option_texts,
      &lists },
    { "duration", 'd', "DURATION", "stop after this long, and send a command SIGTERM",
      kymo_option_time_limit, &duration_ns },
    { "json", 0, NULL, "print one line of JSON to standard output, after the command's own",
      kymo_option_flag, &json },
    { 0 },
};

struct counting {
    struct kymo_target target;
    struct kymo_user user;
    struct kymo_perf_events events;
    struct kymo_monitor *monitor;
    struct kymo_launch launch;
    int signal_fd, process_fd;
};

static void counting_deinit(struct counting *counting)
{
    kymo_launch_cancel(&counting->launch);
    kymo_monitor_destroy(counting->monitor);
    free(counting->events.items);
    kymo_close_fd(&counting->signal_fd);
    kymo_close_fd(&counting->process_fd);
}

/* Keeps those that can be counted, and says what was left out: once for each kind of reason. */
static struct kymo_error *choose_usual_events(struct counting *counting)
{
    struct kymo_perf_events *events = &counting->events;
    struct kymo_error *err = kymo_perf_events_parse(USUAL_EVENTS, KYMO_PMU_FOLDER, events);
    if (!err)
        err = kymo_perf_event_check(&events->items[0], counting->target.kind);
    if (err)
        return err;
    size_t kept = 1;
    unsigned told = 0;
    for (size_t i = 1; i < events->count; i++) {
        err = kymo_perf_event_check(&events->items[i], counting->target.kind);
        if (!err)
            events->items[kept++] = events->items[i];
        else if (!(told >> err->code & 1))
            kymo_say("left out some counters: %s", err->message);
        told |= err ? 1U << err->code : 0;
        kymo_error_destroy(err);
    }
    events->count = kept;
    return NULL;
}

static struct kymo_error *choose_events(struct counting *counting)
{
    if (!lists.count)
        return choose_usual_events(counting);
    struct kymo_error *err = NULL;
    for (size_t i = 0; !err && i < lists.count; i++)
        err = kymo_perf_events_parse(lists.items[i], KYMO_PMU_FOLDER, &counting->events);
    for (size_t i = 0; !err && i < counting->events.count; i++)
        err = kymo_perf_event_check(&counting->events.items[i], counting->target.kind);
    return err;
}

static struct kymo_error *prepare(struct counting *counting, char **operands)
{
    struct kymo_target *target = &counting->target;
    struct kymo_error *err = kymo_target_resolve(operands, NULL, target, &counting->user);
    if (!err)
        err = kymo_launch_prepare(&counting->signal_fd);
    if (!err)
        err = choose_events(counting);
    if (!err && target->kind == KYMO_TARGET_COMMAND) {
        err = kymo_launch_fork(&counting->launch, target->argv, NULL, 0, &counting->user);
        target->pid = counting->launch.pid;
    }
    if (!err && target->pid)
        err = kymo_launch_follow(target->pid, &counting->process_fd);
    if (err)
        return err;

    struct kymo_monitor_config config = { .target = target,
                                          .events = counting->events.items,
                                          .event_count = counting->events.count };
    err = kymo_monitor_create(&config, &counting->monitor);
    return err ? err : kymo_monitor_start(counting->monitor);
}

/* Returns whether to stop. A command gets the signal instead, and is counted until it ends. */
static bool handle_signals(struct counting *counting)
{
    bool stop = false;
    enum kymo_signal signal;
    while ((signal = kymo_launch_next_signal(&counting->launch, counting->signal_fd))) {
        if (signal == KYMO_SIGNAL_PAUSE || signal == KYMO_SIGNAL_RESUME)
            kymo_monitor_set_enabled(counting->monitor, signal == KYMO_SIGNAL_RESUME);
        stop |= signal == KYMO_SIGNAL_STOP && !counting->launch.pid;
    }
    return stop;
}

/* Returns false if `deadline_ns` came first. */
static bool wait_for_end(struct counting *counting, uint64_t deadline_ns)
{
    for (uint64_t left_ns; (left_ns = kymo_clock_before(deadline_ns, kymo_clock_now()));) {
        struct pollfd watched[] = { { counting->signal_fd, POLLIN, 0 },
                                    { counting->process_fd, POLLIN, 0 } };
        struct timespec wait = { .tv_nsec = (long)KYMO_MIN(left_ns, KYMO_TICK_NS) };
        ppoll(watched, KYMO_COUNT(watched), &wait, NULL);
        if (handle_signals(counting) || watched[1].revents)
            return true;
        kymo_monitor_tick(counting->monitor);
    }
    return false;
}

static struct kymo_error *print_report(struct counting *counting, uint64_t start_ns,
                                       const struct kymo_count *at_start)
{
    struct kymo_stat_report report = { .target = &counting->target, .events = &counting->events };
    kymo_monitor_close(counting->monitor);
    report.elapsed_ns = kymo_clock_now() - start_ns;
    kymo_monitor_read(counting->monitor, report.totals);
    for (size_t i = 0; i < counting->events.count; i++)
        report.totals[i] = kymo_count_since(&report.totals[i], &at_start[i]);

    const char *caveat = kymo_monitor_caveat(counting->monitor);
    if (caveat)
        kymo_say("%s", caveat);
    if (json)
        return kymo_stat_report_json(&report, stdout);
    kymo_stat_report_text(&report, stderr);
    return NULL;
}

static struct kymo_error *run(char **operands, int *status)
{
    KYMO_AUTO(counting_deinit)
    struct counting counting = { .signal_fd = -1, .process_fd = -1, .launch.gate = -1 };
    struct kymo_error *err = prepare(&counting, operands);
    if (err)
        return err;

    /* Attaching takes a while, in which the first threads are already counted. */
    struct kymo_count at_start[KYMO_FAMILY_MAX_EVENTS];
    kymo_monitor_read(counting.monitor, at_start);
    uint64_t start_ns = kymo_clock_now();
    if (!counting.launch.pid && !duration_ns)
        kymo_say("counting; Ctrl-C stops");
    if (counting.launch.pid && (err = kymo_launch_release(&counting.launch, status)))
        return err;

    bool ended = wait_for_end(&counting, duration_ns ? start_ns + duration_ns : UINT64_MAX);
    err = print_report(&counting, start_ns, at_start);
    if (!counting.launch.pid)
        return err;
    if (!ended) {
        kymo_launch_time_out(&counting.launch);
        wait_for_end(&counting, UINT64_MAX);
    }
    kymo_launch_reap(&counting.launch, true);
    *status = kymo_launch_status(&counting.launch);
    return err;
}

const struct kymo_command kymo_command_stat = {
    .name = "stat",
    .rank = 45,
    .usage = "[OPTION]... (-- COMMAND... | -p PID | --cgroup PATH | -a)",
    .summary = "count CPU time, faults, cycles and other events, with all descendants",
    .description =
        "Counts until the target ends, the duration is up or you press Ctrl-C, prints the\n"
        "totals to standard error, and exits with the command's status (125 if kymo fails).\n"
        "Events have perf's names. SIGUSR2 pauses counting and SIGUSR1 resumes it.\n",
    .examples = "  kymo stat -- make -j8\n"
                "  kymo stat -e instructions,LLC-load-misses --json -- ./benchmark\n"
                "  sudo kymo stat -e syscalls:sys_enter_write -d 10s -p 1234\n",
    .options = { options, kymo_target_options },
    .runs_command = true,
    .run = run,
};
