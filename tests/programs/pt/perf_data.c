#include "perf_data.h"

#include <err.h>
#include <linux/perf_event.h>
#include <sys/mman.h>
#include <sys/utsname.h>

/* The records that perf adds to the kernel's. */
enum {
    RECORD_ATTR = 64,
    RECORD_FINISHED_ROUND = 68,
    RECORD_AUXTRACE_INFO = 70,
    RECORD_AUXTRACE = 71,
    RECORD_FEATURE = 80,
};

enum feature {
    FEATURE_BUILD_ID = 2,
    FEATURE_HOSTNAME = 3,
    FEATURE_OSRELEASE = 4,
    FEATURE_ARCH = 6,
    FEATURE_CPUID = 9,
    FEATURE_AUXTRACE = 18,
};

/* In the order of their bits. A pipe has neither the first nor the last. */
static const enum feature features[] = { FEATURE_BUILD_ID, FEATURE_HOSTNAME, FEATURE_OSRELEASE,
                                         FEATURE_ARCH,     FEATURE_CPUID,    FEATURE_AUXTRACE };

enum {
    CONFIG_PT = 1,
    CONFIG_CYC = 1 << 1,
    CONFIG_MTC = 1 << 9,
    CONFIG_TSC = 1 << 10,
    CONFIG_NORETCOMP = 1 << 11,
    CONFIG_BRANCH = 1 << 13,
    CONFIG_MTC_PERIOD = 1 << 14,
};

enum {
    PT_PMU = 8,
    PT_ID = 1,
    TRACKING_ID = 2,
    EVENTS = 2,
    MISC_BUILD_ID_SIZE = 1 << 15,
    HEADER_SIZE = 104,
    ATTRS_AT = HEADER_SIZE + EVENTS * sizeof(uint64_t),
    ATTR_ENTRY_SIZE = PERF_ATTR_SIZE_VER5 + 2 * sizeof(uint64_t),
    RECORDS_AT = ATTRS_AT + EVENTS * ATTR_ENTRY_SIZE,
};

#define ADD(buffer, type, ...) \
    kymo_buffer_append(buffer, (type[]){ __VA_ARGS__ }, sizeof((type[]){ __VA_ARGS__ }))

static size_t padded(size_t size)
{
    return (size + 7) & ~(size_t)7;
}

static void add_padded(struct kymo_buffer *out, const void *bytes, size_t size)
{
    kymo_buffer_append(out, bytes, size);
    kymo_buffer_append(out, &(uint64_t){ 0 }, padded(size) - size);
}

/* Takes the buffer's contents. */
static void put(struct perf_data *data, struct kymo_buffer *bytes)
{
    if (bytes->failed || (bytes->size && fwrite(bytes->data, bytes->size, 1, data->file) != 1))
        err(1, "cannot write the recording");
    kymo_buffer_deinit(bytes);
    *bytes = (struct kymo_buffer){ 0 };
}

static void put_record(struct perf_data *data, uint32_t type, uint16_t misc,
                       struct kymo_buffer *body)
{
    struct kymo_buffer header = { 0 };
    ADD(&header, struct perf_event_header,
        { type, misc, (uint16_t)(sizeof(struct perf_event_header) + body->size) });
    put(data, &header);
    put(data, body);
}

static void put_kernel_record(struct perf_data *data, uint32_t type, uint16_t misc,
                              struct kymo_buffer *body, struct origin origin)
{
    ADD(body, int32_t, origin.pid, origin.tid);
    if (!data->options.untimed_records)
        ADD(body, uint64_t, perf_data_ns(origin.ticks));
    if (data->options.cpus)
        ADD(body, int32_t, origin.cpu, 0);
    bool is_pt = type == PERF_RECORD_AUX || type == PERF_RECORD_ITRACE_START;
    ADD(body, uint64_t, is_pt ? PT_ID : TRACKING_ID);
    put_record(data, type, misc, body);
}

static void add_attr(struct kymo_buffer *out, const struct perf_data_options *options, uint64_t id)
{
    struct perf_event_attr attr = {
        .size = PERF_ATTR_SIZE_VER5,
        .sample_period = 1,
        .sample_type = PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_IDENTIFIER |
                       (options->untimed_records ? 0 : PERF_SAMPLE_TIME) |
                       (options->cpus ? PERF_SAMPLE_CPU : 0),
        .read_format = PERF_FORMAT_ID,
        .inherit = options->cpus > 0,
        .exclude_kernel = id != PT_ID || !options->packets->traces_kernel,
        .exclude_hv = 1,
        .sample_id_all = 1,
    };
    enum timing timing = options->packets->timing;
    if (id == PT_ID) {
        attr.type = PT_PMU;
        attr.config = CONFIG_PT | CONFIG_BRANCH | (timing >= TIMING_TSC ? CONFIG_TSC : 0) |
                      (timing >= TIMING_MTC ? CONFIG_MTC | MTC_PERIOD * CONFIG_MTC_PERIOD : 0) |
                      (timing >= TIMING_CYC ? CONFIG_CYC : 0) |
                      (options->packets->plain_returns ? CONFIG_NORETCOMP : 0);
    } else {
        attr.type = PERF_TYPE_SOFTWARE;
        attr.config = PERF_COUNT_SW_DUMMY;
        attr.mmap = attr.mmap2 = attr.comm = attr.comm_exec = attr.task = 1;
        attr.context_switch = options->cpus > 0;
    }
    kymo_buffer_append(out, &attr, attr.size);
}

