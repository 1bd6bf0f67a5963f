#include <stdarg.h>

#include "base/text.h"
#include "cli/command.h"

void kymo_say(const char *format, ...)
{
    char text[8192];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);

    KYMO_AUTO_BUFFER struct kymo_buffer line = { 0 };
    kymo_buffer_printf(&line, "kymo: ");
    kymo_text_append_printable(&line, text, strlen(text));
    kymo_buffer_append(&line, "\n", 1);
    fputs(line.failed ? "kymo: out of memory\n" : kymo_buffer_text(&line), stderr);
}
