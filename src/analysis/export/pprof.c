/* A gzipped pprof profile. A location's id is its frame's index plus one. */
#include <libdeflate.h>

#include "analysis/export/common.h"
#include "trace/proto.h"

/* Field numbers of pprof's profile.proto. */
enum {
    PROFILE_SAMPLE_TYPE = 1,
    PROFILE_SAMPLE = 2,
    PROFILE_MAPPING = 3,
    PROFILE_LOCATION = 4,
    PROFILE_FUNCTION = 5,
    PROFILE_STRING = 6,
    PROFILE_DURATION_NS = 10,
    PROFILE_DEFAULT_SAMPLE_TYPE = 14,
    VALUE_TYPE = 1,
    VALUE_UNIT = 2,
    SAMPLE_LOCATION = 1,
    SAMPLE_VALUE = 2,
    SAMPLE_LABEL = 3,
    LABEL_KEY = 1,
    LABEL_TEXT = 2,
    LABEL_NUMBER = 3,
    ID = 1, /* of a mapping, location or function */
    MAPPING_LIMIT = 3,
    MAPPING_FILE = 5,
    MAPPING_BUILD_ID = 6,
    MAPPING_HAS_FUNCTIONS = 7,
    LOCATION_MAPPING = 2,
    LOCATION_ADDRESS = 3,
    LOCATION_LINE = 4,
    LINE_FUNCTION = 1,
    FUNCTION_NAME = 2,
};

struct encoder {
    struct kymo_trace *trace;
    struct kymo_buffer out;
    bool has_periods;
    /* What has been written. Only strings that are used get in, so a narrowed profile is small. */
    struct kymo_map strings, mappings, functions, locations;
};

static void encoder_deinit(struct encoder *encoder)
{
    kymo_buffer_deinit(&encoder->out);
    kymo_map_deinit(&encoder->strings);
    kymo_map_deinit(&encoder->mappings);
    kymo_map_deinit(&encoder->functions);
    kymo_map_deinit(&encoder->locations);
}

/* Numbers keys from 1 as they are first met, and tells whether this one is new. */
static bool assign(struct encoder *encoder, struct kymo_map *ids, uint64_t key, uint64_t *id)
{
    size_t known = ids->count;
    *id = kymo_tally_place(ids, key, known);
    encoder->out.failed |= !*id;
    return *id > known;
}

/* The string's index. It may write the string, so call it outside any nested message. */
static uint64_t add_string(struct encoder *encoder, kymo_string_id text)
{
    uint64_t id;
    if (assign(encoder, &encoder->strings, text, &id))
        kymo_proto_string(&encoder->out, PROFILE_STRING, kymo_trace_text(encoder->trace, text));
    return id - 1;
}

static uint64_t add_text(struct encoder *encoder, const char *text)
{
    return add_string(encoder, kymo_trace_intern_text(encoder->trace, text));
}

static void put_pair(struct kymo_buffer *out, uint32_t field, uint32_t first_field, uint64_t first,
                     uint32_t second_field, uint64_t second)
{
    size_t start = kymo_proto_begin(out, field);
    kymo_proto_uint(out, first_field, first);
    kymo_proto_uint(out, second_field, second);
    kymo_proto_end(out, start);
}

static uint64_t add_mapping(struct encoder *encoder, const struct kymo_trace_frame *frame)
{
    uint64_t id;
    if (!assign(encoder, &encoder->mappings, (uint64_t)frame->file << 32 | frame->build_id, &id))
        return id;
    uint64_t file = add_string(encoder, frame->file);
    uint64_t build_id = add_string(encoder, frame->build_id);
    struct kymo_buffer *out = &encoder->out;
    size_t start = kymo_proto_begin(out, PROFILE_MAPPING);
    kymo_proto_uint(out, ID, id);
    kymo_proto_uint(out, MAPPING_LIMIT, UINT64_MAX); /* addresses are the binary's own */
    kymo_proto_uint(out, MAPPING_FILE, file);
    kymo_proto_uint(out, MAPPING_BUILD_ID, build_id);
    kymo_proto_uint(out, MAPPING_HAS_FUNCTIONS, true);
    kymo_proto_end(out, start);
    return id;
}

static void add_location(struct encoder *encoder, uint32_t index)
{
    uint64_t function;
    if (!assign(encoder, &encoder->locations, index, &function))
        return;
    const struct kymo_trace_frame *frame = &encoder->trace->frames.items[index];
    uint64_t mapping = add_mapping(encoder, frame), name = add_string(encoder, frame->function);
    struct kymo_buffer *out = &encoder->out;
    if (assign(encoder, &encoder->functions, frame->function, &function))
        put_pair(out, PROFILE_FUNCTION, ID, function, FUNCTION_NAME, name);

    size_t location = kymo_proto_begin(out, PROFILE_LOCATION);
    kymo_proto_uint(out, ID, index + 1);
    kymo_proto_uint(out, LOCATION_MAPPING, mapping);
    kymo_proto_uint(out, LOCATION_ADDRESS, frame->address);
    size_t line = kymo_proto_begin(out, LOCATION_LINE);
    kymo_proto_uint(out, LINE_FUNCTION, function);
    kymo_proto_end(out, line);
    kymo_proto_end(out, location);
}

