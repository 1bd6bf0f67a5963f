#include "serve/config.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

#include "serve/text_format.h"
#include "sources/perfetto/port.h"

/* In a data source's config, the fields from this number on are sections. */
#define FIRST_SECTION 100

void kymo_warn(struct kymo_intern *warnings, const char *format, ...)
{
    char text[1024];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    const char *line =
        warnings->starts.count < KYMO_WARNINGS_MAX ? text : "there is more to warn of";
    kymo_intern_add(warnings, line, strlen(line), NULL);
}

void kymo_message_append(struct kymo_buffer *out, uint32_t field, const ProtobufCMessage *message)
{
    size_t size = protobuf_c_message_get_packed_size(message);
    if (field)
        kymo_proto_head(out, KYMO_PROTO_TAG(field, KYMO_WIRE_BYTES), size);
    uint8_t *at = kymo_buffer_reserve(out, size);
    if (at)
        out->size += protobuf_c_message_pack(message, at);
}

static const void *member(const ProtobufCMessage *message, unsigned offset)
{
    return (const char *)message + offset;
}

/* Whether a field differs from its default. */
static bool is_set(const ProtobufCMessage *message, const ProtobufCFieldDescriptor *field)
{
    if (field->label == PROTOBUF_C_LABEL_REPEATED)
        return *(const size_t *)member(message, field->quantifier_offset);
    const void *value = member(message, field->offset);
    switch (field->type) {
    case PROTOBUF_C_TYPE_MESSAGE:
    case PROTOBUF_C_TYPE_STRING:
        return *(void *const *)value;
    case PROTOBUF_C_TYPE_BYTES:
        return ((const ProtobufCBinaryData *)value)->len;
    case PROTOBUF_C_TYPE_DOUBLE:
        return *(const double *)value != 0;
    case PROTOBUF_C_TYPE_INT64:
    case PROTOBUF_C_TYPE_UINT64:
        return *(const uint64_t *)value;
    default:
        return *(const uint32_t *)value;
    }
}

static void find_gaps(const ProtobufCMessage *message, const char *prefix,
                      struct kymo_intern *warnings)
{
    const ProtobufCMessageDescriptor *type = message->descriptor;
    bool skips_sections = type == &kymo__tc__source__descriptor && *prefix;
    for (unsigned i = 0; i < message->n_unknown_fields && !skips_sections; i++)
        kymo_warn(warnings, "ignoring field %s%u, which kymo does not know", prefix,
                  message->unknown_fields[i].tag);

    for (unsigned i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        if (!is_set(message, field) || (skips_sections && field->id >= FIRST_SECTION))
            continue;
        if (field->flags & PROTOBUF_C_FIELD_FLAG_DEPRECATED) {
            kymo_warn(warnings, "ignoring %s%s, which kymo does not support", prefix, field->name);
        } else if (field->type == PROTOBUF_C_TYPE_MESSAGE &&
                   field->descriptor != &kymo__tc__opaque__descriptor) {
            char path[256];
            snprintf(path, sizeof(path), "%s%s.", prefix, field->name);
            const ProtobufCMessage *const *children = member(message, field->offset);
            size_t count = 1;
            if (field->label == PROTOBUF_C_LABEL_REPEATED) {
                children = (const void *)*children;
                count = *(const size_t *)member(message, field->quantifier_offset);
            }
            for (size_t j = 0; j < count; j++)
                find_gaps(children[j], path, warnings);
        }
    }
}

void kymo_config_find_gaps(const ProtobufCMessage *message, struct kymo_intern *warnings)
{
    find_gaps(message, "", warnings);
}

static void warn_of_skipped_sections(const Kymo__Tc__Source *source, struct kymo_intern *warnings)
{
    const ProtobufCMessageDescriptor *type = &kymo__tc__source__descriptor;
    for (unsigned i = 0; source && i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        if (field->id >= FIRST_SECTION && field->descriptor == &kymo__tc__opaque__descriptor &&
            is_set(&source->base, field))
            kymo_warn(warnings, "ignoring what %s holds: kymo passes it on only in binary",
                      field->name);
    }
}

/* protobuf-c keeps some malformed unknown fields, and packs them into what nothing can read. */
static bool packs_well(const Kymo__Tc__TraceConfig *config)
{
    KYMO_AUTO_BUFFER struct kymo_buffer bytes = { 0 };
    kymo_message_append(&bytes, 0, &config->base);
    Kymo__Tc__TraceConfig *copy = kymo__tc__trace_config__unpack(NULL, bytes.size, bytes.data);
    bool is_read = copy && !bytes.failed;
    kymo_config_destroy(copy);
    return is_read;
}

