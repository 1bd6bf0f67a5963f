#include "cli/help.h"

const char kymo_overview_examples[] =
    "  kymo record -- make -j8           # record a command into trace.pftrace\n"
    "  kymo report trace.pftrace         # see where the time went\n"
    "  kymo watch --dir dumps -p 1234    # save the moments before a crash or stall\n";

bool kymo_wants_help;

static const struct kymo_option help_options[] = {
    { "help", 'h', NULL, "show this help", kymo_option_flag, &kymo_wants_help },
    { 0 },
};

struct kymo_command_tables kymo_command_tables(const struct kymo_command *command)
{
    struct kymo_command_tables tables = { 0 };
    size_t count = 0;
    for (size_t i = 0; i < KYMO_COMMAND_TABLES && command->options[i]; i++)
        tables.items[count++] = command->options[i];
    for (const struct kymo_wiring *const *wiring = kymo_wirings(); *wiring; wiring++)
        if (command->uses_sources && (*wiring)->options)
            tables.items[count++] = (*wiring)->options;
    tables.items[count] = help_options;
    return tables;
}

void kymo_help_print_overview(FILE *out)
{
    fputs("kymo: " KYMO_TAGLINE "\n\nUsage: kymo COMMAND [OPTION]...\n\n", out);
    for (const struct kymo_command *const *command = kymo_commands(); *command; command++)
        fprintf(out, "  %-8s %s\n", (*command)->name, (*command)->summary);
    fprintf(out, "\nExamples:\n%s\n", kymo_overview_examples);
    fputs("'kymo COMMAND --help' explains a command; 'kymo --version' gives the version.\n", out);
}

void kymo_help_print(const struct kymo_command *command, FILE *out)
{
    fprintf(out, "Usage: kymo %s %s\n\n", command->name, command->usage);
    const char *description = command->description ? command->description : command->summary;
    fprintf(out, "%s%s", description, description[strlen(description) - 1] == '\n' ? "" : "\n");

    if (command->uses_sources) {
        fputs("\nSources:\n", out);
        for (const struct kymo_wiring *const *wiring = kymo_wirings(); *wiring; wiring++)
            if ((*wiring)->use == KYMO_WIRING_DEFAULT)
                fprintf(out, "  %-8s %s\n", (*wiring)->name, (*wiring)->summary);
    }
    fputs("\nOptions:\n", out);
    const struct kymo_command_tables tables = kymo_command_tables(command);
    for (size_t i = 0; tables.items[i]; i++)
        kymo_options_print(tables.items[i], out);
    if (command->examples)
        fprintf(out, "\nExamples:\n%s", command->examples);
}
