/*
 * The bounds-checked reader for all outside bytes, little-endian.
 *
 * A read past the end yields zero, empties the cursor and sets `failed`, which stays set, so a
 * run of reads needs one check at its end.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/macros.h"

struct kymo_cursor {
    const uint8_t *at, *end;
    bool failed;
};

static inline struct kymo_cursor kymo_cursor_over(const void *bytes, size_t size)
{
    const uint8_t *at = bytes;
    return (struct kymo_cursor){ at, size ? at + size : at, false };
}

static inline size_t kymo_cursor_left(const struct kymo_cursor *cursor)
{
    return (size_t)(cursor->end - cursor->at);
}

static inline void kymo_cursor_fail(struct kymo_cursor *cursor)
{
    cursor->at = cursor->end;
    cursor->failed = true;
}

/* Steps over `size` bytes and returns their start, or NULL. */
static inline const uint8_t *kymo_cursor_bytes(struct kymo_cursor *cursor, uint64_t size)
{
    if (KYMO_UNLIKELY(size > kymo_cursor_left(cursor))) {
        kymo_cursor_fail(cursor);
        return NULL;
    }
    const uint8_t *start = cursor->at;
    cursor->at += size;
    return start;
}

/* Steps over `size` bytes and returns a cursor over them. */
static inline struct kymo_cursor kymo_cursor_slice(struct kymo_cursor *cursor, uint64_t size)
{
    const uint8_t *start = kymo_cursor_bytes(cursor, size);
    return start ? kymo_cursor_over(start, size) : *cursor;
}

/* An unsigned integer of 1 to 8 bytes. */
static inline uint64_t kymo_cursor_uint(struct kymo_cursor *cursor, size_t size)
{
    uint64_t value = 0;
    const uint8_t *bytes = kymo_cursor_bytes(cursor, size);
    if (bytes)
        memcpy(&value, bytes, size);
    return value;
}

static inline uint8_t kymo_cursor_u8(struct kymo_cursor *cursor)
{
    return (uint8_t)kymo_cursor_uint(cursor, 1);
}

static inline uint16_t kymo_cursor_u16(struct kymo_cursor *cursor)
{
    return (uint16_t)kymo_cursor_uint(cursor, 2);
}

static inline uint32_t kymo_cursor_u32(struct kymo_cursor *cursor)
{
    return (uint32_t)kymo_cursor_uint(cursor, 4);
}

static inline uint64_t kymo_cursor_u64(struct kymo_cursor *cursor)
{
    return kymo_cursor_uint(cursor, 8);
}

static inline uint64_t kymo_cursor_varint(struct kymo_cursor *cursor)
{
    if (KYMO_LIKELY(cursor->at < cursor->end && *cursor->at < 0x80))
        return *cursor->at++;

    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64 && cursor->at < cursor->end; shift += 7) {
        uint8_t byte = *cursor->at++;
        value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return value;
    }
    kymo_cursor_fail(cursor);
    return 0;
}

/* A string that ends in a NUL inside the cursor; "" on failure. */
static inline const char *kymo_cursor_string(struct kymo_cursor *cursor)
{
    size_t left = kymo_cursor_left(cursor);
    size_t length = left ? strnlen((const char *)cursor->at, left) : 0;
    const uint8_t *text = kymo_cursor_bytes(cursor, length + 1);
    return text ? (const char *)text : "";
}
