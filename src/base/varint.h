/* Writes base-128 varints into space that the caller has reserved. base/cursor.h reads them. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define KYMO_VARINT_MAX ((size_t)10)

/* Returns the end of what it wrote. */
static inline uint8_t *kymo_varint_put(uint8_t *at, uint64_t value)
{
    for (; value > 0x7f; value >>= 7)
        *at++ = (uint8_t)(value | 0x80);
    *at++ = (uint8_t)value;
    return at;
}

/* The same bytes, sooner where the value is often as large as a hash. */
static inline uint8_t *kymo_varint_put_large(uint8_t *at, uint64_t value)
{
    if (value >> 56) {
        /* Parts the low 56 bits into two, four and eight groups. */
        uint64_t low = (value & 0x000000000fffffff) | (value & 0x00fffffff0000000) << 4;
        low = (low & 0x00003fff00003fff) | (low & 0x0fffc0000fffc000) << 2;
        low = (low & 0x007f007f007f007f) | (low & 0x3f803f803f803f80) << 1 | 0x8080808080808080;
        memcpy(at, &low, sizeof(low));
        at += sizeof(low);
        value >>= 56;
    }
    return kymo_varint_put(at, value);
}

static inline size_t kymo_varint_size(uint64_t value)
{
    return value < 0x80 ? 1 : (unsigned)(70 - __builtin_clzll(value)) / 7;
}
