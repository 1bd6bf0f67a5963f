/* Decides what a question is about. */
#include "analysis/why/why.h"
#include "base/clock.h"
#include "base/text.h"

/* How much of a thread's past to explain when a trigger names only a moment. */
#define BEFORE_TRIGGER_NS KYMO_SECOND
/* A thread that did less than this fraction of what the busiest did is of no interest. */
#define IDLE_SHARE 10
/* A span is an outlier if it lost this much, or this fraction of the longest span of all. */
#define OUTLIER_NS KYMO_MILLISECOND
#define OUTLIER_SHARE 100
/* A main thread stands for its process unless it missed this fraction of the life. */
#define MISSED_SHARE 10

static struct kymo_subject subject_of(const struct kymo_occurrence *occurrence)
{
    const struct kymo_trace_track *track = occurrence->track;
    return (struct kymo_subject){
        .inquiry = { .period = { occurrence->begin_ns, occurrence->end_ns }, .track = track },
        .thread = track->home->thread,
        .finished = occurrence->finished,
    };
}

/* `first`, if given, comes before the row's slowest. */
static void choose_span(struct kymo_why *why, const struct kymo_span_row *row,
                        const struct kymo_occurrence *first)
{
    why->kind = KYMO_SUBJECT_SPAN;
    why->name = row->name;
    if (first)
        why->subjects[why->subject_count++] = subject_of(first);
    for (const struct kymo_occurrence *slow = row->slowest; slow < row->slowest + KYMO_SLOWEST;
         slow++)
        if (slow->track && why->subject_count < KYMO_SLOWEST &&
            !(first && slow->track == first->track && slow->begin_ns == first->begin_ns))
            why->subjects[why->subject_count++] = subject_of(slow);
    why->has_typical =
        row->typical.track && row->typical.begin_ns != why->subjects[0].inquiry.period.begin_ns;
    if (why->has_typical)
        why->typical = subject_of(&row->typical);
}

static const struct kymo_span_row *find_span(const struct kymo_summary *summary, const char *name)
{
    KYMO_ARRAY_FOREACH(row, &summary->spans)
        if (strcmp(kymo_trace_text(&summary->trace, row->name), name) == 0)
            return row;
    return NULL;
}

/* The span whose slowest lost most against its median. One that occurs once has no median. */
static bool choose_outlier(struct kymo_why *why)
{
    const struct kymo_span_row *worst = NULL, *longest = NULL;
    uint64_t worst_ns = 0;
    KYMO_ARRAY_FOREACH(row, &why->summary->spans) {
        uint64_t ns = kymo_occurrence_length(&row->slowest[0]);
        if (!row->slowest[0].track->home->thread)
            continue;
        if (!longest || ns > kymo_occurrence_length(&longest->slowest[0]))
            longest = row;
        if (row->count && ns - row->p50_ns > worst_ns) {
            worst = row;
            worst_ns = ns - row->p50_ns;
        }
    }
    if (worst && worst_ns < KYMO_MIN(OUTLIER_NS,
                                     kymo_occurrence_length(&longest->slowest[0]) / OUTLIER_SHARE))
        worst = NULL;
    if (longest) {
        why->choice = worst ? "the span that ran furthest over its usual time" : "the longest span";
        choose_span(why, worst ? worst : longest, NULL);
    }
    return longest;
}

/* The part of the window in which the thread existed. */
static struct kymo_subject thread_subject(const struct kymo_summary *summary,
                                          const struct kymo_trace_thread *thread,
                                          struct kymo_period period)
{
    struct kymo_period life = { thread->born ? thread->first_ns : 0,
                                thread->ended ? thread->last_ns : UINT64_MAX };
    struct kymo_period window = { summary->selection.from_ns, summary->selection.to_ns };
    period = kymo_period_overlap(kymo_period_overlap(period, window), life);
    return (struct kymo_subject){ .inquiry.period = period,
                                  .thread = thread,
                                  .finished = thread->ended };
}

static const struct kymo_period all_time = { 0, UINT64_MAX };

