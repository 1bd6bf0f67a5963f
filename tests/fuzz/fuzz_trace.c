/*
 * A trace file, through the reader and into one of its users: a report, --why, a comparison or an
 * export. The first packet's sequence number chooses which, and what the query selects.
 */
#include <fcntl.h>

#include "analysis/compare.h"
#include "analysis/export/export.h"
#include "analysis/view/html.h"
#include "analysis/why/why.h"
#include "fuzz/support/fuzz.h"
#include "trace/fields.h"

static void check_json(const struct kymo_buffer *text)
{
    struct json_tokener *tokener = json_tokener_new_ex(256);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8);
    KYMO_AUTO_JSON struct json_object *parsed =
        json_tokener_parse_ex(tokener, (const char *)text->data, (int)text->size);
    CHECK(parsed);
    json_tokener_free(tokener);
}

static void check_report(const struct kymo_sheet *sheet, struct json_object *report)
{
    KYMO_AUTO_BUFFER struct kymo_buffer json = { 0 };
    kymo_json_finish(report, &json);
    CHECK(!sheet->text.failed && !json.failed);
    fuzz_check_printable(sheet->text.data, sheet->text.size);
    fuzz_check_printable(json.data, json.size);
    check_json(&json);
}

static void report(KYMO_UNUSED const struct kymo_query *query, const struct kymo_summary *summary)
{
    KYMO_AUTO(kymo_sheet_deinit) struct kymo_sheet sheet = { .width = 80, .rows = 5 };
    kymo_summary_print(summary, &sheet);
    check_report(&sheet, kymo_summary_json(summary, SIZE_MAX));
}

static void render(KYMO_UNUSED const struct kymo_query *query, const struct kymo_summary *summary)
{
    KYMO_AUTO_BUFFER struct kymo_buffer page = { 0 };
    CHECK_OK(kymo_html_render(summary, &page));
    CHECK(!memmem(page.data, page.size, "<img", 4));
}

static void explain(const struct kymo_query *query, const struct kymo_summary *summary,
                    struct kymo_question question)
{
    KYMO_AUTO(kymo_sheet_deinit) struct kymo_sheet sheet = { .rows = 5 };
    KYMO_AUTO(kymo_why_deinit) struct kymo_why why = { 0 };
    if (fuzz_refused(kymo_why_explain(query, summary, &question, &why)))
        return;
    kymo_why_print(&why, &sheet);
    check_report(&sheet, kymo_why_json(&why, SIZE_MAX));
}

static void explain_any(const struct kymo_query *query, const struct kymo_summary *summary)
{
    explain(query, summary, (struct kymo_question){ 0 });
}

static void explain_span(const struct kymo_query *query, const struct kymo_summary *summary)
{
    explain(query, summary, (struct kymo_question){ .span = "run" });
}

static void explain_thread(const struct kymo_query *query, const struct kymo_summary *summary)
{
    explain(query, summary, (struct kymo_question){ .thread = "100" });
}

static void compare(const struct kymo_query *query, const struct kymo_summary *summary)
{
    KYMO_AUTO(kymo_sheet_deinit) struct kymo_sheet sheet = { .rows = 3 };
    KYMO_AUTO(kymo_summary_deinit) struct kymo_summary whole = { 0 };
    KYMO_AUTO(kymo_comparison_deinit) struct kymo_comparison comparison = { 0 };
    CHECK_OK(kymo_summary_read(&(struct kymo_query){ .path = query->path }, &whole));
    CHECK_OK(kymo_compare(&whole, summary, &comparison));
    kymo_comparison_print(&comparison, &sheet);
    check_report(&sheet, kymo_comparison_json(&comparison, SIZE_MAX));
}

static void check_folded(const struct fuzz_file *file)
{
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    fuzz_file_read(file, &text);
    fuzz_check_printable(text.data, text.size);
}

static void check_chrome(const struct fuzz_file *file)
{
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    fuzz_file_read(file, &text);
    check_json(&text);
}

static void check_cut(const struct fuzz_file *file)
{
    KYMO_AUTO(kymo_summary_deinit) struct kymo_summary summary = { 0 };
    if (!fuzz_refused(kymo_summary_read(&(struct kymo_query){ .path = file->path }, &summary)))
        CHECK(summary.trace.ending == KYMO_TRACE_WHOLE);
}

static const struct use {
    void (*present)(const struct kymo_query *query, const struct kymo_summary *summary);
    struct kymo_error *(*export)(struct kymo_export *export);
    void (*check)(const struct fuzz_file *exported);
    bool needs_name; /* for its file, so that cannot be one in memory */
} uses[] = {
    { .present = report },
    { .present = render },
    { .present = explain_any },
    { .present = explain_span },
    { .present = explain_thread },
    { .present = compare },
    { .export = kymo_export_pprof },
    { .export = kymo_export_folded, .check = check_folded },
    { .export = kymo_export_json, .check = check_chrome },
    { .export = kymo_export_perfetto, .check = check_cut },
#ifdef KYMO_SQLITE
    { .export = kymo_export_sqlite, .needs_name = true },
#endif
};

void fuzz_one(struct kymo_cursor input)
{
    FUZZ_AUTO_FILE struct fuzz_file file = fuzz_file_create(input);
    struct kymo_wire_field first = { 0 };
    kymo_wire_next(&input, &first);
    uint64_t choice = kymo_wire_parse(first.bytes).at[PB_PACKET_SEQUENCE].value;
    const struct use *use = &uses[choice % 16 % KYMO_COUNT(uses)];
    struct kymo_query query = {
        .path = file.path,
        .processes = (const char *[]){ "100" },
        .process_count = (choice & 16) != 0,
        .from = { .is_set = choice & 32, .offset_ns = 1000 },
        .to = { .is_set = choice & 64, .from_end = true, .offset_ns = 1000 },
    };
    if (use->present) {
        KYMO_AUTO(kymo_summary_deinit) struct kymo_summary summary = { 0 };
        if (!fuzz_refused(kymo_summary_read(&query, &summary)))
            use->present(&query, &summary);
        return;
    }
    FUZZ_AUTO_FILE struct fuzz_file out = fuzz_file_create((struct kymo_cursor){ 0 });
    char name[32];
    snprintf(name, sizeof(name), "export-%d.db", getpid());
    if (use->needs_name)
        CHECK(!close(out.fd) && open(name, O_RDWR | O_CREAT | O_TRUNC, 0600) == out.fd);
    struct kymo_export export = { &query, out.fd, out.path, .of_waits = choice & 128 };
    if (!fuzz_refused(use->export(&export)) && use->check)
        use->check(&out);
    kymo_summary_deinit(&export.summary);
    if (use->needs_name)
        unlink(name);
}

/* A compressed batch of a few bytes may expand this far before it is refused. */
size_t fuzz_heap_limit(size_t input_size)
{
    return 4 * KYMO_PACKET_LIMIT + 1024 * input_size;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return fuzz_mutate_proto(data, size, max_size, seed);
}
