#include "analysis/view/html.h"

#include <assert.h>

#include "analysis/export/json_text.h"
#include "analysis/render.h"

#define TABLE_ROWS 200
#define PLACE_NAMES 4
#define MEMORY_PLOTS 8
#define FLAME_NODES 200000

#define EMBED(symbol, file)                                                                   \
    __asm__(".pushsection .rodata\n" #symbol ": .incbin \"" file "\"\n.byte 0\n.popsection"); \
    extern const char symbol[] __attribute__((visibility("hidden"))) /* NOLINT: a declaration */

EMBED(page_markup, "report.html");
EMBED(page_style, "report.css");
EMBED(page_helpers, "helpers.js");
EMBED(page_plots, "plots.js");
EMBED(page_flame, "flame.js");
EMBED(page_report, "report.js");

static void put_histogram(struct kymo_buffer *out, const struct kymo_histogram *histogram)
{
    KYMO_PUT_LITERAL(out, "[");
    for (size_t i = 0; histogram && i < KYMO_COUNT(histogram->buckets); i++) {
        kymo_buffer_append(out, ",", i != 0);
        kymo_json_put_uint(out, histogram->buckets[i]);
    }
    KYMO_PUT_LITERAL(out, "]");
}

/* Pairs of a time since the start of the trace, and a value. */
static void put_series(struct kymo_buffer *out, const struct kymo_series *series, uint64_t start_ns)
{
    KYMO_PUT_LITERAL(out, "[");
    KYMO_ARRAY_FOREACH(point, series) {
        kymo_buffer_printf(out, "%s[", point == series->items ? "" : ",");
        kymo_json_put_uint(out, point->time_ns - KYMO_MIN(start_ns, point->time_ns));
        KYMO_PUT_LITERAL(out, ",");
        kymo_json_put_real(out, point->value);
        KYMO_PUT_LITERAL(out, "]");
    }
    KYMO_PUT_LITERAL(out, "]");
}

static int by_growth_then_peak(const void *left, const void *right)
{
    const struct kymo_process_row *a = *(const struct kymo_process_row *const *)left;
    const struct kymo_process_row *b = *(const struct kymo_process_row *const *)right;
    uint64_t a_growth = a->memory_peak - a->memory_first;
    uint64_t b_growth = b->memory_peak - b->memory_first;
    return a_growth != b_growth ? KYMO_COMPARE(b_growth, a_growth)
                                : KYMO_COMPARE(b->memory_peak, a->memory_peak);
}

static void put_memory(struct kymo_buffer *out, const struct kymo_summary *summary)
{
    struct kymo_process_rows rows = { 0 };
    KYMO_ARRAY_FOREACH(row, &summary->processes)
        if (row->memory.count > 1)
            out->failed |= !KYMO_ARRAY_PUSH(&rows, row);
    KYMO_ARRAY_SORT(&rows, by_growth_then_peak);
    kymo_buffer_printf(out, ",\"is_about_memory\":%d,\"resident\":[",
                       kymo_summary_is_about_memory(summary));
    KYMO_ARRAY_FOREACH_FIRST(row, &rows, MEMORY_PLOTS) {
        kymo_buffer_printf(out, "%s{\"pid\":%d,\"process\":", row == rows.items ? "" : ",",
                           (*row)->process->pid);
        kymo_json_put_name(out, &summary->trace, (*row)->process->name);
        KYMO_PUT_LITERAL(out, ",\"points\":");
        put_series(out, &(*row)->memory, summary->trace.start_ns);
        KYMO_PUT_LITERAL(out, "}");
    }
    free(rows.items);
    KYMO_PUT_LITERAL(out, "],\"available\":");
    put_series(out, &summary->memory_available, summary->trace.start_ns);
}

static uint64_t weight_of(const struct kymo_tree_node *node, bool by_time)
{
    return by_time ? node->ns : node->weight;
}

/* A weight that not too many nodes reach. None outweighs its parent, so those form a tree. */
static uint64_t least_weight(const struct kymo_tree *tree, bool by_time)
{
    for (uint64_t least = 1;; least *= 2) {
        size_t count = 0;
        KYMO_ARRAY_FOREACH(node, tree)
            count += weight_of(node, by_time) >= least;
        if (count <= FLAME_NODES || least > UINT64_MAX / 2)
            return least;
    }
}

/* Each node after the root is four numbers: its parent, its name, whether in the kernel, weight. */
static void put_flame(struct kymo_buffer *out, const struct kymo_trace *trace,
                      const struct kymo_weights *profile, bool by_time)
{
    struct kymo_tree tree = { 0 };
    KYMO_AUTO(kymo_map_deinit) struct kymo_map name_places = { 0 };
    KYMO_AUTO_BUFFER struct kymo_buffer names = { 0 };
    KYMO_AUTO_FREE uint32_t *places =
        kymo_weights_tree(profile, trace, &tree) ? calloc(tree.count, sizeof(*places)) : NULL;
    uint64_t least = least_weight(&tree, by_time);
    KYMO_PUT_LITERAL(out, "{\"nodes\":[");
    for (uint32_t i = 1, kept = 0; places && i < tree.count; i++) {
        const struct kymo_tree_node *node = &tree.items[i];
        if (weight_of(node, by_time) < least)
            continue;
        size_t known = name_places.count, name = kymo_tally_place(&name_places, node->name, known);
        if (name > known) {
            kymo_buffer_append(&names, ",", known != 0);
            kymo_json_put_name(&names, trace, node->name);
        }
        names.failed |= !name;
        kymo_buffer_printf(out, "%s%u,%zu,%d,", kept ? "," : "", places[node->parent], name - 1,
                           node->in_kernel);
        kymo_json_put_uint(out, weight_of(node, by_time));
        places[i] = ++kept;
    }
    KYMO_PUT_LITERAL(out, "],\"names\":[");
    kymo_buffer_append(out, names.data, names.size);
    KYMO_PUT_LITERAL(out, "],\"total\":");
    kymo_json_put_uint(out, by_time ? profile->ns : profile->count);
    KYMO_PUT_LITERAL(out, "}");
    out->failed |= !places || names.failed;
    free(tree.items);
}

static void put_targets(struct kymo_buffer *out, const struct kymo_summary *summary)
{
    KYMO_PUT_LITERAL(out, ",\"targets\":[");
    size_t start = out->size;
    KYMO_ARRAY_FOREACH_FIRST(row, &summary->processes, TABLE_ROWS)
        if (row->is_target)
            kymo_buffer_printf(out, "%s%td", out->size == start ? "" : ",",
                               row - summary->processes.items);
    KYMO_PUT_LITERAL(out, "]");
}

static void put_wait_places(struct kymo_buffer *out, const struct kymo_summary *summary)
{
    KYMO_AUTO_BUFFER struct kymo_buffer place = { 0 };
    KYMO_PUT_LITERAL(out, ",\"wait_places\":[");
    KYMO_ARRAY_FOREACH_FIRST(wait, &summary->waits, TABLE_ROWS) {
        place.size = 0;
        kymo_stack_describe(&summary->trace, wait->stack, PLACE_NAMES, &place);
        kymo_buffer_append(out, ",", wait != summary->waits.items);
        kymo_json_put_text(out, (const char *)place.data, place.size);
    }
    KYMO_PUT_LITERAL(out, "]");
    out->failed |= place.failed;
}

static void put_data(struct kymo_buffer *out, const struct kymo_summary *summary)
{
    KYMO_AUTO_JSON struct json_object *report = kymo_summary_json(summary, TABLE_ROWS);
    /* A page is passed on, and the folder is no business of its readers. */
    kymo_json_set_text(json_object_object_get(report, "trace"), "path", basename(summary->path));
    const char *text = kymo_json_print(report, 0);
    out->failed |= !text;
    kymo_buffer_printf(out, "{\"report\":%s,\"span_histograms\":[", text ? text : "");
    _Static_assert(TABLE_ROWS <= KYMO_SPAN_HISTOGRAMS, "each row of the page has its histogram");
    KYMO_ARRAY_FOREACH_FIRST(span, &summary->spans, TABLE_ROWS) {
        kymo_buffer_append(out, ",", span != summary->spans.items);
        put_histogram(out, span->histogram);
    }
    KYMO_PUT_LITERAL(out, "],\"runnable_histogram\":");
    put_histogram(out, &summary->runnable_histogram);
    put_targets(out, summary);
    put_wait_places(out, summary);
    put_memory(out, summary);
    KYMO_PUT_LITERAL(out, ",\"cpu_flame\":");
    put_flame(out, &summary->trace, &summary->cpu_profile, false);
    KYMO_PUT_LITERAL(out, ",\"wait_flame\":");
    put_flame(out, &summary->trace, &summary->wait_profile, true);
    KYMO_PUT_LITERAL(out, "}");
}

/* Appends the markup up to a placeholder, and returns what follows that. */
static const char *put_until(struct kymo_buffer *out, const char *markup, const char *placeholder)
{
    const char *found = strstr(markup, placeholder);
    assert(found);
    kymo_buffer_append(out, markup, (size_t)(found - markup));
    return found + strlen(placeholder);
}

struct kymo_error *kymo_html_render(const struct kymo_summary *summary, struct kymo_buffer *out)
{
    KYMO_AUTO_BUFFER struct kymo_buffer data = { 0 };
    put_data(&data, summary);

    const char *rest = put_until(out, page_markup, "/* style */");
    kymo_buffer_printf(out, "%s", page_style);
    rest = put_until(out, rest, "/* data */");
    /* With no '<' in it, no name can end the element that holds the data. */
    for (const char *at = kymo_buffer_text(&data); *at;) {
        size_t plain = strcspn(at, "<");
        kymo_buffer_append(out, at, plain);
        for (at += plain; *at == '<'; at++)
            KYMO_PUT_LITERAL(out, "\\u003c");
    }
    rest = put_until(out, rest, "/* script */");
    kymo_buffer_printf(out, "%s%s%s%s%s", page_helpers, page_plots, page_flame, page_report, rest);
    return kymo_error_unless(!data.failed && !out->failed);
}
