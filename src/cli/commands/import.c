/* kymo import: makes a trace of a perf.data, or of bare Intel PT packets. */
#include <fcntl.h>

#include "cli/command.h"
#include "cli/launch.h"
#include "cli/target_options.h"
#include "cli/trace_file.h"
#include "import/import.h"

static const char *output, *symfs, *packets;
static struct kymo_strings images;
static struct kymo_pt_raw raw;
static uint64_t threads, min_duration_ns;

static const struct kymo_option options[] = {
    { "output", 'o', "TRACE", "write there (default: trace.pftrace, or the next free name)",
      kymo_option_text, &output },
    { "symfs", 0, "DIR", "look for the recording's programs and libraries under DIR, not /",
      kymo_option_text, &symfs },
    { "min-duration", 0, "TIME", "Intel PT: leave out calls that are shorter", kymo_option_duration,
      &min_duration_ns },
    { "threads", 0, "N", "Intel PT: decode on N threads (default: one for each CPU)",
      kymo_option_count, &threads },
    { "pt", 0, "FILE", "read bare Intel PT packets in place of a perf.data", kymo_option_text,
      &packets },
    { "image", 0, "ELF[@ADDRESS]", "with --pt: code that ran, and where it lay (repeatable)",
      kymo_option_texts, &images },
    { "cpu", 0, "F/M/S", "with --pt: the CPU's family, model and stepping, for its errata",
      kymo_option_text, &raw.cpu },
    { "tsc-mhz", 0, "N", "with --pt: the rate of the time stamp counter", kymo_option_text,
      &raw.tsc_mhz },
    { "mtc-period", 0, "N", "with --pt: as in perf's mtc_period", kymo_option_text,
      &raw.mtc_period },
    { "tsc-ctc-ratio", 0, "N/D", "with --pt: EBX/EAX of CPUID leaf 0x15", kymo_option_text,
      &raw.tsc_ctc_ratio },
    { 0 },
};

static struct kymo_error *check_usage(char **operands)
{
    const char *fault = NULL;
    if (packets && (operands[0] || symfs))
        fault = "--pt takes the place of a perf.data, and --image that of --symfs";
    else if (packets && !images.count)
        fault = "--pt needs the code that ran; name each file with --image";
    else if (!packets && (!operands[0] || operands[1]))
        fault = "name one perf.data, or - for standard input";
    else if (!packets &&
             (images.count || raw.cpu || raw.tsc_mhz || raw.mtc_period || raw.tsc_ctc_ratio))
        fault = "a perf.data describes its own code, CPU and clocks; those options go with --pt";
    if (threads > KYMO_PT_THREADS_MAX)
        return kymo_error_format(KYMO_ERROR_LIMIT, "--threads: give at most %d",
                                 KYMO_PT_THREADS_MAX);
    return fault ? kymo_error_format(KYMO_ERROR_INVALID, "%s", fault) : NULL;
}

static struct kymo_error *run(char **operands, KYMO_UNUSED int *status)
{
    struct kymo_error *err = check_usage(operands);
    if (err)
        return err;
    /* libipt opens a file whenever it maps it, so each that the trace uses is kept open. */
    kymo_launch_raise_descriptor_limit();
    const char *path = packets ? packets : operands[0];
    bool is_stdin = strcmp(path, "-") == 0;
    const char *name = is_stdin ? "standard input" : path;
    KYMO_AUTO_CLOSE int fd = is_stdin ? dup(STDIN_FILENO) : open(name, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return kymo_error_from_errno(errno, "cannot open %s", name);
    struct kymo_user user;
    err = kymo_user_resolve(&user);
    if (err)
        return err;

    KYMO_AUTO(kymo_trace_file_deinit) struct kymo_trace_file file;
    err = kymo_trace_file_init(&file, output, false, &user);
    raw.images = images.items;
    raw.image_count = images.count;
    struct kymo_import_options import = {
        .fd = fd,
        .name = name,
        .symfs = symfs,
        .raw = packets ? &raw : NULL,
        .pt = { .threads = (unsigned)threads, .min_duration_ns = min_duration_ns },
        .destination = &file.destination,
        .say = kymo_say,
    };
    return err ? err : kymo_import_perf(&import);
}

const struct kymo_command kymo_command_import = {
    .name = "import",
    .rank = 36,
    .usage = "[OPTION]... PERF_DATA | --pt FILE --image ELF[@ADDRESS]...",
    .summary = "make a trace of a recording by perf",
    .description =
        "Makes a trace of the samples, stacks, names and context switches in a perf.data,\n"
        "in file or pipe format, compressed or not. Intel PT, in a perf.data or as bare\n"
        "packets, becomes a slice for every function call.\n",
    .examples = "  kymo import perf.data -o trace.pftrace\n"
                "  perf record -g -o - -- make | kymo import -\n"
                "  kymo import --symfs /mnt/server-root server.data\n"
                "  perf record -e intel_pt//u -- ./server && kymo import perf.data\n"
                "  kymo import --pt pt.bin --image ./hello --cpu 6/85/4\n",
    .options = { options },
    .run = run,
};
