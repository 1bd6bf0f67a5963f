/* Writes base-128 varints into space that the caller has reserved. base/cursor.h reads them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define KYMO_VARINT_MAX ((size_t)10)

/* Returns the end of what it wrote. */
static inline uint8_t *kymo_varint_put(uint8_t *at, uint64_t value)
{
    for (; value > 0x7f; value >>= 7)
        *at++ = (uint8_t)(value | 0x80);
    *at++ = (uint8_t)value;
    return at;
}

static inline size_t kymo_varint_size(uint64_t value)
{
    return (size_t)(70 - __builtin_clzll(value | 1)) / 7;
}