static void add_feature(struct kymo_buffer *out, const struct perf_data *data, enum feature feature)
{
    struct utsname system;
    uname(&system);
    if (feature == FEATURE_BUILD_ID) {
        kymo_buffer_append(out, data->build_ids.data, data->build_ids.size);
    } else if (feature == FEATURE_AUXTRACE) {
        ADD(out, uint64_t, data->index.count / 2);
        kymo_buffer_append(out, data->index.items, data->index.count * sizeof(uint64_t));
    } else {
        const char *text = feature == FEATURE_HOSTNAME    ? system.nodename
                           : feature == FEATURE_OSRELEASE ? system.release
                           : feature == FEATURE_ARCH      ? system.machine
                                                          : "GenuineIntel,6,85,4";
        /* With its length, it fills whole words. */
        char field[sizeof(system.release) + 3] = "";
        (void)snprintf(field, sizeof(field), "%s", text);
        ADD(out, uint32_t, sizeof(field));
        kymo_buffer_append(out, field, sizeof(field));
    }
}

/* Until the end, the header says that there are no records, as that of a killed perf does. */
static void put_file_header(struct perf_data *data, uint64_t records_size, uint64_t feature_bits)
{
    struct kymo_buffer out = { 0 };
    kymo_buffer_printf(&out, "PERFILE2");
    ADD(&out, uint64_t, HEADER_SIZE, ATTR_ENTRY_SIZE, ATTRS_AT, RECORDS_AT - ATTRS_AT, RECORDS_AT,
        records_size, 0, 0, feature_bits, 0, 0, 0, PT_ID, TRACKING_ID);
    for (uint64_t i = 0; i < EVENTS; i++) {
        add_attr(&out, &data->options, PT_ID + i);
        ADD(&out, uint64_t, HEADER_SIZE + i * sizeof(uint64_t), sizeof(uint64_t));
    }
    put(data, &out);
}

static void put_pipe_header(struct perf_data *data)
{
    struct kymo_buffer out = { 0 };
    kymo_buffer_printf(&out, "PERFILE2");
    ADD(&out, uint64_t, 16);
    put(data, &out);
    for (uint64_t id = PT_ID; id <= TRACKING_ID; id++) {
        add_attr(&out, &data->options, id);
        ADD(&out, uint64_t, id);
        put_record(data, RECORD_ATTR, 0, &out);
    }
    for (size_t i = 1; i < KYMO_COUNT(features) - 1; i++) {
        ADD(&out, uint64_t, features[i]);
        add_feature(&out, data, features[i]);
        put_record(data, RECORD_FEATURE, 0, &out);
    }
}

void perf_data_start(struct perf_data *data, FILE *file, const struct perf_data_options *options)
{
    *data = (struct perf_data){ .options = *options, .file = file };
    if (options->is_pipe)
        put_pipe_header(data);
    else
        put_file_header(data, 0, 0);

    enum {
        INTEL_PT = 1,
        SHIFT = 31,
        TASK_SWITCHES = 2,
        CPU_SWITCHES = 3
    };
    uint64_t switches = !options->cpus ? 0 : options->is_cpu_wide ? CPU_SWITCHES : TASK_SWITCHES;
    struct kymo_buffer info = { 0 };
    ADD(&info, uint32_t, INTEL_PT, 0);
    ADD(&info, uint64_t, PT_PMU, SHIFT, (1ULL << SHIFT) / TICKS_PER_NS, TIME_ZERO_NS, true);
    ADD(&info, uint64_t, CONFIG_TSC, CONFIG_NORETCOMP, switches, options->ring_size > 0,
        options->cpus > 0);
    ADD(&info, uint64_t, CONFIG_MTC, 15ULL * CONFIG_MTC_PERIOD, TICKS_PER_CRYSTAL, 1);
    ADD(&info, uint64_t, CONFIG_CYC, BUS_RATIO, 0);
    put_record(data, RECORD_AUXTRACE_INFO, 0, &info);
}

void perf_data_finish(struct perf_data *data)
{
    if (data->options.is_pipe)
        return;
    uint64_t end = (uint64_t)ftell(data->file), bits = 0;
    uint64_t sections_at = end + KYMO_COUNT(features) * 2 * sizeof(uint64_t);
    struct kymo_buffer table = { 0 }, sections = { 0 };
    for (size_t i = 0; i < KYMO_COUNT(features); i++) {
        size_t start = sections.size;
        add_feature(&sections, data, features[i]);
        ADD(&table, uint64_t, sections_at + start, sections.size - start);
        bits |= 1ULL << features[i];
    }
    put(data, &table);
    put(data, &sections);
    rewind(data->file);
    put_file_header(data, end - RECORDS_AT, bits);
}

