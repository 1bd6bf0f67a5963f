#include "sources/ftrace/codec.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/sysmacros.h>

#include "image/binary.h"
#include "sources/ftrace/bundle.h"
#include "sources/ftrace/known.h"

enum {
    PB_GENERIC_NAME = 1,
    PB_GENERIC_FIELD = 2,
    PB_GENERIC_FIELD_NAME = 1,
    PB_GENERIC_FIELD_TEXT = 3,
    PB_GENERIC_FIELD_INT = 4,
    PB_GENERIC_FIELD_UINT = 5,
};

#define KERNEL_MINOR_BITS 20

struct typed_field {
    const struct kymo_field *field;
    uint32_t number;
    bool is_device; /* Perfetto wants it as user space packs it */
};

struct generic_field {
    const struct kymo_field *field;
    size_t name_size; /* of its part of `names` */
};

struct kymo_codec {
    const struct kymo_format *format;
    uint32_t number; /* of the typed message, or 0 */
    bool has_generic;
    KYMO_ARRAY(struct typed_field) typed;
    KYMO_ARRAY(struct generic_field) generic;
    struct kymo_buffer names; /* the event's and then each generic field's, already encoded */
    size_t name_size;
};

void kymo_namer_deinit(struct kymo_namer *namer)
{
    if (namer->cache)
        kymo_image_cache_destroy(namer->cache);
    kymo_buffer_deinit(&namer->interned);
    kymo_map_deinit(&namer->ids);
    kymo_map_deinit(&namer->announced);
    kymo_intern_deinit(&namer->names);
}

/* The id of "function", "function+0x1c" or else "0xffffffff81000000"; 0 when out of memory. */
static uint32_t name_id(struct kymo_namer *namer, uint64_t address)
{
    uint32_t id = (uint32_t)kymo_map_get_number(&namer->ids, address);
    if (id)
        return id;
    if (!namer->cache)
        kymo_error_destroy(kymo_image_cache_create(NULL, &namer->cache));
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    uint64_t start = 0;
    bool in_kernel = (int64_t)address < 0 && namer->cache;
    if (!in_kernel || !kymo_binary_symbol(kymo_binary_kernel(namer->cache), address, &name, &start))
        kymo_buffer_printf(&name, "0x%" PRIx64, address);
    else if (address != start)
        kymo_buffer_printf(&name, "+0x%" PRIx64, address - start);
    id = kymo_intern_add(&namer->names, kymo_buffer_text(&name), name.size, NULL);
    return id && kymo_map_put_number(&namer->ids, address, id) ? id : 0;
}

static const char *name_of(struct kymo_namer *namer, uint64_t address)
{
    uint32_t id = name_id(namer, address);
    return id ? kymo_intern_get(&namer->names, id, NULL) : "";
}

/* Returns the id to write. The address beside its name would tell where the kernel is loaded. */
static uint32_t announce(struct kymo_namer *namer, uint64_t address)
{
    uint32_t id = address ? name_id(namer, address) : 0;
    if (!id || kymo_map_get_number(&namer->announced, id) ||
        !kymo_map_put_number(&namer->announced, id, true))
        return id;
    size_t entry = kymo_proto_begin(&namer->interned, PB_INTERNED_KERNEL_SYMBOL);
    kymo_proto_uint(&namer->interned, PB_INTERNED_IID, id);
    kymo_proto_string(&namer->interned, PB_INTERNED_TEXT, kymo_intern_get(&namer->names, id, NULL));
    kymo_proto_end(&namer->interned, entry);
    return id;
}

/* The place of `word` among words that are separated by spaces, from 1; or 0. */
static uint32_t place_among(const char *words, const char *word)
{
    for (uint32_t place = 1; *words; place++) {
        size_t length = strcspn(words, " ");
        if (length == strlen(word) && !memcmp(words, word, length))
            return place;
        words += length + (words[length] == ' ');
    }
    return 0;
}

static bool add_field(struct kymo_codec *codec, const struct kymo_known_event *known,
                      const struct kymo_field *field)
{
    uint32_t number = known ? place_among(known->fields, field->name) : 0;
    struct typed_field typed = { field, number, !strcmp(field->name, "dev") };
    if (number && !KYMO_ARRAY_PUSH(&codec->typed, typed))
        return false;
    if (number && !known->is_recent)
        return true;
    size_t start = codec->names.size;
    kymo_proto_string(&codec->names, PB_GENERIC_FIELD_NAME, field->name);
    return KYMO_ARRAY_PUSH(&codec->generic,
                           (struct generic_field){ field, codec->names.size - start });
}

struct kymo_codec *kymo_codec_create(const struct kymo_format *format, bool generic)
{
    struct kymo_codec *codec = calloc(1, sizeof(*codec));
    if (!codec)
        return NULL;
    const struct kymo_known_event *known = kymo_known_event_find(format->group, format->name);
    if (generic || (known && !known->number))
        known = NULL;
    codec->format = format;
    codec->number = known ? known->number : 0;

    char name[512];
    snprintf(name, sizeof(name), "%s%s", format->name, known && !known->is_recent ? ".extra" : "");
    kymo_proto_string(&codec->names, PB_GENERIC_NAME, name);
    codec->name_size = codec->names.size;
    bool added = true;
    for (size_t i = 0; added && i < format->field_count; i++) {
        if (format->fields[i].kind != KYMO_FIELD_UNKNOWN)
            added = add_field(codec, known, &format->fields[i]);
    }
    codec->has_generic = !known || codec->generic.count;
    if (added && !codec->names.failed)
        return codec;
    kymo_codec_destroy(codec);
    return NULL;
}

