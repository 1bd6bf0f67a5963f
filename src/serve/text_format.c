#include "serve/text_format.h"

#include <assert.h>
#include <stdio.h>

#include "base/text.h"
#include "serve/lexer.h"
#include "trace/proto.h"

#define DEPTH_MAX 32
#define FIELDS_MAX 128 /* of one message of the schema */

struct parser {
    struct kymo_lexer lexer;
    const ProtobufCMessageDescriptor *opaque;
    struct kymo_buffer *out;
    unsigned depth;
};

static const char *token(struct parser *parser)
{
    return kymo_buffer_text(&parser->lexer.value);
}

static void expected(struct parser *parser, const char *what, const ProtobufCFieldDescriptor *field)
{
    char text[192];
    snprintf(text, sizeof(text), "%s for %s", what, field->name);
    kymo_lexer_expected(&parser->lexer, text);
}

static void parse_integer(struct parser *parser, const ProtobufCFieldDescriptor *field)
{
    bool is_signed = field->type == PROTOBUF_C_TYPE_INT32 || field->type == PROTOBUF_C_TYPE_INT64;
    bool is_wide = field->type == PROTOBUF_C_TYPE_UINT64 || field->type == PROTOBUF_C_TYPE_INT64;
    bool is_negative = is_signed && kymo_lexer_accept(&parser->lexer, '-');
    uint64_t most = ((is_wide ? UINT64_MAX : UINT32_MAX) >> is_signed) + is_negative;

    char *end;
    const char *word = token(parser);
    errno = 0;
    uint64_t value = strtoull(word, &end, 0);
    if (parser->lexer.kind != KYMO_TOKEN_WORD || *end)
        expected(parser, is_signed ? "a whole number" : "a whole number from 0", field);
    else if (errno || value > most)
        kymo_lexer_fail(&parser->lexer, parser->lexer.start, "%s holds at most %s%llu", field->name,
                        is_negative ? "-" : "", (unsigned long long)most);
    kymo_proto_uint(parser->out, field->id, is_negative ? -value : value);
}

static void parse_double(struct parser *parser, const ProtobufCFieldDescriptor *field)
{
    bool is_negative = kymo_lexer_accept(&parser->lexer, '-');
    char *end;
    const char *word = token(parser);
    double value = strtod(word, &end);
    if (parser->lexer.kind != KYMO_TOKEN_WORD || end == word || (*end && strcasecmp(end, "f")))
        expected(parser, "a number", field);
    kymo_proto_double(parser->out, field->id, is_negative ? -value : value);
}

static void parse_bool(struct parser *parser, const ProtobufCFieldDescriptor *field)
{
    static const char *const words[] = { "false", "true", "False", "True", "f", "t", "0", "1" };
    size_t i = 0;
    while (i < KYMO_COUNT(words) && strcmp(words[i], token(parser)))
        i++;
    if (parser->lexer.kind != KYMO_TOKEN_WORD || i == KYMO_COUNT(words))
        expected(parser, "true or false", field);
    kymo_proto_uint(parser->out, field->id, i % 2);
}

static void parse_enum(struct parser *parser, const ProtobufCFieldDescriptor *field)
{
    if (parser->lexer.kind != KYMO_TOKEN_WORD) {
        expected(parser, "a name without quotes", field);
        return;
    }
    const ProtobufCEnumDescriptor *type = field->descriptor;
    char *end;
    const char *word = token(parser);
    long number = strtol(word, &end, 0);
    struct kymo_nearest nearest = { .wanted = word };
    for (const ProtobufCEnumValue *value = type->values; value < type->values + type->n_values;
         value++)
        if (*end ? !strcmp(value->name, word) : value->value == number) {
            kymo_proto_int(parser->out, field->id, value->value);
            return;
        }
    for (unsigned i = 0; i < type->n_values; i++)
        kymo_nearest_offer(&nearest, type->values[i].name);
    kymo_lexer_fail(&parser->lexer, parser->lexer.start,
                    "%s has no value '%.64s'; did you mean %s?", field->name, word, nearest.best);
}

static void parse_string(struct parser *parser, const ProtobufCFieldDescriptor *field)
{
    struct kymo_lexer *lexer = &parser->lexer;
    if (lexer->kind != KYMO_TOKEN_STRING)
        expected(parser, "a string in quotes", field);
    else if (field->type == PROTOBUF_C_TYPE_STRING && strlen(token(parser)) < lexer->value.size)
        kymo_lexer_fail(lexer, lexer->start, "%s cannot hold a NUL; remove it", field->name);
    kymo_proto_bytes(parser->out, field->id, lexer->value.data, lexer->value.size);
}

