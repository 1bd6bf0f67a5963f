#include "import/import.h"

#include <inttypes.h>
#include <stdio.h>

#include "import/code.h"
#include "import/pt/notices.h"
#include "import/pt/sideband.h"
#include "import/replay.h"
#include "recorder/catalog.h"
#include "sources/perf/feed.h"
#include "sources/perf/handovers.h"
#include "sources/perf/notes.h"
#include "sources/perf/profile.h"

#define RECORDS_PER_FLUSH 65536
#define TABLE_LIMIT (64 * KYMO_MIB)
/* A record can miss its round, though by far less than this. */
#define LATENESS_NS KYMO_SECOND

enum {
    SOURCE_SCHED,
    SOURCE_STACKS
};

static const struct kymo_source_type sched_type = { .name = "sched", .only_if_fed = true };
static const struct kymo_source_type stacks_type = { .name = "stacks" };

struct sampled_event {
    struct kymo_profile *profile; /* NULL before its first sample */
    uint64_t samples;
    bool can_unwind;
};

struct import {
    const struct kymo_import_options *options;
    struct kymo_perf_file file;
    struct kymo_import_code code;
    struct kymo_catalog *catalog;
    struct sampled_event events[KYMO_PERF_FILE_MAX_EVENTS];
    struct kymo_map counts; /* by id: the last value that a group's leader read */
    size_t events_seen;     /* for has_switches */
    bool has_switches;
    uint64_t lost_switches;
    struct kymo_handovers handovers;
    struct kymo_handover_cpu cpus[KYMO_CPUS_MAX];
    struct kymo_pt_recording pt;
    struct kymo_pt_sideband sideband;
    struct kymo_pt_summary pt_summary;

    char *argv[2];
    struct kymo_target target;
    struct kymo_preamble preamble;
    struct kymo_output output;
    const char *output_name;
    bool is_writing;
    struct kymo_error *failure; /* to open the output */

    uint64_t records, first_ns, last_ns;
    uint64_t lost, ring_lost, ring_lost_total;
    bool lacks_kernel, lacks_cpus, lacks_times;
    bool is_flush_due;
};

static bool has_pt(const struct import *import)
{
    return import->file.has_intel_pt || import->options->raw;
}

static bool start_writing(struct import *import)
{
    if (import->is_writing || import->failure)
        return import->is_writing;
    import->argv[0] = (char *)import->options->name;
    import->target = (struct kymo_target){ .kind = KYMO_TARGET_COMMAND, .argv = import->argv };
    import->preamble = (struct kymo_preamble){
        .target = &import->target,
        .sources = { [SOURCE_SCHED] = &sched_type, [SOURCE_STACKS] = &stacks_type },
        .elsewhere = &import->file.system,
    };
    struct kymo_output_options options = { .preamble = &import->preamble,
                                           .catalog = import->catalog,
                                           .from_ns = KYMO_MAX(import->first_ns, 1) };
    struct kymo_destination *destination = import->options->destination;
    int fd;
    import->failure = destination->open(destination, &fd, &import->output_name);
    if (!import->failure)
        import->failure = kymo_output_init(&import->output, fd, import->output_name, &options);
    import->is_writing = !import->failure;
    return import->is_writing;
}

static void write_block(struct import *import, unsigned source, struct kymo_block *block)
{
    block->source = source;
    if (start_writing(import))
        kymo_output_encode(&import->output, block);
    kymo_block_unref(block);
}

static void write_switches(void *import, struct kymo_block *block)
{
    write_block(import, SOURCE_SCHED, block);
}

static void lose_switches(void *import, uint64_t events)
{
    ((struct import *)import)->lost_switches += events;
}

static void write_samples(void *import, struct kymo_block *block)
{
    write_block(import, SOURCE_STACKS, block);
}

