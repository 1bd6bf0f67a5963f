/* Walks protobuf fields, so that a test can read what an encoder wrote. */
#pragma once

#include "base/cursor.h"

struct wire_field {
    uint32_t number;
    uint64_t value;           /* of a varint */
    struct kymo_cursor bytes; /* of a message, string or packed field */
};

static inline bool wire_next(struct kymo_cursor *message, struct wire_field *field)
{
    if (!kymo_cursor_left(message))
        return false;
    uint64_t tag = kymo_cursor_varint(message);
    *field =
        (struct wire_field){ .number = (uint32_t)(tag >> 3), .value = kymo_cursor_varint(message) };
    if ((tag & 7) == 2)
        field->bytes = kymo_cursor_slice(message, field->value);
    return true;
}

/* The first field with this number; zeroed if there is none. */
static inline struct wire_field wire_find(struct kymo_cursor message, uint32_t number)
{
    for (struct wire_field field; wire_next(&message, &field);) {
        if (field.number == number)
            return field;
    }
    return (struct wire_field){ 0 };
}
