/*
 * A live line at the bottom of the terminal. The rest of the screen scrolls above it, so the
 * command's own output stays intact. It stays away unless standard error is a terminal, kymo is
 * in the foreground, and no program has taken the screen over.
 */
#pragma once

/* A zeroed one is hidden. */
struct kymo_status_line {
    unsigned row; /* where it is shown, or 0 */
};

/* `text` is plain ASCII. */
void kymo_status_line_show(struct kymo_status_line *line, const char *text);
void kymo_status_line_hide(struct kymo_status_line *line);