static struct kymo_error *flush(struct import *import)
{
    if (!start_writing(import))
        return KYMO_TAKE_PTR(import->failure);
    import->is_flush_due = false;
    kymo_output_advance(&import->output, 0);
    kymo_handovers_settle(&import->handovers);
    kymo_sched_builder_flush(import->handovers.builder, KYMO_FLUSH_TICK, import->last_ns);
    for (size_t i = 0; i < import->file.events.count; i++)
        if (import->events[i].profile)
            import->lost += kymo_profile_flush(import->events[i].profile, write_samples, import);
    kymo_output_lose(&import->output, SOURCE_STACKS, import->lost, import->last_ns);
    kymo_output_lose(&import->output, SOURCE_SCHED, import->lost_switches, import->last_ns);
    import->lost = import->lost_switches = 0;

    uint64_t settled_ns = kymo_clock_before(import->last_ns, LATENESS_NS);
    /* Calls are written after all else, and go back to the start. */
    kymo_output_advance(&import->output, has_pt(import) ? 0 : settled_ns);
    kymo_mappings_prune(import->code.mappings, settled_ns, false);
    return kymo_writer_flush(&import->output.writer);
}

/* Reports join the events of one name, so one that was recorded again gets a number. */
static void number_repeat(struct kymo_perf_events *events, size_t index)
{
    struct kymo_perf_event *event = &events->items[index];
    size_t length = strlen(event->name), number = 1;
    for (const struct kymo_perf_event *other = events->items; other < event; other++)
        number += other->attr.config == event->attr.config &&
                  strncmp(other->name, event->name, length) == 0 &&
                  strchr(" ", other->name[length]);
    if (number > 1)
        (void)snprintf(event->name + length, sizeof(event->name) - length, " #%zu", number);
}

/* The samples of event `index` are written by `leader`, which is the same but in a group. */
static bool start_event(struct import *import, size_t index, size_t leader)
{
    number_repeat(&import->file.events, index);
    struct kymo_perf_event described = import->file.events.items[index];
    described.attr = import->file.events.items[leader].attr;
    const char *machine = import->file.system.machine;
    bool is_x86 = strcmp(machine, "x86_64") == 0;
    bool is_arm = strcmp(machine, "aarch64") == 0 || strcmp(machine, "arm64") == 0;
    struct kymo_profile_config config = {
        .event = &described,
        .machine = is_x86   ? KYMO_MACHINE_X86_64
                   : is_arm ? KYMO_MACHINE_ARM64
                            : KYMO_MACHINE_NATIVE,
        .table_limit = TABLE_LIMIT,
    };
    const struct perf_event_attr *attr = &described.attr;
    if (!attr->exclude_kernel) {
        config.kernel = kymo_import_code_kernel(&import->code);
        import->lacks_kernel |= !config.kernel;
    }
    import->lacks_times |= !(attr->sample_type & PERF_SAMPLE_TIME);
    struct sampled_event *event = &import->events[index];
    event->can_unwind =
        (is_x86 || is_arm || !*machine) && attr->sample_type & PERF_SAMPLE_STACK_USER;
    event->profile = kymo_profile_create(&config);
    return event->profile;
}

static bool add_sample(struct import *import, size_t index, size_t leader,
                       struct kymo_perf_record *record)
{
    struct sampled_event *event = &import->events[index];
    if (!event->profile && !start_event(import, index, leader))
        return false;
    if (!event->can_unwind)
        record->sample.registers_abi = PERF_SAMPLE_REGS_ABI_NONE;
    /* The last instructions of a reaped task have no ids. They go with the idle task's. */
    if (record->pid <= 0 || record->tid <= 0)
        record->pid = record->tid = 0;
    else if (!kymo_catalog_thread(import->catalog, record->pid, record->tid, record->time_ns))
        return false;
    struct kymo_space *space =
        kymo_mappings_space(import->code.mappings, record->pid, record->time_ns);
    const struct kymo_stack *stack = kymo_profile_add(event->profile, record, space, 0);
    if (!stack)
        return false;
    kymo_import_code_note_missing(&import->code, stack);
    event->samples++;
    import->is_flush_due |= kymo_profile_is_full(event->profile, 0);
    return true;
}

