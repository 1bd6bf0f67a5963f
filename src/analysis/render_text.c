/* The summary as about one screen. Figures come first in each row, so that long names do no harm.
 */
#include <ctype.h>
#include <limits.h>

#include "analysis/render.h"
#include "base/text.h"

/* Less growth than this is noise, unless memory is what the trace is about. */
#define NOTABLE_GROWTH KYMO_MIB
#define PLACE_NAMES 3
#define TREND_ROWS 2

static void print_more(struct kymo_sheet *sheet, size_t count, const char *what)
{
    if (count > sheet->rows)
        kymo_sheet_row(sheet, "  ... and %s more %s", KYMO_NUMBER(count - sheet->rows), what);
}

/* Whoever recorded a command or a process asks about that, however busy the machine was. */
static bool is_bystander(const struct kymo_summary *summary, const struct kymo_process_row *row)
{
    return summary->recording.target_pid && summary->has_target && !row->is_target &&
           !summary->selection.processes;
}

/* A build has thousands of short processes, so the rest are summed up, and their main program. */
static void print_rest(const struct kymo_summary *summary, const bool *shown, bool bystanders,
                       struct kymo_sheet *sheet)
{
    KYMO_AUTO(kymo_map_deinit) struct kymo_map by_name = { 0 };
    uint64_t count = 0, total_ns = 0, most_ns = 0;
    kymo_string_id most = 0;
    for (size_t i = 0; i < summary->processes.count; i++) {
        const struct kymo_process_row *row = &summary->processes.items[i];
        if (shown[i] || !row->activity.cpu_ns || is_bystander(summary, row) != bystanders)
            continue;
        uint64_t ns = kymo_map_get_number(&by_name, row->process->name) + row->activity.cpu_ns;
        sheet->text.failed |= !kymo_map_put_number(&by_name, row->process->name, KYMO_MAX(ns, 1));
        most = ns > most_ns ? row->process->name : most;
        most_ns = KYMO_MAX(most_ns, ns);
        total_ns += row->activity.cpu_ns;
        count++;
    }
    if (!count)
        return;
    kymo_buffer_printf(&sheet->line, "%9s %8s %17s  %s %s", KYMO_DURATION(total_ns),
                       kymo_share_format(total_ns, kymo_summary_length(summary)).text, "",
                       KYMO_NUMBER(count), bystanders ? "outside the target" : "more");
    if (most && (count > 1 || bystanders))
        kymo_buffer_printf(&sheet->line, " (%s: %s)", kymo_trace_text(&summary->trace, most),
                           KYMO_DURATION(most_ns));
    kymo_sheet_end_row(sheet);
}

/* Tells a build's compilers apart: the first argument that looks like a file's name. */
static void print_first_file(const char *command, struct kymo_sheet *sheet)
{
    for (const char *word = strchr(command, ' '), *end; word; word = *end ? end : NULL) {
        end = strchrnul(++word, ' ');
        const char *slash = memrchr(word, '/', (size_t)(end - word));
        const char *name = slash ? slash + 1 : word,
                   *dot = memrchr(name, '.', (size_t)(end - name));
        if (*word != '-' && dot && dot > name && isalpha((unsigned char)dot[1])) {
            kymo_buffer_printf(&sheet->line, ": %.*s", (int)KYMO_MIN(end - name, NAME_MAX), name);
            return;
        }
    }
}

static void print_process(const struct kymo_summary *summary, const struct kymo_process_row *row,
                          struct kymo_sheet *sheet)
{
    const struct kymo_activity *activity = &row->activity;
    bool knows_delay = summary->cpu_basis == KYMO_CPU_FROM_SCHEDULING;
    kymo_buffer_printf(&sheet->line, "%9s %8s %8s %8s  ", KYMO_DURATION(activity->cpu_ns),
                       kymo_share_format(activity->cpu_ns, kymo_summary_length(summary)).text,
                       knows_delay || activity->runnable.total_ns
                           ? KYMO_DURATION(activity->runnable.total_ns)
                           : "-",
                       knows_delay ? KYMO_DURATION(activity->runnable.max_ns) : "-");
    kymo_process_label(&summary->trace, row->process, &sheet->line);
    print_first_file(kymo_trace_text(&summary->trace, row->process->command), sheet);
    kymo_sheet_end_row(sheet);
}

