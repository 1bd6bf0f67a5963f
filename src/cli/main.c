/* Finds the subcommand, parses its options and runs it. */
#include <event2/event.h>
#include <fcntl.h>
#include <string.h>

#include "base/shortage.h"
#include "base/text.h"
#include "cli/complete.h"
#include "cli/help.h"
#include "cli/launch.h"

/* argv[0] is the subcommand's name. */
static struct kymo_error *run_command(const struct kymo_command *command, int argc, char **argv,
                                      int *status)
{
    const struct kymo_command_tables tables = kymo_command_tables(command);
    int first;
    struct kymo_error *err =
        kymo_options_parse(tables.items, command->runs_command, argc, argv, &first);
    if (err)
        return err;
    if (!kymo_wants_help)
        return command->run(argv + first, status);
    kymo_help_print(command, stdout);
    return NULL;
}

static struct kymo_error *run(int argc, char **argv, int *status)
{
    if (argc < 2) {
        kymo_help_print_overview(stderr);
        *status = KYMO_EXIT_FAILURE;
        return NULL;
    }
    if (strcmp(argv[1], "--version") == 0 || strcmp(argv[1], "-V") == 0) {
        puts("kymo " KYMO_VERSION);
        return NULL;
    }
    if (strcmp(argv[1], "--complete") == 0) {
        kymo_complete(argv + 2, (size_t)argc - 2);
        return NULL;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 ||
        strcmp(argv[1], "help") == 0) {
        if (argc == 2) {
            kymo_help_print_overview(stdout);
            return NULL;
        }
        kymo_wants_help = true;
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

static void on_libevent_message(KYMO_UNUSED int severity, const char *message)
{
    kymo_say("libevent: %s", message);
}

/* libevent would exit with 1, which passes for the status of a command. */
static void on_libevent_failure(KYMO_UNUSED int code)
{
    _exit(KYMO_EXIT_FAILURE);
}

int main(int argc, char **argv)
{
    reserve_standard_streams();
    event_set_mem_functions(malloc, realloc, free); /* ours: see allocations.c */
    event_set_log_callback(on_libevent_message);
    event_set_fatal_callback(on_libevent_failure);
    int status = 0;
    struct kymo_error *err = run(argc, argv, &status);
    if (!err && (fflush(stdout) != 0 || ferror(stdout)))
        err = kymo_error_from_errno(errno, "cannot write to standard output");
    if (!err && kymo_shortage_count())
        fprintf(stderr, "kymo: " KYMO_SHORTAGE_FORMAT "\n", kymo_shortage_since(0));
    if (!err) {
        kymo_launch_share_interrupt(status);
        return status;
    }
    kymo_say("%s", err->message);
    kymo_error_destroy(err);
    return status ? status : KYMO_EXIT_FAILURE;
}
