/*
 * Format files and pages of ftrace's ring buffer, through the `sched`, memory and `events` sources
 * and into a trace. A feed that needs no tracefs stands in for the kernel's. The input's fields are
 * steps.
 */
#include <ctype.h>

#include "fuzz/support/stage.h"
#include "sources/ftrace/dispatch.h"
#include "sources/ftrace/events.h"
#include "sources/ftrace/memory.h"
#include "sources/ftrace/selection.h"
#include "sources/sched/ftrace.h"

enum step {
    PAGE = 1, /* 1: CPU, 2: time, 3: lost, 4: commit to add, 5: entry (repeated) */
    FLUSH,    /* 1: evictions */
    WATCH,
    FORMAT, /* for the whole input. 1: event, 2: its print format, 5: a further field (repeated) */
};

/* An entry is 1: type and time, 2: its bytes, 3: repeats. Without a type, it is a record. */
#define ENTRY 5
#define PAGE_BYTES 4096
#define CPUS 4

#define FIELD(declaration, offset, size) \
    "\tfield:" declaration ";\toffset:" #offset ";\tsize:" #size ";\tsigned:1;\n"
#define WAKING FIELD("char comm[16]", 8, 16) FIELD("pid_t pid", 24, 4) FIELD("int prio", 28, 4)

/* An event's id is its place here, from 1. */
static const struct {
    const char *group, *name, *fields, *print;
} events[] = {
    { "sched", "sched_switch",
      FIELD("char prev_comm[16]", 8, 16) FIELD("pid_t prev_pid", 24, 4)
          FIELD("int prev_prio", 28, 4) FIELD("long prev_state", 32, 8)
              FIELD("char next_comm[16]", 40, 16) FIELD("pid_t next_pid", 56, 4)
                  FIELD("int next_prio", 60, 4),
      "\"%s\", __print_flags(REC->prev_state, \"|\", { 1, \"S\" }, { 2, \"D\" }, { 16, \"X\" })" },
    { "sched", "sched_waking", WAKING FIELD("int target_cpu", 32, 4), "\"\"" },
    { "sched", "sched_wakeup_new", WAKING FIELD("int target_cpu", 32, 4), "\"\"" },
    { "kmem", "rss_stat",
      FIELD("int curr", 12, 4) FIELD("int member", 16, 4) FIELD("long size", 24, 8), "\"\"" },
    { "vmscan", "mm_vmscan_direct_reclaim_begin", FIELD("int order", 8, 4), "\"\"" },
    { "vmscan", "mm_vmscan_direct_reclaim_end", FIELD("long nr_reclaimed", 8, 8), "\"\"" },
    { "oom", "mark_victim", FIELD("int pid", 8, 4) FIELD("__data_loc char[] comm", 12, 4), "\"\"" },
    { "block", "block_io_start", FIELD("dev_t dev", 8, 4) FIELD("char rwbs[8]", 12, 8), "\"\"" },
    { "raw_syscalls", "sys_enter", FIELD("long id", 8, 8) FIELD("long args[6]", 16, 48), "\"\"" },
    { "workqueue", "workqueue_execute_start", FIELD("void * function", 8, 8),
      "\"%ps\", REC->function" },
    { "test", "all",
      FIELD("s8 tiny", 8, 1) FIELD("short half", 10, 2) FIELD("__data_loc u16[] list", 12, 4) FIELD(
          "__rel_loc char[] near", 16, 4) FIELD("void * caller", 20, 8) FIELD("char rest[]", 28, 0),
      "\"%pS\", (void *)REC->caller" },
};

struct kymo_feed {
    struct kymo_dispatch dispatch;
};

static struct kymo_feed *feeds[8];
static size_t feed_count;
static struct kymo_format *usual[KYMO_COUNT(events)], *formats[KYMO_COUNT(events)];

/* libtraceevent is not ours, and fails on what no kernel writes, so words are kept to these. */
static void append_word(struct kymo_buffer *text, struct kymo_cursor word, const char *signs)
{
    for (; word.at < word.end; word.at++)
        if (isalnum(*word.at) || (*word.at && strchr(signs, *word.at)))
            kymo_buffer_append(text, word.at, 1);
}

