#include "analysis/compare.h"

#include <stdio.h>

#define PLACE_NAMES 3
/* The text leaves out a change below this fraction of its value, or of its table's largest. */
#define NOISE_SHARE 20

static const struct measure {
    const char *key, *title;
    struct kymo_figure (*format)(uint64_t);
} measures[KYMO_MEASURES] = {
    { "span_total_ns", "TOTAL TIME IN SPAN", kymo_duration_format },
    { "span_p50_ns", "MEDIAN OF SPAN", kymo_duration_format },
    { "span_p99_ns", "P99 OF SPAN", kymo_duration_format },
    { "span_count", "COUNT OF SPAN", kymo_count_format },
    { "cpu_ns", "CPU TIME OF PROGRAM", kymo_duration_format },
    { "runnable_ns", "TIME QUEUED FOR A CPU", kymo_duration_format },
    { "function_self_ns", "TIME IN FUNCTION (from samples)", kymo_duration_format },
    { "wait_ns", "TIME IN WAIT", kymo_duration_format },
    { "memory_peak_bytes", "PEAK MEMORY OF PROGRAM", kymo_size_format },
    { "reclaim_ns", "TIME RECLAIMING MEMORY", kymo_duration_format },
};

static uint64_t distance(const struct kymo_change *change)
{
    const uint64_t *values = change->values;
    return KYMO_MAX(values[0], values[1]) - KYMO_MIN(values[0], values[1]);
}

/* Until the end, a change's weight is how often its value counts. */
static void note(struct kymo_comparison *comparison, enum kymo_measure measure, size_t side,
                 const char *name, uint64_t value, uint64_t times)
{
    if (!value)
        return;
    struct kymo_changes *changes = &comparison->measures[measure];
    uint32_t id = kymo_intern_add(&comparison->names, name, strlen(name), NULL);
    struct kymo_change *change = id ? KYMO_ARRAY_BY_ID(changes, &changes->places, id) : NULL;
    comparison->failed |= !change;
    if (!change)
        return;
    uint64_t *sum = &change->values[side];
    *sum = measure == KYMO_MEASURE_MEMORY ? KYMO_MAX(*sum, value) : *sum + value;
    change->name = id;
    change->weight = KYMO_MAX(change->weight, times);
}

static void note_side(struct kymo_comparison *comparison, size_t side)
{
    const struct kymo_summary *summary = comparison->summaries[side];
    const struct kymo_trace *trace = &summary->trace;
    /* Whatever else the machine ran differs from run to run. */
    bool only_targets =
        comparison->summaries[0]->has_target && comparison->summaries[1]->has_target;
    KYMO_ARRAY_FOREACH(row, &summary->spans) {
        const char *name = kymo_trace_text(trace, row->name);
        note(comparison, KYMO_MEASURE_SPAN_TOTAL, side, name, row->total_ns, 1);
        note(comparison, KYMO_MEASURE_SPAN_P50, side, name, row->p50_ns, row->count);
        note(comparison, KYMO_MEASURE_SPAN_P99, side, name, row->p99_ns, row->count);
        note(comparison, KYMO_MEASURE_SPAN_COUNT, side, name, row->count, 1);
    }
    KYMO_ARRAY_FOREACH(row, &summary->processes) {
        if (only_targets && !row->is_target)
            continue;
        const char *name = kymo_trace_text(trace, row->process->name);
        note(comparison, KYMO_MEASURE_CPU, side, name, row->activity.cpu_ns, 1);
        note(comparison, KYMO_MEASURE_QUEUED, side, name, row->activity.runnable.total_ns, 1);
        note(comparison, KYMO_MEASURE_MEMORY, side, name, row->memory_peak, 1);
        note(comparison, KYMO_MEASURE_RECLAIM, side, name, row->activity.reclaim.total_ns, 1);
    }
    KYMO_ARRAY_FOREACH(function, &summary->functions)
        note(comparison, KYMO_MEASURE_FUNCTION, side, kymo_trace_text(trace, function->name),
             function->self_ns, 1);

    KYMO_AUTO_BUFFER struct kymo_buffer place = { 0 };
    KYMO_ARRAY_FOREACH(wait, &summary->wait_profile.entries) {
        place.size = 0;
        kymo_buffer_printf(&place, "%s in ", kymo_trace_text(trace, wait->thread->process->name));
        kymo_stack_describe(trace, wait->stack, PLACE_NAMES, &place);
        note(comparison, KYMO_MEASURE_WAIT, side, kymo_buffer_text(&place), wait->ns, 1);
    }
    comparison->failed |= place.failed;
}

