/* The arguments of an event, packed into bytes that may be copied and kept with the trace. */
#pragma once

#include "trace/reader/trace.h"

enum kymo_argument_type {
    KYMO_ARGUMENT_INT,
    KYMO_ARGUMENT_UINT,
    KYMO_ARGUMENT_BOOL,
    KYMO_ARGUMENT_POINTER,
    KYMO_ARGUMENT_DOUBLE,
    KYMO_ARGUMENT_TEXT,
};

struct kymo_argument {
    kymo_string_id name;
    enum kymo_argument_type type;
    union {
        uint64_t bits;
        int64_t number;
        double real;
    };
    /* Text has no NUL after it, and is valid until the trace gains another string. */
    const char *text;
    size_t text_size;
    kymo_string_id text_id; /* set if the text is one of the trace's strings */
};

#define KYMO_ARGUMENTS_FOREACH(argument, trace, cursor) \
    for (struct kymo_argument argument; kymo_arguments_next(trace, cursor, &(argument));)

void kymo_arguments_append(struct kymo_buffer *out, const struct kymo_argument *argument);
bool kymo_arguments_next(const struct kymo_trace *trace, struct kymo_cursor *arguments,
                         struct kymo_argument *out);

/* The value of the argument with this name, or 0. */
int64_t kymo_arguments_number(const struct kymo_trace *trace, struct kymo_cursor arguments,
                              const char *name);
kymo_string_id kymo_arguments_text(struct kymo_trace *trace, struct kymo_cursor arguments,
                                   const char *name);
/* The same, but cut as a value and not as a name. */
kymo_string_id kymo_arguments_long_text(struct kymo_trace *trace, struct kymo_cursor arguments,
                                        const char *name);

/* Appends the value as people write it. Text is copied as it is. */
void kymo_argument_format(const struct kymo_argument *argument, struct kymo_buffer *out);
