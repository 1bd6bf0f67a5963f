#include "analysis/sheet.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/text.h"

void kymo_sheet_deinit(struct kymo_sheet *sheet)
{
    kymo_buffer_deinit(&sheet->text);
    kymo_buffer_deinit(&sheet->line);
}

/* Cuts what follows `start` to `width` characters, the last three of them dots. */
static void cut(struct kymo_buffer *text, size_t start, size_t width)
{
    size_t characters = 0, kept = start;
    for (size_t i = start; i < text->size && characters <= width; i++) {
        bool continues = (text->data[i] & 0xc0) == 0x80;
        if (!continues && characters++ + 3 == width)
            kept = i;
    }
    if (characters > width) {
        text->size = kept;
        kymo_buffer_append(text, "...", 3);
    }
}

static void end_line(struct kymo_sheet *sheet, size_t width)
{
    size_t start = sheet->text.size;
    kymo_text_append_printable(&sheet->text, sheet->line.data, sheet->line.size);
    if (width)
        cut(&sheet->text, start, width);
    kymo_buffer_append(&sheet->text, "\n", 1);
    sheet->text.failed |= sheet->line.failed;
    sheet->line.size = 0;
}

static KYMO_PRINTF(2, 0) void add(struct kymo_sheet *sheet, const char *format, va_list arguments)
{
    char *text;
    int size = vasprintf(&text, format, arguments);
    sheet->line.failed |= size < 0;
    if (size >= 0) {
        kymo_buffer_append(&sheet->line, text, (size_t)size);
        free(text);
    }
}

void kymo_sheet_row(struct kymo_sheet *sheet, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add(sheet, format, arguments);
    va_end(arguments);
    end_line(sheet, sheet->width);
}

void kymo_sheet_say(struct kymo_sheet *sheet, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add(sheet, format, arguments);
    va_end(arguments);
    end_line(sheet, 0);
}

void kymo_sheet_end_row(struct kymo_sheet *sheet)
{
    end_line(sheet, sheet->width);
}

void kymo_sheet_gap(struct kymo_sheet *sheet)
{
    kymo_buffer_append(&sheet->text, "\n", 1);
}

static void print_title(struct kymo_sheet *sheet, const struct kymo_summary *summary)
{
    const struct kymo_trace *trace = &summary->trace;
    const struct kymo_recording *recording = &summary->recording;
    const struct kymo_selection *window = &summary->selection;
    struct kymo_buffer *line = &sheet->line;
    kymo_buffer_printf(line, "%s: %s", summary->path,
                       KYMO_DURATION(window->to_ns - window->from_ns));
    if (window->from_ns != trace->start_ns || window->to_ns != trace->end_ns)
        kymo_buffer_printf(line, " (%s to %s)", kymo_moment_format(trace, window->from_ns).text,
                           kymo_moment_format(trace, window->to_ns).text);
    if (recording->host)
        kymo_buffer_printf(line, " on %s", kymo_trace_text(trace, recording->host));
    if (recording->wall_time && *kymo_trace_text(trace, recording->wall_time))
        kymo_buffer_printf(line, ", begun %s", kymo_trace_text(trace, recording->wall_time));
    KYMO_ARRAY_FOREACH(label, &recording->labels)
        kymo_buffer_printf(line, ", %s=%s", kymo_trace_text(trace, label->key),
                           kymo_trace_text(trace, label->value));
    end_line(sheet, 0);
    if (recording->target)
        kymo_sheet_row(sheet, "Target: %s", kymo_trace_text(trace, recording->target));
}

static void print_trigger(struct kymo_sheet *sheet, const struct kymo_trace *trace,
                          const struct kymo_trigger_row *trigger)
{
    kymo_buffer_printf(&sheet->line, "%s %s: %s", trigger->is_inferred ? "At" : "Trigger at",
                       kymo_moment_format(trace, trigger->time_ns).text,
                       kymo_trace_text(trace, trigger->name));
    if (trigger->detail)
        kymo_buffer_printf(&sheet->line, ": %s", kymo_trace_text(trace, trigger->detail));
    if (trigger->suppressed)
        kymo_buffer_printf(&sheet->line, " (and %s suppressed)", KYMO_NUMBER(trigger->suppressed));
    end_line(sheet, 0);
}

void kymo_sheet_heading(struct kymo_sheet *sheet, const struct kymo_summary *summary)
{
    print_title(sheet, summary);
    for (size_t i = 0; i < KYMO_MIN(summary->triggers.count, sheet->rows); i++)
        print_trigger(sheet, &summary->trace, &summary->triggers.items[i]);
    if (summary->triggers.count > sheet->rows)
        kymo_sheet_say(sheet, "%s more triggers follow.",
                       KYMO_NUMBER(summary->triggers.count - sheet->rows));

    KYMO_AUTO_BUFFER struct kymo_buffer notices = { 0 };
    kymo_summary_notices(summary, &notices);
    for (const char *at = kymo_buffer_text(&notices); *at; at += strcspn(at, "\n") + 1)
        kymo_sheet_say(sheet, "Notice: %.*s", (int)strcspn(at, "\n"), at);
    sheet->text.failed |= notices.failed;
}

void kymo_process_label(const struct kymo_trace *trace, const struct kymo_trace_process *process,
                        struct kymo_buffer *out)
{
    kymo_buffer_printf(out, process->name ? "%s (pid %d)" : "%spid %d",
                       kymo_trace_text(trace, process->name), process->pid);
}

void kymo_thread_label(const struct kymo_trace *trace, const struct kymo_trace_thread *thread,
                       struct kymo_buffer *out)
{
    const struct kymo_trace_process *process = thread->process;
    const char *name = kymo_trace_text(trace, thread->name);
    const char *program = kymo_trace_text(trace, process->name);
    bool is_main = process->main_thread == thread;
    /* The kernel keeps only the start of a name. */
    bool is_namesake = strncmp(program, name, strlen(name)) == 0;
    if (is_main && is_namesake) {
        kymo_process_label(trace, process, out);
        return;
    }
    kymo_buffer_printf(out, *name ? "%s (%s %d)" : "%s%s %d", name, is_main ? "pid" : "tid",
                       thread->tid);
    if (*program && !(is_namesake && *name))
        kymo_buffer_printf(out, " of %s", program);
}

struct kymo_figure kymo_share_format(uint64_t part, uint64_t whole)
{
    struct kymo_figure figure = { "-" };
    if (whole) {
        double percent = 100 * (double)part / (double)whole;
        snprintf(figure.text, sizeof(figure.text), "%.*f%%", percent < 9.95, percent);
    }
    return figure;
}

struct kymo_figure kymo_moment_format(const struct kymo_trace *trace, uint64_t time_ns)
{
    struct kymo_figure figure;
    snprintf(figure.text, sizeof(figure.text), "%.3fs",
             (double)kymo_clock_before(time_ns, trace->start_ns) / KYMO_SECOND);
    return figure;
}
