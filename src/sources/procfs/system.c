#include "sources/procfs/system.h"

#include <event2/event.h>
#include <stdio.h>

#include "base/cgroup.h"
#include "recorder/queries.h"
#include "sources/procfs/last_hour.h"
#include "sources/procfs/scan.h"

/* Any window of history has every reading within this time of its start. */
#define KEYFRAME_NS (5 * KYMO_SECOND)
/* A quota's period is 100 ms by default. */
#define THROTTLING_POLL_NS (50 * KYMO_MILLISECOND)
/* A command is polled this often at first, so that a short one still has readings. */
#define FIRST_POLL_NS (10 * KYMO_MILLISECOND)

struct system {
    struct kymo_source source;
    uint64_t period_ns;
    struct kymo_samples samples;
    struct kymo_machine_stats machine;
    struct kymo_cgroup_stats cgroups;
    struct kymo_process_stats processes;
    struct kymo_last_hour *hour; /* of a flight recorder */

    struct event *timer; /* for polls that fall between ticks */
    uint64_t began_ns, due_ns, keyframe_ns;
    bool scans; /* no source tells the catalog of new processes */
    bool stopped;
};

static struct system *system_of(struct kymo_source *source)
{
    return KYMO_CONTAINER_OF(source, struct system, source);
}

static void begin(struct system *system, uint64_t now_ns)
{
    struct kymo_recorder *recorder = system->source.recorder;
    const struct kymo_target *target = kymo_recorder_target(recorder);
    KYMO_AUTO_FREE char *cgroup = NULL;
    if (target->kind == KYMO_TARGET_CGROUP)
        kymo_error_destroy(kymo_cgroup_name(target->cgroup, &cgroup));
    if (cgroup)
        kymo_cgroup_stats_add(&system->cgroups, cgroup);
    system->began_ns = now_ns;
    system->scans = !kymo_recorder_has_source(recorder, "procs");
    system->processes.cpu_time =
        !kymo_recorder_has_source(recorder, "sched") && target->kind != KYMO_TARGET_MACHINE;
}

static void keep_for_an_hour(struct system *system, bool publish)
{
    const struct kymo_process_summary *summary = &system->processes.summary;
    struct kymo_hour_sample sample = { system->samples.time_ns, system->machine.summary,
                                       .resident_bytes = summary->resident_bytes };
    for (size_t i = 0; i < KYMO_LARGEST_PROCESSES && summary->largest[i].process; i++) {
        const struct kymo_process *process = summary->largest[i].process;
        struct kymo_hour_process *kept = &sample.largest[i];
        *kept = (struct kymo_hour_process){ process->track_uuid, summary->largest[i].resident_bytes,
                                            .pid = process->pid };
        snprintf(kept->name, sizeof(kept->name), "%s", kymo_process_name(process));
    }
    kymo_last_hour_offer(system->hour, &sample);
    struct kymo_block *block = publish ? kymo_last_hour_block(system->hour, &sample) : NULL;
    if (block)
        kymo_source_publish(&system->source, block);
}

static uint64_t next_period(const struct system *system, uint64_t now_ns)
{
    struct kymo_recorder *recorder = system->source.recorder;
    if (kymo_recorder_target(recorder)->kind != KYMO_TARGET_COMMAND)
        return system->period_ns;
    return KYMO_MIN(system->period_ns, KYMO_MAX(FIRST_POLL_NS, (now_ns - system->began_ns) / 2));
}

/* Ticks wake the loop anyway, so the timer is only for what cannot wait for one. */
static void schedule(struct system *system, uint64_t now_ns)
{
    uint64_t wait_ns = kymo_clock_before(system->due_ns, now_ns);
    bool on_ticks = next_period(system, now_ns) % KYMO_TICK_NS == 0;
    if (system->cgroups.throttling)
        wait_ns = on_ticks ? THROTTLING_POLL_NS : KYMO_MIN(wait_ns, THROTTLING_POLL_NS);
    struct timeval wait = kymo_timeval(wait_ns);
    if (!system->stopped && (!on_ticks || system->cgroups.throttling))
        event_add(system->timer, &wait);
}

