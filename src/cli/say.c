#include <stdarg.h>

#include "base/text.h"
#include "cli/command.h"

KYMO_PRINTF(3, 0) static void print(FILE *out, const char *prefix, const char *format, va_list args)
{
    char text[8192];
    vsnprintf(text, sizeof(text), format, args);
    KYMO_AUTO_BUFFER struct kymo_buffer line = { 0 };
    kymo_text_append_printable(&line, text, strlen(text));
    fprintf(out, "%s%s\n", prefix, line.failed ? "out of memory" : kymo_buffer_text(&line));
}

void kymo_say(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    print(stderr, "kymo: ", format, args);
    va_end(args);
}

void kymo_print_line(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    print(stdout, "", format, args);
    va_end(args);
}