void kymo_codec_destroy(struct kymo_codec *codec)
{
    if (!codec)
        return;
    free(codec->typed.items);
    free(codec->generic.items);
    kymo_buffer_deinit(&codec->names);
    free(codec);
}

static inline bool next_element(struct kymo_cursor *array, const struct kymo_field *field,
                                int64_t *value)
{
    const uint8_t *at = kymo_cursor_bytes(array, field->element_size);
    if (at)
        *value = kymo_integer_load(at, field->element_size, field->is_signed);
    return at;
}

static void write_text(struct kymo_buffer *out, uint32_t number, const struct kymo_field *field,
                       const struct kymo_record *record)
{
    struct kymo_cursor text = kymo_field_bytes(field, record);
    kymo_proto_text(out, number, text.at, kymo_cursor_left(&text));
}

static inline void write_typed(const struct typed_field *typed, const struct kymo_record *record,
                               struct kymo_namer *namer, struct kymo_buffer *out)
{
    const struct kymo_field *field = typed->field;
    int64_t value;
    if (field->kind == KYMO_FIELD_STRING) {
        write_text(out, typed->number, field, record);
    } else if (field->kind == KYMO_FIELD_ARRAY) {
        for (struct kymo_cursor array = kymo_field_bytes(field, record);
             next_element(&array, field, &value);)
            kymo_proto_int(out, typed->number, value);
    } else {
        value = kymo_field_integer(field, record);
        if (field->kind == KYMO_FIELD_SYMBOL)
            value = announce(namer, (uint64_t)value);
        if (typed->is_device)
            value = (int64_t)makedev(value >> KERNEL_MINOR_BITS,
                                     value & ((1 << KERNEL_MINOR_BITS) - 1));
        kymo_proto_int(out, typed->number, value);
    }
}

/* Appends in decimal. This is several times as fast as printf, and arrays are common. */
static void append_number(struct kymo_buffer *out, int64_t value, bool is_signed)
{
    char digits[24], *at = digits + sizeof(digits);
    bool negative = is_signed && value < 0;
    uint64_t rest = negative ? -(uint64_t)value : (uint64_t)value;
    do
        *--at = (char)('0' + rest % 10);
    while (rest /= 10);
    if (negative)
        *--at = '-';
    kymo_buffer_append(out, at, (size_t)(digits + sizeof(digits) - at));
}

/* A generic field holds one value, so an array becomes text: "{1,2,3}". */
static void write_array(struct kymo_buffer *out, const struct kymo_field *field,
                        const struct kymo_record *record)
{
    size_t text = kymo_proto_begin(out, PB_GENERIC_FIELD_TEXT);
    struct kymo_cursor array = kymo_field_bytes(field, record);
    kymo_buffer_append(out, "{", 1);
    for (int64_t value, count = 0; next_element(&array, field, &value); count++) {
        kymo_buffer_append(out, ",", count > 0);
        append_number(out, value, field->is_signed);
    }
    kymo_buffer_append(out, "}", 1);
    kymo_proto_end(out, text);
}

static inline void write_generic(const struct kymo_field *field, const struct kymo_record *record,
                                 struct kymo_namer *namer, struct kymo_buffer *out)
{
    if (KYMO_LIKELY(field->kind == KYMO_FIELD_INTEGER))
        kymo_proto_int(out, field->is_signed ? PB_GENERIC_FIELD_INT : PB_GENERIC_FIELD_UINT,
                       kymo_field_integer(field, record));
    else if (field->kind == KYMO_FIELD_STRING)
        write_text(out, PB_GENERIC_FIELD_TEXT, field, record);
    else if (field->kind == KYMO_FIELD_ARRAY)
        write_array(out, field, record);
    else
        kymo_proto_string(out, PB_GENERIC_FIELD_TEXT,
                          name_of(namer, (uint64_t)kymo_field_integer(field, record)));
}

void kymo_codec_write(const struct kymo_codec *codec, const struct kymo_record *record,
                      struct kymo_namer *namer, struct kymo_buffer *out)
{
    pid_t tid = (pid_t)kymo_field_integer(&codec->format->pid, record);
    if (codec->number) {
        size_t event = kymo_bundle_event_begin(out, record->time_ns, tid);
        size_t message = kymo_proto_begin(out, codec->number);
        KYMO_ARRAY_FOREACH(typed, &codec->typed)
            write_typed(typed, record, namer, out);
        kymo_proto_end(out, message);
        kymo_proto_end(out, event);
    }
    if (!codec->has_generic)
        return;

    size_t event = kymo_bundle_event_begin(out, record->time_ns, tid);
    size_t message = kymo_proto_begin(out, PB_FTRACE_GENERIC);
    kymo_buffer_append(out, codec->names.data, codec->name_size);
    const uint8_t *name = codec->names.data + codec->name_size;
    KYMO_ARRAY_FOREACH(generic, &codec->generic) {
        size_t field = kymo_proto_begin(out, PB_GENERIC_FIELD);
        kymo_buffer_append(out, name, generic->name_size);
        name += generic->name_size;
        write_generic(generic->field, record, namer, out);
        kymo_proto_end(out, field);
    }
    kymo_proto_end(out, message);
    kymo_proto_end(out, event);
}
