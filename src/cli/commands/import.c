/* kymo import: makes a trace of a perf.data. */
#include <fcntl.h>

#include "cli/command.h"
#include "cli/target_options.h"
#include "cli/trace_file.h"
#include "import/import.h"

static const char *output, *symfs;

static const struct kymo_option options[] = {
    { "output", 'o', "TRACE", "write there (default: trace.pftrace, or the next free name)",
      kymo_option_text, &output },
    { "symfs", 0, "DIR", "look for the recording's programs and libraries under DIR, not /",
      kymo_option_text, &symfs },
    { 0 },
};

static struct kymo_error *run(char **operands, KYMO_UNUSED int *status)
{
    if (!operands[0] || operands[1])
        return kymo_error_format(KYMO_ERROR_INVALID, "name one perf.data, or - for standard input");
    bool is_stdin = strcmp(operands[0], "-") == 0;
    const char *name = is_stdin ? "standard input" : operands[0];
    KYMO_AUTO_CLOSE int fd = is_stdin ? dup(STDIN_FILENO) : open(name, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return kymo_error_from_errno(errno, "cannot open %s", name);
    struct kymo_user user;
    struct kymo_error *err = kymo_user_resolve(&user);
    if (err)
        return err;

    KYMO_AUTO(kymo_trace_file_deinit) struct kymo_trace_file file;
    err = kymo_trace_file_init(&file, output, false, &user);
    struct kymo_import_options import = {
        .fd = fd, .name = name, .symfs = symfs, .destination = &file.destination, .say = kymo_say
    };
    return err ? err : kymo_import_perf(&import);
}

const struct kymo_command kymo_command_import = {
    .name = "import",
    .rank = 36,
    .usage = "[-o TRACE] [--symfs DIR] PERF_DATA",
    .summary = "make a trace of a recording by perf",
    .description =
        "Makes a trace of the samples, stacks, names and context switches in a perf.data,\n"
        "in file or pipe format, compressed or not. Intel PT is not decoded.\n",
    .examples = "  kymo import perf.data -o trace.pftrace\n"
                "  perf record -g -o - -- make | kymo import -\n"
                "  kymo import --symfs /mnt/server-root server.data\n",
    .options = { options },
    .run = run,
};
