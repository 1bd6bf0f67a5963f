/* Small parsers of text from users, /proc and tracefs. The first byte chooses one. */
#include "base/cpus.h"
#include "base/proc.h"
#include "base/text.h"
#include "fuzz/support/fuzz.h"
#include "image/symbols.h"
#include "sources/ftrace/page.h"
#include "sources/ftrace/selection.h"
#include "sources/ftrace/stall.h"
#include "sources/ftrace/tracefs.h"
#include "sources/perf/event.h"
#include "sources/procfs/machine_stats.h"
#include "sources/sched/state.h"

static const char *proc_text;

FUZZ_REPLACE(kymo_proc_read_all);

char *fake_kymo_proc_read_all(KYMO_UNUSED pid_t pid, KYMO_UNUSED pid_t tid,
                              KYMO_UNUSED const char *name, struct kymo_buffer *out)
{
    out->size = 0;
    kymo_buffer_printf(out, "%s", proc_text);
    return (char *)kymo_buffer_text(out);
}

/* What is printed of a figure reads back as nearly the same. */
static void check_figure(struct kymo_error *(*parse)(const char *, uint64_t *),
                         struct kymo_figure (*format)(uint64_t), const char *text)
{
    uint64_t value, again;
    if (!fuzz_refused(parse(text, &value)) && !fuzz_refused(parse(format(value).text, &again)))
        CHECK(KYMO_MAX(value, again) - KYMO_MIN(value, again) <= value / 50);
}

static void figures(const char *text)
{
    uint64_t number;
    check_figure(kymo_size_parse, kymo_size_format, text);
    check_figure(kymo_duration_parse, kymo_duration_format, text);
    if (!fuzz_refused(kymo_number_parse(text, 1, 1000, &number)))
        CHECK(number >= 1 && number <= 1000);
}

static void escapes(const char *text)
{
    KYMO_AUTO_BUFFER struct kymo_buffer out = { 0 };
    kymo_text_append_utf8(&out, text, strlen(text));
    kymo_text_append_shell_word(&out, text);
    out.size = 0;
    kymo_text_append_printable(&out, text, strlen(text));
    fuzz_check_printable(out.data, out.size);
    kymo_nearest_offer(&(struct kymo_nearest){ .wanted = text }, "sched");
}

static void rule(const char *text)
{
    KYMO_AUTO(kymo_rules_deinit) struct kymo_rules rules = { 0 };
    if (!fuzz_refused(kymo_rules_add(&rules, text)))
        CHECK(rules.count == 1 && rules.items->percent >= 0 && rules.items->percent <= 100);
}

static void event_lists(const char *text)
{
    KYMO_AUTO(kymo_event_names_deinit) struct kymo_event_names names = { 0 };
    KYMO_AUTO(kymo_event_set_deinit) struct kymo_event_set set = { 0 };
    kymo_buffer_printf(&names.text, "irq:softirq_entry\nsched:sched_switch\n");
    CHECK_OK(kymo_event_names_index(&names));
    fuzz_refused(kymo_event_set_add(&set, &names, text, "pid == 1"));
}

FUZZ_REPLACE(kymo_tracefs_open);

struct kymo_error *fake_kymo_tracefs_open(KYMO_UNUSED int *root)
{
    return kymo_error_format(KYMO_ERROR_UNSUPPORTED, "there is no tracefs");
}

static void perf_events(const char *text)
{
    struct kymo_perf_events events = { 0 };
    fuzz_refused(kymo_perf_events_parse(text, "root", &events));
    KYMO_ARRAY_FOREACH(event, &events)
        kymo_perf_event_name(event);
    free(events.items);
}

static void task(const char *text)
{
    struct kymo_task_stat stat;
    struct kymo_task_status status;
    if (kymo_task_stat_parse(text, &stat))
        CHECK(memchr(stat.name, 0, sizeof(stat.name)));
    kymo_task_status_parse(text, &status);
}

/* A task chooses its name, which must not change what is read from the rest of its line. */
static void task_name(const char *text)
{
    KYMO_AUTO_BUFFER struct kymo_buffer line = { 0 };
    kymo_buffer_printf(&line, "7 (%.63s) S", text);
    for (int field = 4; field <= 52; field++)
        kymo_buffer_printf(&line, " %d", field);
    struct kymo_task_stat stat;
    CHECK(kymo_task_stat_parse(kymo_buffer_text(&line), &stat));
    CHECK(stat.state == 'S' && stat.parent_pid == 4 && stat.wait_status == 52 &&
          stat.start_ns == 22 * kymo_proc_tick_ns());
    CHECK(!strncmp(text, "kworker/", 8) || !strncmp(text, stat.name, sizeof(stat.name) - 1));
}

static void machine(const char *text)
{
    struct kymo_machine_stats stats;
    struct kymo_samples samples = { .keyframe = true };
    struct kymo_cpus cpus;
    kymo_machine_stats_init(&stats);
    for (enum kymo_machine_file file = 0; file < KYMO_MACHINE_FILES; file++)
        kymo_machine_stats_parse(&stats, file, text, &samples);
    kymo_machine_stats_deinit(&stats);
    kymo_samples_deinit(&samples);
    kymo_stall_parse(text, &(uint64_t){ 0 });
    if (kymo_cpus_parse(text, &cpus))
        CHECK(cpus.count <= cpus.limit && cpus.limit <= KYMO_CPUS_MAX);
}

static void tracefs(const char *text)
{
    struct kymo_page_layout layout;
    if (!fuzz_refused(kymo_page_layout_parse(text, &layout)))
        CHECK(layout.data_offset < layout.size);
    kymo_state_map_parse(text);
}

static void maps(const char *text)
{
    struct kymo_image_cache *cache;
    CHECK_OK(kymo_image_cache_create(NULL, &cache));
    struct kymo_space *space = kymo_space_create(cache, 100, geteuid());
    proc_text = text;
    fuzz_refused(kymo_space_load(space));
    size_t count;
    const struct kymo_mapping *mappings = kymo_space_mappings(space, &count);
    for (size_t i = 0; i < count; i++)
        CHECK(mappings[i].start < mappings[i].end &&
              (!i || mappings[i - 1].end <= mappings[i].start));
    kymo_space_destroy(space);
    kymo_image_cache_destroy(cache);
}

static void symbols(const char *text)
{
    FUZZ_AUTO_FILE struct fuzz_file file = fuzz_file_create(kymo_cursor_over(text, strlen(text)));
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    struct kymo_symbols table = { 0 };
    kymo_symbols_load_kallsyms(&table, file.fd);
    KYMO_ARRAY_FOREACH(symbol, &table.entries)
        CHECK(kymo_symbols_find(&table, symbol->start));
    free(table.entries.items);
    kymo_buffer_deinit(&table.names);
    kymo_demangle(text, &name);
}

void fuzz_one(struct kymo_cursor input)
{
    static void (*const parsers[])(const char *text) = {
        figures, escapes, rule, event_lists, perf_events, task,
        machine, tracefs, maps, symbols,     task_name,
    };
    size_t choice = kymo_cursor_u8(&input) % KYMO_COUNT(parsers);
    KYMO_AUTO_FREE char *text = fuzz_text(input);
    parsers[choice](text);
}
