#include "trace/proto.h"

void kymo_proto_end_long(struct kymo_buffer *out, size_t start)
{
    size_t size = out->size - start, extra = kymo_varint_size(size) - 1;
    if (out->failed || !kymo_buffer_reserve(out, extra))
        return;
    memmove(out->data + start + extra, out->data + start, size);
    kymo_varint_put(out->data + start - 1, size);
    out->size += extra;
}

void kymo_proto_fixed64(struct kymo_buffer *out, uint32_t field, uint64_t value)
{
    uint8_t *at = kymo_buffer_reserve(out, KYMO_VARINT_MAX + sizeof(value));
    if (at)
        kymo_buffer_advance_to(out, kymo_proto_put_fixed64(at, field, value));
}

void kymo_proto_double(struct kymo_buffer *out, uint32_t field, double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof(bits));
    kymo_proto_fixed64(out, field, bits);
}

void kymo_proto_text(struct kymo_buffer *out, uint32_t field, const void *bytes, size_t size)
{
    size_t text = kymo_proto_begin(out, field);
    kymo_text_append_utf8(out, bytes, size);
    kymo_proto_end(out, text);
}

void kymo_proto_string(struct kymo_buffer *out, uint32_t field, const char *text)
{
    kymo_proto_text(out, field, text, strlen(text));
}
