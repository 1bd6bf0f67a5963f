#include "analysis/why/evidence.h"

/* A span that is shorter than a period by more than this factor explains nothing about it. */
#define SPAN_SHARE 64

const void *kymo_first_after(const void *items, size_t count, size_t item_size, uint64_t time_ns)
{
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const struct kymo_period *period = (const void *)((const char *)items + middle * item_size);
        if (period->end_ns > time_ns)
            high = middle;
        else
            low = middle + 1;
    }
    return low < count ? (const char *)items + low * item_size : NULL;
}

/* Whether it overlaps an inquiry of at most `longest_ns`. */
static inline bool matters(const struct kymo_evidence *evidence, struct kymo_period period,
                           uint64_t longest_ns)
{
    for (struct kymo_inquiry **inquiry = evidence->inquiries; *inquiry; inquiry++)
        if (kymo_period_length(kymo_period_overlap(period, (*inquiry)->period)) &&
            kymo_period_length((*inquiry)->period) <= longest_ns)
            return true;
    return false;
}

static struct kymo_error *on_stretch(void *context, const struct kymo_stretch *stretch)
{
    struct kymo_evidence *evidence = context;
    struct kymo_period period = { stretch->begin_ns, stretch->end_ns };
    if (!matters(evidence, period, UINT64_MAX))
        return NULL;
    struct kymo_seen_thread *thread = KYMO_ARRAY_SLOT(&evidence->threads, stretch->thread->index);
    struct kymo_periods *cpu = KYMO_ARRAY_SLOT(&evidence->cpus, stretch->cpu);
    return kymo_error_unless(
        thread && cpu && kymo_periods_add(&thread->stretches, period, kymo_stretch_pack(stretch)) &&
        (stretch->state != KYMO_STATE_RUNNING ||
         kymo_periods_add(cpu, period, stretch->thread->index)));
}

static void note_arguments(struct kymo_evidence *evidence, const struct kymo_slice *slice)
{
    for (struct kymo_inquiry **item = evidence->inquiries; *item; item++) {
        struct kymo_inquiry *inquiry = *item;
        if (!inquiry->track || inquiry->track->index != slice->track->index ||
            inquiry->period.begin_ns != slice->begin_ns || inquiry->period.end_ns != slice->end_ns)
            continue;
        struct kymo_cursor arguments = slice->arguments;
        KYMO_ARGUMENTS_FOREACH(argument, &evidence->trace, &arguments) {
            const char *name = kymo_trace_text(&evidence->trace, argument.name);
            if (strcmp(name, "kymo.began_ns") == 0) {
                inquiry->began_ns = KYMO_MIN(argument.bits, slice->begin_ns);
                continue;
            }
            kymo_buffer_printf(&inquiry->arguments, "%s%s=", inquiry->arguments.size ? " " : "",
                               name);
            kymo_argument_format(&argument, &inquiry->arguments);
        }
    }
}

static struct kymo_error *on_slice(void *context, const struct kymo_slice *slice)
{
    struct kymo_evidence *evidence = context;
    struct kymo_period period = { slice->begin_ns, slice->end_ns };
    bool is_span = slice->kind == KYMO_SLICE_SPAN;
    if (kymo_cursor_left(&slice->arguments))
        note_arguments(evidence, slice);
    if (!slice->track->home->thread || slice->kind == KYMO_SLICE_LIFE ||
        (!is_span && slice->depth) ||
        !matters(evidence, period, is_span ? kymo_period_length(period) * SPAN_SHARE : UINT64_MAX))
        return NULL;
    struct kymo_seen_thread *thread =
        KYMO_ARRAY_SLOT(&evidence->threads, slice->track->home->thread->index);
    if (!thread)
        return kymo_error_no_memory();
    struct kymo_seen_slices *slices = is_span                          ? &thread->spans
                                      : slice->kind == KYMO_SLICE_WAIT ? &thread->waits
                                                                       : &thread->reclaims;
    struct kymo_seen_slice seen = { period,           slice->name,
                                    slice->stack,     slice->waker_stack,
                                    slice->waker_tid, slice->finished };
    return kymo_error_unless(KYMO_ARRAY_PUSH(slices, seen));
}

static struct kymo_error *on_event(void *context, const struct kymo_trace_event *event)
{
    struct kymo_evidence *evidence = context;
    struct kymo_period period = { event->time_ns, event->time_ns + 1 };
    if (event->kind != KYMO_READ_SAMPLE || !matters(evidence, period, UINT64_MAX))
        return NULL;
    struct kymo_seen_thread *thread = KYMO_ARRAY_SLOT(&evidence->threads, event->thread->index);
    struct kymo_seen_sample sample = { period, event->stack, event->period_ns };
    return kymo_error_unless(thread && KYMO_ARRAY_PUSH(&thread->samples, sample));
}

static int by_end(const void *left, const void *right)
{
    const struct kymo_period *a = left, *b = right;
    return KYMO_COMPARE(a->end_ns, b->end_ns);
}

struct kymo_error *kymo_evidence_gather(const struct kymo_query *query,
                                        const struct kymo_summary *summary,
                                        struct kymo_inquiry **inquiries,
                                        struct kymo_evidence *evidence)
{
    static const struct kymo_visitor visitor = { on_slice, on_stretch, on_event,
                                                 .infers_first_stretch = true };
    KYMO_AUTO(kymo_selection_deinit) struct kymo_selection selection = { 0 };
    struct kymo_query whole = { .path = query->path, .event = query->event, .hooks = query->hooks };
    evidence->summary = summary;
    evidence->inquiries = inquiries;
    struct kymo_error *err = kymo_walk(&whole, &visitor, evidence, &evidence->trace, &selection);
    evidence->inquiries = NULL;
    if (err)
        return err;
    if (evidence->trace.threads.count < summary->trace.threads.count)
        return kymo_error_format(KYMO_ERROR_OTHER, "%s changed while it was being read",
                                 query->path);

    /* These may have come late, or from more than one track. */
    KYMO_ARRAY_FOREACH(thread, &evidence->threads) {
        KYMO_ARRAY_SORT(&thread->samples, by_end);
        KYMO_ARRAY_SORT(&thread->waits, by_end);
        KYMO_ARRAY_SORT(&thread->reclaims, by_end);
    }
    return kymo_error_unless(KYMO_ARRAY_SLOT(&evidence->threads, evidence->trace.threads.count));
}

void kymo_evidence_deinit(struct kymo_evidence *evidence)
{
    KYMO_ARRAY_FOREACH(thread, &evidence->threads) {
        kymo_periods_deinit(&thread->stretches);
        free(thread->samples.items);
        free(thread->waits.items);
        free(thread->reclaims.items);
        free(thread->spans.items);
    }
    KYMO_ARRAY_FOREACH(cpu, &evidence->cpus)
        kymo_periods_deinit(cpu);
    free(evidence->threads.items);
    free(evidence->cpus.items);
    kymo_trace_deinit(&evidence->trace);
}
