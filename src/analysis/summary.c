#include "analysis/summary.h"

#include "analysis/collect.h"

static void merge_durations(struct kymo_durations *into, const struct kymo_durations *from)
{
    into->count += from->count;
    into->total_ns += from->total_ns;
    if (from->max_ns > into->max_ns) {
        into->max_ns = from->max_ns;
        into->max_at_ns = from->max_at_ns;
    }
}

static struct kymo_error *on_stretch(void *context, const struct kymo_stretch *stretch)
{
    struct kymo_collector *collector = context;
    struct kymo_summary *summary = collector->summary;
    struct kymo_activity *activity = KYMO_ARRAY_SLOT(&summary->threads, stretch->thread->index);
    struct kymo_thread_tally *tally = KYMO_ARRAY_SLOT(&collector->threads, stretch->thread->index);
    if (!activity || !tally)
        return kymo_error_no_memory();
    uint64_t ns = stretch->end_ns - stretch->begin_ns;
    summary->cpu_basis = KYMO_CPU_FROM_SCHEDULING;
    kymo_collect_spell(collector, stretch);
    if (summary->triggers.count && stretch->state != KYMO_STATE_RUNNING)
        kymo_collect_hit(summary, stretch->state == KYMO_STATE_RUNNABLE ? "runnable" : "blocked",
                         stretch->thread, stretch->begin_ns, stretch->end_ns);
    if (stretch->state == KYMO_STATE_RUNNING) {
        activity->cpu_ns += ns;
    } else if (stretch->state == KYMO_STATE_RUNNABLE) {
        kymo_durations_add(&activity->runnable, stretch->begin_ns, stretch->end_ns);
        kymo_histogram_add(&summary->runnable_histogram, ns);
    } else {
        bool is_sleep = stretch->state == KYMO_STATE_SLEEPING;
        struct kymo_wait_row *row = is_sleep ? &tally->sleeps : &tally->uninterruptible;
        kymo_durations_add(&activity->blocked, stretch->begin_ns, stretch->end_ns);
        activity->uninterruptible_ns += is_sleep ? 0 : ns;
        if (kymo_durations_add(&row->waits, stretch->begin_ns, stretch->end_ns)) {
            row->thread = stretch->thread;
            row->waker = stretch->waker;
            row->finished = stretch->finished;
            row->is_uninterruptible = !is_sleep;
        }
    }
    return NULL;
}

static bool collect_wait(struct kymo_collector *collector, const struct kymo_slice *slice,
                         uint64_t begin_ns, uint64_t end_ns)
{
    struct kymo_summary *summary = collector->summary;
    struct kymo_trace_thread *thread = slice->track->home->thread;
    uint64_t key = (uint64_t)thread->index << 32 | kymo_stack_place(&summary->trace, slice->stack);
    struct kymo_wait_row *row = KYMO_ARRAY_BY_KEY(&summary->waits, &collector->wait_places, key);
    if (!row)
        return false;
    if (kymo_durations_add(&row->waits, begin_ns, end_ns))
        *row = (struct kymo_wait_row){ .thread = thread,
                                       .stack = slice->stack,
                                       .waits = row->waits,
                                       .waker_stack = slice->waker_stack,
                                       .waker_tid = slice->waker_tid,
                                       .finished = slice->finished };
    return kymo_weights_add(&summary->wait_profile, thread, slice->stack, end_ns - begin_ns, 0);
}

static bool collect_life(struct kymo_summary *summary, const struct kymo_slice *slice)
{
    const struct kymo_trace_process *process = kymo_track_process(slice->track);
    struct kymo_process_row *row =
        process ? KYMO_ARRAY_SLOT(&summary->processes, process->index) : NULL;
    if (row) {
        row->life = (struct kymo_occurrence){ slice->track, slice->begin_ns, slice->end_ns,
                                              slice->finished };
        row->is_target = true;
    }
    return !process || (row && kymo_collect_crash(summary, slice));
}

