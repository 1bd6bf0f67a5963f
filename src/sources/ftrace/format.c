#include "sources/ftrace/format.h"

#include <ctype.h>
#include <event-parse.h>

/* The kernel gives no event more room than this. */
#define MAX_FIELD_END 65536

static bool is_integer_size(uint32_t size)
{
    return size == 1 || size == 2 || size == 4 || size == 8;
}

static bool is_text(const struct tep_format_field *field)
{
    /* libtraceevent also calls arrays of u8 strings, though they hold addresses and the like. */
    return strstr(field->type, "char") && !strstr(field->type, "unsigned") &&
           !strchr(field->type, '*');
}

static uint32_t element_size(const struct tep_format_field *field)
{
    static const struct {
        const char *word;
        uint32_t size;
    } types[] = {
        { "*", sizeof(void *) },
        { "64", 8 },
        { "long long", 8 },
        { "long", sizeof(long) },
        { "32", 4 },
        { "16", 2 },
        { "short", 2 },
        { "8", 1 },
        { "char", 1 },
        { "bool", 1 },
        { "int", 4 },
        { "cpumask", sizeof(long) },
    };
    bool fixed = field->size && !(field->flags & TEP_FIELD_IS_DYNAMIC);
    if (fixed && field->arraylen && (unsigned)field->size % field->arraylen == 0 &&
        is_integer_size((unsigned)field->size / field->arraylen))
        return (unsigned)field->size / field->arraylen;
    for (size_t i = 0; i < KYMO_COUNT(types); i++) {
        if (!strstr(field->type, "struct") && strstr(field->type, types[i].word))
            return types[i].size;
    }
    return 0;
}

static struct kymo_field convert_field(const struct tep_format_field *from)
{
    struct kymo_field field = { .offset = (uint32_t)from->offset,
                                .size = (uint32_t)from->size,
                                .is_signed = from->flags & TEP_FIELD_IS_SIGNED };
    if (field.offset > MAX_FIELD_END || field.size > MAX_FIELD_END)
        return (struct kymo_field){ 0 };
    if (from->flags & TEP_FIELD_IS_DYNAMIC)
        field.place =
            from->flags & TEP_FIELD_IS_RELATIVE ? KYMO_FIELD_REL_LOC : KYMO_FIELD_DATA_LOC;
    else if (!field.size)
        field.place = KYMO_FIELD_TAIL;

    if (field.place >= KYMO_FIELD_DATA_LOC && field.size != 4)
        field.kind = KYMO_FIELD_UNKNOWN;
    else if (field.place == KYMO_FIELD_INLINE && !(from->flags & TEP_FIELD_IS_ARRAY))
        field.kind = is_integer_size(field.size) ? KYMO_FIELD_INTEGER : KYMO_FIELD_UNKNOWN;
    else if (is_text(from))
        field.kind = KYMO_FIELD_STRING;
    else if ((field.element_size = element_size(from)))
        field.kind = KYMO_FIELD_ARRAY;
    return field;
}

static void mark_symbol(struct kymo_format *format, const struct tep_print_arg *argument)
{
    while (argument && argument->type == TEP_PRINT_TYPE)
        argument = argument->typecast.item;
    if (!argument || argument->type != TEP_PRINT_FIELD)
        return;
    const struct kymo_field *field = kymo_format_field(format, argument->field.name);
    if (field && field->kind == KYMO_FIELD_INTEGER)
        format->fields[field - format->fields].kind = KYMO_FIELD_SYMBOL;
}

/* Finds the fields that are printed with %ps and its like. */
static void mark_symbols(struct kymo_format *format, const struct tep_print_fmt *print)
{
    const struct tep_print_arg *argument = print->args;
    for (const char *at = print->format; at && argument && (at = strchr(at, '%')); at++) {
        for (at++; *at && strchr("#0123456789+-. *hlzL", *at); at++) {
            if (*at == '*' && argument)
                argument = argument->next;
        }
        if (!*at || !argument)
            return;
        if (at[0] == 'p' && (tolower(at[1]) == 's' || tolower(at[1]) == 'f'))
            mark_symbol(format, argument);
        if (*at != '%')
            argument = argument->next;
    }
}

