/* Triggers, and what their threads were in the middle of. */
#include <stdio.h>

#include "analysis/collect.h"
#include "base/proc.h"

/* Each span and stretch is set against this many triggers. */
#define FOLLOWED 8

bool kymo_collect_trigger(struct kymo_summary *summary, const struct kymo_trace_event *event)
{
    struct kymo_trace *trace = &summary->trace;
    struct kymo_cursor arguments = event->arguments;
    struct kymo_trigger_row row = {
        .time_ns = event->time_ns,
        .suppressed = (uint64_t)kymo_arguments_number(trace, arguments, "suppressed"),
        .pid = (pid_t)kymo_arguments_number(trace, arguments, "pid"),
        .tid = (pid_t)kymo_arguments_number(trace, arguments, "tid"),
    };
    row.name = kymo_arguments_text(trace, arguments, "name");
    row.subject = kymo_arguments_text(trace, arguments, "subject");
    row.detail = kymo_arguments_text(trace, arguments, "detail");
    row.wall_time = kymo_arguments_text(trace, arguments, "wall_time");
    return KYMO_ARRAY_PUSH(&summary->triggers, row);
}

bool kymo_collect_crash(struct kymo_summary *summary, const struct kymo_slice *life)
{
    struct kymo_trace *trace = &summary->trace;
    const struct kymo_trace_process *process = kymo_track_process(life->track);
    int signal = (int)kymo_arguments_number(trace, life->arguments, "signal");
    size_t count = summary->triggers.count;
    bool is_a_dump = count && !summary->triggers.items[count - 1].is_inferred;
    if (!kymo_signal_dumps_core(signal) || is_a_dump || life->end_ns > summary->selection.to_ns)
        return true;
    char detail[128];
    snprintf(detail, sizeof(detail), "%.64s (pid %d) died of SIG%s",
             kymo_trace_text(trace, life->name), process->pid, sigabbrev_np(signal));
    struct kymo_trigger_row row = {
        .time_ns = life->end_ns,
        .pid = process->pid,
        .tid = (pid_t)kymo_arguments_number(trace, life->arguments, "signal_tid"),
        .is_inferred = true,
    };
    row.name = kymo_trace_intern_text(trace, "crash");
    row.detail = kymo_trace_intern_text(trace, detail);
    return KYMO_ARRAY_PUSH(&summary->triggers, row);
}

static bool is_about(const struct kymo_trigger_row *trigger, const struct kymo_trace_thread *thread)
{
    return thread && thread->tid == (trigger->tid ? trigger->tid : trigger->pid);
}

static bool is_named(const struct kymo_summary *summary, const struct kymo_trigger_row *trigger,
                     const char *name)
{
    return strcmp(kymo_trace_text(&summary->trace, trigger->name), name) == 0;
}

static bool spans_trigger(struct kymo_occurrence occurrence, const struct kymo_trigger_row *trigger)
{
    return occurrence.begin_ns <= trigger->time_ns &&
           (trigger->time_ns <= occurrence.end_ns || !occurrence.finished);
}

static void note_open_span(struct kymo_trigger_row *trigger, const struct kymo_slice *span)
{
    size_t at = 0;
    while (at < KYMO_OPEN_SPANS && trigger->open_spans[at])
        at++;
    if (!at)
        trigger->innermost_ns = span->begin_ns;
    if (at < KYMO_OPEN_SPANS)
        trigger->open_spans[at] = span->name;
}

void kymo_collect_hit_span(struct kymo_summary *summary, const struct kymo_slice *span)
{
    struct kymo_occurrence occurrence = { span->track, span->begin_ns, span->end_ns,
                                          span->finished };
    const struct kymo_trace_thread *thread = span->track->home->thread;
    const struct kymo_trace_process *process = kymo_track_process(span->track);
    KYMO_ARRAY_FOREACH_FIRST(trigger, &summary->triggers, FOLLOWED) {
        bool is_its = thread ? is_about(trigger, thread) : !process || process->pid == trigger->pid;
        if (!is_its || !spans_trigger(occurrence, trigger))
            continue;
        if (thread)
            note_open_span(trigger, span);
        if (span->name == trigger->subject && is_named(summary, trigger, "slow") &&
            kymo_occurrence_length(&occurrence) > kymo_occurrence_length(&trigger->hit))
            trigger->hit = occurrence;
    }
}

void kymo_collect_hit(struct kymo_summary *summary, const char *name,
                      const struct kymo_trace_thread *thread, uint64_t begin_ns, uint64_t end_ns)
{
    struct kymo_occurrence occurrence = { NULL, begin_ns, end_ns, true };
    KYMO_ARRAY_FOREACH_FIRST(trigger, &summary->triggers, FOLLOWED)
        if (is_about(trigger, thread) && spans_trigger(occurrence, trigger) &&
            is_named(summary, trigger, name))
            trigger->hit = occurrence;
}
