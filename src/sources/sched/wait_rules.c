#include "sources/sched/wait_rules.h"

#include <fnmatch.h>
#include <stdio.h>

#include "base/map.h"
#include "recorder/catalog.h"
#include "recorder/queries.h"

/* A retry reads /proc, and a cooldown lasts for a minute. */
#define RETRY_NS KYMO_SECOND

enum activity {
    RUNNING,
    RUNNABLE,
    ASLEEP,
    GONE,
    UNKNOWN,  /* as a change: events were lost, so nothing is known of any thread */
    BUSY,     /* of a spell: anything but a sleep that a signal could end */
    VANISHED, /* as a change: another thread has its CPU, and the kernel omitted that switch */
};

struct change {
    uint64_t time_ns;
    pid_t tid;
    uint8_t activity;
    bool is_waking : 1, is_uninterruptible : 1;
    uint16_t cpu;
};

/* A thread is woken on one CPU and runs on another, so the CPUs' changes are merged by time. */
struct queue {
    struct change *items;
    size_t count, capacity, next;
    pid_t running_tid; /* after the last change */
};

struct stint {
    enum activity activity;
    uint64_t since_ns;
    uint64_t judged;   /* a bit for each rule that has been applied to it */
    uint64_t deferred; /* likewise, those that met a cooldown and are not tried before `retry_ns` */
    uint64_t retry_ns;
};

struct thread {
    struct stint now, spell; /* the spell is BUSY or UNKNOWN */
    bool woken_early;        /* while it still ran, so the sleep that follows may be none */
    bool from_proc; /* no event has confirmed the activity; `ran_ns` shows whether it holds */
    uint16_t cpu;   /* of its last change */
    uint64_t ran_ns;
};

struct kymo_wait_rules {
    struct kymo_recorder *recorder;
    bool sees_wakings, needs_scan;
    uint64_t shortest_ns[BUSY + 1]; /* of the rules for each activity */
    uint64_t checked_ns;
    KYMO_ARRAY(struct queue) queues;
    struct kymo_map threads;
};

static enum activity activity_of(const struct kymo_rule *rule)
{
    return rule->kind == KYMO_RULE_RUNNABLE  ? RUNNABLE
           : rule->kind == KYMO_RULE_BLOCKED ? ASLEEP
           : rule->kind == KYMO_RULE_BUSY    ? BUSY
                                             : UNKNOWN;
}

struct kymo_error *kymo_wait_rules_create(struct kymo_recorder *recorder, bool sees_wakings,
                                          struct kymo_wait_rules **out)
{
    struct kymo_wait_rules waits = { .recorder = recorder, .sees_wakings = sees_wakings };
    memset(waits.shortest_ns, 0xff, sizeof(waits.shortest_ns));
    bool wanted = false;
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(recorder)) {
        enum activity activity = activity_of(rule);
        if (activity == UNKNOWN)
            continue;
        waits.shortest_ns[activity] = KYMO_MIN(waits.shortest_ns[activity], rule->duration_ns);
        wanted = true;
    }
    *out = wanted ? malloc(sizeof(waits)) : NULL;
    if (*out)
        **out = waits;
    return wanted && !*out ? kymo_error_no_memory() : NULL;
}

void kymo_wait_rules_destroy(struct kymo_wait_rules *waits)
{
    if (!waits)
        return;
    KYMO_ARRAY_FOREACH(queue, &waits->queues)
        free(queue->items);
    KYMO_MAP_FOREACH(entry, &waits->threads)
        free(entry->pointer);
    kymo_map_deinit(&waits->threads);
    free(waits->queues.items);
    free(waits);
}

static struct thread *thread_of(struct kymo_wait_rules *waits, pid_t tid)
{
    struct thread *known = kymo_map_get(&waits->threads, (uint64_t)tid);
    if (known)
        return known;
    KYMO_AUTO_FREE struct thread *thread = calloc(1, sizeof(*thread));
    if (!thread || !kymo_map_put(&waits->threads, (uint64_t)tid, thread))
        return NULL;
    thread->now.activity = thread->spell.activity = UNKNOWN;
    return KYMO_TAKE_PTR(thread);
}

/* What /proc says of a thread. It does not tell running from runnable. */
static struct thread read_thread(pid_t tid)
{
    struct thread thread = { .now.activity = GONE, .spell.activity = UNKNOWN, .from_proc = true };
    char text[64];
    if (kymo_proc_read(tid, tid, "schedstat", text, sizeof(text)))
        thread.ran_ns = strtoull(text, NULL, 10);
    struct kymo_task_stat stat;
    if (kymo_task_stat_read(tid, tid, &stat) && !strchr("ZX", stat.state)) {
        thread.now.activity = stat.state != 'R' ? ASLEEP : thread.ran_ns ? RUNNABLE : RUNNING;
        thread.spell.activity = strchr("RD", stat.state) ? BUSY : UNKNOWN;
    }
    thread.now.since_ns = thread.spell.since_ns = kymo_clock_now();
    return thread;
}