static inline bool mark_target(struct kymo_collector *collector,
                               const struct kymo_trace_thread *thread, uint64_t sampled_ns)
{
    struct kymo_thread_tally *tally = KYMO_ARRAY_SLOT(&collector->threads, thread->index);
    if (tally) {
        tally->is_target = true;
        tally->sampled_ns += sampled_ns;
    }
    return tally;
}

static struct kymo_error *on_slice(void *context, const struct kymo_slice *slice)
{
    struct kymo_collector *collector = context;
    struct kymo_summary *summary = collector->summary;
    const struct kymo_trace_thread *thread = slice->track->home->thread;
    if (slice->kind == KYMO_SLICE_SPAN && summary->triggers.count)
        kymo_collect_hit_span(summary, slice);
    if (slice->kind == KYMO_SLICE_SPAN)
        return kymo_error_unless(kymo_collect_span(collector, slice) &&
                                 (!thread || mark_target(collector, thread, 0)));
    if (slice->kind == KYMO_SLICE_LIFE)
        return kymo_error_unless(collect_life(summary, slice));
    if (!thread)
        return NULL;

    uint64_t begin_ns = KYMO_MAX(slice->begin_ns, summary->selection.from_ns);
    uint64_t end_ns = KYMO_MAX(begin_ns, KYMO_MIN(slice->end_ns, summary->selection.to_ns));
    if (slice->kind == KYMO_SLICE_WAIT)
        return kymo_error_unless(collect_wait(collector, slice, begin_ns, end_ns) &&
                                 mark_target(collector, thread, 0));
    struct kymo_activity *activity = KYMO_ARRAY_SLOT(&summary->threads, thread->index);
    if (activity && !slice->depth) {
        if (!activity->reclaim.count)
            activity->reclaim_from_ns = begin_ns;
        activity->reclaim_to_ns = end_ns;
        kymo_durations_add(&activity->reclaim, begin_ns, end_ns);
    }
    return kymo_error_unless(activity);
}

static struct kymo_error *on_event(void *context, const struct kymo_trace_event *event)
{
    struct kymo_collector *collector = context;
    if (event->kind == KYMO_READ_COUNTER)
        return kymo_error_unless(kymo_collect_counter(collector, event));
    if (event->kind == KYMO_READ_SAMPLE)
        return kymo_error_unless(mark_target(collector, event->thread, event->period_ns) &&
                                 kymo_weights_add(&collector->summary->cpu_profile, event->thread,
                                                  event->stack, event->period_ns, event->period));
    return kymo_error_unless(event->category != collector->recorder_category ||
                             kymo_collect_note(collector, event));
}

static void choose_cpu_basis(struct kymo_collector *collector)
{
    struct kymo_summary *summary = collector->summary;
    KYMO_ARRAY_FOREACH(tally, &collector->threads) {
        enum kymo_cpu_basis basis = tally->polled_ns    ? KYMO_CPU_FROM_PROC
                                    : tally->sampled_ns ? KYMO_CPU_FROM_SAMPLES
                                                        : KYMO_CPU_UNKNOWN;
        summary->cpu_basis = KYMO_MAX(summary->cpu_basis, basis);
    }
}

static void add_threads_to_processes(struct kymo_collector *collector)
{
    struct kymo_summary *summary = collector->summary;
    KYMO_ARRAY_FOREACH(entry, &summary->cpu_profile.entries)
        summary->threads.items[entry->thread->index].samples += entry->count;
    KYMO_ARRAY_FOREACH(thread, &summary->trace.threads) {
        const struct kymo_thread_tally *tally = &collector->threads.items[(*thread)->index];
        struct kymo_activity *own = &summary->threads.items[(*thread)->index];
        struct kymo_process_row *row = &summary->processes.items[(*thread)->process->index];
        /* A thread can die between two polls and still have been sampled. */
        if (summary->cpu_basis != KYMO_CPU_FROM_SCHEDULING) {
            own->cpu_ns = tally->polled_ns ? tally->polled_ns : tally->sampled_ns;
            own->runnable.total_ns = tally->polled_runnable_ns;
        }
        row->is_target |= tally->is_target;
        summary->has_target |= row->is_target;
        row->activity.cpu_ns += own->cpu_ns;
        row->activity.samples += own->samples;
        own->sampled_ns = tally->sampled_ns;
        row->activity.sampled_ns += own->sampled_ns;
        row->activity.uninterruptible_ns += own->uninterruptible_ns;
        merge_durations(&row->activity.runnable, &own->runnable);
        merge_durations(&row->activity.blocked, &own->blocked);
        merge_durations(&row->activity.reclaim, &own->reclaim);
    }
}

