/* Appends protobuf fields to a buffer, in their shortest form. */
#pragma once

#include "base/buffer.h"
#include "base/text.h"
#include "base/varint.h"

enum kymo_wire_type {
    KYMO_WIRE_VARINT = 0,
    KYMO_WIRE_FIXED64 = 1,
    KYMO_WIRE_BYTES = 2,
    KYMO_WIRE_FIXED32 = 5,
};

#define KYMO_PROTO_TAG(field, wire_type) ((uint32_t)(field) << 3 | (wire_type))

/* The kymo_proto_put_ functions write into room that the caller has reserved, and return where they
 * ended. */
static inline uint8_t *kymo_proto_put_head(uint8_t *at, uint32_t tag, uint64_t value)
{
    return kymo_varint_put(kymo_varint_put(at, tag), value);
}

static inline uint8_t *kymo_proto_put_uint(uint8_t *at, uint32_t field, uint64_t value)
{
    return kymo_proto_put_head(at, KYMO_PROTO_TAG(field, KYMO_WIRE_VARINT), value);
}

static inline uint8_t *kymo_proto_put_uuid(uint8_t *at, uint32_t field, uint64_t uuid)
{
    return kymo_varint_put_large(kymo_varint_put(at, KYMO_PROTO_TAG(field, KYMO_WIRE_VARINT)),
                                 uuid);
}

static inline uint8_t *kymo_proto_put_length(uint8_t *at, uint32_t field, size_t size)
{
    return kymo_proto_put_head(at, KYMO_PROTO_TAG(field, KYMO_WIRE_BYTES), size);
}

/* `text` must be UTF-8. */
static inline uint8_t *kymo_proto_put_text(uint8_t *at, uint32_t field, struct kymo_text text)
{
    return mempcpy(kymo_proto_put_length(at, field, text.size), text.bytes, text.size);
}

static inline uint8_t *kymo_proto_put_fixed64(uint8_t *at, uint32_t field, uint64_t value)
{
    at = kymo_varint_put(at, KYMO_PROTO_TAG(field, KYMO_WIRE_FIXED64));
    memcpy(at, &value, sizeof(value));
    return at + sizeof(value);
}

/* The size of a field that holds `size` bytes. */
static inline size_t kymo_proto_bytes_size(uint32_t field, size_t size)
{
    return kymo_varint_size(KYMO_PROTO_TAG(field, KYMO_WIRE_BYTES)) + kymo_varint_size(size) + size;
}

static inline size_t kymo_proto_uint_size(uint32_t field, uint64_t value)
{
    return kymo_varint_size(KYMO_PROTO_TAG(field, KYMO_WIRE_VARINT)) + kymo_varint_size(value);
}

static inline void kymo_proto_head(struct kymo_buffer *out, uint32_t tag, uint64_t value)
{
    uint8_t *at = kymo_buffer_reserve(out, 2 * KYMO_VARINT_MAX);
    if (at)
        kymo_buffer_advance_to(out, kymo_proto_put_head(at, tag, value));
}

static inline void kymo_proto_uint(struct kymo_buffer *out, uint32_t field, uint64_t value)
{
    kymo_proto_head(out, KYMO_PROTO_TAG(field, KYMO_WIRE_VARINT), value);
}

static inline void kymo_proto_int(struct kymo_buffer *out, uint32_t field, int64_t value)
{
    kymo_proto_uint(out, field, (uint64_t)value);
}

static inline void kymo_proto_bytes(struct kymo_buffer *out, uint32_t field, const void *bytes,
                                    size_t size)
{
    kymo_proto_head(out, KYMO_PROTO_TAG(field, KYMO_WIRE_BYTES), size);
    kymo_buffer_append(out, bytes, size);
}

/* Opens a nested message or packed field. Pass the result to kymo_proto_end(). */
static inline size_t kymo_proto_begin(struct kymo_buffer *out, uint32_t field)
{
    kymo_proto_head(out, KYMO_PROTO_TAG(field, KYMO_WIRE_BYTES), 0);
    return out->size;
}

void kymo_proto_end_long(struct kymo_buffer *out, size_t start);

static inline void kymo_proto_end(struct kymo_buffer *out, size_t start)
{
    size_t size = out->size - start;
    if (KYMO_LIKELY(size < 0x80 && !out->failed))
        out->data[start - 1] = (uint8_t)size;
    else
        kymo_proto_end_long(out, start);
}

void kymo_proto_fixed64(struct kymo_buffer *out, uint32_t field, uint64_t value);
void kymo_proto_double(struct kymo_buffer *out, uint32_t field, double value);

/* A string field. Readers insist on UTF-8, so other bytes become U+FFFD. */
void kymo_proto_text(struct kymo_buffer *out, uint32_t field, const void *bytes, size_t size);
void kymo_proto_string(struct kymo_buffer *out, uint32_t field, const char *text);
