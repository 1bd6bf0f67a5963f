/* Totals, exact percentiles and notable instances of spans, by name. */
#include "analysis/collect.h"

#define SAMPLE_SIZE 64

/*
 * A random few of a name's spans, to pick a typical one from; or all, in order, if they fit. It is
 * kept packed: each draw of a span into a slot goes into one log for all names, with the distance
 * back to the draw of its name before.
 */
struct sample {
    size_t count;
    struct kymo_occurrence spans[SAMPLE_SIZE];
};

struct kymo_span_details {
    struct kymo_span_row row;
    /* The halves of each duration. The high ones stop after the last that is not 0. */
    KYMO_ARRAY(uint32_t) low, high;
};

static inline uint64_t random_below(struct kymo_collector *collector, uint64_t bound)
{
    collector->random = collector->random * 6364136223846793005U + 1442695040888963407U;
    return (uint64_t)((unsigned __int128)collector->random * bound >> 64);
}

static inline void keep_if_slow(struct kymo_occurrence *slowest,
                                const struct kymo_occurrence *instance)
{
    size_t at = KYMO_SLOWEST;
    for (; at && (!slowest[at - 1].track ||
                  kymo_occurrence_length(instance) > kymo_occurrence_length(&slowest[at - 1]));
         at--)
        if (at < KYMO_SLOWEST)
            slowest[at] = slowest[at - 1];
    if (at < KYMO_SLOWEST)
        slowest[at] = *instance;
}

static bool draw(struct kymo_collector *collector, struct kymo_span_tally *tally, size_t slot,
                 const struct kymo_slice *slice)
{
    struct kymo_buffer *log = &collector->span_draws;
    uint8_t *at = kymo_buffer_reserve(log, 5 * KYMO_VARINT_MAX);
    if (!at)
        return false;
    at = kymo_varint_put(at, log->size - tally->last_draw);
    at = kymo_varint_put(at, slot);
    at = kymo_varint_put(at, slice->end_ns - slice->begin_ns);
    at = kymo_varint_put(at, slice->begin_ns - collector->summary->trace.start_ns);
    at = kymo_varint_put(at, slice->track->index);
    tally->last_draw = log->size;
    kymo_buffer_advance_to(log, at);
    return true;
}

/* The sample of a name that has had this many spans. Each slot has its latest draw. */
static void read_sample(const struct kymo_collector *collector, const struct kymo_span_tally *tally,
                        uint64_t spans, struct sample *sample)
{
    const struct kymo_buffer *log = &collector->span_draws;
    const struct kymo_trace *trace = &collector->summary->trace;
    bool is_filled[SAMPLE_SIZE] = { 0 };
    sample->count = 0;
    for (size_t offset = tally->last_draw; sample->count < KYMO_MIN(spans, SAMPLE_SIZE);) {
        struct kymo_cursor bytes = kymo_cursor_over(log->data + offset, log->size - offset);
        offset -= kymo_cursor_varint(&bytes);
        size_t slot = kymo_cursor_varint(&bytes);
        if (is_filled[slot])
            continue;
        is_filled[slot] = true;
        sample->count++;
        uint64_t ns = kymo_cursor_varint(&bytes);
        uint64_t begin_ns = trace->start_ns + kymo_cursor_varint(&bytes);
        sample->spans[slot] =
            (struct kymo_occurrence){ kymo_trace_track_at(trace, kymo_cursor_varint(&bytes)),
                                      begin_ns, begin_ns + ns, true };
    }
}

static inline void add_to_row(struct kymo_span_row *row, const struct kymo_occurrence *span)
{
    keep_if_slow(row->slowest, span);
    if (!span->finished) {
        row->unfinished++;
        return;
    }
    row->count++;
    row->total_ns += kymo_occurrence_length(span);
    row->max_ns = KYMO_MAX(row->max_ns, kymo_occurrence_length(span));
}

static inline bool add_to_details(struct kymo_span_details *details,
                                  const struct kymo_occurrence *span)
{
    add_to_row(&details->row, span);
    if (!span->finished)
        return true;
    uint64_t ns = kymo_occurrence_length(span);
    if (ns > UINT32_MAX) {
        uint32_t *high = KYMO_ARRAY_SLOT(&details->high, details->low.count);
        if (!high)
            return false;
        *high = (uint32_t)(ns >> 32);
    }
    return KYMO_ARRAY_PUSH(&details->low, (uint32_t)ns);
}

static inline uint64_t duration_at(const struct kymo_span_details *details, size_t index)
{
    uint64_t high = index < details->high.count ? details->high.items[index] : 0;
    return high << 32 | details->low.items[index];
}

static bool start_details(const struct kymo_collector *collector, struct kymo_span_tally *tally)
{
    struct sample sample;
    read_sample(collector, tally, tally->draws, &sample);
    tally->details = calloc(1, sizeof(*tally->details));
    bool ok = tally->details;
    for (size_t i = 0; ok && i < sample.count; i++)
        ok = add_to_details(tally->details, &sample.spans[i]);
    return ok;
}

bool kymo_collect_span(struct kymo_collector *collector, const struct kymo_slice *slice)
{
    struct kymo_span_tally *tally =
        KYMO_ARRAY_BY_ID(&collector->spans, &collector->span_places, slice->name);
    if (!tally)
        return false;
    tally->name = slice->name;
    tally->self_ns += slice->finished ? slice->self_ns : 0;
    if (!tally->details && tally->draws < SAMPLE_SIZE && slice->finished)
        return draw(collector, tally, tally->draws++, slice);
    if (!tally->details && !start_details(collector, tally))
        return false;

    struct kymo_occurrence span = { slice->track, slice->begin_ns, slice->end_ns, slice->finished };
    if (!add_to_details(tally->details, &span))
        return false;
    /* Unfinished spans come last, so the sample of any other is full by now. */
    uint64_t slot =
        span.finished ? random_below(collector, tally->details->row.count) : SAMPLE_SIZE;
    return slot >= SAMPLE_SIZE || draw(collector, tally, slot, slice);
}

