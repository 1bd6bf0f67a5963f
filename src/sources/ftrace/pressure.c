#include "sources/ftrace/pressure.h"

#include <event2/event.h>
#include <stdio.h>

#include "recorder/catalog.h"
#include "sources/ftrace/stall.h"
#include "sources/ftrace/tripwire.h"

#define MEASUREMENT_NS KYMO_SECOND

struct pressure {
    struct kymo_source source;
    struct kymo_tripwire *wire;    /* NULL where ftrace is not allowed */
    struct kymo_stall own, others; /* the places that tell of the target, and the rest */
    struct event *measured;
};

static struct kymo_thread *thread_of(struct pressure *pressure, pid_t tid)
{
    struct kymo_catalog *catalog = kymo_recorder_catalog(pressure->source.recorder);
    return tid > 0 ? kymo_catalog_thread(catalog, 0, tid, kymo_clock_now()) : NULL;
}

static bool is_outside(struct kymo_thread *thread)
{
    return thread && !kymo_thread_process(thread)->in_target;
}

static void fire(struct pressure *pressure, struct kymo_trigger trigger,
                 const struct kymo_thread *thread)
{
    trigger.time_ns = kymo_clock_now();
    trigger.pid = thread ? thread->pid : 0;
    trigger.tid = thread ? thread->tid : 0;
    kymo_recorder_fire(pressure->source.recorder, &trigger);
}

/* With the tripwire, a threshold of 0 fires as it trips, and so not again when measured. */
static bool fires_at_once(const struct pressure *pressure, const struct kymo_rule *rule)
{
    return pressure->wire && rule->percent == 0;
}

/* Returns whether there is any PSI to measure by. */
static bool begin_measurement(struct pressure *pressure)
{
    const struct kymo_target *target = kymo_recorder_target(pressure->source.recorder);
    bool is_machine = target->kind == KYMO_TARGET_MACHINE;
    kymo_stall_add_machine(is_machine ? &pressure->own : &pressure->others);
    if (target->kind == KYMO_TARGET_CGROUP)
        kymo_stall_add_cgroup(&pressure->own, target->cgroup, 0);
    else if (!is_machine || !pressure->wire)
        kymo_stall_add_cgroup_of(&pressure->own, is_machine ? getpid() : target->pid);
    struct timeval wait = kymo_timeval(MEASUREMENT_NS);
    event_add(pressure->measured, &wait);
    return pressure->own.count || pressure->others.count;
}

static void end_measurement(struct pressure *pressure)
{
    kymo_stall_clear(&pressure->own);
    kymo_stall_clear(&pressure->others);
}

static void on_tripped(void *context, const struct kymo_pids *tids)
{
    struct pressure *pressure = context;
    for (size_t i = 0; i < KYMO_MIN(tids->count, KYMO_STALL_MAX_PLACES - 2); i++) {
        bool outside = is_outside(thread_of(pressure, tids->items[i]));
        kymo_stall_add_cgroup_of(outside ? &pressure->others : &pressure->own, tids->items[i]);
    }
    begin_measurement(pressure);

    struct kymo_thread *thread = tids->count ? thread_of(pressure, tids->items[0]) : NULL;
    if (!thread)
        return;
    char detail[128];
    snprintf(detail, sizeof(detail), "%s (tid %d) entered reclaim or compaction",
             *kymo_thread_name(thread) ? kymo_thread_name(thread) : "a thread", thread->tid);
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(pressure->source.recorder))
        if (rule->kind == KYMO_RULE_MEMORY && fires_at_once(pressure, rule))
            fire(pressure,
                 (struct kymo_trigger){ rule, .detail = detail, .is_outside = is_outside(thread) },
                 thread);
}

static bool fire_if_stalled(struct pressure *pressure, const struct kymo_rule *rule,
                            const struct kymo_stall *stall)
{
    double percent;
    const struct kymo_stall_place *worst = kymo_stall_worst(stall, &percent);
    if (!worst || percent <= rule->percent)
        return false;
    char detail[256];
    snprintf(detail, sizeof(detail), "%s stalled for memory %.1f%% of the last second",
             worst->folder ?: "the machine", percent);
    fire(pressure,
         (struct kymo_trigger){ rule, .detail = detail, .is_outside = stall == &pressure->others },
         thread_of(pressure, worst->tid));
    return true;
}

static void on_measured(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct pressure *pressure = context;
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(pressure->source.recorder))
        if (rule->kind == KYMO_RULE_MEMORY && !fires_at_once(pressure, rule) &&
            !fire_if_stalled(pressure, rule, &pressure->own))
            fire_if_stalled(pressure, rule, &pressure->others);
    end_measurement(pressure);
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
            rule->kind == KYMO_RULE_MEMORY && (has_psi || fires_at_once(pressure, rule));
    if (pressure->wire || !has_psi) {
        event_del(pressure->measured);
        end_measurement(pressure);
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
    end_measurement(pressure);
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
