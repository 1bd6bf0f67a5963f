/* Turns protobuf's text format into its wire format, guided by a protobuf-c descriptor. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "base/buffer.h"
#include "base/error.h"

struct kymo_text_format {
    const char *name; /* of the file: errors start with NAME:LINE:COLUMN */
    const ProtobufCMessageDescriptor *type;
    /* A field of this type may hold anything that is well formed, and comes out empty. */
    const ProtobufCMessageDescriptor *opaque;
};

/* `text` has a NUL after its `size` bytes. Appends to `out`. */
struct kymo_error *kymo_text_format_parse(const struct kymo_text_format *format, const char *text,
                                          size_t size, struct kymo_buffer *out);
