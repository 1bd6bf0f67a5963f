/* The counters that a summary reads: memory, CPU time from /proc, and CPU quotas. */
#include "analysis/collect.h"

#define SERIES_POINTS 512
#define VALUE_LIMIT 0x1p62

static enum kymo_counter_role role_of(const struct kymo_trace *trace,
                                      const struct kymo_trace_track *track)
{
    static const char *const names[] = {
        [KYMO_COUNTER_RSS_ANON] = "mem.rss.anon",
        [KYMO_COUNTER_RSS_FILE] = "mem.rss.file",
        [KYMO_COUNTER_RSS_SHMEM] = "mem.rss.shmem",
        [KYMO_COUNTER_RSS] = "mem.rss",
        [KYMO_COUNTER_AVAILABLE] = "MemAvailable",
        [KYMO_COUNTER_TOTAL] = "MemTotal",
        [KYMO_COUNTER_CPU_TIME] = "cpu.time_ns",
        [KYMO_COUNTER_RUNNABLE_TIME] = "cpu.runnable_ns",
        [KYMO_COUNTER_THROTTLED] = "cgroup.cpu.throttled_ns",
        [KYMO_COUNTER_CGROUP_USED] = "cgroup.memory.current",
        [KYMO_COUNTER_CGROUP_LIMIT] = "cgroup.memory.max",
    };
    const char *name = kymo_trace_text(trace, track->name);
    for (size_t role = KYMO_COUNTER_RSS_ANON; role < KYMO_COUNT(names); role++)
        if (strcmp(name, names[role]) == 0)
            return (enum kymo_counter_role)role;
    return strncmp(name, KYMO_TREND_PREFIX, strlen(KYMO_TREND_PREFIX)) == 0 ? KYMO_COUNTER_TREND
                                                                            : KYMO_COUNTER_OTHER;
}

static struct kymo_point extreme(struct kymo_point a, struct kymo_point b, bool keeps_peaks)
{
    return (b.value > a.value) == keeps_peaks ? b : a;
}

/* Halves a full series, and from then on keeps one point for each `*step_ns`, and the latest. */
static bool add_point(struct kymo_series *series, uint64_t *step_ns, struct kymo_point point,
                      bool keeps_peaks)
{
    struct kymo_point *points = series->items;
    size_t count = series->count;
    if (count && point.time_ns <= points[count - 1].time_ns) {
        points[count - 1].value = point.value;
        return true;
    }
    if (count > 3 && points[count - 1].time_ns - points[count - 3].time_ns < *step_ns) {
        points[count - 2] = extreme(points[count - 2], points[count - 1], keeps_peaks);
        series->count--;
    } else if (count == SERIES_POINTS) {
        series->count = 1;
        for (size_t i = 1; i < count; i += 2)
            points[series->count++] =
                extreme(points[i], points[KYMO_MIN(i + 1, count - 1)], keeps_peaks);
        *step_ns = (point.time_ns - points[0].time_ns) / (SERIES_POINTS / 2);
    }
    return KYMO_ARRAY_PUSH(series, point);
}

static bool collect_memory(struct kymo_collector *collector, enum kymo_counter_role role,
                           const struct kymo_trace_process *process, struct kymo_point point)
{
    struct kymo_memory_tally *tally = KYMO_ARRAY_SLOT(&collector->memory, process->index);
    struct kymo_process_row *row = KYMO_ARRAY_SLOT(&collector->summary->processes, process->index);
    if (!tally || !row)
        return false;
    if (role == KYMO_COUNTER_RSS) {
        tally->total = point.value;
        tally->has_total = true;
    } else {
        /* A part that is first heard of after the total is in that total already. */
        size_t part = role - KYMO_COUNTER_RSS_ANON;
        if (tally->has_part[part] || !tally->has_total)
            tally->total += point.value - tally->parts[part];
        /* Nor is a part's first reading growth: a forked child starts with its parent's pages. */
        if (!tally->has_part[part] && !tally->has_total)
            KYMO_ARRAY_FOREACH(earlier, &row->memory)
                earlier->value += KYMO_MAX(point.value, 0);
        tally->parts[part] = point.value;
        tally->has_part[part] = true;
    }
    point.value = KYMO_MAX(tally->total, 0);
    return add_point(&row->memory, &tally->step_ns, point, true);
}

