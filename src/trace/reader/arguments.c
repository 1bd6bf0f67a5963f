#include "trace/reader/arguments.h"

#include <inttypes.h>

#include "base/varint.h"

/* Each is a name, a type and a value. Text has a value of its id, or of 0 and then its bytes. */
void kymo_arguments_append(struct kymo_buffer *out, const struct kymo_argument *argument)
{
    uint8_t *at = kymo_buffer_reserve(out, 4 * KYMO_VARINT_MAX);
    if (!at)
        return;
    bool is_text = argument->type == KYMO_ARGUMENT_TEXT, is_inline = is_text && !argument->text_id;
    at = kymo_varint_put(at, argument->name);
    at = kymo_varint_put(at, argument->type);
    at = kymo_varint_put(at, is_text ? argument->text_id : argument->bits);
    kymo_buffer_advance_to(out, is_inline ? kymo_varint_put(at, argument->text_size) : at);
    if (is_inline)
        kymo_buffer_append(out, argument->text, argument->text_size);
}

bool kymo_arguments_next(const struct kymo_trace *trace, struct kymo_cursor *arguments,
                         struct kymo_argument *out)
{
    if (!kymo_cursor_left(arguments))
        return false;
    *out =
        (struct kymo_argument){ .name = (kymo_string_id)kymo_cursor_varint(arguments), .text = "" };
    out->type = (enum kymo_argument_type)kymo_cursor_varint(arguments);
    uint64_t value = kymo_cursor_varint(arguments);
    if (out->type != KYMO_ARGUMENT_TEXT) {
        out->bits = value;
    } else if (value) {
        out->text_id = (kymo_string_id)value;
        out->text = kymo_intern_get(&trace->strings, out->text_id, &out->text_size);
    } else {
        out->text_size = kymo_cursor_varint(arguments);
        out->text = (const char *)kymo_cursor_bytes(arguments, out->text_size);
    }
    return !arguments->failed;
}

static struct kymo_argument find(const struct kymo_trace *trace, struct kymo_cursor arguments,
                                 const char *name)
{
    KYMO_ARGUMENTS_FOREACH(argument, trace, &arguments)
        if (strcmp(kymo_trace_text(trace, argument.name), name) == 0)
            return argument;
    return (struct kymo_argument){ 0 };
}

int64_t kymo_arguments_number(const struct kymo_trace *trace, struct kymo_cursor arguments,
                              const char *name)
{
    return find(trace, arguments, name).number;
}

kymo_string_id kymo_arguments_text(struct kymo_trace *trace, struct kymo_cursor arguments,
                                   const char *name)
{
    struct kymo_argument found = find(trace, arguments, name);
    return kymo_trace_intern(trace, found.text, found.text_size);
}

kymo_string_id kymo_arguments_long_text(struct kymo_trace *trace, struct kymo_cursor arguments,
                                        const char *name)
{
    struct kymo_argument found = find(trace, arguments, name);
    return found.text_id ? found.text_id
                         : kymo_trace_intern_value(trace, found.text, found.text_size);
}

void kymo_argument_format(const struct kymo_argument *argument, struct kymo_buffer *out)
{
    switch (argument->type) {
    case KYMO_ARGUMENT_INT:
        kymo_buffer_printf(out, "%" PRId64, argument->number);
        break;
    case KYMO_ARGUMENT_UINT:
        kymo_buffer_printf(out, "%" PRIu64, argument->bits);
        break;
    case KYMO_ARGUMENT_BOOL:
        kymo_buffer_printf(out, "%s", argument->bits ? "true" : "false");
        break;
    case KYMO_ARGUMENT_POINTER:
        kymo_buffer_printf(out, "0x%" PRIx64, argument->bits);
        break;
    case KYMO_ARGUMENT_DOUBLE:
        kymo_buffer_printf(out, "%g", argument->real);
        break;
    case KYMO_ARGUMENT_TEXT:
        kymo_buffer_append(out, argument->text, argument->text_size);
        break;
    }
}