static void add_sample(struct encoder *encoder, const struct kymo_weights *profile,
                       const struct kymo_weight *entry)
{
    const struct kymo_trace *trace = encoder->trace;
    const struct kymo_trace_thread *thread = entry->thread;
    KYMO_STACK_FOREACH(at, trace, entry->stack)
        add_location(encoder, trace->stacks.items[at].frame);
    const struct {
        uint64_t key;
        uint32_t field;
        uint64_t value;
    } labels[] = {
        { add_text(encoder, "process"), LABEL_TEXT, add_string(encoder, thread->process->name) },
        { add_text(encoder, "thread"), LABEL_TEXT, add_string(encoder, thread->name) },
        { add_text(encoder, "pid"), LABEL_NUMBER, (uint32_t)thread->process->pid },
        { add_text(encoder, "tid"), LABEL_NUMBER, (uint32_t)thread->tid },
    };

    struct kymo_buffer *out = &encoder->out;
    size_t sample = kymo_proto_begin(out, PROFILE_SAMPLE);
    KYMO_STACK_FOREACH(at, trace, entry->stack)
        kymo_proto_uint(out, SAMPLE_LOCATION, trace->stacks.items[at].frame + 1);
    kymo_proto_uint(out, SAMPLE_VALUE, entry->count);
    kymo_proto_uint(out, SAMPLE_VALUE, kymo_weights_time(profile, entry));
    if (encoder->has_periods)
        kymo_proto_uint(out, SAMPLE_VALUE, entry->weight);
    for (size_t i = 0; i < KYMO_COUNT(labels); i++)
        put_pair(out, SAMPLE_LABEL, LABEL_KEY, labels[i].key, labels[i].field, labels[i].value);
    kymo_proto_end(out, sample);
}

static uint64_t add_sample_type(struct encoder *encoder, const char *type, const char *unit)
{
    uint64_t type_index = add_text(encoder, type), unit_index = add_text(encoder, unit);
    put_pair(&encoder->out, PROFILE_SAMPLE_TYPE, VALUE_TYPE, type_index, VALUE_UNIT, unit_index);
    return type_index;
}

/* pprof takes the first mapping for the program: the file named like the busiest process. */
static void add_program(struct encoder *encoder, const struct kymo_weights *profile)
{
    const struct kymo_weight *heaviest = profile->entries.items;
    for (size_t i = 1; i < profile->entries.count; i++)
        if (profile->entries.items[i].count > heaviest->count)
            heaviest = &profile->entries.items[i];
    const struct kymo_trace *trace = encoder->trace;
    const char *program = kymo_trace_text(trace, heaviest->thread->process->name);
    KYMO_ARRAY_FOREACH(frame, &trace->frames) {
        if (strcmp(basename(kymo_trace_text(trace, frame->file)), program) == 0) {
            add_mapping(encoder, frame);
            return;
        }
    }
}

static struct kymo_error *write_gzipped(const struct kymo_export *export,
                                        const struct kymo_buffer *plain)
{
    KYMO_AUTO_BUFFER struct kymo_buffer packed = { 0 };
    struct libdeflate_compressor *compressor = libdeflate_alloc_compressor(1);
    if (!compressor)
        return kymo_error_no_memory();
    size_t bound = libdeflate_gzip_compress_bound(compressor, plain->size);
    uint8_t *at = kymo_buffer_reserve(&packed, bound);
    if (at)
        packed.size = libdeflate_gzip_compress(compressor, plain->data, plain->size, at, bound);
    libdeflate_free_compressor(compressor);
    return kymo_export_flush(export, &packed);
}

struct kymo_error *kymo_export_pprof(struct kymo_export *export)
{
    const struct kymo_weights *profile;
    struct kymo_error *err = kymo_export_read_profile(export, &profile);
    if (err)
        return err;
    KYMO_AUTO(encoder_deinit) struct encoder encoder = { .trace = &export->summary.trace };
    add_string(&encoder, 0);
    uint64_t counts = add_sample_type(&encoder, export->of_waits ? "waits" : "samples", "count");
    uint64_t time = add_sample_type(&encoder, export->of_waits ? "delay" : "cpu", "nanoseconds");
    uint64_t usual = profile->ns ? time : counts;
    encoder.has_periods = profile->weight != profile->count;
    if (encoder.has_periods)
        usual = add_sample_type(&encoder, kymo_summary_event(&export->summary), "count");
    kymo_proto_uint(&encoder.out, PROFILE_DEFAULT_SAMPLE_TYPE, usual);
    kymo_proto_uint(&encoder.out, PROFILE_DURATION_NS, kymo_summary_length(&export->summary));
    add_program(&encoder, profile);
    KYMO_ARRAY_FOREACH(entry, &profile->entries)
        add_sample(&encoder, profile, entry);
    if (encoder.out.failed || encoder.trace->out_of_memory)
        return kymo_error_no_memory();
    return write_gzipped(export, &encoder.out);
}
