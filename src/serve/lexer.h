/* Splits protobuf's text format into tokens. The text is borrowed. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

enum kymo_token_kind {
    KYMO_TOKEN_END,
    KYMO_TOKEN_WORD,   /* a name or a number */
    KYMO_TOKEN_STRING, /* adjacent strings are one token */
    KYMO_TOKEN_SIGN,   /* any other character */
};

struct kymo_lexer {
    const char *name; /* of the file, for errors */
    const char *text, *end;

    /* The current token. `value` is its text, or a string's bytes. */
    enum kymo_token_kind kind;
    const char *start, *next;
    struct kymo_buffer value;

    struct kymo_error *failure; /* the first; from then on every token is the end */
};

/* Reads the first token. `text` has a NUL after its `size` bytes. */
void kymo_lexer_init(struct kymo_lexer *lexer, const char *name, const char *text, size_t size);

/* Frees the lexer and returns its failure, if any. */
struct kymo_error *kymo_lexer_finish(struct kymo_lexer *lexer);

void kymo_lexer_next(struct kymo_lexer *lexer);

/* Steps over the current token if it is this sign. */
bool kymo_lexer_accept(struct kymo_lexer *lexer, char sign);

/* Fails with the line and column of `at`. */
void kymo_lexer_fail(struct kymo_lexer *lexer, const char *at, const char *format, ...)
    KYMO_PRINTF(3, 4);

/* Fails with "expected WHAT", and what stands there instead. */
void kymo_lexer_expected(struct kymo_lexer *lexer, const char *what);
