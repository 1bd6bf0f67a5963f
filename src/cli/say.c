#include <poll.h>
#include <stdarg.h>

#include "base/text.h"
#include "base/units.h"
#include "cli/command.h"

#define PATIENCE_MS 200

static bool may_drop;
static uint64_t dropped;

void kymo_say_without_waiting(void)
{
    may_drop = true;
}

/* Waits only once for each stall. */
static bool has_room(void)
{
    struct pollfd out = { .fd = STDERR_FILENO, .events = POLLOUT };
    if (may_drop && poll(&out, 1, dropped ? 0 : PATIENCE_MS) == 0) {
        dropped++;
        return false;
    }
    if (dropped)
        fprintf(stderr, "kymo: messages dropped while nothing read them: %s\n",
                kymo_count_format(dropped).text);
    dropped = 0;
    return true;
}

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
    if (has_room())
        print(stderr, "kymo: ", format, args);
    va_end(args);
}

void kymo_say_more(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    if (has_room())
        print(stderr, "  ", format, args);
    va_end(args);
}

void kymo_print_line(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    print(stdout, "", format, args);
    va_end(args);
}
