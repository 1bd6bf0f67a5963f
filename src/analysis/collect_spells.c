/* Finds the turn that held up a thread which has no spans to tell its turns by. */
#include "analysis/collect.h"
#include "base/clock.h"

/* A thread serves turns if it has this many spells, and one stands out at this many mean ones. */
#define SPELLS_MIN 20
#define OUTLIER_FACTOR 10
#define OUTLIER_MIN_NS (5 * KYMO_MILLISECOND)
/* A process with less than this fraction of the busiest one's CPU time only hands out work. */
#define MINOR_SHARE 10

static void end_spell(struct kymo_collector *collector, const struct kymo_trace_thread *thread)
{
    struct kymo_summary *summary = collector->summary;
    struct kymo_thread_tally *tally = &collector->threads.items[thread->index];
    if (!tally->spell_to_ns)
        return;
    kymo_durations_add(&summary->threads.items[thread->index].spells, tally->spell_from_ns,
                       tally->spell_to_ns);
    if (summary->triggers.count)
        kymo_collect_hit(summary, "busy", thread, tally->spell_from_ns, tally->spell_to_ns);
    tally->spell_to_ns = 0;
}

void kymo_collect_spell(struct kymo_collector *collector, const struct kymo_stretch *stretch)
{
    struct kymo_thread_tally *tally = &collector->threads.items[stretch->thread->index];
    /* A break between two stretches is time of which nothing is known. */
    if (stretch->state == KYMO_STATE_SLEEPING || stretch->begin_ns != tally->spell_to_ns) {
        end_spell(collector, stretch->thread);
        tally->spell_from_ns = stretch->begin_ns;
    }
    if (stretch->state != KYMO_STATE_SLEEPING)
        tally->spell_to_ns = stretch->end_ns;
}

static bool stands_out(const struct kymo_durations *spells)
{
    return spells->count >= SPELLS_MIN && spells->max_ns >= OUTLIER_MIN_NS &&
           spells->max_ns / OUTLIER_FACTOR >= kymo_durations_mean_of_rest(spells);
}

static bool is_asked_about(const struct kymo_summary *summary, const struct kymo_process_row *row)
{
    return row->is_target || summary->selection.processes;
}

void kymo_collect_finish_spells(struct kymo_collector *collector)
{
    struct kymo_summary *summary = collector->summary;
    uint64_t most_cpu_ns = 0, longest_ns = 0;
    KYMO_ARRAY_FOREACH(row, &summary->processes)
        if (is_asked_about(summary, row))
            most_cpu_ns = KYMO_MAX(most_cpu_ns, row->activity.cpu_ns);
    KYMO_ARRAY_FOREACH(thread, &summary->trace.threads) {
        struct kymo_activity *activity = &summary->threads.items[(*thread)->index];
        const struct kymo_process_row *row = &summary->processes.items[(*thread)->process->index];
        end_spell(collector, *thread);
        if (is_asked_about(summary, row) && row->activity.cpu_ns >= most_cpu_ns / MINOR_SHARE &&
            stands_out(&activity->spells) && activity->spells.max_ns > longest_ns) {
            longest_ns = activity->spells.max_ns;
            summary->held_up = *thread;
        }
    }
}
