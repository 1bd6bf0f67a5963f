#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/shortage.h"

static struct kymo_error no_memory = { KYMO_ERROR_NO_MEMORY, ENOMEM, "out of memory" };

KYMO_PRINTF(4, 0)
static struct kymo_error *create(enum kymo_error_code code, int errnum, const char *cause,
                                 const char *format, va_list args)
{
    char *context;
    if (vasprintf(&context, format, args) < 0)
        return &no_memory;

    size_t size = strlen(context) + (cause ? strlen(": ") + strlen(cause) : 0) + 1;
    struct kymo_error *err = malloc(sizeof(*err) + size);
    if (err) {
        char *message = (char *)(err + 1);
        snprintf(message, size, "%s%s%s", context, cause ? ": " : "", cause ? cause : "");
        *err = (struct kymo_error){ code, errnum, message };
    }
    free(context);
    return err ? err : &no_memory;
}

static enum kymo_error_code code_of(int errnum)
{
    switch (errnum) {
    case ENOMEM:
        return KYMO_ERROR_NO_MEMORY;
    case EACCES:
    case EPERM:
        return KYMO_ERROR_PERMISSION;
    case ENOENT:
    case ESRCH:
        return KYMO_ERROR_NOT_FOUND;
    case ENOSYS:
    case EOPNOTSUPP:
        return KYMO_ERROR_UNSUPPORTED;
    default:
        return KYMO_ERROR_OTHER;
    }
}

struct kymo_error *kymo_error_format(enum kymo_error_code code, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    struct kymo_error *err = create(code, 0, NULL, format, args);
    va_end(args);
    return err;
}

struct kymo_error *kymo_error_from_errno(int errnum, const char *format, ...)
{
    /* Many such errors are dropped, as a file of /proc may be gone at any time. */
    if (errnum != ENOMEM)
        kymo_shortage_note(errnum);
    va_list args;
    va_start(args, format);
    struct kymo_error *err = create(code_of(errnum), errnum, strerror(errnum), format, args);
    va_end(args);
    return err;
}

struct kymo_error *kymo_error_no_memory(void)
{
    return &no_memory;
}

struct kymo_error *kymo_error_wrap(struct kymo_error *cause, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    struct kymo_error *err = create(cause->code, cause->errnum, cause->message, format, args);
    va_end(args);
    kymo_error_destroy(cause);
    return err;
}

struct kymo_error *kymo_error_first(struct kymo_error *first, struct kymo_error *second)
{
    if (!first)
        return second;
    kymo_error_destroy(second);
    return first;
}

void kymo_error_destroy(struct kymo_error *err)
{
    if (err != &no_memory)
        free(err);
}
