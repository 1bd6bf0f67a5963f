#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/array.h"

void kymo_buffer_deinit(struct kymo_buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct kymo_buffer){ 0 };
}

bool kymo_buffer_grow(struct kymo_buffer *buffer, size_t extra)
{
    /* The spare byte is for the NUL of kymo_buffer_text(). */
    if (extra < SIZE_MAX - buffer->size &&
        kymo_array_grow(&buffer->data, &buffer->capacity, buffer->size + extra + 1, 1))
        return true;
    buffer->failed = true;
    return false;
}

void kymo_buffer_printf(struct kymo_buffer *buffer, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    int size = vsnprintf(NULL, 0, format, args);
    va_end(args);

    char *at = size < 0 ? NULL : (char *)kymo_buffer_reserve(buffer, (size_t)size);
    if (!at)
        return;
    va_start(args, format);
    buffer->size += (size_t)vsnprintf(at, (size_t)size + 1, format, args);
    va_end(args);
}

const char *kymo_buffer_text(struct kymo_buffer *buffer)
{
    uint8_t *end = kymo_buffer_reserve(buffer, 0);
    if (!end)
        return "";
    *end = '\0';
    return (const char *)buffer->data;
}
