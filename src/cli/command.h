/* A subcommand. Each commands/NAME.c defines kymo_command_NAME, and the build lists them. */
#pragma once

#include "cli/options.h"

/* The exit status when kymo itself fails, as for env and timeout. */
#define KYMO_EXIT_FAILURE 125

#define KYMO_COMMAND_TABLES 4

struct kymo_command {
    const char *name;
    unsigned rank;           /* its place in --help */
    const char *usage;       /* what follows "kymo NAME" */
    const char *summary;     /* one line */
    const char *description; /* paragraphs, wrapped */
    const char *examples;    /* lines, indented by two */
    const struct kymo_option *options[KYMO_COMMAND_TABLES];
    bool runs_command; /* its operands are a command, whose options are not kymo's */
    bool uses_sources; /* it also takes the options of every source */
    /* `operands` ends with NULL. `*status` starts as 0; left so, an error makes it 125. */
    struct kymo_error *(*run)(char **operands, int *status);
};

/* Every subcommand, by rank; ends with NULL. */
const struct kymo_command *const *kymo_commands(void);

/* Prints "kymo: " and one line to standard error, with control characters escaped. */
void kymo_say(const char *format, ...) KYMO_PRINTF(1, 2);

/* The same, but indented in place of "kymo: ". */
void kymo_say_more(const char *format, ...) KYMO_PRINTF(1, 2);

/* For a service, which a stuck log must not stop: from now on, those two count what does not fit.
 */
void kymo_say_without_waiting(void);

/* Prints one line to standard output, escaped likewise. */
void kymo_print_line(const char *format, ...) KYMO_PRINTF(1, 2);
