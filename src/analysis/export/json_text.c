#include "analysis/export/json_text.h"

#include <math.h>

#include "base/text.h"

/* Every whole number below this is exact as a double. */
#define EXACT_LIMIT 0x1p53

#define TEN(first)                                                                          \
    first "0", first "1", first "2", first "3", first "4", first "5", first "6", first "7", \
        first "8", first "9"
static const char digit_pairs[100][3] = { TEN("0"), TEN("1"), TEN("2"), TEN("3"), TEN("4"),
                                          TEN("5"), TEN("6"), TEN("7"), TEN("8"), TEN("9") };

static size_t count_digits(uint64_t number)
{
    size_t count = 1;
    for (; number >= 10000; number /= 10000)
        count += 4;
    return count + (number >= 10) + (number >= 100) + (number >= 1000);
}

void kymo_json_put_uint(struct kymo_buffer *out, uint64_t number)
{
    size_t count = count_digits(number);
    uint8_t *at = kymo_buffer_reserve(out, count);
    if (!at)
        return;
    out->size += count;
    for (at += count; number >= 100; number /= 100)
        memcpy(at -= 2, digit_pairs[number % 100], 2);
    at[-1] = (uint8_t)digit_pairs[number][1];
    if (number >= 10)
        at[-2] = (uint8_t)digit_pairs[number][0];
}

static void put_int(struct kymo_buffer *out, int64_t number)
{
    kymo_buffer_append(out, "-", number < 0);
    kymo_json_put_uint(out, number < 0 ? -(uint64_t)number : (uint64_t)number);
}

void kymo_json_put_real(struct kymo_buffer *out, double number)
{
    if (!isfinite(number))
        KYMO_PUT_LITERAL(out, "null");
    else if (fabs(number) < EXACT_LIMIT && number == (double)(int64_t)number)
        put_int(out, (int64_t)number);
    else
        kymo_buffer_printf(out, "%.17g", number);
}

static void put_escape(struct kymo_buffer *out, uint8_t character)
{
    if (character == '"' || character == '\\' || character == '\n')
        kymo_buffer_append(out, (uint8_t[]){ '\\', character == '\n' ? 'n' : character }, 2);
    else
        kymo_buffer_printf(out, "\\u%04x", character);
}

/* The length of what must be escaped at `at`, or 0. Terminals obey DEL and U+0080 to U+009F too. */
static inline size_t special_length(const uint8_t *at, const uint8_t *end)
{
    if (*at == 0xc2)
        return end - at > 1 && at[1] >= 0x80 && at[1] < 0xa0 ? 2 : 0;
    return *at < ' ' || *at == '"' || *at == '\\' || *at == 0x7f;
}

void kymo_json_put_text(struct kymo_buffer *out, const char *bytes, size_t size)
{
    KYMO_PUT_LITERAL(out, "\"");
    for (struct kymo_cursor text = kymo_cursor_over(bytes, size); text.at < text.end;) {
        const uint8_t *start = text.at;
        size_t special = 0;
        uint8_t any = 0;
        while (text.at < text.end && !(special = special_length(text.at, text.end)))
            any |= *text.at++;
        if (any < 0x80)
            kymo_buffer_append(out, start, (size_t)(text.at - start));
        else
            kymo_text_append_utf8(out, start, (size_t)(text.at - start));
        text.at += special;
        if (special)
            put_escape(out, text.at[-1]);
    }
    KYMO_PUT_LITERAL(out, "\"");
}

void kymo_json_put_name(struct kymo_buffer *out, const struct kymo_trace *trace,
                        kymo_string_id name)
{
    const char *text = kymo_trace_text(trace, name);
    kymo_json_put_text(out, text, strlen(text));
}

static void put_value(struct kymo_buffer *out, const struct kymo_argument *argument)
{
    switch (argument->type) {
    case KYMO_ARGUMENT_INT:
        put_int(out, argument->number);
        break;
    case KYMO_ARGUMENT_UINT:
        kymo_json_put_uint(out, argument->bits);
        break;
    case KYMO_ARGUMENT_BOOL:
        kymo_argument_format(argument, out);
        break;
    case KYMO_ARGUMENT_POINTER:
        KYMO_PUT_LITERAL(out, "\"");
        kymo_argument_format(argument, out);
        KYMO_PUT_LITERAL(out, "\"");
        break;
    case KYMO_ARGUMENT_DOUBLE:
        kymo_json_put_real(out, argument->real);
        break;
    case KYMO_ARGUMENT_TEXT:
        kymo_json_put_text(out, argument->text, argument->text_size);
        break;
    }
}

void kymo_json_put_arguments(struct kymo_buffer *out, const struct kymo_trace *trace,
                             struct kymo_cursor arguments)
{
    size_t start = out->size;
    KYMO_ARGUMENTS_FOREACH(argument, trace, &arguments) {
        /* Its value means something only to the reader. */
        if (strcmp(kymo_trace_text(trace, argument.name), "waker_callstack") == 0)
            continue;
        kymo_buffer_append(out, ",", out->size != start);
        kymo_json_put_name(out, trace, argument.name);
        KYMO_PUT_LITERAL(out, ":");
        put_value(out, &argument);
    }
}