static struct kymo_error *convert(struct tep_event *event, struct kymo_format *format)
{
    const struct tep_format_field *pid = tep_find_common_field(event, "common_pid");
    const struct tep_format_field *flags = tep_find_common_field(event, "common_flags");
    if (pid && flags) {
        format->pid = convert_field(pid);
        format->flags = convert_field(flags);
    }
    if (format->pid.kind != KYMO_FIELD_INTEGER || format->flags.kind != KYMO_FIELD_INTEGER)
        return kymo_error_format(KYMO_ERROR_INVALID, "its format lacks the common fields");
    format->id = (uint16_t)event->id;
    format->min_size =
        KYMO_MAX(format->pid.offset + format->pid.size, format->flags.offset + format->flags.size);

    /* At a field that it cannot parse, the library keeps those before, but does not count them. */
    size_t count = 0;
    for (const struct tep_format_field *from = event->format.fields; from; from = from->next)
        count++;
    format->name = strdup(event->name);
    format->fields = calloc(count + 1, sizeof(*format->fields));
    if (!format->name || !format->fields)
        return kymo_error_no_memory();
    for (const struct tep_format_field *from = event->format.fields; from; from = from->next) {
        struct kymo_field *field = &format->fields[format->field_count++];
        *field = convert_field(from);
        if (!(field->name = strdup(from->name)))
            return kymo_error_no_memory();
        /* A final array may be cut short, as the stack of a stack trace is. */
        bool whole = from->next || field->kind != KYMO_FIELD_ARRAY || field->place;
        if (field->kind != KYMO_FIELD_UNKNOWN)
            format->min_size = KYMO_MAX(format->min_size, field->offset + whole * field->size);
    }
    if (!(event->flags & TEP_EVENT_FL_FAILED))
        mark_symbols(format, &event->print_fmt);
    return NULL;
}

static void free_parser(struct tep_handle **parser)
{
    tep_free(*parser);
}

struct kymo_error *kymo_format_parse(const char *group, const char *text, size_t size,
                                     struct kymo_format **out)
{
    KYMO_AUTO(free_parser) struct tep_handle *parser = tep_alloc();
    if (!parser)
        return kymo_error_no_memory();
    tep_set_long_size(parser, sizeof(long));
    /* The library fails on a print format that it cannot follow, but keeps the fields. */
    tep_parse_event(parser, text, size, group);
    struct tep_event *event = tep_get_first_event(parser);
    if (!event)
        return kymo_error_format(KYMO_ERROR_INVALID, "its format file is malformed");

    struct kymo_format *format = calloc(1, sizeof(*format));
    if (!format)
        return kymo_error_no_memory();
    static const char key[] = "\nprint fmt: ";
    const char *print = memmem(text, size, key, strlen(key));
    print = print ? print + strlen(key) : text + size;
    format->print = strndup(print, (size_t)(text + size - print));
    format->group = strdup(group);
    struct kymo_error *err =
        format->print && format->group ? convert(event, format) : kymo_error_no_memory();
    if (err)
        kymo_format_destroy(format);
    else
        *out = format;
    return err;
}

void kymo_format_destroy(struct kymo_format *format)
{
    if (!format)
        return;
    for (size_t i = 0; i < format->field_count; i++)
        free(format->fields[i].name);
    free(format->fields);
    free(format->group);
    free(format->name);
    free(format->print);
    free(format);
}

const struct kymo_field *kymo_format_field(const struct kymo_format *format, const char *name)
{
    for (size_t i = 0; i < format->field_count; i++) {
        if (format->fields[i].kind != KYMO_FIELD_UNKNOWN && !strcmp(format->fields[i].name, name))
            return &format->fields[i];
    }
    return NULL;
}

struct kymo_cursor kymo_field_bytes(const struct kymo_field *field,
                                    const struct kymo_record *record)
{
    uint32_t offset = field->offset, size = record->size - offset;
    if (field->place == KYMO_FIELD_INLINE) {
        size = KYMO_MIN(size, field->size);
    } else if (field->place != KYMO_FIELD_TAIL) {
        uint32_t location = (uint32_t)kymo_integer_load(record->data + offset, 4, false);
        offset = (location & 0xffff) + (field->place == KYMO_FIELD_REL_LOC ? offset + 4 : 0);
        size = location >> 16;
    }
    struct kymo_cursor whole = kymo_cursor_over(record->data, record->size);
    kymo_cursor_bytes(&whole, offset);
    struct kymo_cursor bytes = kymo_cursor_slice(&whole, size);
    if (field->kind == KYMO_FIELD_STRING)
        bytes.end = bytes.at + strnlen((const char *)bytes.at, kymo_cursor_left(&bytes));
    return bytes;
}
