#include "cli/status_line.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#define SAVE "\0337"
#define RESTORE "\0338"
#define MAKE_ROOM "\033D\033[A" /* down, which scrolls on the last row, and back up */
#define SCROLL_TO_ROW "\033[1;%ur"
#define SCROLL_ALL "\033[r"
#define CLEAR_ROW "\033[%u;1H\033[2K"
#define REVERSE "\033[0;7m"

/* The terminal's size, or no rows if the line may not be shown. */
static struct winsize usable_size(void)
{
    const char *kind = getenv("TERM");
    struct termios modes;
    struct winsize size;
    if (kind && strcmp(kind, "dumb") != 0 && tcgetpgrp(STDERR_FILENO) == getpgrp() &&
        tcgetattr(STDERR_FILENO, &modes) == 0 && modes.c_lflag & ICANON &&
        ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 2)
        return size;
    return (struct winsize){ 0 };
}

void kymo_status_line_show(struct kymo_status_line *line, const char *text)
{
    struct winsize size = usable_size();
    if (line->row != size.ws_row)
        kymo_status_line_hide(line);
    if (!size.ws_row)
        return;
    /* One write, so that the command's output cannot land in the middle. */
    fprintf(stderr, "%s" SAVE SCROLL_TO_ROW CLEAR_ROW REVERSE "%.*s" RESTORE,
            line->row ? "" : MAKE_ROOM, size.ws_row - 1U, size.ws_row, size.ws_col - 1, text);
    line->row = size.ws_row;
}

void kymo_status_line_hide(struct kymo_status_line *line)
{
    if (line->row)
        fprintf(stderr, SAVE SCROLL_ALL CLEAR_ROW RESTORE, line->row);
    line->row = 0;
}