/* The duration that would be at `rank` if they were sorted, found a byte at a time from the top. */
static uint64_t duration_at_rank(const struct kymo_span_details *details, size_t rank)
{
    uint64_t prefix = 0;
    for (int shift = (63 - __builtin_clzll(details->row.max_ns | 1)) / 8 * 8; shift >= 0;
         shift -= 8) {
        size_t counts[256] = { 0 }, digit = 0;
        for (size_t i = 0; i < details->low.count; i++) {
            uint64_t top = duration_at(details, i) >> shift;
            if (top >> 8 == prefix)
                counts[top & 0xff]++;
        }
        for (; rank >= counts[digit]; digit++)
            rank -= counts[digit];
        prefix = prefix << 8 | digit;
    }
    return prefix;
}

static size_t rank_of(size_t count, size_t percent)
{
    return (count * percent + 99) / 100 - 1;
}

static void find_percentiles(struct kymo_span_row *row, const struct kymo_span_tally *tally,
                             const struct sample *sample)
{
    size_t median = rank_of(row->count, 50), tail = rank_of(row->count, 99);
    if (tally->details) {
        row->p50_ns = duration_at_rank(tally->details, median);
        row->p99_ns = duration_at_rank(tally->details, tail);
        return;
    }
    /* Sorting so few is quicker than counting their digits. */
    uint64_t sorted[SAMPLE_SIZE] = { 0 };
    for (size_t i = 0; i < sample->count; i++) {
        uint64_t ns = kymo_occurrence_length(&sample->spans[i]);
        size_t at = i;
        for (; at && sorted[at - 1] > ns; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = ns;
    }
    row->p50_ns = sorted[median];
    row->p99_ns = sorted[tail];
}

static void find_typical(struct kymo_span_row *row, const struct sample *sample)
{
    uint64_t nearest = UINT64_MAX;
    for (size_t i = 0; i < sample->count; i++) {
        uint64_t ns = kymo_occurrence_length(&sample->spans[i]);
        uint64_t distance = KYMO_MAX(ns, row->p50_ns) - KYMO_MIN(ns, row->p50_ns);
        if (distance < nearest) {
            nearest = distance;
            row->typical = sample->spans[i];
        }
    }
}

static void make_row(const struct kymo_collector *collector, const struct kymo_span_tally *tally,
                     struct kymo_span_row *row)
{
    struct sample sample;
    *row = tally->details ? tally->details->row : (struct kymo_span_row){ 0 };
    read_sample(collector, tally, tally->details ? row->count : tally->draws, &sample);
    for (size_t i = 0; !tally->details && i < sample.count; i++)
        add_to_row(row, &sample.spans[i]);
    row->name = tally->name;
    row->self_ns = tally->self_ns;
    if (row->count) {
        find_percentiles(row, tally, &sample);
        find_typical(row, &sample);
    }
}

static bool add_histogram(const struct kymo_collector *collector, struct kymo_span_row *row)
{
    struct kymo_span_tally *tally =
        &collector->spans.items[collector->span_places.items[row->name] - 1];
    row->histogram = calloc(1, sizeof(*row->histogram));
    if (!row->histogram || (!tally->details && !start_details(collector, tally)))
        return false;
    for (size_t i = 0; i < tally->details->low.count; i++)
        kymo_histogram_add(row->histogram, duration_at(tally->details, i));
    return true;
}

/* A span that never ended may be the very thing that is wrong, so its time counts here. */
static uint64_t weight_of(const struct kymo_span_row *row)
{
    return row->total_ns +
           (row->slowest[0].finished ? 0 : kymo_occurrence_length(&row->slowest[0]));
}

static int by_weight(const void *left, const void *right)
{
    const struct kymo_span_row *a = left, *b = right;
    return weight_of(a) != weight_of(b) ? KYMO_COMPARE(weight_of(b), weight_of(a))
                                        : KYMO_COMPARE(a->name, b->name);
}

bool kymo_collect_finish_spans(struct kymo_collector *collector)
{
    struct kymo_summary *summary = collector->summary;
    if (!KYMO_ARRAY_RESERVE(&summary->spans, collector->spans.count))
        return false;
    KYMO_ARRAY_FOREACH(tally, &collector->spans)
        make_row(collector, tally, &summary->spans.items[summary->spans.count++]);
    KYMO_ARRAY_SORT(&summary->spans, by_weight);
    for (size_t i = 0; i < KYMO_MIN(summary->spans.count, KYMO_SPAN_HISTOGRAMS); i++) {
        struct kymo_span_row *row = &summary->spans.items[i];
        if (row->count && !add_histogram(collector, row))
            return false;
    }
    return true;
}

void kymo_collect_free_spans(struct kymo_collector *collector)
{
    KYMO_ARRAY_FOREACH(tally, &collector->spans) {
        if (tally->details) {
            free(tally->details->low.items);
            free(tally->details->high.items);
        }
        free(tally->details);
    }
    free(collector->spans.items);
    free(collector->span_places.items);
    kymo_buffer_deinit(&collector->span_draws);
}