struct kymo_error *kymo_config_unpack(const void *bytes, size_t size, Kymo__Tc__TraceConfig **out)
{
    *out = kymo__tc__trace_config__unpack(NULL, size, bytes);
    if (*out && !packs_well(*out))
        kymo_config_destroy(KYMO_TAKE_PTR(*out));
    return *out ? NULL : kymo_error_format(KYMO_ERROR_INVALID, "not a TraceConfig in binary");
}

/* The tags of `size_kb` and `data_sources` are control characters, which text has none of. */
static bool is_binary(const struct kymo_buffer *contents)
{
    for (size_t i = 0; i < contents->size; i++)
        if (contents->data[i] < ' ' && !isspace(contents->data[i]))
            return true;
    return false;
}

struct kymo_error *kymo_config_parse(const char *name, struct kymo_buffer *contents,
                                     struct kymo_intern *warnings, Kymo__Tc__TraceConfig **out)
{
    if (is_binary(contents)) {
        struct kymo_error *err = kymo_config_unpack(contents->data, contents->size, out);
        return err ? kymo_error_wrap(
                         err, "%s holds control characters (if it is text, save it as plain UTF-8)",
                         name)
                   : NULL;
    }
    const struct kymo_text_format format = { name, &kymo__tc__trace_config__descriptor,
                                             &kymo__tc__opaque__descriptor };
    KYMO_AUTO_BUFFER struct kymo_buffer wire = { 0 };
    const char *text = kymo_buffer_text(contents);
    if (contents->failed)
        return kymo_error_no_memory();
    struct kymo_error *err = kymo_text_format_parse(&format, text, contents->size, &wire);
    if (!err)
        err = kymo_config_unpack(wire.data, wire.size, out);
    for (size_t i = 0; !err && *out && i < (*out)->n_data_sources; i++)
        warn_of_skipped_sections((*out)->data_sources[i]->config, warnings);
    return err;
}

void kymo_config_destroy(Kymo__Tc__TraceConfig *config)
{
    kymo__tc__trace_config__free_unpacked(config, NULL);
}

size_t kymo_config_buffer_of(const Kymo__Tc__TraceConfig *config, const Kymo__Tc__Source *source)
{
    const char *name = source->target_buffer_name;
    if (!name || !*name)
        return source->target_buffer;
    size_t i = 0;
    while (i < config->n_buffers && strcmp(config->buffers[i]->name ?: "", name))
        i++;
    return i;
}

uint64_t kymo_config_memory(const Kymo__Tc__TraceConfig *config)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < config->n_buffers; i++)
        bytes += (uint64_t)config->buffers[i]->size_kb * KYMO_KIB;
    return bytes;
}

uint32_t kymo_config_write_period_ms(const Kymo__Tc__TraceConfig *config)
{
    return KYMO_MAX(config->file_write_period_ms ?: 5000, KYMO_CONFIG_PERIOD_MS_MIN);
}

enum kymo_compression kymo_config_compression(const Kymo__Tc__TraceConfig *config)
{
    if (config->compression && config->compression->zstd)
        return KYMO_COMPRESS_ZSTD;
    return config->compression_type || (config->compression && config->compression->deflate)
               ? KYMO_COMPRESS_DEFLATE
               : KYMO_COMPRESS_NONE;
}

Kymo__Tc__Triggers__Mode kymo_config_trigger_mode(const Kymo__Tc__TraceConfig *config)
{
    const Kymo__Tc__Triggers *triggers = config->trigger_config;
    if (!triggers)
        return KYMO__TC__TRIGGERS__MODE__UNSPECIFIED;
    return triggers->use_clone_snapshot_if_available ? KYMO__TC__TRIGGERS__MODE__CLONE_SNAPSHOT
                                                     : triggers->trigger_mode;
}

#define INVALID(...) kymo_error_format(KYMO_ERROR_INVALID, __VA_ARGS__)

static struct kymo_error *check_buffers(const Kymo__Tc__TraceConfig *config)
{
    for (size_t i = 0; i < config->n_buffers; i++) {
        const char *name = config->buffers[i]->name ?: "";
        if (!config->buffers[i]->size_kb)
            return INVALID("buffer %zu is empty; give it a size_kb", i);
        for (size_t j = 0; *name && j < i; j++)
            if (!strcmp(name, config->buffers[j]->name ?: ""))
                return INVALID("two buffers are named '%s'; rename one", name);
    }
    return NULL;
}

