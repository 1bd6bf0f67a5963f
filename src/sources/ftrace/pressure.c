#include "sources/ftrace/pressure.h"

#include <event2/event.h>
#include <stdio.h>

#include "recorder/catalog.h"
#include "sources/ftrace/stall.h"
#include "sources/ftrace/tripwire.h"

#define MEASUREMENT_NS KYMO_SECOND

struct pressure {
    struct kymo_source source;
    struct kymo_tripwire *wire; /* NULL where ftrace is not allowed */
    struct kymo_stall stall;
    struct event *measured;
};

static struct kymo_thread *thread_of(struct pressure *pressure, pid_t tid)
{
    struct kymo_catalog *catalog = kymo_recorder_catalog(pressure->source.recorder);
    return tid > 0 ? kymo_catalog_thread(catalog, 0, tid, kymo_clock_now()) : NULL;
}

/* With the tripwire, a threshold of 0 fires as it trips, and so not again when measured. */
static void fire(struct pressure *pressure, bool measured, double percent,
                 const struct kymo_thread *thread, const char *detail)
{
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(pressure->source.recorder)) {
        bool at_once = pressure->wire && rule->percent == 0;
        if (rule->kind != KYMO_RULE_MEMORY ||
            (measured ? at_once || percent <= rule->percent : !at_once))
            continue;
        kymo_recorder_fire(pressure->source.recorder,
                           &(struct kymo_trigger){ .rule = rule,
                                                   .time_ns = kymo_clock_now(),
                                                   .pid = thread ? thread->pid : 0,
                                                   .tid = thread ? thread->tid : 0,
                                                   .detail = detail });
    }
}

/* Returns whether there is any PSI to measure by. */
static bool begin_measurement(struct pressure *pressure)
{
    const struct kymo_target *target = kymo_recorder_target(pressure->source.recorder);
    kymo_stall_add_machine(&pressure->stall);
    if (target->kind == KYMO_TARGET_CGROUP)
        kymo_stall_add_cgroup(&pressure->stall, target->cgroup, 0);
    else if (target->kind != KYMO_TARGET_MACHINE)
        kymo_stall_add_cgroup_of(&pressure->stall, target->pid);
    else if (!pressure->wire)
        kymo_stall_add_cgroup_of(&pressure->stall, getpid());
    struct timeval wait = kymo_timeval(MEASUREMENT_NS);
    event_add(pressure->measured, &wait);
    return pressure->stall.count;
}

static void on_tripped(void *context, const struct kymo_pids *tids)
{
    struct pressure *pressure = context;
    for (size_t i = 0; i < KYMO_MIN(tids->count, KYMO_STALL_MAX_PLACES - 2); i++)
        kymo_stall_add_cgroup_of(&pressure->stall, tids->items[i]);
    begin_measurement(pressure);

    struct kymo_thread *thread = tids->count ? thread_of(pressure, tids->items[0]) : NULL;
    if (!thread)
        return;
    char detail[128];
    snprintf(detail, sizeof(detail), "%s (tid %d) entered reclaim or compaction",
             *kymo_thread_name(thread) ? kymo_thread_name(thread) : "a thread", thread->tid);
    fire(pressure, false, 0, thread, detail);
}

static void on_measured(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct pressure *pressure = context;
    double percent;
    const struct kymo_stall_place *worst = kymo_stall_worst(&pressure->stall, &percent);
    if (worst) {
        char detail[256];
        snprintf(detail, sizeof(detail), "%s stalled for memory %.1f%% of the last second",
                 worst->folder ?: "the machine", percent);
        fire(pressure, true, percent, thread_of(pressure, worst->tid), detail);
    }
    kymo_stall_clear(&pressure->stall);
    if (pressure->wire)
        kymo_tripwire_arm(pressure->wire);
    else
        begin_measurement(pressure);
}

static struct kymo_error *pressure_start(struct kymo_source *source)
{
    struct pressure *pressure = (struct pressure *)source;
    bool has_psi = begin_measurement(pressure);
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(source->recorder))
        rule->watched |=
            rule->kind == KYMO_RULE_MEMORY && (has_psi || (pressure->wire && rule->percent == 0));
    if (pressure->wire || !has_psi) {
        event_del(pressure->measured);
        kymo_stall_clear(&pressure->stall);
    }
    if (pressure->wire)
        kymo_tripwire_arm(pressure->wire);
    return NULL;
}

static void pressure_reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct pressure *pressure = (struct pressure *)source;
    if (pressure->wire && flush == KYMO_FLUSH_TICK)
        kymo_tripwire_tick(pressure->wire);
}

static void pressure_destroy(struct kymo_source *source)
{
    struct pressure *pressure = (struct pressure *)source;
    kymo_tripwire_destroy(pressure->wire);
    kymo_stall_clear(&pressure->stall);
    event_free(pressure->measured);
    free(pressure);
}

static const struct kymo_source_type pressure_type = {
    .name = "pressure",
    .only_if_fed = true,
    .start = pressure_start,
    .reduce = pressure_reduce,
    .destroy = pressure_destroy,
};

struct kymo_error *kymo_pressure_create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    if (!kymo_rules_find(kymo_recorder_rules(recorder), KYMO_RULE_MEMORY))
        return NULL;
    struct event_base *loop = kymo_recorder_loop(recorder);
    KYMO_AUTO_FREE struct pressure *pressure = calloc(1, sizeof(*pressure));
    if (!pressure || !(pressure->measured = evtimer_new(loop, on_measured, pressure)))
        return kymo_error_no_memory();
    pressure->source = (struct kymo_source){ .type = &pressure_type, .recorder = recorder };
    kymo_error_destroy(kymo_tripwire_create(loop, on_tripped, pressure, &pressure->wire));
    *out = &KYMO_TAKE_PTR(pressure)->source;
    return NULL;
}
