#include <libiberty/demangle.h>
#include <setjmp.h>

#include "image/symbols.h"

#define MAX_SYMBOL 4096
#define MAX_NAME 4096

struct output {
    struct kymo_buffer *buffer;
    size_t limit;
    jmp_buf full;
};

/* Back references let a short symbol stand for an exponentially long name, so leave early. */
static void append(const char *text, size_t size, void *context)
{
    struct output *output = context;
    kymo_buffer_append(output->buffer, text, KYMO_MIN(size, output->limit - output->buffer->size));
    if (output->buffer->size == output->limit || output->buffer->failed)
        longjmp(output->full, 1);
}

static bool demangle_with(int (*demangler)(const char *, int, demangle_callbackref, void *),
                          int options, const char *symbol, struct kymo_buffer *out)
{
    struct output output = { .buffer = out, .limit = out->size + MAX_NAME };
    if (setjmp(output.full) || demangler(symbol, options, append, &output))
        return true;
    out->size = output.limit - MAX_NAME;
    return false;
}

void kymo_demangle(const char *symbol, struct kymo_buffer *out)
{
    /* After '@' comes a symbol version, which is dropped, or the mark of a stub, which is kept. */
    char bare[MAX_SYMBOL];
    size_t length = (size_t)(strchrnul(symbol, '@') - symbol);
    const char *suffix = strcmp(symbol + length, "@plt") == 0 ? "@plt" : "";
    length = KYMO_MIN(length, sizeof(bare) - 1);
    memcpy(bare, symbol, length);
    bare[length] = '\0';

    /* Rust's older symbols are valid C++ too, so Rust has the first try. */
    bool mangled = strncmp(bare, "_Z", 2) == 0 || strncmp(bare, "_R", 2) == 0;
    /* libiberty's limit refuses C++ past 1,024 bytes; MAX_SYMBOL bounds the stack instead. */
    if (!mangled || !(demangle_with(rust_demangle_callback, DMGL_NO_OPTS, bare, out) ||
                      demangle_with(cplus_demangle_v3_callback, DMGL_NO_RECURSE_LIMIT, bare, out)))
        kymo_buffer_append(out, bare, length);
    kymo_buffer_append(out, suffix, strlen(suffix));
}