static bool collect_quota(struct kymo_summary *summary, struct kymo_counter_tally *tally,
                          const struct kymo_trace_track *track, struct kymo_point point)
{
    if (!tally->place)
        tally->place = summary->quotas.count + 1;
    struct kymo_quota_row *row = KYMO_ARRAY_SLOT(&summary->quotas, tally->place - 1);
    if (!row)
        return false;
    row->cgroup = kymo_track_parent_name(track);
    return KYMO_ARRAY_PUSH(&row->throttled_ns, point);
}

static bool collect_cgroup(struct kymo_collector *collector, enum kymo_counter_role role,
                           kymo_string_id name, uint64_t bytes)
{
    struct kymo_cgroup_row *row =
        KYMO_ARRAY_BY_KEY(&collector->summary->cgroups, &collector->cgroup_places, name);
    if (!row)
        return false;
    row->name = name;
    if (role == KYMO_COUNTER_CGROUP_LIMIT)
        row->limit_bytes = bytes;
    else
        row->peak_bytes = KYMO_MAX(row->peak_bytes, bytes);
    return true;
}

/* A trend is drawn squeezed into the whole trace, so a part of it means nothing. */
static bool collect_trend(struct kymo_summary *summary, struct kymo_counter_tally *tally,
                          const struct kymo_trace_track *track)
{
    if (summary->selection.from_ns || summary->selection.to_ns != UINT64_MAX)
        return true;
    struct kymo_trend_row row = { track->name, (uint64_t)tally->last, 0 };
    if (!tally->place && !KYMO_ARRAY_PUSH(&summary->trends, row))
        return false;
    tally->place = tally->place ? tally->place : summary->trends.count;
    summary->trends.items[tally->place - 1].last_bytes = (uint64_t)tally->last;
    return true;
}

static bool collect_cpu_time(struct kymo_collector *collector, enum kymo_counter_role role,
                             const struct kymo_trace_track *track, double growth)
{
    const struct kymo_trace_thread *thread = track->home->thread || !track->home->process
                                                 ? track->home->thread
                                                 : track->home->process->main_thread;
    if (!thread || growth <= 0)
        return true;
    struct kymo_thread_tally *tally = KYMO_ARRAY_SLOT(&collector->threads, thread->index);
    if (tally)
        *(role == KYMO_COUNTER_CPU_TIME ? &tally->polled_ns : &tally->polled_runnable_ns) +=
            (uint64_t)growth;
    return tally;
}

bool kymo_collect_counter(struct kymo_collector *collector, const struct kymo_trace_event *event)
{
    struct kymo_summary *summary = collector->summary;
    const struct kymo_trace_track *track = event->track;
    struct kymo_counter_tally *tally =
        KYMO_ARRAY_BY_KEY(&collector->counters, &collector->counter_places, track->index);
    if (!tally)
        return false;
    if (!(event->value >= 0 && event->value < VALUE_LIMIT))
        return true;
    if (!tally->role) {
        tally->role = role_of(&summary->trace, track);
        tally->last = event->value;
    }
    double growth = event->value - tally->last;
    tally->last = event->value;

    struct kymo_point point = { event->time_ns, event->value };
    switch (tally->role) {
    case KYMO_COUNTER_UNSEEN:
    case KYMO_COUNTER_OTHER:
        return true;
    case KYMO_COUNTER_AVAILABLE:
        return add_point(&summary->memory_available, &collector->available_step_ns, point, false);
    case KYMO_COUNTER_TOTAL:
        summary->memory_total = (uint64_t)event->value;
        return true;
    case KYMO_COUNTER_CPU_TIME:
    case KYMO_COUNTER_RUNNABLE_TIME:
        return collect_cpu_time(collector, tally->role, track, growth);
    case KYMO_COUNTER_TREND:
        return collect_trend(summary, tally, track);
    case KYMO_COUNTER_THROTTLED:
        return collect_quota(summary, tally, track, point);
    case KYMO_COUNTER_CGROUP_USED:
    case KYMO_COUNTER_CGROUP_LIMIT:
        return collect_cgroup(collector, tally->role, kymo_track_parent_name(track),
                              (uint64_t)event->value);
    default:
        return !kymo_track_process(track) ||
               collect_memory(collector, tally->role, kymo_track_process(track), point);
    }
}