/* Keeps what was read from /proc before if the thread has not run since, and else renews it. */
static bool confirm(pid_t tid, struct thread *thread)
{
    struct thread seen = read_thread(tid);
    if (thread->spell.activity != BUSY || seen.spell.activity != BUSY)
        thread->spell = seen.spell;
    if (thread->from_proc && seen.now.activity == thread->now.activity &&
        seen.ran_ns == thread->ran_ns)
        return true;
    seen.spell = thread->spell;
    *thread = seen;
    return false;
}

static bool drop_if_over(struct kymo_map_entry *entry, KYMO_UNUSED void *context)
{
    bool over = ((struct thread *)entry->pointer)->now.activity >= GONE;
    if (over)
        free(entry->pointer);
    return over;
}

/* Replaces all that events have told with what /proc says of the target's threads. */
static void scan(struct kymo_wait_rules *waits)
{
    KYMO_MAP_FOREACH(entry, &waits->threads) {
        struct thread *thread = entry->pointer;
        thread->spell.activity = UNKNOWN;
        if (!thread->from_proc)
            thread->now.activity = UNKNOWN;
    }
    struct kymo_pids tids = { 0 };
    kymo_target_threads(waits->recorder, &tids);
    KYMO_ARRAY_FOREACH(tid, &tids) {
        struct thread *thread = thread_of(waits, *tid);
        if (thread)
            confirm(*tid, thread);
    }
    free(tids.items);
    kymo_map_remove_if(&waits->threads, drop_if_over, NULL);
    waits->needs_scan = false;
}

void kymo_wait_rules_start(struct kymo_wait_rules *waits)
{
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(waits->recorder))
        rule->watched |= activity_of(rule) != UNKNOWN;
    scan(waits);
}

static void enqueue(struct kymo_wait_rules *waits, unsigned cpu, struct change change)
{
    while (waits->queues.count <= cpu) {
        if (!KYMO_ARRAY_PUSH(&waits->queues, (struct queue){ 0 }))
            return;
    }
    struct queue *queue = &waits->queues.items[cpu];
    change.cpu = (uint16_t)cpu;
    if (change.activity == RUNNING)
        queue->running_tid = change.tid;
    if ((change.tid || change.activity == UNKNOWN) && !KYMO_ARRAY_PUSH(queue, change) &&
        queue->count)
        queue->items[queue->count - 1].activity = UNKNOWN;
}

void kymo_wait_rules_switch(struct kymo_wait_rules *waits, unsigned cpu,
                            const struct kymo_switch *event)
{
    uint32_t state = event->prev_state;
    enum activity left = state & (KYMO_TASK_DEAD | KYMO_TASK_ZOMBIE) ? GONE
                         : state & ~(uint32_t)KYMO_TASK_PREEMPTED    ? ASLEEP
                                                                     : RUNNABLE;
    pid_t expected = cpu < waits->queues.count ? waits->queues.items[cpu].running_tid : 0;
    if (expected != event->prev.tid)
        enqueue(waits, cpu, (struct change){ event->time_ns, expected, .activity = VANISHED });
    enqueue(waits, cpu,
            (struct change){ event->time_ns, event->prev.tid, left,
                             .is_uninterruptible = state == KYMO_TASK_UNINTERRUPTIBLE });
    enqueue(waits, cpu, (struct change){ event->time_ns, event->next.tid, .activity = RUNNING });
}

void kymo_wait_rules_waking(struct kymo_wait_rules *waits, unsigned cpu,
                            const struct kymo_waking *event)
{
    enqueue(waits, cpu,
            (struct change){ event->time_ns, event->task.tid, RUNNABLE, .is_waking = true });
}

void kymo_wait_rules_lose(struct kymo_wait_rules *waits, unsigned cpu, uint64_t time_ns)
{
    /* One change for the gap's start, so that no wait is judged across it, and one for its end. */
    enqueue(waits, cpu, (struct change){ .activity = UNKNOWN });
    enqueue(waits, cpu, (struct change){ .time_ns = time_ns, .activity = UNKNOWN });
}

