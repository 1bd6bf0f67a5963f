/* Lines of a report for a terminal. Whatever is put in one stays text, on one line. */
#pragma once

#include "analysis/summary.h"

struct kymo_sheet {
    struct kymo_buffer text; /* `failed` tells of any lack of memory */
    size_t width;            /* at which rows are cut; 0 for never */
    size_t rows;             /* that a table shows */
    struct kymo_buffer line; /* add to it in any way, then end it */
};

void kymo_sheet_deinit(struct kymo_sheet *sheet);

/* Each adds to the line and ends it. A row is cut to the sheet's width; a sentence never is. */
void kymo_sheet_row(struct kymo_sheet *sheet, const char *format, ...) KYMO_PRINTF(2, 3);
void kymo_sheet_say(struct kymo_sheet *sheet, const char *format, ...) KYMO_PRINTF(2, 3);
void kymo_sheet_end_row(struct kymo_sheet *sheet);
void kymo_sheet_gap(struct kymo_sheet *sheet);

/* The first lines of every report: which trace it is, why it was saved, and what it lacks. */
void kymo_sheet_heading(struct kymo_sheet *sheet, const struct kymo_summary *summary);

/* Append "redis (pid 7)" and "io-1 (tid 9) of redis". */
void kymo_process_label(const struct kymo_trace *trace, const struct kymo_trace_process *process,
                        struct kymo_buffer *out);
void kymo_thread_label(const struct kymo_trace *trace, const struct kymo_trace_thread *thread,
                       struct kymo_buffer *out);

/* "97%", or "0.4%" below ten; "-" of nothing. */
struct kymo_figure kymo_share_format(uint64_t part, uint64_t whole);

/* "12.345s": since the start of the trace, as --from takes it. */
struct kymo_figure kymo_moment_format(const struct kymo_trace *trace, uint64_t time_ns);

#define KYMO_DURATION(ns) kymo_duration_format(ns).text
#define KYMO_SIZE(bytes) kymo_size_format(bytes).text
#define KYMO_NUMBER(count) kymo_count_format(count).text
