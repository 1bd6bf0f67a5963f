/*
 * Errors that name their cause and remedy.
 *
 * A fallible function returns an owned error, or NULL on success. Callers add context with
 * kymo_error_wrap(); whoever handles the error prints it once and destroys it.
 */
#pragma once

#include "base/macros.h"

enum kymo_error_code {
    KYMO_ERROR_OTHER,
    KYMO_ERROR_NO_MEMORY,
    KYMO_ERROR_PERMISSION,
    KYMO_ERROR_NOT_FOUND,
    KYMO_ERROR_UNSUPPORTED, /* this kernel, machine or build cannot do it */
    KYMO_ERROR_INVALID,     /* bad input */
    KYMO_ERROR_LIMIT,       /* input past a stated limit */
};

struct kymo_error {
    enum kymo_error_code code;
    int errnum; /* the errno behind it, or 0 */
    const char *message;
};

struct kymo_error *kymo_error_format(enum kymo_error_code code, const char *format, ...)
    KYMO_PRINTF(2, 3) __attribute__((returns_nonnull));

/* The message ends with the text of `errnum`, and the code follows from it. */
struct kymo_error *kymo_error_from_errno(int errnum, const char *format, ...) KYMO_PRINTF(2, 3)
    __attribute__((returns_nonnull));

/* Needs no memory itself. */
struct kymo_error *kymo_error_no_memory(void) __attribute__((returns_nonnull));

/* Consumes `cause` and puts "context: " before its message. */
struct kymo_error *kymo_error_wrap(struct kymo_error *cause, const char *format, ...)
    KYMO_PRINTF(2, 3) __attribute__((returns_nonnull));

/* Returns `first` if it is set, else `second`; destroys the one it does not return. */
struct kymo_error *kymo_error_first(struct kymo_error *first, struct kymo_error *second);

void kymo_error_destroy(struct kymo_error *err);