static int by_weight(const void *left, const void *right)
{
    const struct kymo_change *a = left, *b = right;
    return a->weight != b->weight ? KYMO_COMPARE(b->weight, a->weight)
                                  : KYMO_COMPARE(a->name, b->name);
}

struct kymo_error *kymo_compare(const struct kymo_summary *before, const struct kymo_summary *after,
                                struct kymo_comparison *comparison)
{
    comparison->summaries[0] = before;
    comparison->summaries[1] = after;
    note_side(comparison, 0);
    note_side(comparison, 1);
    for (size_t i = 0; i < KYMO_MEASURES; i++) {
        KYMO_ARRAY_FOREACH(change, &comparison->measures[i])
            change->weight *= distance(change);
        KYMO_ARRAY_SORT(&comparison->measures[i], by_weight);
    }
    return kymo_error_unless(!comparison->failed);
}

void kymo_comparison_deinit(struct kymo_comparison *comparison)
{
    for (size_t i = 0; i < KYMO_MEASURES; i++) {
        free(comparison->measures[i].items);
        free(comparison->measures[i].places.items);
    }
    kymo_intern_deinit(&comparison->names);
}

static struct kymo_figure ratio_format(const struct kymo_change *change)
{
    struct kymo_figure figure;
    double before = (double)change->values[0], after = (double)change->values[1];
    if (!change->values[0] || !change->values[1])
        snprintf(figure.text, sizeof(figure.text), change->values[0] ? "gone" : "new");
    else if (after >= 2 * before)
        snprintf(figure.text, sizeof(figure.text), "%.1fx", after / before);
    else
        snprintf(figure.text, sizeof(figure.text), "%+.0f%%", 100 * (after - before) / before);
    return figure;
}

static size_t print_measure(const struct kymo_comparison *comparison, size_t index,
                            struct kymo_sheet *sheet)
{
    const struct measure *measure = &measures[index];
    const struct kymo_changes *changes = &comparison->measures[index];
    uint64_t largest = 0;
    KYMO_ARRAY_FOREACH(change, changes)
        largest = KYMO_MAX(largest, KYMO_MAX(change->values[0], change->values[1]));
    /* A percentile of a short span is not small just because another span is long. */
    bool is_percentile = index == KYMO_MEASURE_SPAN_P50 || index == KYMO_MEASURE_SPAN_P99;

    size_t shown = 0;
    KYMO_ARRAY_FOREACH(change, changes) {
        uint64_t scale = is_percentile ? change->values[0] : largest;
        if (shown == sheet->rows || distance(change) <= scale / NOISE_SHARE)
            continue;
        if (!shown++) {
            kymo_sheet_gap(sheet);
            kymo_sheet_row(sheet, "%9s %9s %8s  %s", "BEFORE", "AFTER", "CHANGE", measure->title);
        }
        kymo_sheet_row(sheet, "%9s %9s %8s  %s",
                       change->values[0] ? measure->format(change->values[0]).text : "-",
                       change->values[1] ? measure->format(change->values[1]).text : "-",
                       ratio_format(change).text,
                       kymo_intern_get(&comparison->names, change->name, NULL));
    }
    return shown;
}

void kymo_comparison_print(const struct kymo_comparison *comparison, struct kymo_sheet *sheet)
{
    for (size_t side = 0; side < 2; side++) {
        kymo_buffer_printf(&sheet->line, side ? "After: " : "Before: ");
        kymo_sheet_heading(sheet, comparison->summaries[side]);
    }
    size_t shown = 0;
    for (size_t i = 0; i < KYMO_MEASURES; i++)
        shown += print_measure(comparison, i, sheet);
    if (!shown) {
        kymo_sheet_gap(sheet);
        kymo_sheet_say(sheet, "Nothing changed by more than %d%%.", 100 / NOISE_SHARE);
    }
}

struct json_object *kymo_comparison_json(const struct kymo_comparison *comparison, size_t rows)
{
    struct json_object *report = json_object_new_object(), *changes = json_object_new_object();
    kymo_json_set(report, "before", kymo_heading_json(comparison->summaries[0]));
    kymo_json_set(report, "after", kymo_heading_json(comparison->summaries[1]));
    for (size_t i = 0; i < KYMO_MEASURES; i++) {
        struct json_object *array = kymo_json_add_array(changes, measures[i].key);
        KYMO_ARRAY_FOREACH_FIRST(change, &comparison->measures[i], rows) {
            struct json_object *row = kymo_json_add_row(array);
            kymo_json_set_text(row, "name",
                               kymo_intern_get(&comparison->names, change->name, NULL));
            kymo_json_set_uint(row, "before", change->values[0]);
            kymo_json_set_uint(row, "after", change->values[1]);
        }
    }
    kymo_json_set(report, "changes", changes);
    return report;
}