/* The catalog's thread, if it is of the target and the rule is about it. */
static struct kymo_thread *subject_of(struct kymo_wait_rules *waits, const struct kymo_rule *rule,
                                      pid_t tid, uint64_t time_ns)
{
    struct kymo_thread *thread =
        kymo_catalog_thread(kymo_recorder_catalog(waits->recorder), 0, tid, time_ns);
    const struct kymo_process *process = thread ? kymo_thread_process(thread) : NULL;
    if (!process || !process->in_target)
        return NULL;
    const char *name = kymo_thread_name(thread);
    /* The kernel keeps only the start of a long name. */
    bool matches = !rule->subject || !strncmp(rule->subject, name, KYMO_TASK_NAME_SIZE - 1) ||
                   !fnmatch(rule->subject, name, 0);
    return matches ? thread : NULL;
}

/* Returns what kymo_recorder_fire() does. */
static bool fire(struct kymo_wait_rules *waits, const struct kymo_rule *rule, pid_t tid,
                 const struct stint *wait, uint64_t until_ns, bool is_unfinished)
{
    struct kymo_thread *thread = subject_of(waits, rule, tid, until_ns);
    if (!thread)
        return true;
    const struct kymo_process *process = kymo_thread_process(thread);
    char detail[128];
    snprintf(detail, sizeof(detail), "%s (tid %d) %s for %s", kymo_thread_name(thread), tid,
             wait->activity == ASLEEP ? "was blocked"
             : wait->activity == BUSY ? "was busy"
                                      : "waited for a CPU",
             kymo_duration_format(until_ns - wait->since_ns).text);
    return kymo_recorder_fire(waits->recorder,
                              &(struct kymo_trigger){ .rule = rule,
                                                      .time_ns = wait->since_ns + rule->duration_ns,
                                                      .user = process->user,
                                                      .pid = process->pid,
                                                      .tid = tid,
                                                      .detail = detail,
                                                      .goes_on = is_unfinished });
}

static inline bool is_long(const struct kymo_wait_rules *waits, const struct stint *stint,
                           uint64_t until_ns)
{
    return until_ns > stint->since_ns &&
           until_ns - stint->since_ns >= waits->shortest_ns[stint->activity];
}

static uint64_t bit_of(struct kymo_wait_rules *waits, const struct kymo_rule *rule)
{
    return UINT64_C(1) << (rule - kymo_recorder_rules(waits->recorder)->items);
}

static bool is_due(struct kymo_wait_rules *waits, const struct kymo_rule *rule,
                   const struct stint *stint, uint64_t until_ns)
{
    return activity_of(rule) == stint->activity &&
           rule->duration_ns <= until_ns - stint->since_ns &&
           !((stint->judged | stint->deferred) & bit_of(waits, rule));
}

static void judge(struct kymo_wait_rules *waits, pid_t tid, struct stint *stint, uint64_t until_ns,
                  bool is_unfinished)
{
    if (!is_unfinished)
        stint->deferred = 0;
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(waits->recorder)) {
        if (!is_due(waits, rule, stint, until_ns))
            continue;
        if (fire(waits, rule, tid, stint, until_ns, is_unfinished)) {
            stint->judged |= bit_of(waits, rule);
        } else {
            stint->deferred |= bit_of(waits, rule);
            stint->retry_ns = until_ns + RETRY_NS;
        }
    }
}

static void follow_spell(struct kymo_wait_rules *waits, struct stint *spell,
                         const struct change *change)
{
    if (change->activity <= RUNNABLE || change->is_uninterruptible) {
        if (spell->activity != BUSY)
            *spell = (struct stint){ BUSY, .since_ns = change->time_ns };
        return;
    }
    if (!waits->needs_scan && is_long(waits, spell, change->time_ns))
        judge(waits, change->tid, spell, change->time_ns, false);
    spell->activity = UNKNOWN;
}

/* It may be asleep, unless it has since been seen on another CPU. */
static void forget_vanished(struct kymo_wait_rules *waits, const struct change *change)
{
    const struct thread *thread = kymo_map_get(&waits->threads, (uint64_t)change->tid);
    if (thread && thread->now.activity == RUNNING && !thread->from_proc &&
        thread->cpu == change->cpu)
        free(kymo_map_remove(&waits->threads, (uint64_t)change->tid));
}