static void list_build_id(struct perf_data *data, const struct path_text *text)
{
    struct kymo_buffer *list = &data->build_ids;
    size_t size = strlen(text->text) + 1;
    if (!text->build_id_size || (list->size && memmem(list->data, list->size, text->text, size)))
        return;
    size_t fields = sizeof(struct perf_event_header) + sizeof(text->build_id) + 2 * sizeof(int32_t);
    ADD(list, struct perf_event_header,
        { 0, PERF_RECORD_MISC_USER | MISC_BUILD_ID_SIZE, (uint16_t)(fields + padded(size)) });
    ADD(list, int32_t, -1);
    kymo_buffer_append(list, text->build_id, sizeof(text->build_id));
    ADD(list, uint32_t, text->build_id_size);
    add_padded(list, text->text, size);
}

void perf_data_note(struct perf_data *data, struct origin origin, const struct path_step *step,
                    const struct path_text *text)
{
    struct kymo_buffer body = { 0 };
    if (step->kind == PATH_FORK || step->kind == PATH_EXIT) {
        ADD(&body, int32_t, step->pid, (int32_t)step->from, step->tid, (int32_t)step->to);
        ADD(&body, uint64_t, perf_data_ns(origin.ticks));
        put_kernel_record(data, step->kind == PATH_FORK ? PERF_RECORD_FORK : PERF_RECORD_EXIT, 0,
                          &body, origin);
        return;
    }
    ADD(&body, int32_t, step->pid, step->tid);
    if (step->kind == PATH_MAP) {
        ADD(&body, uint64_t, step->from, step->to - step->from, text->offset);
        ADD(&body, uint32_t, text->major, text->minor);
        ADD(&body, uint64_t, text->inode, 0);
        ADD(&body, uint32_t, PROT_READ | PROT_EXEC, MAP_PRIVATE);
        list_build_id(data, text);
    }
    add_padded(&body, text->text, strlen(text->text) + 1);
    if (step->kind == PATH_MAP)
        put_kernel_record(data, PERF_RECORD_MMAP2, PERF_RECORD_MISC_USER, &body, origin);
    else
        put_kernel_record(data, PERF_RECORD_COMM, PERF_RECORD_MISC_COMM_EXEC, &body, origin);
}

void perf_data_trace_starts(struct perf_data *data, struct origin origin)
{
    struct kymo_buffer body = { 0 };
    ADD(&body, int32_t, origin.pid, origin.tid);
    put_kernel_record(data, PERF_RECORD_ITRACE_START, 0, &body, origin);
}

void perf_data_switch(struct perf_data *data, struct origin origin, bool is_out)
{
    struct kymo_buffer body = { 0 };
    if (!data->options.is_cpu_wide) {
        put_kernel_record(data, PERF_RECORD_SWITCH, is_out ? PERF_RECORD_MISC_SWITCH_OUT : 0, &body,
                          origin);
        return;
    }
    /* Both sides write a record that names the other, which here is always the idle task. */
    struct origin idle = { .cpu = origin.cpu, .ticks = origin.ticks };
    struct origin previous = is_out ? origin : idle, next = is_out ? idle : origin;
    ADD(&body, int32_t, next.pid, next.tid);
    put_kernel_record(data, PERF_RECORD_SWITCH_CPU_WIDE, PERF_RECORD_MISC_SWITCH_OUT, &body,
                      previous);
    ADD(&body, int32_t, previous.pid, previous.tid);
    put_kernel_record(data, PERF_RECORD_SWITCH_CPU_WIDE, 0, &body, next);
}

void perf_data_trace(struct perf_data *data, struct origin origin, uint32_t buffer, uint64_t offset,
                     const struct kymo_buffer *bytes)
{
    struct kymo_buffer out = { .failed = bytes->failed };
    if (!data->options.ring_size) {
        ADD(&out, uint64_t, offset, bytes->size, 0);
        put_kernel_record(data, PERF_RECORD_AUX, 0, &out, origin);
    }

    /* The size counts perf's padding, and the next offset does not. */
    ADD(&out, uint64_t, padded(bytes->size), offset, origin.ticks);
    ADD(&out, int32_t, (int32_t)buffer, origin.tid, origin.cpu, 0);
    if (!KYMO_ARRAY_PUSH(&data->index, (uint64_t)ftell(data->file)) ||
        !KYMO_ARRAY_PUSH(&data->index, sizeof(struct perf_event_header) + out.size))
        errx(1, "out of memory");
    put_record(data, RECORD_AUXTRACE, 0, &out);
    add_padded(&out, bytes->data, bytes->size);
    put(data, &out);
}

void perf_data_end_round(struct perf_data *data)
{
    put_record(data, RECORD_FINISHED_ROUND, 0, &(struct kymo_buffer){ 0 });
}