static struct kymo_subject life_subject(const struct kymo_summary *summary,
                                        const struct kymo_process_row *row)
{
    const struct kymo_occurrence *life = &row->life;
    struct kymo_period whole = { life->begin_ns, life->end_ns };
    struct kymo_period window = { summary->selection.from_ns, summary->selection.to_ns };
    struct kymo_subject subject =
        thread_subject(summary, row->process->main_thread, life->track ? whole : all_time);
    subject.life = life->track ? kymo_period_overlap(whole, window) : subject.inquiry.period;
    subject.finished = life->track ? life->finished : subject.finished;
    return subject;
}

/* A main thread may leave early, and another that calls exec takes its place. */
static void follow_longest_thread(const struct kymo_summary *summary, struct kymo_subject *subject)
{
    uint64_t life_ns = kymo_period_length(subject->life);
    if (kymo_period_length(subject->inquiry.period) >= life_ns - life_ns / MISSED_SHARE) {
        subject->life = subject->inquiry.period;
        return;
    }
    KYMO_ARRAY_FOREACH(thread, &summary->trace.threads) {
        struct kymo_period period = thread_subject(summary, *thread, subject->life).inquiry.period;
        if ((*thread)->process == subject->thread->process &&
            kymo_period_length(period) > kymo_period_length(subject->inquiry.period)) {
            subject->thread = *thread;
            subject->inquiry.period = period;
        }
    }
}

static int by_length(const void *left, const void *right)
{
    const struct kymo_subject *a = left, *b = right;
    return KYMO_COMPARE(kymo_period_length(b->life), kymo_period_length(a->life));
}

/* The longest lives of the processes with this name; with NULL, of the target's or those chosen. */
static struct kymo_error *choose_lives(struct kymo_why *why, const char *name)
{
    const struct kymo_summary *summary = why->summary;
    KYMO_AUTO_FREE struct kymo_subject *lives =
        calloc(summary->processes.count + 1, sizeof(*lives));
    size_t count = 0;
    if (!lives)
        return kymo_error_no_memory();
    KYMO_ARRAY_FOREACH(row, &summary->processes) {
        const struct kymo_trace_process *process = row->process;
        if (process->main_thread &&
            (name ? kymo_task_matches(&summary->trace, name, process->pid, process->name)
                  : row->is_target || summary->selection.processes))
            lives[count++] = life_subject(summary, row);
    }
    qsort(lives, count, sizeof(*lives), by_length);

    /* Only runs of one program can be set side by side. */
    size_t alike = 0;
    for (size_t i = 0; i < count; i++)
        if (lives[i].thread->process->name == lives[0].thread->process->name)
            lives[alike++] = lives[i];
    why->kind = KYMO_SUBJECT_LIFE;
    why->subject_count = KYMO_MIN(alike, KYMO_SLOWEST);
    memcpy(why->subjects, lives, why->subject_count * sizeof(*lives));
    for (size_t i = 0; i < why->subject_count; i++)
        follow_longest_thread(summary, &why->subjects[i]);
    why->has_typical = alike > 1;
    if (why->has_typical) {
        why->typical = lives[alike / 2];
        follow_longest_thread(summary, &why->typical);
    }
    return NULL;
}

static uint64_t busy_ns(const struct kymo_summary *summary, const struct kymo_trace_thread *thread)
{
    const struct kymo_activity *activity = &summary->threads.items[thread->index];
    return activity->cpu_ns + activity->runnable.total_ns + activity->uninterruptible_ns +
           activity->reclaim.total_ns;
}

