/* An explanation as JSON. */
#include "analysis/why/why.h"

static const char *const part_names[] = { "running", "runnable", "blocked",
                                          "io",      "reclaim",  "unknown" };

static void fill_cause(const struct kymo_trace *trace, const struct kymo_cause *cause,
                       struct json_object *row)
{
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    bool is_runnable = cause->part == KYMO_PART_RUNNABLE;
    kymo_cause_describe(trace, cause, &text);
    kymo_json_set_text(row, "part", part_names[cause->part]);
    kymo_json_set_uint(row, "ns", cause->ns);
    kymo_json_set_uint(row, "count", cause->count);
    kymo_json_set_text(row, "text", kymo_buffer_text(&text));
    kymo_json_set_stack(row, "stack", trace, cause->stack);
    kymo_json_set_thread(row, is_runnable ? "behind" : "waker", trace, cause->thread);
    if (cause->waker_stack)
        kymo_json_set_stack(row, "waker_stack", trace, cause->waker_stack);
    if (cause->name)
        kymo_json_set_text(row, is_runnable ? "cgroup" : "kind", cause->name);
}

/* NOLINTNEXTLINE(misc-no-recursion): chains are short */
static void fill_account(const struct kymo_trace *trace, const struct kymo_account *account,
                         size_t rows, struct json_object *object)
{
    struct json_object *parts = json_object_new_object();
    for (size_t part = 0; part < KYMO_PARTS; part++)
        kymo_json_set_uint(parts, part_names[part], account->parts_ns[part]);
    kymo_json_set_thread(object, "thread", trace, account->thread);
    kymo_json_set_uint(object, "duration_ns", account->total_ns);
    kymo_json_set(object, "parts_ns", parts);
    if (account->span)
        kymo_json_set_name(object, "inner_span", trace, account->span);

    struct json_object *causes = kymo_json_add_array(object, "causes");
    KYMO_ARRAY_FOREACH_FIRST(cause, &account->causes, rows) {
        struct json_object *row = kymo_json_add_row(causes);
        fill_cause(trace, cause, row);
        if (cause->chain) {
            struct json_object *meanwhile = json_object_new_object();
            fill_account(trace, cause->chain, rows, meanwhile);
            kymo_json_set(row, "meanwhile", meanwhile);
        }
    }
}

static struct json_object *subject_json(const struct kymo_why *why,
                                        const struct kymo_subject *subject, size_t rows)
{
    static const char *const kinds[] = { "span", "process", "thread" };
    const struct kymo_inquiry *inquiry = &subject->inquiry;
    KYMO_AUTO_BUFFER struct kymo_buffer arguments = { 0 };
    kymo_buffer_append(&arguments, inquiry->arguments.data, inquiry->arguments.size);

    struct json_object *object = json_object_new_object();
    kymo_json_set_text(object, "kind", kinds[why->kind]);
    kymo_json_set_name(object, "name", &why->summary->trace,
                       why->kind == KYMO_SUBJECT_SPAN   ? why->name
                       : why->kind == KYMO_SUBJECT_LIFE ? subject->thread->process->name
                                                        : subject->thread->name);
    kymo_json_set_text(object, "arguments", kymo_buffer_text(&arguments));
    if (inquiry->began_ns)
        kymo_json_set_uint(object, "real_begin_ns", inquiry->began_ns);
    kymo_json_set_uint(object, "begin_ns", inquiry->period.begin_ns);
    kymo_json_set_uint(object, "duration_ns", kymo_period_length(inquiry->period));
    kymo_json_set(object, "finished", json_object_new_boolean(subject->finished));
    if (subject->account)
        fill_account(&why->evidence.trace, subject->account, rows, object);
    return object;
}

struct json_object *kymo_why_json(const struct kymo_why *why, size_t rows)
{
    struct json_object *report = kymo_heading_json(why->summary);
    if (why->is_about_memory)
        kymo_memory_json(why->summary, rows, report);
    struct json_object *array = kymo_json_add_array(report, "explained");
    for (size_t i = 0; i < why->subject_count; i++)
        kymo_json_append(array, subject_json(why, &why->subjects[i], rows));
    if (why->has_typical)
        kymo_json_set(report, "typical", subject_json(why, &why->typical, rows));
    array = why->open_spans ? kymo_json_add_array(report, "open_spans") : NULL;
    for (size_t i = 0; array && i < KYMO_OPEN_SPANS && why->open_spans[i]; i++)
        kymo_json_append(
            array, kymo_json_string(kymo_trace_text(&why->summary->trace, why->open_spans[i])));
    if (why->stuck)
        kymo_waits_json(why->summary, why->stuck, rows,
                        kymo_json_add_array(report, "still_blocked"));
    array = kymo_json_add_array(report, "lacks");
    for (const char *const *lack = why->lacks; *lack; lack++)
        kymo_json_append(array, kymo_json_string(*lack));
    return report;
}