static void parse_scalar(struct parser *parser, const ProtobufCFieldDescriptor *field)
{
    struct kymo_lexer *lexer = &parser->lexer;
    if (!field) {
        kymo_lexer_accept(lexer, '-');
        if (lexer->kind != KYMO_TOKEN_WORD && lexer->kind != KYMO_TOKEN_STRING)
            kymo_lexer_expected(lexer, "a value");
    } else if (field->type == PROTOBUF_C_TYPE_STRING || field->type == PROTOBUF_C_TYPE_BYTES) {
        parse_string(parser, field);
    } else if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
        expected(parser, "'{'", field);
    } else if (field->type == PROTOBUF_C_TYPE_ENUM) {
        parse_enum(parser, field);
    } else if (field->type == PROTOBUF_C_TYPE_BOOL) {
        parse_bool(parser, field);
    } else if (field->type == PROTOBUF_C_TYPE_DOUBLE) {
        parse_double(parser, field);
    } else {
        parse_integer(parser, field);
    }
    kymo_lexer_next(lexer);
}

static void parse_fields(struct parser *parser, const ProtobufCMessageDescriptor *type,
                         const char *name, const char *opening);

/* A NULL `field` stands for one inside an opaque message. */
static void parse_value(struct parser *parser, const ProtobufCFieldDescriptor *field)
{
    struct kymo_lexer *lexer = &parser->lexer;
    const char *opening = lexer->start;
    if ((field && field->type != PROTOBUF_C_TYPE_MESSAGE) ||
        !(kymo_lexer_accept(lexer, '{') || kymo_lexer_accept(lexer, '<'))) {
        parse_scalar(parser, field);
        return;
    }
    if (++parser->depth > DEPTH_MAX)
        kymo_lexer_fail(lexer, opening, "nest at most %d messages", DEPTH_MAX);
    if (field) {
        size_t start = kymo_proto_begin(parser->out, field->id);
        parse_fields(parser, field->descriptor, field->name, opening);
        kymo_proto_end(parser->out, start);
    } else {
        parse_fields(parser, parser->opaque, NULL, opening);
    }
    parser->depth--;
}

static void parse_values(struct parser *parser, const ProtobufCFieldDescriptor *field)
{
    struct kymo_lexer *lexer = &parser->lexer;
    kymo_lexer_accept(lexer, ':');
    if ((field && field->label != PROTOBUF_C_LABEL_REPEATED) || !kymo_lexer_accept(lexer, '[')) {
        parse_value(parser, field);
    } else if (!kymo_lexer_accept(lexer, ']')) {
        do
            parse_value(parser, field);
        while (kymo_lexer_accept(lexer, ','));
        if (!kymo_lexer_accept(lexer, ']'))
            kymo_lexer_expected(lexer, "',' or ']'");
    }
    if (!kymo_lexer_accept(lexer, ','))
        kymo_lexer_accept(lexer, ';');
}

static const ProtobufCFieldDescriptor *
find_field(struct parser *parser, const ProtobufCMessageDescriptor *type, const char *name)
{
    const char *word = token(parser);
    const ProtobufCFieldDescriptor *field =
        protobuf_c_message_descriptor_get_field_by_name(type, word);
    if (field)
        return field;
    struct kymo_nearest nearest = { .wanted = word };
    for (unsigned i = 0; i < type->n_fields; i++)
        kymo_nearest_offer(&nearest, type->fields[i].name);
    kymo_lexer_fail(&parser->lexer, parser->lexer.start, "%s has no field '%.64s'; %s %s%s", name,
                    word, nearest.best ? "did you mean" : "leave it", nearest.best ?: "empty",
                    nearest.best ? "?" : "");
    return NULL;
}

/* `opening` is the message's bracket, or NULL at the top. */
static void parse_fields(struct parser *parser, const ProtobufCMessageDescriptor *type,
                         const char *name, const char *opening)
{
    struct kymo_lexer *lexer = &parser->lexer;
    bool seen[FIELDS_MAX] = { 0 };
    assert(type->n_fields <= FIELDS_MAX);
    while (lexer->kind == KYMO_TOKEN_WORD) {
        const ProtobufCFieldDescriptor *field =
            type == parser->opaque ? NULL : find_field(parser, type, name);
        if (field && field->label != PROTOBUF_C_LABEL_REPEATED && seen[field - type->fields])
            kymo_lexer_fail(lexer, lexer->start, "%s is given twice; keep one", field->name);
        if (field)
            seen[field - type->fields] = true;
        kymo_lexer_next(lexer);
        parse_values(parser, field);
    }
    if (opening && lexer->kind == KYMO_TOKEN_END)
        kymo_lexer_fail(lexer, opening, "this '%c' is never closed", *opening);
    else if (opening ? !kymo_lexer_accept(lexer, *opening == '{' ? '}' : '>')
                     : lexer->kind != KYMO_TOKEN_END)
        kymo_lexer_expected(lexer, "the name of a field");
}

struct kymo_error *kymo_text_format_parse(const struct kymo_text_format *format, const char *text,
                                          size_t size, struct kymo_buffer *out)
{
    struct parser parser = { .opaque = format->opaque, .out = out };
    kymo_lexer_init(&parser.lexer, format->name, text, size);
    parse_fields(&parser, format->type, format->type->short_name, NULL);
    return kymo_lexer_finish(&parser.lexer) ?: out->failed ? kymo_error_no_memory() : NULL;
}