static int by_longest(const void *left, const void *right)
{
    const struct kymo_wait_row *a = left, *b = right;
    if (a->waits.max_ns != b->waits.max_ns)
        return KYMO_COMPARE(b->waits.max_ns, a->waits.max_ns);
    return KYMO_COMPARE(a->thread->index, b->thread->index);
}

/* Most of a machine's threads sleep most of the time, so only the target's sleeps are listed. */
static bool list_sleeps(struct kymo_collector *collector)
{
    struct kymo_summary *summary = collector->summary;
    bool ok = true;
    KYMO_ARRAY_FOREACH(thread, &summary->trace.threads) {
        const struct kymo_thread_tally *tally = &collector->threads.items[(*thread)->index];
        bool is_target = summary->selection.threads ||
                         summary->processes.items[(*thread)->process->index].is_target;
        if (tally->sleeps.thread && is_target)
            ok = ok && KYMO_ARRAY_PUSH(&summary->waits, tally->sleeps);
        if (tally->uninterruptible.thread && (is_target || !summary->has_target))
            ok = ok && KYMO_ARRAY_PUSH(&summary->waits, tally->uninterruptible);
    }
    return ok;
}

static bool finish_waits(struct kymo_collector *collector)
{
    struct kymo_summary *summary = collector->summary;
    if (!summary->waits.count && !list_sleeps(collector))
        return false;
    KYMO_ARRAY_FOREACH(row, &summary->waits) {
        row->is_idle = row->stack ? kymo_stack_looks_idle(&summary->trace, row->stack)
                                  : !row->is_uninterruptible;
        if (row->waker_tid)
            row->waker = kymo_trace_find_thread(&summary->trace, row->waker_tid,
                                                row->waits.max_at_ns + row->waits.max_ns);
    }
    KYMO_ARRAY_SORT(&summary->waits, by_longest);
    return true;
}

static int by_cpu(const void *left, const void *right)
{
    const struct kymo_process_row *a = left, *b = right;
    return a->activity.cpu_ns != b->activity.cpu_ns
               ? KYMO_COMPARE(b->activity.cpu_ns, a->activity.cpu_ns)
               : KYMO_COMPARE(a->process->index, b->process->index);
}

static int by_growth(const void *left, const void *right)
{
    const struct kymo_process_row *const *a = left, *const *b = right;
    uint64_t first = (*a)->memory_peak - (*a)->memory_first;
    uint64_t second = (*b)->memory_peak - (*b)->memory_first;
    return first != second ? KYMO_COMPARE(second, first) : KYMO_COMPARE(*a, *b);
}

static int by_stall(const void *left, const void *right)
{
    const struct kymo_process_row *const *a = left, *const *b = right;
    uint64_t first = (*a)->activity.reclaim.total_ns, second = (*b)->activity.reclaim.total_ns;
    return first != second ? KYMO_COMPARE(second, first) : KYMO_COMPARE(*a, *b);
}

static int by_trend(const void *left, const void *right)
{
    const struct kymo_trend_row *a = left, *b = right;
    return KYMO_COMPARE(b->last_bytes + a->first_bytes, a->last_bytes + b->first_bytes);
}

static void measure_memory(struct kymo_process_row *row)
{
    KYMO_ARRAY_FOREACH(point, &row->memory) {
        row->memory_last = (uint64_t)point->value;
        row->memory_peak = KYMO_MAX(row->memory_peak, row->memory_last);
        if (point == row->memory.items)
            row->memory_first = row->memory_last;
    }
}