/* One that was starved of CPU has used little, and matters all the more. */
static void print_most_delayed(const struct kymo_summary *summary, const bool *shown,
                               struct kymo_sheet *sheet)
{
    const struct kymo_process_row *worst = NULL;
    KYMO_ARRAY_FOREACH(row, &summary->processes)
        if (!is_bystander(summary, row) &&
            (!worst || row->activity.runnable.total_ns > worst->activity.runnable.total_ns))
            worst = row;
    if (!worst || shown[worst - summary->processes.items] || !worst->activity.runnable.total_ns)
        return;
    kymo_buffer_printf(&sheet->line, "  Queued longest for a CPU: ");
    kymo_process_label(&summary->trace, worst->process, &sheet->line);
    kymo_sheet_row(sheet, ", %s in all", KYMO_DURATION(worst->activity.runnable.total_ns));
}

static void print_held_up(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    if (!summary->held_up)
        return;
    const struct kymo_durations *spells = &summary->threads.items[summary->held_up->index].spells;
    kymo_buffer_printf(&sheet->line, "  Busy longest without a sleep: ");
    kymo_thread_label(&summary->trace, summary->held_up, &sheet->line);
    kymo_sheet_row(sheet, ", %s from %s; usually %s", KYMO_DURATION(spells->max_ns),
                   kymo_moment_format(&summary->trace, spells->max_at_ns).text,
                   KYMO_DURATION(kymo_durations_mean_of_rest(spells)));
}

/* The rows of a table that may go to lesser things, if `wanted` others would like one. */
static size_t rows_for_lesser(const struct kymo_sheet *sheet, size_t wanted)
{
    return sheet->rows - KYMO_MIN(wanted, (sheet->rows + 1) / 2);
}

/* The target keeps its place on a machine that is busy with other things. */
static void print_processes(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    KYMO_AUTO_FREE bool *shown = calloc(summary->processes.count, sizeof(*shown));
    sheet->text.failed |= !shown;
    if (!shown)
        return;
    size_t targets = 0, others = 0, count = 0;
    KYMO_ARRAY_FOREACH(row, &summary->processes)
        targets += row->is_target && row->activity.cpu_ns;
    KYMO_ARRAY_FOREACH(row, &summary->processes) {
        if (count == sheet->rows || is_bystander(summary, row) ||
            !(row->activity.cpu_ns || row->activity.runnable.count) ||
            (!row->is_target && others++ >= rows_for_lesser(sheet, targets)))
            continue;
        print_process(summary, row, sheet);
        shown[row - summary->processes.items] = true;
        count++;
    }
    print_rest(summary, shown, false, sheet);
    print_rest(summary, shown, true, sheet);
    print_most_delayed(summary, shown, sheet);
}

static void print_cpu(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    if (!summary->cpu_basis || !summary->processes.count)
        return;
    kymo_sheet_gap(sheet);
    kymo_sheet_row(sheet, "%9s %8s %8s %8s  PROCESS%s", "CPU TIME", "OF A CPU", "QUEUED", "LONGEST",
                   summary->cpu_basis == KYMO_CPU_FROM_SAMPLES ? " (from samples)" : "");
    print_processes(summary, sheet);
    print_held_up(summary, sheet);
    KYMO_ARRAY_FOREACH(quota, &summary->quotas)
        if (kymo_series_growth(&quota->throttled_ns))
            kymo_sheet_row(sheet, "  A CPU quota held back %s of work in cgroup %s",
                           KYMO_DURATION(kymo_series_growth(&quota->throttled_ns)),
                           kymo_trace_text(&summary->trace, quota->cgroup));
}

static void print_spans(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    static const char format[] = "%9s %8s %8s %8s %8s %8s  ";
    if (!summary->spans.count)
        return;
    kymo_sheet_gap(sheet);
    kymo_buffer_printf(&sheet->line, format, "COUNT", "TOTAL", "SELF", "P50", "P99", "MAX");
    kymo_sheet_row(sheet, "SPAN");
    KYMO_ARRAY_FOREACH_FIRST(row, &summary->spans, sheet->rows) {
        if (row->count)
            kymo_buffer_printf(&sheet->line, format, KYMO_NUMBER(row->count),
                               KYMO_DURATION(row->total_ns), KYMO_DURATION(row->self_ns),
                               KYMO_DURATION(row->p50_ns), KYMO_DURATION(row->p99_ns),
                               KYMO_DURATION(row->max_ns));
        else
            kymo_buffer_printf(&sheet->line, format, "0", "-", "-", "-", "-", "-");
        kymo_buffer_printf(&sheet->line, "%s", kymo_trace_text(&summary->trace, row->name));
        if (row->unfinished)
            kymo_buffer_printf(&sheet->line, " (+%s unfinished%s%s)", KYMO_NUMBER(row->unfinished),
                               row->slowest[0].finished ? "" : ", ",
                               row->slowest[0].finished
                                   ? ""
                                   : KYMO_DURATION(kymo_occurrence_length(&row->slowest[0])));
        kymo_sheet_end_row(sheet);
    }
    print_more(sheet, summary->spans.count, "span names");
}

