#include "cli/stat_report.h"

#include "base/clock.h"
#include "base/json.h"
#include "base/text.h"
#include "base/units.h"
#include "recorder/preamble.h"

/* Events that are best read as a ratio to another. */
static const struct {
    uint64_t event, base;
    double factor;
    const char *unit;
} ratios[] = {
    { PERF_COUNT_HW_INSTRUCTIONS, PERF_COUNT_HW_CPU_CYCLES, 1, " per cycle" },
    { PERF_COUNT_HW_BRANCH_MISSES, PERF_COUNT_HW_BRANCH_INSTRUCTIONS, 100, "% of branches" },
    { PERF_COUNT_HW_CACHE_MISSES, PERF_COUNT_HW_CACHE_REFERENCES, 100, "% of references" },
};

/* An event whose hardware was always taken by others has no count, which differs from 0. */
static bool was_counted(const struct kymo_count *count)
{
    return count->running_ns || !count->enabled_ns;
}

/* The total of the hardware event `config` on the PMU and in the modes of `like`, or 0. */
static uint64_t sibling_total(const struct kymo_stat_report *report,
                              const struct perf_event_attr *like, uint64_t config)
{
    for (size_t i = 0; i < report->events->count; i++) {
        const struct perf_event_attr *attr = &report->events->items[i].attr;
        if (attr->type == like->type && attr->config == (like->config >> 32 << 32 | config) &&
            attr->exclude_kernel == like->exclude_kernel &&
            attr->exclude_user == like->exclude_user)
            return kymo_count_scaled(&report->totals[i]);
    }
    return 0;
}

static void print_meaning(const struct kymo_stat_report *report, size_t index, FILE *out)
{
    const struct kymo_perf_event *event = &report->events->items[index];
    double total = (double)kymo_count_scaled(&report->totals[index]);
    for (size_t i = 0; i < KYMO_COUNT(ratios); i++) {
        bool applies = event->attr.type == PERF_TYPE_HARDWARE &&
                       (uint32_t)event->attr.config == ratios[i].event;
        uint64_t base = applies ? sibling_total(report, &event->attr, ratios[i].base) : 0;
        if (base) {
            fprintf(out, "%.2f%s", ratios[i].factor * total / (double)base, ratios[i].unit);
            return;
        }
    }
    double per_ns = total / (double)report->elapsed_ns;
    if (kymo_perf_event_is_clock(event))
        fprintf(out, "%.2f CPUs", per_ns);
    else
        fprintf(out, "%s/s", kymo_count_format((uint64_t)(per_ns * KYMO_SECOND + 0.5)).text);
}

static void print_event(const struct kymo_stat_report *report, size_t index, int width, FILE *out)
{
    const struct kymo_perf_event *event = &report->events->items[index];
    const struct kymo_count *count = &report->totals[index];
    if (!was_counted(count)) {
        fprintf(out, "%20s  %-*s  its counter was never free\n", "not counted", width, event->name);
        return;
    }
    uint64_t total = kymo_count_scaled(count);
    if (kymo_perf_event_is_clock(event))
        fprintf(out, "%17.2f ms", (double)total / KYMO_MILLISECOND);
    else
        fprintf(out, "%20s", kymo_count_format(total).text);
    fprintf(out, "  %-*s  ", width, event->name);
    print_meaning(report, index, out);
    if (count->running_ns < count->enabled_ns)
        fprintf(out, "  (scaled from %.1f%% of the time)",
                100 * (double)count->running_ns / (double)count->enabled_ns);
    fputc('\n', out);
}

void kymo_stat_report_text(const struct kymo_stat_report *report, FILE *out)
{
    KYMO_AUTO_BUFFER struct kymo_buffer target = { 0 };
    KYMO_AUTO_BUFFER struct kymo_buffer title = { 0 };
    kymo_target_describe(report->target, &target);
    kymo_text_append_printable(&title, target.data, target.size);
    fprintf(out, "\nCounts for %s:\n\n", kymo_buffer_text(&title));

    size_t width = 0;
    for (size_t i = 0; i < report->events->count; i++)
        width = KYMO_MAX(width, strlen(report->events->items[i].name));
    for (size_t i = 0; i < report->events->count; i++)
        print_event(report, i, (int)width, out);
    fprintf(out, "%17.2f ms  elapsed\n", (double)report->elapsed_ns / KYMO_MILLISECOND);
}

static struct json_object *event_json(const struct kymo_perf_event *event,
                                      const struct kymo_count *count)
{
    struct json_object *object = json_object_new_object();
    kymo_json_set_text(object, "event", event->name);
    if (was_counted(count))
        kymo_json_set_uint(object, "value", kymo_count_scaled(count));
    kymo_json_set_text(object, "unit", kymo_perf_event_is_clock(event) ? "ns" : "count");
    kymo_json_set_uint(object, "raw", count->value);
    kymo_json_set_uint(object, "enabled_ns", count->enabled_ns);
    kymo_json_set_uint(object, "running_ns", count->running_ns);
    return object;
}

struct kymo_error *kymo_stat_report_json(const struct kymo_stat_report *report, FILE *out)
{
    KYMO_AUTO_BUFFER struct kymo_buffer target = { 0 };
    kymo_target_describe(report->target, &target);
    KYMO_AUTO_JSON struct json_object *root = json_object_new_object();
    kymo_json_set_text(root, "target", kymo_buffer_text(&target));
    kymo_json_set_uint(root, "elapsed_ns", report->elapsed_ns);
    struct json_object *counters = json_object_new_array();
    for (size_t i = 0; i < report->events->count; i++)
        kymo_json_append(counters, event_json(&report->events->items[i], &report->totals[i]));
    kymo_json_set(root, "counters", counters);

    const char *text = json_object_to_json_string_ext(root, JSON_C_TO_STRING_NOSLASHESCAPE);
    if (!root || !text)
        return kymo_error_no_memory();
    fprintf(out, "%s\n", text);
    return NULL;
}
