/* Totals, exact percentiles and notable instances of spans, by name. */
#include "analysis/collect.h"

#define SAMPLE_SIZE 64

/*
 * A random few of a name's spans, to pick a typical one from. A trace may have very many names with
 * a few spans each, so samples are not kept like this. Each draw of a span into a slot is packed
 * into one log, with the distance back to its name's draw before.
 */
struct sample {
    size_t count;
    uint64_t ns[SAMPLE_SIZE], begin_ns[SAMPLE_SIZE];
    uint32_t track[SAMPLE_SIZE];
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

/* The sample of a name that has `spans` so far. Each slot has its latest draw. */
static void read_sample(const struct kymo_collector *collector, const struct kymo_span_tally *tally,
                        uint64_t spans, struct sample *sample)
{
    const struct kymo_buffer *log = &collector->span_draws;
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
        sample->ns[slot] = kymo_cursor_varint(&bytes);
        sample->begin_ns[slot] = kymo_cursor_varint(&bytes) + collector->summary->trace.start_ns;
        sample->track[slot] = (uint32_t)kymo_cursor_varint(&bytes);
    }
}

static bool start_durations(const struct kymo_collector *collector, struct kymo_span_tally *tally)
{
    struct sample sample;
    read_sample(collector, tally, SAMPLE_SIZE, &sample);
    if (!KYMO_ARRAY_RESERVE(&tally->durations, SAMPLE_SIZE + 1))
        return false;
    memcpy(tally->durations.items, sample.ns, sizeof(sample.ns));
    tally->durations.count = SAMPLE_SIZE;
    return true;
}

bool kymo_collect_span(struct kymo_collector *collector, const struct kymo_slice *slice)
{
    struct kymo_summary *summary = collector->summary;
    struct kymo_span_row *row =
        KYMO_ARRAY_BY_INDEX(&summary->spans, &collector->span_places, slice->name);
    struct kymo_span_tally *tally =
        row ? KYMO_ARRAY_SLOT(&collector->spans, (size_t)(row - summary->spans.items)) : NULL;
    if (!tally)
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
    if (row->count <= SAMPLE_SIZE)
        return draw(collector, tally, row->count - 1, slice);
    if (!tally->durations.count && !start_durations(collector, tally))
        return false;
    uint64_t slot = random_below(collector, row->count);
    return KYMO_ARRAY_PUSH(&tally->durations, kymo_occurrence_length(&instance)) &&
           (slot >= SAMPLE_SIZE || draw(collector, tally, slot, slice));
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
    if (row->count > SAMPLE_SIZE) {
        row->p50_ns = value_at_rank(values, row->count, median, row->max_ns);
        row->p99_ns = value_at_rank(values, row->count, tail, row->max_ns);
        return;
    }
    /* Sorting so few is quicker than counting their digits. */
    uint64_t sorted[SAMPLE_SIZE] = { 0 };
    for (size_t i = 0; i < row->count; i++) {
        size_t at = i;
        for (; at && sorted[at - 1] > values[i]; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = values[i];
    }
    row->p50_ns = sorted[median];
    row->p99_ns = sorted[tail];
}

static void find_typical(struct kymo_span_row *row, const struct sample *sample,
                         const struct kymo_trace *trace)
{
    uint64_t nearest = UINT64_MAX;
    for (size_t i = 0; i < sample->count; i++) {
        uint64_t ns = sample->ns[i], begin_ns = sample->begin_ns[i];
        uint64_t distance = KYMO_MAX(ns, row->p50_ns) - KYMO_MIN(ns, row->p50_ns);
        if (distance < nearest) {
            nearest = distance;
            row->typical = (struct kymo_occurrence){ kymo_trace_track_at(trace, sample->track[i]),
                                                     begin_ns, begin_ns + ns, true };
        }
    }
}

/* Fills the row's sample, and returns all its durations, which may be the sample's. */
static const uint64_t *recall(const struct kymo_collector *collector,
                              const struct kymo_span_row *row, struct sample *sample)
{
    const struct kymo_span_tally *tally =
        &collector->spans.items[collector->span_places.items[row->name] - 1];
    read_sample(collector, tally, row->count, sample);
    return tally->durations.count ? tally->durations.items : sample->ns;
}

static bool add_histogram(struct kymo_span_row *row, const uint64_t *durations)
{
    row->histogram = calloc(1, sizeof(*row->histogram));
    if (!row->histogram)
        return false;
    for (size_t i = 0; i < row->count; i++)
        kymo_histogram_add(row->histogram, durations[i]);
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
    struct sample sample = { 0 };
    KYMO_ARRAY_FOREACH(row, &summary->spans) {
        if (row->count) {
            find_percentiles(row, recall(collector, row, &sample));
            find_typical(row, &sample, &summary->trace);
        }
    }
    KYMO_ARRAY_SORT(&summary->spans, by_weight);
    for (size_t i = 0; i < KYMO_MIN(summary->spans.count, KYMO_SPAN_HISTOGRAMS); i++) {
        struct kymo_span_row *row = &summary->spans.items[i];
        if (row->count && !add_histogram(row, recall(collector, row, &sample)))
            return false;
    }
    return true;
}