/* The busiest threads with this name or id; with NULL, of the chosen processes. */
static void choose_threads(struct kymo_why *why, const char *name)
{
    const struct kymo_summary *summary = why->summary;
    why->kind = KYMO_SUBJECT_THREAD;
    KYMO_ARRAY_FOREACH(item, &summary->trace.threads) {
        const struct kymo_trace_thread *thread = *item;
        struct kymo_subject subject = thread_subject(summary, thread, all_time);
        if (!kymo_selection_has_thread(&summary->selection, thread) ||
            !kymo_period_length(subject.inquiry.period) ||
            (name && !kymo_task_matches(&summary->trace, name, thread->tid, thread->name)))
            continue;
        size_t at = why->subject_count;
        for (; at && busy_ns(summary, thread) > busy_ns(summary, why->subjects[at - 1].thread);
             at--)
            if (at < KYMO_SLOWEST)
                why->subjects[at] = why->subjects[at - 1];
        if (at < KYMO_SLOWEST)
            why->subjects[at] = subject;
        why->subject_count += why->subject_count < KYMO_SLOWEST;
    }
}

static void choose_thread(struct kymo_why *why, const struct kymo_trace_thread *thread,
                          struct kymo_period period)
{
    why->kind = KYMO_SUBJECT_THREAD;
    why->subjects[why->subject_count++] = thread_subject(why->summary, thread, period);
}

/*
 * Of a process that began before the trace or outlived it, the length of its life says nothing.
 * A long spell does, unless a wait that does not look idle was longer still.
 */
static void prefer_spell(struct kymo_why *why)
{
    const struct kymo_summary *summary = why->summary;
    const struct kymo_subject *life = why->subjects;
    if (!summary->held_up || !why->subject_count || (life->thread->born && life->finished))
        return;
    const struct kymo_durations *spells = &summary->threads.items[summary->held_up->index].spells;
    KYMO_ARRAY_FOREACH(row, &summary->waits)
        if (!row->is_idle && row->waits.max_ns > spells->max_ns)
            return;
    why->choice = "the longest time that a thread was busy without a sleep";
    why->subject_count = 0;
    why->has_typical = false;
    why->typical = (struct kymo_subject){ 0 };
    choose_thread(why, summary->held_up,
                  (struct kymo_period){ spells->max_at_ns, spells->max_at_ns + spells->max_ns });
}

static void choose_most_stalled(struct kymo_why *why)
{
    const struct kymo_summary *summary = why->summary;
    const struct kymo_activity *worst = summary->threads.items;
    KYMO_ARRAY_FOREACH(activity, &summary->threads)
        worst = activity->reclaim.total_ns > worst->reclaim.total_ns ? activity : worst;
    why->is_about_memory = true;
    if (!summary->stallers.count)
        return;
    why->choice = "the thread that stalled longest, from its first stall to its last";
    choose_thread(why, summary->trace.threads.items[worst - summary->threads.items],
                  (struct kymo_period){ worst->reclaim_from_ns, worst->reclaim_to_ns });
}

static bool choose_slow_span(struct kymo_why *why, const struct kymo_trigger_row *trigger)
{
    const struct kymo_span_row *row =
        find_span(why->summary, kymo_trace_text(&why->summary->trace, trigger->subject));
    if (!row)
        return false;
    bool is_found = trigger->hit.track;
    why->choice =
        is_found ? "the span that fired the trigger" : "the slowest span of the trigger's name";
    choose_span(why, row, is_found ? &trigger->hit : NULL);
    return true;
}

static void choose_last_moments(struct kymo_why *why, const struct kymo_trigger_row *trigger,
                                const struct kymo_trace_thread *thread, bool is_crash)
{
    why->choice = !trigger->tid ? "the last moments of its main thread, as the trace names no other"
                  : is_crash    ? "the last moments of the thread that crashed"
                                : "the last moments before the trigger, on its thread";
    why->open_spans = trigger->open_spans;
    uint64_t from_ns = kymo_clock_before(trigger->time_ns, BEFORE_TRIGGER_NS);
    if (is_crash)
        from_ns = KYMO_MAX(from_ns, trigger->innermost_ns);
    choose_thread(why, thread, (struct kymo_period){ from_ns, trigger->time_ns });
}

