/* Steps through the fields of a protobuf message. Bad bytes end the walk and fail the cursor. */
#pragma once

#include "base/cursor.h"
#include "trace/proto.h"

struct kymo_wire_field {
    uint32_t number;
    uint64_t value;           /* of a varint or fixed field; else 0 */
    struct kymo_cursor bytes; /* of a length-delimited field; else empty */
};

#define KYMO_WIRE_FOREACH(field, message) \
    for (struct kymo_wire_field field; kymo_wire_next(message, &(field));)

static inline __attribute__((always_inline)) bool kymo_wire_next(struct kymo_cursor *message,
                                                                 struct kymo_wire_field *field)
{
    if (message->at == message->end)
        return false;
    uint64_t tag = kymo_cursor_varint(message);
    *field = (struct kymo_wire_field){ .number = (uint32_t)(tag >> 3) };
    if ((tag & 7) == KYMO_WIRE_VARINT)
        field->value = kymo_cursor_varint(message);
    else if ((tag & 7) == KYMO_WIRE_BYTES)
        field->bytes = kymo_cursor_slice(message, kymo_cursor_varint(message));
    else if ((tag & 7) == KYMO_WIRE_FIXED64)
        field->value = kymo_cursor_u64(message);
    else if ((tag & 7) == KYMO_WIRE_FIXED32)
        field->value = kymo_cursor_u32(message);
    else
        kymo_cursor_fail(message);
    if (!field->number)
        kymo_cursor_fail(message);
    return !message->failed;
}

/* Fields of a small message, by number. Those that it lacks are zero; the last of a repeat wins. */
#define KYMO_WIRE_SMALL 12
struct kymo_wire_message {
    struct kymo_wire_field at[KYMO_WIRE_SMALL];
};

static inline struct kymo_wire_message kymo_wire_parse(struct kymo_cursor bytes)
{
    struct kymo_wire_message message = { 0 };
    KYMO_WIRE_FOREACH(field, &bytes)
        if (field.number < KYMO_WIRE_SMALL)
            message.at[field.number] = field;
    return message;
}
