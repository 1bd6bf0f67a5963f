#include "serve/lexer.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static bool is_continuation(char byte)
{
    return (byte & 0xc0) == 0x80;
}

void kymo_lexer_fail(struct kymo_lexer *lexer, const char *at, const char *format, ...)
{
    lexer->kind = KYMO_TOKEN_END;
    if (lexer->failure)
        return;
    size_t line = 1, column = 1;
    for (const char *c = lexer->text; c < at; c++) {
        bool ends_line = *c == '\n' || (*c == '\r' && c[1] != '\n');
        line += ends_line;
        column = ends_line ? 1 : column + !is_continuation(*c);
    }
    char message[512];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof(message), format, args);
    va_end(args);
    lexer->failure =
        kymo_error_format(KYMO_ERROR_INVALID, "%s:%zu:%zu: %s", lexer->name, line, column, message);
}

void kymo_lexer_expected(struct kymo_lexer *lexer, const char *what)
{
    if (lexer->kind == KYMO_TOKEN_END)
        kymo_lexer_fail(lexer, lexer->start, "expected %s, but the text ends", what);
    else
        kymo_lexer_fail(lexer, lexer->start, "expected %s, but found %s'%.64s'", what,
                        lexer->kind == KYMO_TOKEN_STRING ? "the string " : "",
                        kymo_buffer_text(&lexer->value));
}

static const char *skip_blanks(const char *at)
{
    while (isspace((unsigned char)*at) || *at == '#')
        at += *at == '#' ? strcspn(at, "\r\n") : 1;
    return at;
}

/* Reads from `least` to `most` digits; -1 if there are too few. */
static long read_digits(const char **at, int base, size_t least, size_t most)
{
    const char *valid = base == 8 ? "01234567" : "0123456789abcdefABCDEF";
    char digits[9] = "";
    size_t count = 0;
    while (count < most && **at && strchr(valid, **at))
        digits[count++] = *(*at)++;
    return count < least ? -1 : strtol(digits, NULL, base);
}

/* Reads what follows \u or \U. UTF-16's pairs make one character. */
static long read_code_point(const char **at, size_t digits)
{
    long code = read_digits(at, 16, digits, digits);
    if (code >> 10 == 0xd800 >> 10 && strncmp(*at, "\\u", 2) == 0) {
        *at += 2;
        long low = read_digits(at, 16, 4, 4);
        return low >> 10 == 0xdc00 >> 10 ? 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff)) : -1;
    }
    return code > 0x10ffff ? -1 : code;
}

static void append_code_point(struct kymo_buffer *out, long code)
{
    int more = (code > 0x7f) + (code > 0x7ff) + (code > 0xffff);
    kymo_buffer_append(out, &(uint8_t){ (more ? 0xff80 >> more : 0) | code >> 6 * more }, 1);
    while (more--)
        kymo_buffer_append(out, &(uint8_t){ 0x80 | (code >> 6 * more & 0x3f) }, 1);
}

/* `*at` is just past the backslash. */
static bool read_escape(const char **at, struct kymo_buffer *out)
{
    static const char letters[] = "abfnrtv\\'\"?", meanings[] = "\a\b\f\n\r\t\v\\'\"?";
    char letter = **at;
    const char *simple = letter ? strchr(letters, letter) : NULL;
    bool is_unicode = letter == 'u' || letter == 'U';
    bool is_hex = letter == 'x' || letter == 'X';
    *at += simple || is_unicode || is_hex;
    long code = simple       ? meanings[simple - letters]
                : is_unicode ? read_code_point(at, letter == 'u' ? 4 : 8)
                : is_hex     ? read_digits(at, 16, 1, 2)
                             : read_digits(at, 8, 1, 3);
    if (code >= 0 && is_unicode)
        append_code_point(out, code);
    else
        kymo_buffer_append(out, &(uint8_t){ code }, 1);
    return code >= 0;
}

static const char *read_string(struct kymo_lexer *lexer, const char *start)
{
    const char *at = start + 1;
    while (*at != *start && !lexer->failure) {
        const char *here = at++;
        if (!*here || *here == '\n') {
            kymo_lexer_fail(lexer, start, "this string does not end on its line; add a %c", *start);
            return here;
        }
        if (*here != '\\')
            kymo_buffer_append(&lexer->value, here, 1);
        else if (!read_escape(&at, &lexer->value))
            kymo_lexer_fail(lexer, here, "this is no escape; write a backslash as \\\\");
    }
    return lexer->failure ? at : at + 1;
}

static const char *end_of_word(const char *start)
{
    const char *at = start;
    bool is_number = isdigit((unsigned char)*start) || *start == '.';
    while (isalnum((unsigned char)*at) || *at == '_' || *at == '.' ||
           (is_number && (*at == '-' || *at == '+') && tolower((unsigned char)at[-1]) == 'e'))
        at++;
    return at;
}

void kymo_lexer_next(struct kymo_lexer *lexer)
{
    const char *at = lexer->start = skip_blanks(lexer->next);
    lexer->value.size = 0;
    if (at == lexer->end || lexer->failure) {
        lexer->kind = KYMO_TOKEN_END;
    } else if (*at == '"' || *at == '\'') {
        lexer->kind = KYMO_TOKEN_STRING;
        while ((*at == '"' || *at == '\'') && !lexer->failure)
            at = skip_blanks(read_string(lexer, at));
    } else {
        at = end_of_word(at);
        lexer->kind = at > lexer->start ? KYMO_TOKEN_WORD : KYMO_TOKEN_SIGN;
        while (at == lexer->start || (lexer->kind == KYMO_TOKEN_SIGN && is_continuation(*at)))
            at++;
        kymo_buffer_append(&lexer->value, lexer->start, (size_t)(at - lexer->start));
    }
    lexer->next = at;
}

bool kymo_lexer_accept(struct kymo_lexer *lexer, char sign)
{
    bool found = lexer->kind == KYMO_TOKEN_SIGN && *lexer->start == sign;
    if (found)
        kymo_lexer_next(lexer);
    return found;
}

void kymo_lexer_init(struct kymo_lexer *lexer, const char *name, const char *text, size_t size)
{
    const char *start = strncmp(text, BYTE_ORDER_MARK, 3) ? text : text + 3;
    *lexer = (struct kymo_lexer){ name, start, text + size, .next = start };
    kymo_lexer_next(lexer);
}

struct kymo_error *kymo_lexer_finish(struct kymo_lexer *lexer)
{
    struct kymo_error *err = lexer->value.failed ? kymo_error_no_memory() : NULL;
    kymo_buffer_deinit(&lexer->value);
    return kymo_error_first(err, lexer->failure);
}
