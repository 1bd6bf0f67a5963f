#include "analysis/export/common.h"

#include "analysis/collect.h"
#include "base/file.h"

struct relay {
    struct kymo_collector collector;
    struct kymo_visitor visitor;
    void *context;
};

static struct kymo_error *relay_slice(void *context, const struct kymo_slice *slice)
{
    struct relay *relay = context;
    return relay->visitor.slice(relay->context, slice);
}

static struct kymo_error *relay_stretch(void *context, const struct kymo_stretch *stretch)
{
    struct relay *relay = context;
    return relay->visitor.stretch(relay->context, stretch);
}

static struct kymo_error *relay_event(void *context, const struct kymo_trace_event *event)
{
    struct relay *relay = context;
    if (event->category == relay->collector.recorder_category) {
        const struct kymo_selection *selection = &relay->collector.summary->selection;
        const struct kymo_trace_process *process = kymo_track_process(event->track);
        if (!kymo_collect_note(&relay->collector, event))
            return kymo_error_no_memory();
        if (event->time_ns < selection->from_ns || event->time_ns > selection->to_ns ||
            (process && !kymo_selection_has_process(selection, process)))
            return NULL;
    }
    return relay->visitor.event ? relay->visitor.event(relay->context, event) : NULL;
}

struct kymo_error *kymo_export_walk(struct kymo_export *export, const struct kymo_visitor *visitor,
                                    void *context)
{
    struct kymo_summary *summary = &export->summary;
    struct relay relay = { .collector.summary = summary, .visitor = *visitor, .context = context };
    relay.collector.recorder_category =
        kymo_trace_intern_text(&summary->trace, KYMO_CATEGORY_RECORDER);
    summary->path = export->query->path;
    struct kymo_visitor relays = *visitor;
    relays.slice = visitor->slice ? relay_slice : NULL;
    relays.stretch = visitor->stretch ? relay_stretch : NULL;
    relays.event = relay_event;
    struct kymo_error *err =
        kymo_walk(export->query, &relays, &relay, &summary->trace, &summary->selection);
    kymo_map_deinit(&relay.collector.source_places);
    return err;
}

struct kymo_error *kymo_export_check(struct kymo_export *export)
{
    return kymo_export_walk(export, &(struct kymo_visitor){ .ignores_arguments = true }, NULL);
}

static struct kymo_error *weigh_sample(void *context, const struct kymo_trace_event *event)
{
    struct kymo_summary *summary = context;
    return kymo_error_unless(event->kind != KYMO_READ_SAMPLE ||
                             kymo_weights_add(&summary->cpu_profile, event->thread, event->stack,
                                              event->period_ns, event->period));
}

struct kymo_error *kymo_export_read_profile(struct kymo_export *export,
                                            const struct kymo_weights **out)
{
    const struct kymo_query *query = export->query;
    struct kymo_summary *summary = &export->summary;
    struct kymo_visitor samples = { .event = weigh_sample, .ignores_arguments = true };
    struct kymo_error *err = export->of_waits ? kymo_summary_read(query, summary)
                                              : kymo_export_walk(export, &samples, summary);
    *out = export->of_waits ? &summary->wait_profile : &summary->cpu_profile;
    if (err || (*out)->count)
        return err;
    const char *things = export->of_waits ? "waits" : "stack samples";
    if (query->process_count || query->from.is_set || query->to.is_set)
        return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                                 "that part of %s has no %s; widen --process, --from or --to",
                                 query->path, things);
    return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                             "%s has no %s; record for longer, and with the source '%s'",
                             query->path, things, export->of_waits ? "waits" : "stacks");
}

struct kymo_error *kymo_export_flush(const struct kymo_export *export, struct kymo_buffer *pending)
{
    if (pending->failed)
        return kymo_error_no_memory();
    if (!kymo_fd_write_all(export->fd, pending->data, pending->size))
        return kymo_error_from_errno(errno, "cannot write %s", export->name);
    pending->size = 0;
    return NULL;
}
