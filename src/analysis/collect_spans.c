/* Totals, exact percentiles and notable instances of spans, by name. */
#include "analysis/collect.h"

#define SAMPLE_SIZE 64
/* Sorting this many durations is quicker than counting their digits. */
#define FEW_DURATIONS 64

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

bool kymo_collect_span(struct kymo_collector *collector, const struct kymo_slice *slice)
{
    struct kymo_summary *summary = collector->summary;
    uint32_t *place = KYMO_ARRAY_SLOT(&collector->span_places, slice->name);
    if (!place)
        return false;
    if (!*place)
        *place = (uint32_t)summary->spans.count + 1;
    struct kymo_span_row *row = KYMO_ARRAY_SLOT(&summary->spans, *place - 1);
    struct kymo_span_tally *tally = KYMO_ARRAY_SLOT(&collector->spans, *place - 1);
    if (!row || !tally)
        return false;

    struct kymo_occurrence instance = { slice->track, slice->begin_ns, slice->end_ns,
                                        slice->finished };
    row->name = slice->name;
    keep_if_slow(row->slowest, &instance);
    if (!slice->finished) {
        row->unfinished++;
        return true;
    }
    row->count++;
    row->total_ns += kymo_occurrence_length(&instance);
    row->self_ns += slice->self_ns;
    row->max_ns = KYMO_MAX(row->max_ns, kymo_occurrence_length(&instance));
    struct kymo_sampled_span sampled = { slice->begin_ns, slice->track->index,
                                         (uint32_t)tally->durations.count };
    if (row->count <= SAMPLE_SIZE) {
        if (!KYMO_ARRAY_PUSH(&tally->sample, sampled))
            return false;
    } else {
        uint64_t replaced = random_below(collector, row->count);
        if (replaced < SAMPLE_SIZE)
            tally->sample.items[replaced] = sampled;
    }
    return KYMO_ARRAY_PUSH(&tally->durations, kymo_occurrence_length(&instance));
}

/* The value that would be at `rank` if they were sorted, found a byte at a time from the top. */
static uint64_t value_at_rank(const uint64_t *values, size_t count, size_t rank, uint64_t max)
{
    uint64_t prefix = 0;
    for (int shift = (63 - __builtin_clzll(max | 1)) / 8 * 8; shift >= 0; shift -= 8) {
        size_t counts[256] = { 0 }, digit = 0;
        for (size_t i = 0; i < count; i++)
            if (values[i] >> shift >> 8 == prefix)
                counts[values[i] >> shift & 0xff]++;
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

static void find_percentiles(struct kymo_span_row *row, const uint64_t *values)
{
    size_t median = rank_of(row->count, 50), tail = rank_of(row->count, 99);
    if (row->count > FEW_DURATIONS) {
        row->p50_ns = value_at_rank(values, row->count, median, row->max_ns);
        row->p99_ns = value_at_rank(values, row->count, tail, row->max_ns);
        return;
    }
    uint64_t sorted[FEW_DURATIONS] = { 0 };
    for (size_t i = 0; i < row->count; i++) {
        size_t at = i;
        for (; at && sorted[at - 1] > values[i]; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = values[i];
    }
    row->p50_ns = sorted[median];
    row->p99_ns = sorted[tail];
}

static void find_typical(struct kymo_span_row *row, const struct kymo_span_tally *tally,
                         const struct kymo_trace *trace)
{
    uint64_t nearest = UINT64_MAX;
    KYMO_ARRAY_FOREACH(sampled, &tally->sample) {
        uint64_t ns = tally->durations.items[sampled->duration];
        uint64_t distance = KYMO_MAX(ns, row->p50_ns) - KYMO_MIN(ns, row->p50_ns);
        if (distance < nearest) {
            nearest = distance;
            row->typical =
                (struct kymo_occurrence){ trace->tracks.items[sampled->track], sampled->begin_ns,
                                          sampled->begin_ns + ns, true };
        }
    }
}

static bool add_histogram(struct kymo_span_row *row, const struct kymo_span_tally *tally)
{
    row->histogram = calloc(1, sizeof(*row->histogram));
    if (!row->histogram)
        return false;
    KYMO_ARRAY_FOREACH(ns, &tally->durations)
        kymo_histogram_add(row->histogram, *ns);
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
    for (size_t i = 0; i < summary->spans.count; i++) {
        struct kymo_span_row *row = &summary->spans.items[i];
        if (row->count) {
            find_percentiles(row, collector->spans.items[i].durations.items);
            find_typical(row, &collector->spans.items[i], &summary->trace);
        }
    }
    KYMO_ARRAY_SORT(&summary->spans, by_weight);
    for (size_t i = 0; i < KYMO_MIN(summary->spans.count, KYMO_SPAN_HISTOGRAMS); i++) {
        struct kymo_span_row *row = &summary->spans.items[i];
        size_t place = collector->span_places.items[row->name];
        if (row->count && !add_histogram(row, &collector->spans.items[place - 1]))
            return false;
    }
    return true;
}
