/*
 * The layout of a tracepoint's records, from its format file, and reading fields by it.
 *
 * No system calls. A format is immutable, so any thread may use it.
 */
#pragma once

#include "base/cursor.h"
#include "base/error.h"

/* One record of a page, borrowed. */
struct kymo_record {
    uint64_t time_ns;
    const uint8_t *data;
    uint32_t size;
    uint32_t cpu;
};

enum kymo_field_kind {
    KYMO_FIELD_UNKNOWN, /* skipped when decoding */
    KYMO_FIELD_INTEGER,
    KYMO_FIELD_SYMBOL, /* an integer that the kernel prints as the name of a function */
    KYMO_FIELD_STRING,
    KYMO_FIELD_ARRAY, /* of integers */
};

enum kymo_field_place {
    KYMO_FIELD_INLINE,
    KYMO_FIELD_TAIL,     /* runs to the end of the record */
    KYMO_FIELD_DATA_LOC, /* holds an offset from the record's start, and a length */
    KYMO_FIELD_REL_LOC,  /* the same, from the field's end */
};

struct kymo_field {
    char *name;
    uint32_t offset, size;
    uint32_t element_size; /* of an array */
    enum kymo_field_kind kind;
    enum kymo_field_place place;
    bool is_signed;
};

struct kymo_format {
    char *group, *name;
    char *print; /* the text after "print fmt: " */
    uint16_t id;
    uint32_t min_size;            /* a shorter record is damaged */
    struct kymo_field pid, flags; /* of the common header */
    struct kymo_field *fields;    /* the rest */
    size_t field_count;
};

struct kymo_error *kymo_format_parse(const char *group, const char *text, size_t size,
                                     struct kymo_format **out);
void kymo_format_destroy(struct kymo_format *format);

/* NULL when the tracepoint has no such field. */
const struct kymo_field *kymo_format_field(const struct kymo_format *format, const char *name);

/* An integer of 1, 2, 4 or 8 bytes. */
static inline int64_t kymo_integer_load(const uint8_t *at, uint32_t size, bool is_signed)
{
    int64_t wide;
    int32_t word;
    int16_t half;
    if (KYMO_LIKELY(size == 4)) {
        memcpy(&word, at, 4);
        return is_signed ? (int64_t)word : (int64_t)(uint32_t)word;
    }
    if (size == 8) {
        memcpy(&wide, at, 8);
        return wide;
    }
    if (size == 2) {
        memcpy(&half, at, 2);
        return is_signed ? (int64_t)half : (int64_t)(uint16_t)half;
    }
    return is_signed ? (int64_t)(int8_t)*at : (int64_t)*at;
}

/* The value of an integer or symbol field, in a record of at least `min_size` bytes. */
static inline int64_t kymo_field_integer(const struct kymo_field *field,
                                         const struct kymo_record *record)
{
    return kymo_integer_load(record->data + field->offset, field->size, field->is_signed);
}

/* The bytes of a string (up to its NUL) or an array. Empty and failed if they lie outside. */
struct kymo_cursor kymo_field_bytes(const struct kymo_field *field,
                                    const struct kymo_record *record);