/* 1: type, 2: name, 3: an array's length, from 1 for none given, 4: offset, 5: size, 6: signed */
static void append_field(struct kymo_buffer *text, const struct kymo_wire_field *at)
{
    static const char *const types[] = {
        "int",
        "char",
        "unsigned char",
        "u16",
        "long long",
        "const char *",
        "struct x",
        "__data_loc char[]",
        "__data_loc u32[]",
        "__rel_loc char[]",
        "__rel_loc u64[]",
    };
    kymo_buffer_printf(text, "\tfield:%s %s", types[at[1].value % KYMO_COUNT(types)],
                       at[2].bytes.at < at[2].bytes.end && isalpha(*at[2].bytes.at) ? "" : "_");
    append_word(text, at[2].bytes, "_");
    if (at[3].value)
        kymo_buffer_printf(text, "[%.0u]", (unsigned)at[3].value - 1);
    kymo_buffer_printf(text, ";\toffset:%u;\tsize:%u;\tsigned:%d;\n", (unsigned)at[4].value,
                       (unsigned)at[5].value, at[6].value != 0);
}

/* Further fields come first, so they take the place of usual ones of the same name. */
static struct kymo_error *parse_format(size_t i, struct kymo_cursor changes,
                                       struct kymo_format **out)
{
    struct kymo_cursor print = kymo_wire_parse(changes).at[2].bytes;
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    kymo_buffer_printf(&text, "name: %s\nID: %zu\nformat:\n%s\n", events[i].name, i + 1,
                       FIELD("short common_type", 0, 2) FIELD("char common_flags", 2, 1)
                           FIELD("int common_pid", 4, 4));
    KYMO_WIRE_FOREACH(field, &changes)
        if (field.number == ENTRY)
            append_field(&text, kymo_wire_parse(field.bytes).at);
    kymo_buffer_printf(&text, "%s\nprint fmt: \"", events[i].fields);
    append_word(&text, print, "%#+-.* ");
    kymo_buffer_printf(&text, "%s\n", events[i].print + 1);
    return kymo_format_parse(events[i].group, kymo_buffer_text(&text), text.size, out);
}

__attribute__((constructor)) static void parse_usual_formats(void)
{
    for (size_t i = 0; i < KYMO_COUNT(events); i++)
        CHECK_OK(parse_format(i, (struct kymo_cursor){ 0 }, &usual[i]));
}

FUZZ_REPLACE(kymo_event_names_load);

struct kymo_error *fake_kymo_event_names_load(struct kymo_event_names *names)
{
    for (size_t i = 0; i < KYMO_COUNT(events); i++)
        kymo_buffer_printf(&names->text, "%s:%s\n", events[i].group, events[i].name);
    return kymo_event_names_index(names);
}

struct kymo_error *kymo_feed_create(KYMO_UNUSED struct kymo_source *source,
                                    const struct kymo_feed_config *config, struct kymo_feed **out)
{
    CHECK(feed_count < KYMO_COUNT(feeds) && (*out = malloc(sizeof(**out))));
    (*out)->dispatch =
        (struct kymo_dispatch){ .layout = { PAGE_BYTES, 8, 16 }, config->lose, config->context };
    feeds[feed_count++] = *out;
    return NULL;
}

struct kymo_error *kymo_feed_create_graph(struct kymo_source *source,
                                          const struct kymo_feed_config *config,
                                          KYMO_UNUSED const struct kymo_graph_options *graph,
                                          struct kymo_feed **out)
{
    return kymo_feed_create(source, config, out);
}

struct kymo_error *kymo_feed_subscribe(struct kymo_feed *feed, const char *event,
                                       KYMO_UNUSED const char *filter, kymo_record_handler *handler,
                                       void *context, const struct kymo_format **format)
{
    for (size_t i = 0; i < KYMO_COUNT(events); i++)
        if (strcmp(strchr(event, '/') + 1, events[i].name) == 0)
            return kymo_dispatch_add(&feed->dispatch, *format = formats[i], handler, context);
    return kymo_error_format(KYMO_ERROR_NOT_FOUND, "no such event");
}

int kymo_feed_folder(KYMO_UNUSED const struct kymo_feed *feed)
{
    return -1;
}

struct kymo_error *kymo_feed_start(KYMO_UNUSED struct kymo_feed *feed)
{
    return NULL;
}

