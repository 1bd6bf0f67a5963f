/* The state of a summary while its trace is being read, and the parts that fill it. */
#pragma once

#include "analysis/summary.h"

/* A trace may have very many names with a few spans each, whose rows are made only at the end. */
struct kymo_span_tally {
    kymo_string_id name;
    uint32_t draws; /* until it has details */
    uint64_t self_ns;
    size_t last_draw;                  /* an offset in `span_draws` */
    struct kymo_span_details *details; /* once it has many spans, or an unfinished one */
};

enum kymo_counter_role {
    KYMO_COUNTER_UNSEEN,
    KYMO_COUNTER_OTHER,
    KYMO_COUNTER_RSS_ANON,
    KYMO_COUNTER_RSS_FILE,
    KYMO_COUNTER_RSS_SHMEM,
    KYMO_COUNTER_RSS,
    KYMO_COUNTER_AVAILABLE,
    KYMO_COUNTER_TOTAL,
    KYMO_COUNTER_CPU_TIME,
    KYMO_COUNTER_RUNNABLE_TIME,
    KYMO_COUNTER_THROTTLED,
    KYMO_COUNTER_CGROUP_USED,
    KYMO_COUNTER_CGROUP_LIMIT,
    KYMO_COUNTER_TREND,
};

struct kymo_counter_tally {
    enum kymo_counter_role role;
    size_t place; /* of its row among the quotas or the trends, plus one */
    double last;
};

/* The total is polled, and its parts may be traced between polls. */
struct kymo_memory_tally {
    double parts[3], total;
    bool has_part[3], has_total;
    uint64_t step_ns;
};

struct kymo_thread_tally {
    struct kymo_wait_row sleeps, uninterruptible;
    uint64_t sampled_ns, polled_ns, polled_runnable_ns;
    uint64_t spell_from_ns, spell_to_ns; /* of the one under way; else the end is 0 */
    bool is_target;
};

struct kymo_collector {
    struct kymo_summary *summary;
    kymo_places span_places; /* by name */
    KYMO_ARRAY(struct kymo_span_tally) spans;
    struct kymo_buffer span_draws;
    KYMO_ARRAY(struct kymo_counter_tally) counters;
    KYMO_ARRAY(struct kymo_memory_tally) memory; /* by process */
    KYMO_ARRAY(struct kymo_thread_tally) threads;
    struct kymo_map counter_places, cgroup_places, wait_places, source_places;
    uint64_t random, available_step_ns;
    kymo_string_id recorder_category;
};

/* Returns whether this one is the longest so far. */
static inline bool kymo_durations_add(struct kymo_durations *durations, uint64_t begin_ns,
                                      uint64_t end_ns)
{
    uint64_t ns = end_ns - begin_ns;
    durations->total_ns += ns;
    if (durations->count++ && ns <= durations->max_ns)
        return false;
    durations->max_ns = ns;
    durations->max_at_ns = begin_ns;
    return true;
}

/* Each returns false when out of memory. Until the end, `processes` is by index. */

/* collect_spans.c */
bool kymo_collect_span(struct kymo_collector *collector, const struct kymo_slice *slice);
bool kymo_collect_finish_spans(struct kymo_collector *collector);
void kymo_collect_free_spans(struct kymo_collector *collector);

/* collect_spells.c */
void kymo_collect_spell(struct kymo_collector *collector, const struct kymo_stretch *stretch);
void kymo_collect_finish_spells(struct kymo_collector *collector);

/* collect_counters.c */
bool kymo_collect_counter(struct kymo_collector *collector, const struct kymo_trace_event *event);

/* collect_recording.c */
bool kymo_collect_note(struct kymo_collector *collector, const struct kymo_trace_event *event);

/* collect_triggers.c. The last two take each span, and each time that a kind of trigger is about.
 */
bool kymo_collect_trigger(struct kymo_summary *summary, const struct kymo_trace_event *event);
bool kymo_collect_crash(struct kymo_summary *summary, const struct kymo_slice *life);
void kymo_collect_hit_span(struct kymo_summary *summary, const struct kymo_slice *span);
void kymo_collect_hit(struct kymo_summary *summary, const char *name,
                      const struct kymo_trace_thread *thread, uint64_t begin_ns, uint64_t end_ns);
