#include "serve/triggers.h"

#include <event2/event.h>
#include <stdio.h>

#include "sources/ftrace/tripwire.h"
#include "sources/perfetto/wish.h"

#define KMEM_TRIGGER "kmem_activity"
#define KMEM_QUIET_NS (60 * KYMO_SECOND)

struct trigger {
    struct kymo_triggers *all;
    struct kymo_wish wish; /* its name, and who may fire it */
    struct kymo_hit hit;   /* the latest */
    struct event *due;
};

struct kymo_triggers {
    struct kymo_tracing *tracing;
    Kymo__Tc__Triggers__Mode mode;
    bool spent; /* only the first hit starts or stops a session */
    struct kymo_tripwire *wire;
    struct event *rearm;
    size_t count;
    struct trigger items[];
};

static struct kymo_hit hit_of(const Kymo__Tc__Trigger *trigger, const char *producer, uid_t user,
                              uint64_t time_ns)
{
    struct kymo_hit hit = { trigger, .user = user, .time_ns = time_ns };
    snprintf(hit.producer, sizeof(hit.producer), "%s", producer);
    return hit;
}

static void list_hit(struct kymo_tracing *tracing, struct kymo_hit hit)
{
    if (tracing->hits.count < KYMO_TRACING_HITS_MAX && !KYMO_ARRAY_PUSH(&tracing->hits, hit))
        kymo_warn(&tracing->warnings, "out of memory for a trigger");
}

void kymo_tracing_add_hit(struct kymo_tracing *tracing, const char *name, const char *producer,
                          uid_t user, uint64_t time_ns)
{
    const Kymo__Tc__Triggers *config = tracing->config->trigger_config;
    for (size_t i = 0; config && i < config->n_triggers; i++)
        if (!strcmp(config->triggers[i]->name ?: "", name)) {
            list_hit(tracing, hit_of(config->triggers[i], producer, user, time_ns));
            return;
        }
}

static void on_due(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct trigger *trigger = context;
    struct kymo_tracing *tracing = trigger->all->tracing;
    if (trigger->all->mode != KYMO__TC__TRIGGERS__MODE__CLONE_SNAPSHOT) {
        if (trigger->all->mode == KYMO__TC__TRIGGERS__MODE__START_TRACING)
            kymo_tracing_start(tracing);
        if (tracing->stage <= KYMO_TRACING_STARTED)
            kymo_tracing_arm(tracing, KYMO_TIMER_END, trigger->hit.trigger->stop_delay_ms);
    } else if (tracing->options.snapshot_due) {
        tracing->options.snapshot_due(tracing->options.context, &trigger->hit);
    }
}

void kymo_triggers_fire(struct kymo_triggers *triggers, const char *name, const char *producer,
                        uid_t user)
{
    if (!triggers || triggers->tracing->stage > KYMO_TRACING_STARTED)
        return;
    struct trigger *trigger = triggers->items, *end = trigger + triggers->count;
    while (trigger < end && !kymo_wish_matches(&trigger->wish, producer, name))
        trigger++;
    if (trigger == end)
        return;

    struct kymo_hit hit = hit_of(trigger->hit.trigger, producer, user, kymo_clock_now());
    bool snapshots = triggers->mode == KYMO__TC__TRIGGERS__MODE__CLONE_SNAPSHOT;
    if (!snapshots)
        list_hit(triggers->tracing, hit);
    /* A snapshot that is still to be taken will show this moment too. */
    if (triggers->spent || evtimer_pending(trigger->due, NULL))
        return;
    triggers->spent = !snapshots;
    trigger->hit = hit;
    struct timeval delay =
        kymo_timeval(snapshots ? hit.trigger->stop_delay_ms * KYMO_MILLISECOND : 0);
    event_add(trigger->due, &delay);
}

static void on_reclaim(void *context, const struct kymo_pids *tids)
{
    struct kymo_triggers *triggers = context;
    if (tids->count)
        kymo_triggers_fire(triggers, KMEM_TRIGGER, kymo_probe_names[KYMO_PROBE_FTRACE].producer,
                           geteuid());
    struct timeval quiet = kymo_timeval(tids->count ? KMEM_QUIET_NS : KYMO_TICK_NS);
    event_add(triggers->rearm, &quiet);
}

static void on_rearm(KYMO_UNUSED evutil_socket_t fd, KYMO_UNUSED short what, void *context)
{
    struct kymo_triggers *triggers = context;
    kymo_tripwire_tick(triggers->wire);
    kymo_tripwire_arm(triggers->wire);
}

static struct kymo_error *watch_reclaim(struct kymo_triggers *triggers)
{
    struct event_base *loop = triggers->tracing->options.loop;
    if (!(triggers->rearm = evtimer_new(loop, on_rearm, triggers)))
        return kymo_error_no_memory();
    struct kymo_error *err = kymo_tripwire_create(loop, on_reclaim, triggers, &triggers->wire);
    if (err)
        kymo_warn(&triggers->tracing->warnings, KMEM_TRIGGER " will not fire: %s", err->message);
    else
        kymo_tripwire_arm(triggers->wire);
    kymo_error_destroy(err);
    return NULL;
}

static struct kymo_error *add_trigger(struct kymo_triggers *triggers,
                                      const Kymo__Tc__Trigger *config)
{
    struct trigger *trigger = &triggers->items[triggers->count++];
    trigger->all = triggers;
    trigger->hit.trigger = config;
    trigger->due = evtimer_new(triggers->tracing->options.loop, on_due, trigger);
    if (!trigger->due)
        return kymo_error_no_memory();
    const struct kymo_port_request request = {
        .name = config->name ?: "",
        .producer_patterns = &config->producer_name_regex,
        .producer_pattern_count = config->producer_name_regex && *config->producer_name_regex,
    };
    struct kymo_error *err = kymo_wish_init(&trigger->wish, &request, 1);
    if (!err && !triggers->rearm && !strcmp(request.name, KMEM_TRIGGER))
        return watch_reclaim(triggers);
    return err;
}

struct kymo_error *kymo_triggers_create(struct kymo_tracing *tracing, struct kymo_triggers **out)
{
    const Kymo__Tc__Triggers *config = tracing->config->trigger_config;
    Kymo__Tc__Triggers__Mode mode = kymo_config_trigger_mode(tracing->config);
    if (!mode)
        return NULL;
    struct kymo_triggers *triggers = *out =
        calloc(1, sizeof(*triggers) + config->n_triggers * sizeof(*triggers->items));
    if (!triggers)
        return kymo_error_no_memory();
    triggers->tracing = tracing;
    triggers->mode = mode;
    struct kymo_error *err = NULL;
    for (size_t i = 0; !err && i < config->n_triggers; i++)
        err = add_trigger(triggers, config->triggers[i]);
    kymo_tracing_arm(tracing, KYMO_TIMER_END, config->trigger_timeout_ms);
    return err;
}

void kymo_triggers_destroy(struct kymo_triggers *triggers)
{
    if (!triggers)
        return;
    for (size_t i = 0; i < triggers->count; i++) {
        kymo_wish_deinit(&triggers->items[i].wish);
        if (triggers->items[i].due)
            event_free(triggers->items[i].due);
    }
    kymo_tripwire_destroy(triggers->wire);
    if (triggers->rearm)
        event_free(triggers->rearm);
    free(triggers);
}
