/* Finds the subcommand, parses its options and runs it. */
#include <fcntl.h>
#include <string.h>

#include "base/text.h"
#include "cli/command.h"
#include "cli/wiring.h"

static bool wants_help;

static const struct kymo_option help_options[] = {
    { "help", 'h', NULL, "show this help", kymo_option_flag, &wants_help },
    { 0 },
};

static void print_overview(FILE *out)
{
    fputs("kymo: a tracer and flight recorder for Linux\n\n"
          "Usage: kymo COMMAND [OPTION]...\n\n",
          out);
    for (const struct kymo_command *const *command = kymo_commands(); *command; command++)
        fprintf(out, "  %-8s %s\n", (*command)->name, (*command)->summary);
    fputs("\nExamples:\n"
          "  kymo record -- make -j8           record a command into trace.pftrace\n"
          "  kymo report trace.pftrace         see where the time went\n"
          "  kymo watch --dir dumps -p 1234    save the moments before a crash or stall\n\n"
          "'kymo COMMAND --help' explains a command; 'kymo --version' gives the version.\n",
          out);
}

static void print_help(const struct kymo_command *command, const struct kymo_option *const *tables)
{
    printf("Usage: kymo %s %s\n\n", command->name, command->usage);
    const char *description = command->description ? command->description : command->summary;
    printf("%s%s", description, description[strlen(description) - 1] == '\n' ? "" : "\n");

    if (command->uses_sources) {
        printf("\nSources:\n");
        for (const struct kymo_wiring *const *wiring = kymo_wirings(); *wiring; wiring++)
            if ((*wiring)->use == KYMO_WIRING_DEFAULT)
                printf("  %-8s %s\n", (*wiring)->name, (*wiring)->summary);
    }
    printf("\nOptions:\n");
    for (; *tables; tables++)
        kymo_options_print(*tables, stdout);
    if (command->examples)
        printf("\nExamples:\n%s", command->examples);
}

/* argv[0] is the subcommand's name. */
static struct kymo_error *run_command(const struct kymo_command *command, int argc, char **argv,
                                      int *status)
{
    const struct kymo_option *tables[KYMO_COMMAND_TABLES + KYMO_SOURCES_MAX + 2] = { 0 };
    size_t count = 0;
    for (size_t i = 0; i < KYMO_COMMAND_TABLES && command->options[i]; i++)
        tables[count++] = command->options[i];
    for (const struct kymo_wiring *const *wiring = kymo_wirings(); *wiring; wiring++)
        if (command->uses_sources && (*wiring)->options)
            tables[count++] = (*wiring)->options;
    tables[count] = help_options;

    int first;
    struct kymo_error *err = kymo_options_parse(tables, command->runs_command, argc, argv, &first);
    if (err)
        return err;
    if (!wants_help)
        return command->run(argv + first, status);
    print_help(command, tables);
    return NULL;
}

static struct kymo_error *run(int argc, char **argv, int *status)
{
    if (argc < 2) {
        print_overview(stderr);
        *status = KYMO_EXIT_FAILURE;
        return NULL;
    }
    if (strcmp(argv[1], "--version") == 0 || strcmp(argv[1], "-V") == 0) {
        puts("kymo " KYMO_VERSION);
        return NULL;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 ||
        strcmp(argv[1], "help") == 0) {
        if (argc == 2) {
            print_overview(stdout);
            return NULL;
        }
        wants_help = true;
        argc--;
        argv++;
    }

    struct kymo_nearest nearest = { .wanted = argv[1] };
    for (const struct kymo_command *const *command = kymo_commands(); *command; command++) {
        if (strcmp(argv[1], (*command)->name) == 0)
            return run_command(*command, argc - 1, argv + 1, status);
        kymo_nearest_offer(&nearest, (*command)->name);
    }
    return kymo_error_format(KYMO_ERROR_INVALID, "there is no command '%s'; did you mean '%s'?",
                             argv[1], nearest.best);
}

/* A closed standard stream's number must not go to a trace, which messages would then corrupt. */
static void reserve_standard_streams(void)
{
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/dev/null", O_RDONLY | O_CLOEXEC);
}

int main(int argc, char **argv)
{
    reserve_standard_streams();
    int status = 0;
    struct kymo_error *err = run(argc, argv, &status);
    if (!err && (fflush(stdout) != 0 || ferror(stdout)))
        err = kymo_error_from_errno(errno, "cannot write to standard output");
    if (!err)
        return status;
    kymo_say("%s", err->message);
    kymo_error_destroy(err);
    return status ? status : KYMO_EXIT_FAILURE;
}
