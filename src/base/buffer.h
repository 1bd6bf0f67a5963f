/*
 * Growable bytes. A zeroed buffer is empty.
 *
 * Running out of memory sets `failed`, which stays set, so a run of appends needs one check at
 * its end.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/macros.h"

struct kymo_buffer {
    uint8_t *data;
    size_t size, capacity;
    bool failed;
};

#define KYMO_AUTO_BUFFER KYMO_AUTO(kymo_buffer_deinit)

void kymo_buffer_deinit(struct kymo_buffer *buffer);
bool kymo_buffer_grow(struct kymo_buffer *buffer, size_t extra);

/* Room for `extra` bytes at the end, or NULL. Fill some, then call kymo_buffer_advance_to(). */
static inline uint8_t *kymo_buffer_reserve(struct kymo_buffer *buffer, size_t extra)
{
    if (KYMO_UNLIKELY(buffer->capacity - buffer->size <= extra) && !kymo_buffer_grow(buffer, extra))
        return NULL;
    return buffer->data + buffer->size;
}

static inline void kymo_buffer_advance_to(struct kymo_buffer *buffer, const uint8_t *end)
{
    buffer->size = (size_t)(end - buffer->data);
}

static inline void kymo_buffer_append(struct kymo_buffer *buffer, const void *bytes, size_t size)
{
    uint8_t *at = size ? kymo_buffer_reserve(buffer, size) : NULL;
    if (at) {
        memcpy(at, bytes, size);
        buffer->size += size;
    }
}

void kymo_buffer_printf(struct kymo_buffer *buffer, const char *format, ...) KYMO_PRINTF(2, 3);

/* The contents with a NUL after them, valid until the next change; "" if memory ran out. */
const char *kymo_buffer_text(struct kymo_buffer *buffer);