/* A leader that reads its group gives a sample to each event that has counted since the last. */
static bool add_samples(struct import *import, size_t leader, struct kymo_perf_record *record)
{
    uint64_t format = import->file.events.items[leader].attr.read_format;
    struct kymo_cursor counts = record->sample.counts;
    if (!kymo_cursor_left(&counts) || !(format & PERF_FORMAT_GROUP) || !(format & PERF_FORMAT_ID))
        return add_sample(import, leader, leader, record);
    while (kymo_cursor_left(&counts)) {
        uint64_t value = kymo_cursor_u64(&counts), id = kymo_cursor_u64(&counts);
        kymo_cursor_bytes(&counts, format & KYMO_PERF_FORMAT_LOST ? sizeof(uint64_t) : 0);
        size_t index = kymo_perf_file_event(&import->file, id);
        uint64_t before = kymo_map_get_number(&import->counts, id);
        if (index == SIZE_MAX || !value || value == before)
            continue;
        record->sample.period = value - before;
        if (!kymo_map_put_number(&import->counts, id, value) ||
            !add_sample(import, index, leader, record))
            return false;
    }
    return true;
}

/* For a file with no CPU numbers: the track that the thread is on, or else the first free one. */
static uint32_t invent_cpu(const struct kymo_handovers *handovers, pid_t tid)
{
    uint32_t vacant = handovers->cpu_limit;
    for (uint32_t i = handovers->cpu_limit; i-- > 0;) {
        if (!handovers->cpus[i].tid || handovers->cpus[i].left_ns)
            vacant = i;
        else if (handovers->cpus[i].tid == tid)
            return i;
    }
    return vacant;
}

static void follow_switches(struct import *import, const struct perf_event_attr *attr,
                            struct kymo_perf_record *record)
{
    struct kymo_handovers *handovers = &import->handovers;
    bool has_cpu = attr->sample_type & PERF_SAMPLE_CPU;
    import->lacks_cpus |= !has_cpu && kymo_perf_record_is_switch(record);
    if (record->type == PERF_RECORD_SWITCH_CPU_WIDE)
        handovers->follows_threads = false;
    if (record->type == PERF_RECORD_LOST) {
        record->lost = 0; /* they are counted once, as samples */
        record->cpu = has_cpu ? record->cpu : KYMO_PERF_SOME_CPU;
    } else if (!has_cpu) {
        record->cpu = invent_cpu(handovers, record->tid);
    }
    if (record->cpu < KYMO_CPUS_MAX)
        handovers->cpu_limit = KYMO_MAX(handovers->cpu_limit, record->cpu + 1);
    handovers->start_ns = import->first_ns;
    kymo_handovers_apply(handovers, record);
}

/* The kernel reports a full ring as it goes, and perf may give the total again at the end. */
static void count_loss(struct import *import, const struct kymo_perf_record *record, bool is_timed)
{
    uint64_t before = KYMO_MAX(import->ring_lost, import->ring_lost_total);
    if (record->type == PERF_RECORD_LOST)
        import->ring_lost += record->lost;
    else if (is_timed)
        import->lost += record->lost;
    else
        import->ring_lost_total += record->lost;
    import->lost += KYMO_MAX(import->ring_lost, import->ring_lost_total) - before;
}

