/*
 * What kymo says of itself. --help, the man pages and completion are all made from these and from
 * each struct kymo_command.
 */
#pragma once

#include "cli/command.h"
#include "cli/wiring.h"

#define KYMO_TAGLINE "a tracer and flight recorder for Linux"

/* Lines, indented by two. */
extern const char kymo_overview_examples[];

/* Set by --help. */
extern bool kymo_wants_help;

/* Every table that a command takes: its own, its sources' and --help. Ends with NULL. */
struct kymo_command_tables {
    const struct kymo_option *items[KYMO_COMMAND_TABLES + KYMO_SOURCES_MAX + 2];
};

struct kymo_command_tables kymo_command_tables(const struct kymo_command *command);

void kymo_help_print_overview(FILE *out);
void kymo_help_print(const struct kymo_command *command, FILE *out);