void kymo_feed_drain(KYMO_UNUSED struct kymo_feed *feed, KYMO_UNUSED struct kymo_drain *drain)
{
}

uint64_t kymo_feed_reduce(KYMO_UNUSED struct kymo_feed *feed)
{
    return fuzz_now_ns;
}

void kymo_feed_stop(KYMO_UNUSED struct kymo_feed *feed)
{
}

void kymo_feed_destroy(struct kymo_feed *feed)
{
    for (size_t i = 0; i < feed_count; i++)
        if (feeds[i] == feed)
            feeds[i] = feeds[--feed_count];
    if (feed)
        kymo_dispatch_deinit(&feed->dispatch);
    free(feed);
}

static void append_entry(struct kymo_buffer *entries, const struct kymo_wire_field *at)
{
    uint32_t size = (uint32_t)kymo_cursor_left(&at[2].bytes) & ~3U;
    uint32_t head[] = { (uint32_t)at[1].value, size + 4 };
    bool is_record = !(head[0] & 31), is_long = is_record && size / 4 > KYMO_ENTRY_MAX_SHORT;
    head[0] |= is_record && !is_long ? size / 4 : 0;
    for (uint64_t i = 0; i <= at[3].value && entries->size < PAGE_BYTES; i++) {
        kymo_buffer_append(entries, head, is_long ? 8 : 4);
        kymo_buffer_append(entries, at[2].bytes.at, size);
    }
}

static void give_page(struct kymo_cursor fields)
{
    struct kymo_wire_message page = kymo_wire_parse(fields);
    KYMO_AUTO_BUFFER struct kymo_buffer entries = { 0 };
    KYMO_WIRE_FOREACH(field, &fields)
        if (field.number == ENTRY)
            append_entry(&entries, kymo_wire_parse(field.bytes).at);

    KYMO_AUTO_FREE uint64_t *bytes = calloc(1, PAGE_BYTES);
    CHECK(bytes);
    bytes[0] = page.at[2].value;
    bytes[1] = KYMO_MIN(entries.size, PAGE_BYTES - 16) + page.at[4].value;
    fuzz_poke(bytes, PAGE_BYTES, 16, kymo_cursor_over(entries.data, entries.size));
    struct kymo_page_label label = { page.at[1].value % CPUS, page.at[3].value,
                                     (uint32_t)page.at[3].value };
    for (size_t i = 0; i < feed_count; i++)
        kymo_dispatch_page(&feeds[i]->dispatch, (const uint8_t *)bytes, &label);
}

void fuzz_one(struct kymo_cursor input)
{
    static const char *const rules[] = { "runnable=1ms", "blocked=run:1ms", "oom", "event=test/all",
                                         NULL };
    static const struct kymo_event_request request = { "*/*", NULL };
    struct kymo_source *sources[3] = { 0 };
    struct fuzz_stage stage;
    struct kymo_wire_message options = kymo_wire_parse(input);
    size_t changed = kymo_wire_parse(options.at[FORMAT].bytes).at[1].value % KYMO_COUNT(events);
    memcpy(formats, usual, sizeof(formats));
    CHECK_OK(parse_format(changed, options.at[FORMAT].bytes, &formats[changed]));
    feed_count = 0;
    fuzz_stage_init(&stage, options.at[WATCH].value ? rules : NULL);
    stage.target.kind = KYMO_TARGET_MACHINE;
    fuzz_refused(kymo_ftrace_sched_create(stage.recorder, &sources[0]));
    CHECK_OK(kymo_memory_create(stage.recorder, &sources[1]));
    CHECK_OK(kymo_events_create(stage.recorder, &(struct kymo_events_options){ &request, 1, true },
                                &sources[2]));
    for (size_t i = 0; i < KYMO_COUNT(sources); i++)
        fuzz_stage_add(&stage, sources[i]);
    fuzz_stage_start(&stage);
    KYMO_WIRE_FOREACH(step, &input) {
        if (step.number == PAGE)
            give_page(step.bytes);
        if (step.number == FLUSH) {
            stage.evictions = kymo_wire_parse(step.bytes).at[1].value;
            fuzz_stage_flush(&stage, KYMO_FLUSH_TICK);
        }
    }
    fuzz_stage_finish(&stage);
    kymo_format_destroy(formats[changed]);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return fuzz_mutate_proto(data, size, max_size, seed);
}