static void print_unnamed(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    uint64_t unnamed = 0;
    KYMO_ARRAY_FOREACH(entry, &summary->cpu_profile.entries) {
        const struct kymo_trace_frame *frame =
            entry->stack ? kymo_stack_frame(&summary->trace, entry->stack) : NULL;
        unnamed += frame && !frame->named && frame->build_id ? entry->weight : 0;
    }
    if (unnamed > summary->cpu_profile.weight / 4)
        kymo_sheet_row(sheet,
                       "  %s of the samples are in stripped code; --symbols DIR can name it.",
                       kymo_share_format(unnamed, summary->cpu_profile.weight).text);
}

static void print_functions(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    const struct kymo_trace *trace = &summary->trace;
    uint64_t weight = summary->cpu_profile.weight;
    if (!summary->functions.count)
        return;
    kymo_sheet_gap(sheet);
    const char *event = kymo_summary_event(summary);
    bool is_usual = !*event || (strcmp(event, "cpu-clock") == 0 && trace->measures.count == 1);
    kymo_sheet_row(sheet, "%9s %8s  FUNCTION < ITS MAIN CALLER (%s samples%s%s)", "SELF", "TOTAL",
                   KYMO_NUMBER(summary->cpu_profile.count), is_usual ? "" : " of ",
                   is_usual ? "" : event);
    KYMO_ARRAY_FOREACH_FIRST(function, &summary->functions, sheet->rows) {
        if (!function->self)
            break;
        const struct kymo_weight *heaviest = function->heaviest;
        kymo_buffer_printf(&sheet->line, "%9s %8s  ",
                           kymo_share_format(function->self, weight).text,
                           kymo_share_format(function->total, weight).text);
        kymo_stack_describe_running(trace, heaviest->stack, 2, &sheet->line);
        kymo_sheet_row(sheet, ", in %s", kymo_trace_text(trace, heaviest->thread->process->name));
    }
    print_unnamed(summary, sheet);
    if (trace->measures.count > 1) {
        kymo_buffer_printf(&sheet->line, "  Other samples, for --event: ");
        kymo_measures_list(trace, kymo_selection_measure(&summary->selection, trace), &sheet->line);
        kymo_sheet_row(sheet, "%s", "");
    }
}

void kymo_wait_print(const struct kymo_trace *trace, const struct kymo_wait_row *row,
                     struct kymo_sheet *sheet)
{
    struct kymo_buffer *line = &sheet->line;
    kymo_thread_label(trace, row->thread, line);
    kymo_buffer_printf(line, "%s %s", row->finished ? "" : " still",
                       row->stack                ? "in "
                       : row->is_uninterruptible ? "blocked in the kernel"
                                                 : "asleep");
    kymo_stack_describe(trace, row->stack, PLACE_NAMES, line);
    if (row->waker) {
        kymo_buffer_printf(line, ", woken by ");
        kymo_thread_label(trace, row->waker, line);
    }
    kymo_sheet_end_row(sheet);
}

/* Threads with no work wait longest of all, so they give up to half the rows to others. */
static void print_waits(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    const struct kymo_trace *trace = &summary->trace;
    if (!summary->waits.count)
        return;
    size_t others = 0, shown = 0, idle = 0;
    KYMO_ARRAY_FOREACH(row, &summary->waits)
        others += !row->is_idle;
    size_t idle_rows = rows_for_lesser(sheet, others);

    kymo_sheet_gap(sheet);
    kymo_sheet_row(sheet, "%9s %8s %8s  WAIT", "LONGEST", "TOTAL", "TIMES");
    KYMO_ARRAY_FOREACH(row, &summary->waits) {
        if (shown == sheet->rows || (row->is_idle && idle++ >= idle_rows))
            continue;
        kymo_buffer_printf(&sheet->line, "%9s %8s %8s  ", KYMO_DURATION(row->waits.max_ns),
                           KYMO_DURATION(row->waits.total_ns), KYMO_NUMBER(row->waits.count));
        kymo_wait_print(trace, row, sheet);
        shown++;
    }
    if (idle > idle_rows)
        kymo_sheet_row(sheet, "  ... leaving out %s long waits of threads that look idle",
                       KYMO_NUMBER(idle - idle_rows));
}

static void print_available(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    const struct kymo_series *series = &summary->memory_available;
    if (!series->count)
        return;
    const struct kymo_point *lowest = series->items;
    KYMO_ARRAY_FOREACH(point, series)
        lowest = point->value < lowest->value ? point : lowest;
    kymo_sheet_say(sheet, "  The machine had %s available at first, and %s at the least (at %s).",
                   KYMO_SIZE((uint64_t)series->items[0].value), KYMO_SIZE((uint64_t)lowest->value),
                   kymo_moment_format(&summary->trace, lowest->time_ns).text);
}

