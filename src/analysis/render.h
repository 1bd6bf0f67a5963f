/* A summary as text for a terminal, and as JSON. docs/report.md describes both. */
#pragma once

#include "analysis/sheet.h"
#include "base/json.h"

void kymo_summary_print(const struct kymo_summary *summary, struct kymo_sheet *sheet);

/* Only who grew and who stalled, which also explains a memory dump. */
void kymo_summary_print_memory(const struct kymo_summary *summary, struct kymo_sheet *sheet);

/* Ends the line with who waited where. */
void kymo_wait_print(const struct kymo_trace *trace, const struct kymo_wait_row *row,
                     struct kymo_sheet *sheet);

/* The rows of `waits`; with `process`, only its threads that never woke. */
void kymo_waits_json(const struct kymo_summary *summary, const struct kymo_trace_process *process,
                     size_t rows, struct json_object *array);

/* Tables hold at most `rows` rows. */
struct json_object *kymo_summary_json(const struct kymo_summary *summary, size_t rows);

/* The members that every JSON report opens with, and the members about memory. */
struct json_object *kymo_heading_json(const struct kymo_summary *summary);
void kymo_memory_json(const struct kymo_summary *summary, size_t rows, struct json_object *into);

/* Appends a report and a newline, with every control character escaped, and releases it. */
void kymo_json_finish(struct json_object *report, struct kymo_buffer *out);

/* Parts of JSON reports. A stack is an array of names, innermost first. */
struct json_object *kymo_json_add_array(struct json_object *object, const char *key);
struct json_object *kymo_json_add_row(struct json_object *array);
void kymo_json_set_name(struct json_object *object, const char *key, const struct kymo_trace *trace,
                        kymo_string_id name);
void kymo_json_set_stack(struct json_object *object, const char *key,
                         const struct kymo_trace *trace, kymo_stack_id stack);
void kymo_json_set_thread(struct json_object *object, const char *key,
                          const struct kymo_trace *trace, const struct kymo_trace_thread *thread);