static void add_other(struct import *import, size_t event, struct kymo_perf_record *record)
{
    const struct kymo_perf_events *events = &import->file.events;
    while (import->events_seen < events->count)
        import->has_switches |= events->items[import->events_seen++].attr.context_switch;
    bool is_timed = record->time_ns;
    if (!is_timed)
        record->time_ns = KYMO_MAX(import->last_ns, 1);
    if (record->type == PERF_RECORD_LOST || record->type == PERF_RECORD_LOST_SAMPLES)
        count_loss(import, record, is_timed);
    kymo_perf_record_note(record, import->catalog);
    kymo_import_code_apply(&import->code, record);
    if (has_pt(import))
        kymo_pt_sideband_apply(&import->sideband, record, import->code.mappings);
    if (kymo_perf_record_is_switch(record) && record->pid > 0 && record->tid > 0)
        kymo_catalog_thread(import->catalog, record->pid, record->tid, record->time_ns);
    if (import->has_switches && is_timed)
        follow_switches(import, &events->items[event].attr, record);
}

/* How far apart to set samples that have no times. */
static uint64_t spacing_ns(const struct kymo_perf_event *event)
{
    uint64_t period = KYMO_MIN(KYMO_MAX(event->attr.sample_period, 1), KYMO_SECOND);
    if (!kymo_perf_event_is_clock(event))
        return KYMO_MICROSECOND;
    return event->attr.freq ? KYMO_SECOND / period : period;
}

static struct kymo_error *visit(void *context, size_t event, struct kymo_perf_record *record)
{
    struct import *import = context;
    if (event == SIZE_MAX) {
        import->lost++;
        return NULL;
    }
    bool is_sample = record->type == PERF_RECORD_SAMPLE;
    if (is_sample && !record->time_ns)
        record->time_ns = import->last_ns + spacing_ns(&import->file.events.items[event]);
    if (!import->first_ns)
        import->first_ns = record->time_ns;
    import->last_ns = KYMO_MAX(import->last_ns, record->time_ns);
    if (!is_sample)
        add_other(import, event, record);
    else if (!add_samples(import, event, record))
        return kymo_error_no_memory();
    import->is_flush_due |= ++import->records % RECORDS_PER_FLUSH == 0;
    return import->is_flush_due && import->first_ns ? flush(import) : NULL;
}

static void give_notices(struct import *import)
{
    __auto_type say = import->options->say;
    if (import->file.is_truncated)
        say("%s is truncated; it was imported as far as it goes", import->options->name);
    if (has_pt(import))
        kymo_pt_give_notices(&import->pt, &import->pt_summary, import->options->raw, say);
    else if (import->file.has_hardware_trace)
        say("the hardware trace is not Intel PT; only the file's other records were imported");
    if (import->code.missing.seen.count)
        say("frames have no names in %zu files that are missing or are not the recorded build "
            "(%s); give --symfs a folder that holds them",
            import->code.missing.seen.count, kymo_buffer_text(&import->code.missing.names));
    if (import->lacks_kernel)
        say("kernel frames have no names: that takes the boot that was recorded, and the right "
            "to read /proc/kallsyms");
    if (import->lacks_cpus)
        say("the context switches have no CPU numbers, so those in the trace are made up; record "
            "with --sample-cpu");
    if (import->lacks_times)
        say("the samples have no times, so they are evenly spaced; record with -T");
}

static void summarize(struct import *import, uint64_t bytes)
{
    __auto_type say = import->options->say;
    const struct kymo_counts *counts = import->output.counts;
    say("wrote %s (%s): %" PRIu64 " samples, %" PRIu64 " context switches, %" PRIu64 " lost",
        import->output_name, kymo_size_format(bytes).text, counts[SOURCE_STACKS].events,
        counts[SOURCE_SCHED].events, counts[SOURCE_STACKS].lost + counts[SOURCE_SCHED].lost);
    const struct kymo_pt_summary *pt = &import->pt_summary;
    if (has_pt(import))
        say("  Intel PT: %" PRIu64 " instructions, %" PRIu64 " calls, %" PRIu64 " gaps",
            pt->instructions, pt->calls, pt->gaps);
    for (size_t i = 0; i < import->file.events.count; i++)
        if (import->events[i].samples)
            say("  %s: %" PRIu64 " samples", import->file.events.items[i].name,
                import->events[i].samples);
    give_notices(import);
}