static void print_growers(const struct kymo_summary *summary, uint64_t least,
                          struct kymo_sheet *sheet)
{
    KYMO_ARRAY_FOREACH_FIRST(item, &summary->growers, sheet->rows) {
        const struct kymo_process_row *row = *item;
        uint64_t growth = row->memory_peak - row->memory_first;
        if (growth < least)
            break;
        if (item == summary->growers.items) {
            kymo_sheet_gap(sheet);
            kymo_sheet_row(sheet, "%9s %9s %9s  MEMORY OF", "GREW BY", "PEAK", "LAST");
        }
        kymo_buffer_printf(&sheet->line, "%9s %9s %9s  ", KYMO_SIZE(growth),
                           KYMO_SIZE(row->memory_peak), KYMO_SIZE(row->memory_last));
        kymo_process_label(&summary->trace, row->process, &sheet->line);
        kymo_sheet_end_row(sheet);
    }
}

static void print_stallers(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    if (!summary->stallers.count)
        return;
    kymo_sheet_gap(sheet);
    kymo_sheet_row(sheet, "%9s %9s %9s  STALLED RECLAIMING MEMORY", "TOTAL", "LONGEST", "TIMES");
    KYMO_ARRAY_FOREACH_FIRST(item, &summary->stallers, sheet->rows) {
        const struct kymo_durations *stalls = &(*item)->activity.reclaim;
        kymo_buffer_printf(&sheet->line, "%9s %9s %9s  ", KYMO_DURATION(stalls->total_ns),
                           KYMO_DURATION(stalls->max_ns), KYMO_NUMBER(stalls->count));
        kymo_process_label(&summary->trace, (*item)->process, &sheet->line);
        kymo_sheet_end_row(sheet);
    }
}

/* A slow leak hardly shows in the window itself. */
static void print_trends(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    if (summary->trend_ns <= 2 * kymo_summary_length(summary))
        return;
    KYMO_ARRAY_FOREACH_FIRST(row, &summary->trends, TREND_ROWS)
        if (row->last_bytes >= row->first_bytes + NOTABLE_GROWTH)
            kymo_sheet_say(sheet, "  In the last %.1f minutes, %s grew from %s to %s.",
                           (double)summary->trend_ns / 60e9,
                           kymo_trace_text(&summary->trace, row->track) + strlen(KYMO_TREND_PREFIX),
                           KYMO_SIZE(row->first_bytes), KYMO_SIZE(row->last_bytes));
}

static void print_full_cgroups(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    size_t shown = 0;
    KYMO_ARRAY_FOREACH(row, &summary->cgroups) {
        if (!kymo_cgroup_is_full(row) || shown == sheet->rows)
            continue;
        if (!shown++)
            kymo_sheet_gap(sheet);
        kymo_sheet_say(sheet, "Cgroup %s used up to %s of its limit of %s.",
                       kymo_trace_text(&summary->trace, row->name), KYMO_SIZE(row->peak_bytes),
                       KYMO_SIZE(row->limit_bytes));
    }
}

void kymo_summary_print_memory(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    print_full_cgroups(summary, sheet);
    print_growers(summary, 0, sheet);
    print_stallers(summary, sheet);
    print_trends(summary, sheet);
    print_available(summary, sheet);
}

static void print_footer(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    const struct kymo_trace *trace = &summary->trace;
    kymo_sheet_gap(sheet);
    kymo_buffer_printf(&sheet->line, "%s events", KYMO_NUMBER(trace->events));
    if (trace->unknown_packets || trace->skipped_events)
        kymo_buffer_printf(&sheet->line, " (skipped: %s unknown packets, %s other events)",
                           KYMO_NUMBER(trace->unknown_packets), KYMO_NUMBER(trace->skipped_events));
    kymo_buffer_printf(&sheet->line, ". To find the cause: kymo report ");
    kymo_text_append_shell_word(&sheet->line, summary->path);
    kymo_sheet_say(sheet, " --why");
}

void kymo_summary_print(const struct kymo_summary *summary, struct kymo_sheet *sheet)
{
    bool memory_first = kymo_summary_is_about_memory(summary);
    kymo_sheet_heading(sheet, summary);
    if (memory_first)
        kymo_summary_print_memory(summary, sheet);
    print_cpu(summary, sheet);
    print_spans(summary, sheet);
    print_functions(summary, sheet);
    print_waits(summary, sheet);
    if (!memory_first) {
        print_growers(summary, NOTABLE_GROWTH, sheet);
        print_stallers(summary, sheet);
    }
    print_footer(summary, sheet);
}