static void poll_due(struct system *system, enum kymo_flush flush)
{
    struct kymo_samples *samples = &system->samples;
    uint64_t now_ns = samples->time_ns = kymo_clock_now();
    if (!system->began_ns)
        begin(system, now_ns);
    bool ending = flush >= KYMO_FLUSH_SNAPSHOT;
    /* Neither ticks nor timers are exact. */
    uint64_t slack_ns = KYMO_MIN(next_period(system, now_ns), KYMO_TICK_NS) / 2;
    bool due = ending || now_ns + slack_ns >= system->due_ns;
    samples->keyframe = ending || (due && now_ns + slack_ns >= system->keyframe_ns);
    if (samples->keyframe)
        system->keyframe_ns = now_ns + KEYFRAME_NS;

    if (due) {
        /* A poll that came early does not bring the next one forward. */
        uint64_t from_ns = ending ? now_ns : KYMO_MAX(now_ns, system->due_ns);
        system->due_ns = from_ns + next_period(system, now_ns);
        if (system->scans)
            kymo_scan(system->source.recorder, false, NULL, NULL);
        kymo_process_stats_poll(&system->processes, samples);
        kymo_machine_stats_poll(&system->machine, samples);
    }
    kymo_cgroup_stats_poll(&system->cgroups, !due, samples);
    kymo_samples_publish(samples, &system->source);
    if (due && system->hour)
        keep_for_an_hour(system, ending);
    /* The first poll of the next part of a recording must stand alone too. */
    if (ending)
        system->keyframe_ns = 0;
    schedule(system, now_ns);
}

static void on_timer(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *system)
{
    poll_due(system, KYMO_FLUSH_NONE);
}

/* The one call that is not at a tick comes as soon as the command has been let go. */
static void drain(KYMO_UNUSED struct kymo_source *source, struct kymo_drain *drain)
{
    drain->reduce = true;
}

static void reduce(struct kymo_source *source, enum kymo_flush flush)
{
    poll_due(system_of(source), flush);
}

static void stop(struct kymo_source *source)
{
    system_of(source)->stopped = true;
    event_del(system_of(source)->timer);
}

static void destroy(struct kymo_source *source)
{
    struct system *system = system_of(source);
    if (system->timer)
        event_free(system->timer);
    kymo_process_stats_deinit(&system->processes);
    kymo_cgroup_stats_deinit(&system->cgroups);
    kymo_machine_stats_deinit(&system->machine);
    kymo_samples_deinit(&system->samples);
    free(system->hour);
    free(system);
}

struct kymo_error *kymo_system_create(struct kymo_recorder *recorder, uint64_t period_ns,
                                      struct kymo_source **out)
{
    static const struct kymo_source_type type = {
        .name = "system",
        .drain = drain,
        .reduce = reduce,
        .stop = stop,
        .destroy = destroy,
    };
    if (access("/proc/meminfo", R_OK) < 0)
        return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                                 "cannot read /proc/meminfo; mount /proc without subset=pid");
    struct system *system = calloc(1, sizeof(*system));
    if (!system)
        return kymo_error_no_memory();
    bool watching = kymo_recorder_is_watching(recorder);
    system->source = (struct kymo_source){ &type, .recorder = recorder };
    system->period_ns = period_ns ? period_ns : watching ? KYMO_SECOND : KYMO_TICK_NS;
    system->processes =
        (struct kymo_process_stats){ kymo_recorder_catalog(recorder), &system->cgroups,
                                     .spare_idle = watching && !period_ns };
    kymo_machine_stats_init(&system->machine);
    system->timer = evtimer_new(kymo_recorder_loop(recorder), on_timer, system);
    system->hour = watching ? calloc(1, sizeof(*system->hour)) : NULL;
    if (!system->timer || (watching && !system->hour)) {
        destroy(&system->source);
        return kymo_error_no_memory();
    }
    *out = &system->source;
    return NULL;
}