static struct kymo_error *decode_pt(struct import *import, struct kymo_pt_conversion **out)
{
    const struct kymo_import_options *options = import->options;
    struct kymo_pt_summary *summary = &import->pt_summary;
    struct kymo_error *err = options->raw ? kymo_pt_raw_read(options->raw, import->file.bytes,
                                                             import->code.cache, &import->pt)
                                          : kymo_pt_sideband_finish(&import->sideband);
    if (!err)
        err =
            kymo_pt_convert(&import->pt, &options->pt, KYMO_MAX(import->first_ns, 1), summary, out);
    if (!err && options->raw && !summary->has_sync_point)
        return kymo_error_format(KYMO_ERROR_INVALID,
                                 "it has no Intel PT sync point (PSB packet); name a file of "
                                 "packets, or give a perf.data without --pt");
    if (!import->first_ns || summary->first_ns < import->first_ns)
        import->first_ns = summary->first_ns;
    import->last_ns = KYMO_MAX(import->last_ns, summary->last_ns);
    return err;
}

/* Writes what the records have left waiting, and the calls. */
static struct kymo_error *finish(struct import *import)
{
    struct kymo_pt_conversion *conversion = NULL;
    struct kymo_error *err = has_pt(import) ? decode_pt(import, &conversion) : NULL;
    if (!err)
        err = flush(import);
    if (!err && conversion)
        err = kymo_pt_conversion_write(conversion, &import->output, &import->pt_summary);
    kymo_pt_conversion_destroy(conversion);
    return err;
}

static struct kymo_error *convert(struct import *import)
{
    struct kymo_sched_outlet outlet = { import->catalog, write_switches, lose_switches, import };
    import->handovers = (struct kymo_handovers){
        .builder = kymo_sched_builder_create_offline(outlet),
        .cpus = import->cpus,
        .follows_threads = true,
    };
    import->pt.tasks.catalog = import->catalog;
    import->pt.file = &import->file;
    import->sideband.recording = &import->pt;
    if (!import->handovers.builder)
        return kymo_error_no_memory();
    struct kymo_error *err = kymo_replay(&import->file, visit, import);
    if (!err)
        err = finish(import);
    if (!import->is_writing)
        return err;

    uint64_t bytes;
    struct kymo_destination *destination = import->options->destination;
    err = kymo_error_first(err, kymo_output_finish(&import->output, import->last_ns, &bytes));
    err = kymo_error_first(err, destination->close(destination, !err));
    if (!err)
        summarize(import, bytes);
    return err;
}

struct kymo_error *kymo_import_perf(const struct kymo_import_options *options)
{
    KYMO_AUTO_FREE struct import *import = calloc(1, sizeof(*import));
    if (!import)
        return kymo_error_no_memory();
    import->options = options;
    struct kymo_error *err = options->raw ? kymo_perf_file_init_bare(&import->file, options->fd)
                                          : kymo_perf_file_init(&import->file, options->fd);
    if (!err)
        err = kymo_import_code_init(&import->code, &import->file, options->symfs);
    if (!err)
        err = kymo_catalog_create_offline(&import->catalog);
    if (!err)
        err = convert(import);

    for (size_t i = 0; i < import->file.events.count; i++)
        kymo_profile_destroy(import->events[i].profile);
    kymo_map_deinit(&import->counts);
    kymo_error_destroy(import->failure);
    kymo_sched_builder_destroy(import->handovers.builder);
    kymo_pt_sideband_deinit(&import->sideband);
    kymo_pt_recording_deinit(&import->pt);
    kymo_catalog_destroy(import->catalog);
    kymo_import_code_deinit(&import->code);
    kymo_perf_file_deinit(&import->file);
    return err ? kymo_error_wrap(err, "cannot import %s", options->name) : NULL;
}