static struct kymo_error *check_source(const Kymo__Tc__TraceConfig *config, size_t index)
{
    const Kymo__Tc__Source *source = config->data_sources[index]->config;
    if (!source || !source->name)
        return INVALID("data source %zu has no name; give it config { name: \"...\" }", index + 1);
    size_t buffer = kymo_config_buffer_of(config, source);
    if (buffer >= config->n_buffers)
        return INVALID("%s writes to a buffer that is not there; choose a target_buffer from 0 to "
                       "%zu, or the name of one",
                       source->name, config->n_buffers - 1);
    if (source->has_target_buffer && source->target_buffer != buffer)
        return INVALID("%s has a target_buffer and a target_buffer_name that differ; keep one",
                       source->name);
    return NULL;
}

static struct kymo_error *check_pattern_count(size_t count, const char *field)
{
    if (count > KYMO_CONFIG_PATTERNS_MAX)
        return kymo_error_format(KYMO_ERROR_LIMIT, "give %s at most %d times in all", field,
                                 KYMO_CONFIG_PATTERNS_MAX);
    return NULL;
}

static struct kymo_error *check_triggers(const Kymo__Tc__TraceConfig *config)
{
    Kymo__Tc__Triggers__Mode mode = kymo_config_trigger_mode(config);
    if (!mode)
        return NULL;
    if (!protobuf_c_enum_descriptor_get_value(&kymo__tc__triggers__mode__descriptor, (int)mode))
        return INVALID("there is no trigger_mode %d", mode);
    if (!config->trigger_config->trigger_timeout_ms)
        return INVALID("a trigger_config needs a trigger_timeout_ms");
    if (config->duration_ms)
        return INVALID("with triggers, give trigger_timeout_ms in place of duration_ms");
    if (config->trigger_config->n_triggers > KYMO_CONFIG_TRIGGERS_MAX)
        return INVALID("use at most %d triggers", KYMO_CONFIG_TRIGGERS_MAX);
    size_t patterns = 0;
    Kymo__Tc__Trigger *const *triggers = config->trigger_config->triggers;
    for (size_t i = 0; i < config->trigger_config->n_triggers; i++) {
        patterns += triggers[i]->producer_name_regex != NULL;
        for (size_t j = 0; j < i; j++)
            if (!strcmp(triggers[i]->name ?: "", triggers[j]->name ?: ""))
                return INVALID("two triggers are named '%s'; keep one", triggers[i]->name ?: "");
    }
    return check_pattern_count(patterns, "producer_name_regex");
}

struct kymo_error *kymo_config_check_patterns(const Kymo__Tc__TraceConfig *config)
{
    size_t patterns = 0;
    for (size_t i = 0; i < config->n_data_sources; i++)
        patterns += config->data_sources[i]->n_producer_name_regex_filter;
    return check_pattern_count(patterns, "producer_name_regex_filter");
}

struct kymo_error *kymo_config_filter(const Kymo__Tc__TraceConfig *config, struct kymo_filter **out)
{
    const Kymo__Tc__TraceFilter *filter = config->trace_filter;
    if (!filter)
        return NULL;
    /* A warning would not do: the trace would hold what the filter was to keep private. */
    if (filter->string_filter_chain || filter->string_filter_chain_v54 ||
        filter->bytecode_overlay_v54.len || filter->base.n_unknown_fields)
        return kymo_error_format(
            KYMO_ERROR_UNSUPPORTED,
            "of a trace_filter, kymo applies only bytecode and bytecode_v2; it "
            "cannot redact strings, so have the bytecode drop them");
    ProtobufCBinaryData code = filter->bytecode_v2.len ? filter->bytecode_v2 : filter->bytecode;
    struct kymo_error *err = kymo_filter_create(kymo_cursor_over(code.data, code.len), out);
    return err ? kymo_error_wrap(err, "trace_filter") : NULL;
}

struct kymo_error *kymo_config_check(const Kymo__Tc__TraceConfig *config)
{
    if (!config->n_buffers)
        return INVALID("the config has no buffer; add buffers { size_kb: 65536 }");
    if (config->n_buffers > KYMO_PORT_BUFFERS_MAX ||
        config->n_data_sources > KYMO_CONFIG_SOURCES_MAX)
        return kymo_error_format(KYMO_ERROR_LIMIT, "use at most %d buffers and %d data sources",
                                 KYMO_PORT_BUFFERS_MAX, KYMO_CONFIG_SOURCES_MAX);
    struct kymo_error *err = check_buffers(config);
    err = err ?: check_triggers(config) ?: kymo_config_check_patterns(config);
    for (size_t i = 0; !err && i < config->n_data_sources; i++)
        err = check_source(config, i);
    return err;
}
