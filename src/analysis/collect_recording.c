/* What the recorder says about the recording, and the notices that follow from it. */
#include "analysis/collect.h"
#include "base/clock.h"

/* A source that starts this much after the window is worth a notice. */
#define LATE_START_NS (250 * KYMO_MILLISECOND)

/* So are samples that miss half of the CPU time, and this much more. */
#define UNSAMPLED_NS (200 * KYMO_MILLISECOND)

#define TEXT(name) kymo_arguments_text(trace, arguments, name)
#define NUMBER(name) kymo_arguments_number(trace, arguments, name)

static bool collect_labels(struct kymo_trace *trace, struct kymo_cursor arguments,
                           struct kymo_recording *recording)
{
    static const char prefix[] = "label.";
    KYMO_ARGUMENTS_FOREACH(argument, trace, &arguments) {
        const char *name = kymo_trace_text(trace, argument.name);
        if (strncmp(name, prefix, strlen(prefix)) != 0)
            continue;
        KYMO_AUTO_FREE char *key = strdup(name + strlen(prefix));
        struct kymo_label label = { .value = kymo_trace_intern(trace, argument.text,
                                                               argument.text_size) };
        if (!key)
            return false;
        label.key = kymo_trace_intern_text(trace, key);
        if (!KYMO_ARRAY_PUSH(&recording->labels, label))
            return false;
    }
    return true;
}

static bool collect_start(struct kymo_summary *summary, const struct kymo_trace_event *event)
{
    struct kymo_trace *trace = &summary->trace;
    struct kymo_recording *recording = &summary->recording;
    struct kymo_cursor arguments = event->arguments;
    if (recording->version) /* files were joined */
        return true;
    recording->time_ns = event->time_ns;
    recording->version = TEXT("version");
    recording->host = TEXT("host");
    recording->boot_id = TEXT("boot_id");
    recording->wall_time = TEXT("wall_time");
    recording->target = TEXT("target");
    recording->target_pid = (pid_t)NUMBER("target_pid");
    return collect_labels(trace, arguments, recording);
}

/* Each loss adds up, in case the file is cut before the totals. */
static bool collect_source(struct kymo_collector *collector, struct kymo_cursor arguments,
                           bool is_total)
{
    struct kymo_trace *trace = &collector->summary->trace;
    struct kymo_recording *recording = &collector->summary->recording;
    kymo_string_id name = TEXT("source");
    struct kymo_source_totals *source =
        KYMO_ARRAY_BY_KEY(&recording->sources, &collector->source_places, name);
    if (!source)
        return false;
    source->name = name;
    if (is_total)
        *source =
            (struct kymo_source_totals){ name, (uint64_t)NUMBER("events"), (uint64_t)NUMBER("lost"),
                                         (uint64_t)NUMBER("from_ns") };
    else
        source->lost += (uint64_t)NUMBER("events");
    recording->is_complete |= is_total;
    return true;
}

bool kymo_collect_note(struct kymo_collector *collector, const struct kymo_trace_event *event)
{
    struct kymo_summary *summary = collector->summary;
    const char *name = kymo_trace_text(&summary->trace, event->name);
    const struct kymo_trace_process *process = kymo_track_process(event->track);
    if (strcmp(name, "recording") == 0)
        return collect_start(summary, event);
    if (strcmp(name, "source") == 0 || strcmp(name, "loss") == 0)
        return collect_source(collector, event->arguments, strcmp(name, "source") == 0);
    if (strcmp(name, "trigger") == 0 || strcmp(name, "perfetto trigger") == 0)
        return kymo_collect_trigger(summary, event);
    if (strcmp(name, "shortage") == 0)
        summary->recording.shortage = kymo_arguments_text(&summary->trace, event->arguments, "of");
    uint64_t age_s = (uint64_t)kymo_arguments_number(&summary->trace, event->arguments, "age_s");
    summary->trend_ns = KYMO_MAX(summary->trend_ns, age_s * KYMO_SECOND);
    if (strcmp(name, "cgroup") != 0 || !process)
        return true;
    struct kymo_quota_member member = { process, kymo_arguments_text(&summary->trace,
                                                                     event->arguments, "path") };
    return KYMO_ARRAY_PUSH(&summary->quota_members, member);
}

/* Returns whether any source lost events. */
static bool describe_sources(const struct kymo_summary *summary, struct kymo_buffer *out)
{
    const struct kymo_recording *recording = &summary->recording;
    bool any_lost = false;
    KYMO_ARRAY_FOREACH(source, &recording->sources) {
        const char *name = kymo_trace_text(&summary->trace, source->name);
        int length = (int)strcspn(name, "\n");
        any_lost |= source->lost != 0;
        if (source->lost)
            kymo_buffer_printf(out, "%.*s lost %s events, so its figures are too low.\n", length,
                               name, kymo_count_format(source->lost).text);
        if (source->from_ns >
            KYMO_MAX(recording->time_ns, summary->selection.from_ns) + LATE_START_NS)
            kymo_buffer_printf(out, "%.*s has nothing for the first %s of the trace.\n", length,
                               name,
                               kymo_duration_format(source->from_ns - recording->time_ns).text);
    }
    return any_lost;
}

static void describe_samples(const struct kymo_summary *summary, struct kymo_buffer *out)
{
    uint64_t cpu_ns = 0, sampled_ns = 0;
    KYMO_ARRAY_FOREACH(row, &summary->processes) {
        cpu_ns += row->is_target ? row->activity.cpu_ns : 0;
        sampled_ns += row->activity.sampled_ns;
    }
    if (sampled_ns && cpu_ns > 2 * sampled_ns + UNSAMPLED_NS)
        kymo_buffer_printf(out, "Samples stand for %s of the target's %s on a CPU.\n",
                           kymo_duration_format(sampled_ns).text,
                           kymo_duration_format(cpu_ns).text);
}

void kymo_summary_notices(const struct kymo_summary *summary, struct kymo_buffer *out)
{
    const struct kymo_trace *trace = &summary->trace;
    if (trace->ending != KYMO_TRACE_WHOLE)
        kymo_buffer_printf(out, "The file is %s: this covers its first %s of %s bytes.\n",
                           trace->ending == KYMO_TRACE_TRUNCATED ? "cut short" : "damaged",
                           kymo_count_format(trace->bytes_read).text,
                           kymo_count_format(trace->file_size).text);
    else if (summary->recording.version && !summary->recording.is_complete)
        kymo_buffer_printf(out, "The recording was cut short: its last moments may be missing.\n");
    if (summary->recording.shortage) {
        const char *what = kymo_trace_text(trace, summary->recording.shortage);
        kymo_buffer_printf(out, "The recorder ran out of %.*s: events or names may be missing.\n",
                           (int)strcspn(what, "\n"), what);
    }
    if (!describe_sources(summary, out) && trace->gaps)
        kymo_buffer_printf(out, "Events were lost in %s place(s), so figures may be too low.\n",
                           kymo_count_format(trace->gaps).text);
    describe_samples(summary, out);
}

bool kymo_summary_is_about_memory(const struct kymo_summary *summary)
{
    KYMO_ARRAY_FOREACH(trigger, &summary->triggers) {
        const char *name = kymo_trace_text(&summary->trace, trigger->name);
        if (strcmp(name, "memory") == 0 || strcmp(name, "oom") == 0)
            return true;
    }
    return false;
}