static void apply(struct kymo_wait_rules *waits, const struct change *change)
{
    if (change->activity == UNKNOWN) {
        waits->needs_scan = true;
        return;
    }
    if (change->activity == VANISHED) {
        forget_vanished(waits, change);
        return;
    }
    struct thread *thread = thread_of(waits, change->tid);
    if (!thread)
        return;
    bool runs = change->activity == RUNNING;
    /* It gets a CPU without having left one, so the switch that was omitted may be a sleep. */
    if (runs && thread->now.activity == RUNNING && !thread->from_proc)
        thread->spell.activity = UNKNOWN;
    follow_spell(waits, &thread->spell, change);
    if (change->is_waking && thread->now.activity <= RUNNABLE && !thread->from_proc) {
        thread->woken_early = thread->now.activity == RUNNING;
        return;
    }
    if (runs && thread->now.activity == ASLEEP && thread->woken_early && waits->sees_wakings)
        thread->now.activity = RUNNABLE;
    bool ends_wait = runs || (change->is_waking && thread->now.activity == ASLEEP);
    /* Between a gap and the scan that follows it, any event may be missing. */
    if (ends_wait && !waits->needs_scan && is_long(waits, &thread->now, change->time_ns))
        judge(waits, change->tid, &thread->now, change->time_ns, false);

    *thread = (struct thread){ .now = { change->activity, .since_ns = change->time_ns },
                               .spell = thread->spell,
                               .cpu = change->cpu,
                               .woken_early = thread->woken_early && change->activity == ASLEEP };
    if (change->activity == GONE)
        free(kymo_map_remove(&waits->threads, (uint64_t)change->tid));
}

/* Applies one run of the earliest CPU's changes, up to the next change of any other. */
static bool apply_earliest(struct kymo_wait_rules *waits, uint64_t until_ns)
{
    struct queue *first = NULL;
    uint64_t first_ns = until_ns, second_ns = until_ns;
    KYMO_ARRAY_FOREACH(queue, &waits->queues) {
        if (queue->next == queue->count || queue->items[queue->next].time_ns > second_ns)
            continue;
        uint64_t time_ns = queue->items[queue->next].time_ns;
        second_ns = KYMO_MAX(time_ns, first_ns);
        if (time_ns <= first_ns) {
            first = queue;
            first_ns = time_ns;
        }
    }
    while (first && first->next < first->count && first->items[first->next].time_ns <= second_ns)
        apply(waits, &first->items[first->next++]);
    return first;
}

/*
 * The kernel may have omitted the switch that ended a stint, so /proc must agree that it goes on.
 * One that has truly just ended is judged when its switch arrives. /proc shows a thread that runs
 * as it does one that waits to, so that takes two looks, with no CPU time between them.
 */
static bool goes_on(pid_t tid, struct thread *thread, enum activity activity)
{
    if (!kymo_namespaces()->own_proc)
        return true;
    struct thread seen = read_thread(tid);
    if (activity == BUSY)
        return seen.spell.activity == BUSY;
    if (activity == ASLEEP)
        return seen.now.activity == ASLEEP;
    bool has_run = seen.ran_ns != thread->ran_ns;
    thread->ran_ns = seen.ran_ns;
    return seen.now.activity <= RUNNABLE && !has_run;
}

static void judge_unfinished(struct kymo_wait_rules *waits, pid_t tid, struct thread *thread,
                             struct stint *stint, uint64_t now_ns)
{
    if (!is_long(waits, stint, now_ns))
        return;
    if (now_ns >= stint->retry_ns)
        stint->deferred = 0;
    bool would_fire = false;
    KYMO_ARRAY_FOREACH(rule, kymo_recorder_rules(waits->recorder))
        would_fire |= is_due(waits, rule, stint, now_ns) && subject_of(waits, rule, tid, now_ns);
    /* What only /proc has told is timed afresh if it no longer holds. */
    bool from_proc = thread->from_proc && stint == &thread->now;
    if (!would_fire || (from_proc ? confirm(tid, thread) : goes_on(tid, thread, stint->activity)))
        judge(waits, tid, stint, now_ns, true);
}

void kymo_wait_rules_check(struct kymo_wait_rules *waits, uint64_t complete_ns)
{
    if (complete_ns <= waits->checked_ns)
        return;
    waits->checked_ns = complete_ns;
    while (apply_earliest(waits, complete_ns))
        continue;
    KYMO_ARRAY_FOREACH(queue, &waits->queues) {
        queue->count -= queue->next;
        if (queue->count)
            memmove(queue->items, queue->items + queue->next, queue->count * sizeof(*queue->items));
        queue->next = 0;
    }

    if (waits->needs_scan)
        scan(waits);
    KYMO_MAP_FOREACH(entry, &waits->threads) {
        struct thread *thread = entry->pointer;
        judge_unfinished(waits, (pid_t)entry->key, thread, &thread->now, complete_ns);
        judge_unfinished(waits, (pid_t)entry->key, thread, &thread->spell, complete_ns);
    }
}