static bool choose_from_trigger(struct kymo_why *why, const struct kymo_trigger_row *trigger)
{
    const struct kymo_summary *summary = why->summary;
    const char *name = kymo_trace_text(&summary->trace, trigger->name);
    if (trigger->time_ns < summary->selection.from_ns ||
        trigger->time_ns > summary->selection.to_ns || strcmp(name, "exit") == 0 ||
        strcmp(name, "snap") == 0)
        return false;
    if (strcmp(name, "slow") == 0)
        return choose_slow_span(why, trigger);
    const struct kymo_trace_thread *thread = kymo_trace_find_thread(
        &summary->trace, trigger->tid ? trigger->tid : trigger->pid, trigger->time_ns);
    if (!thread || !kymo_selection_has_thread(&summary->selection, thread))
        return false;

    if (trigger->hit.end_ns && !trigger->hit.track) {
        why->choice = "the time that fired the trigger";
        choose_thread(why, thread,
                      (struct kymo_period){ trigger->hit.begin_ns, trigger->hit.end_ns });
    } else {
        choose_last_moments(why, trigger, thread, strcmp(name, "crash") == 0);
    }
    return true;
}

static struct kymo_error *not_found(const struct kymo_summary *summary, const char *what,
                                    const struct kymo_nearest *nearest)
{
    bool suggests = nearest->best && nearest->distance &&
                    nearest->wanted[strspn(nearest->wanted, "0123456789")];
    return kymo_error_format(KYMO_ERROR_NOT_FOUND, "%s has no %s '%s'%s%s%s", summary->path, what,
                             nearest->wanted,
                             suggests ? "; the nearest name is '" : " in the part that was read",
                             suggests ? nearest->best : "", suggests ? "'" : "");
}

static struct kymo_error *choose_by_name(struct kymo_why *why, const char *name)
{
    const struct kymo_summary *summary = why->summary;
    const struct kymo_span_row *span = find_span(summary, name);
    if (span) {
        choose_span(why, span, NULL);
        return NULL;
    }
    struct kymo_error *err = choose_lives(why, name);
    if (err || why->subject_count)
        return err;
    struct kymo_nearest nearest = { .wanted = name };
    KYMO_ARRAY_FOREACH(row, &summary->spans)
        kymo_nearest_offer(&nearest, kymo_trace_text(&summary->trace, row->name));
    KYMO_ARRAY_FOREACH(row, &summary->processes)
        if (row->is_target)
            kymo_nearest_offer(&nearest, kymo_trace_text(&summary->trace, row->process->name));
    return not_found(summary, "span or process", &nearest);
}

static struct kymo_error *choose_by_thread(struct kymo_why *why, const char *name)
{
    choose_threads(why, name);
    if (why->subject_count)
        return NULL;
    struct kymo_nearest nearest = { .wanted = name };
    KYMO_ARRAY_FOREACH(thread, &why->summary->trace.threads)
        if ((*thread)->name)
            kymo_nearest_offer(&nearest, kymo_trace_text(&why->summary->trace, (*thread)->name));
    return not_found(why->summary, "thread", &nearest);
}

struct kymo_error *kymo_why_choose(const struct kymo_query *query,
                                   const struct kymo_question *question, struct kymo_why *why)
{
    const struct kymo_summary *summary = why->summary;
    if (question->span)
        return choose_by_name(why, question->span);
    if (question->thread)
        return choose_by_thread(why, question->thread);
    if (kymo_summary_is_about_memory(summary) && !query->process_count) {
        choose_most_stalled(why);
        return NULL;
    }
    KYMO_ARRAY_FOREACH(trigger, &summary->triggers)
        if (choose_from_trigger(why, trigger))
            return NULL;
    if (choose_outlier(why))
        return NULL;
    if (query->process_count && (query->from.is_set || query->to.is_set)) {
        why->choice = "the busiest thread in that time";
        choose_threads(why, NULL);
        while (why->subject_count > 1 &&
               busy_ns(summary, why->subjects[why->subject_count - 1].thread) <=
                   busy_ns(summary, why->subjects[0].thread) / IDLE_SHARE)
            why->subject_count--;
        return NULL;
    }
    why->choice = query->process_count ? NULL : "the process that lived longest";
    struct kymo_error *err = choose_lives(why, NULL);
    prefer_spell(why);
    return err;
}
