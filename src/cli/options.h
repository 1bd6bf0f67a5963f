/* Option tables, from which both parsing and --help are made. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "base/array.h"
#include "base/buffer.h"
#include "base/error.h"

/* A table ends with an entry that has no name. */
struct kymo_option {
    const char *name;  /* without the dashes */
    char letter;       /* or 0 */
    const char *value; /* what help calls its argument; NULL if it takes none */
    const char *help;
    /* Stores the argument, `text`, in `*place`. */
    struct kymo_error *(*parse)(const char *text, void *place);
    void *place;
};

struct kymo_strings {
    const char **items;
    size_t count, capacity;
};

/* Parsers, with the type of their place. */
struct kymo_error *kymo_option_flag(const char *text, void *place);     /* bool */
struct kymo_error *kymo_option_text(const char *text, void *place);     /* const char * */
struct kymo_error *kymo_option_texts(const char *text, void *place);    /* struct kymo_strings */
struct kymo_error *kymo_option_size(const char *text, void *place);     /* uint64_t */
struct kymo_error *kymo_option_duration(const char *text, void *place); /* uint64_t */
struct kymo_error *kymo_option_count(const char *text, void *place);    /* uint64_t, 1 to INT_MAX */

/* The index of `text` in `names`, which ends with NULL; else an error that lists them. */
struct kymo_error *kymo_option_choose(const char *text, const char *const *names, size_t *index);

/*
 * Appends the names that an option's parser gives to kymo_option_choose(), each with its NUL. This
 * runs the parser, so the option's value is not to be used afterwards.
 */
void kymo_option_list_choices(const struct kymo_option *option, struct kymo_buffer *out);

/*
 * Parses argv[1..] against `tables`, which ends with NULL, and leaves the operands from
 * argv[*first_operand] on. With `in_order`, the first operand ends the options.
 */
struct kymo_error *kymo_options_parse(const struct kymo_option *const *tables, bool in_order,
                                      int argc, char **argv, int *first_operand);

/* The options that have been parsed, each once; ends with NULL. */
const struct kymo_option *const *kymo_options_given(void);

void kymo_options_print(const struct kymo_option *table, FILE *out);