static bool finish_processes(struct kymo_summary *summary)
{
    size_t kept = 0;
    for (size_t i = 0; i < summary->trace.processes.count; i++) {
        struct kymo_process_row row = summary->processes.items[i];
        row.process = summary->trace.processes.items[i];
        measure_memory(&row);
        if (row.is_target || row.activity.cpu_ns || row.activity.runnable.count ||
            row.activity.reclaim.count || row.memory.count)
            summary->processes.items[kept++] = row;
    }
    summary->processes.count = kept;
    KYMO_ARRAY_SORT(&summary->processes, by_cpu);

    bool ok = true;
    KYMO_ARRAY_FOREACH(row, &summary->processes) {
        if (row->memory_peak > row->memory_first)
            ok = ok && KYMO_ARRAY_PUSH(&summary->growers, row);
        if (row->activity.reclaim.count)
            ok = ok && KYMO_ARRAY_PUSH(&summary->stallers, row);
    }
    KYMO_ARRAY_SORT(&summary->growers, by_growth);
    KYMO_ARRAY_SORT(&summary->stallers, by_stall);
    KYMO_ARRAY_SORT(&summary->trends, by_trend);
    return ok;
}

static bool finish(struct kymo_collector *collector)
{
    struct kymo_summary *summary = collector->summary;
    const struct kymo_trace *trace = &summary->trace;
    if (!KYMO_ARRAY_SLOT(&summary->threads, trace->threads.count) ||
        !KYMO_ARRAY_SLOT(&collector->threads, trace->threads.count) ||
        !KYMO_ARRAY_SLOT(&summary->processes, trace->processes.count))
        return false;
    summary->threads.count = trace->threads.count;
    choose_cpu_basis(collector);
    add_threads_to_processes(collector);
    kymo_collect_finish_spells(collector);
    return finish_waits(collector) && finish_processes(summary) &&
           kymo_collect_finish_spans(collector) &&
           kymo_weights_functions(&summary->cpu_profile, trace, &summary->functions);
}

static void collector_deinit(struct kymo_collector *collector)
{
    kymo_collect_free_spans(collector);
    free(collector->counters.items);
    kymo_map_deinit(&collector->counter_places);
    free(collector->memory.items);
    free(collector->threads.items);
    kymo_map_deinit(&collector->cgroup_places);
    kymo_map_deinit(&collector->wait_places);
    kymo_map_deinit(&collector->source_places);
}

struct kymo_error *kymo_summary_read(const struct kymo_query *query, struct kymo_summary *summary)
{
    static const struct kymo_visitor visitor = {
        .slice = on_slice, .stretch = on_stretch, .event = on_event, .ignores_arguments = true
    };
    KYMO_AUTO(collector_deinit) struct kymo_collector collector = { .summary = summary };
    collector.recorder_category = kymo_trace_intern_text(&summary->trace, KYMO_CATEGORY_RECORDER);
    summary->path = query->path;
    struct kymo_error *err =
        kymo_walk(query, &visitor, &collector, &summary->trace, &summary->selection);
    return err ? err : kymo_error_unless(finish(&collector));
}

void kymo_summary_deinit(struct kymo_summary *summary)
{
    KYMO_ARRAY_FOREACH(row, &summary->processes)
        free(row->memory.items);
    KYMO_ARRAY_FOREACH(row, &summary->quotas)
        free(row->throttled_ns.items);
    KYMO_ARRAY_FOREACH(row, &summary->spans)
        free(row->histogram);
    free(summary->recording.labels.items);
    free(summary->recording.sources.items);
    free(summary->triggers.items);
    free(summary->processes.items);
    free(summary->threads.items);
    free(summary->quotas.items);
    free(summary->quota_members.items);
    free(summary->spans.items);
    free(summary->functions.items);
    free(summary->waits.items);
    free(summary->trends.items);
    free(summary->cgroups.items);
    free(summary->growers.items);
    free(summary->stallers.items);
    free(summary->memory_available.items);
    kymo_weights_deinit(&summary->cpu_profile);
    kymo_weights_deinit(&summary->wait_profile);
    kymo_selection_deinit(&summary->selection);
    kymo_trace_deinit(&summary->trace);
}
