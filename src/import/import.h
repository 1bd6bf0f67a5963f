/*
 * Turns a perf.data, or bare Intel PT packets, into a trace, through the parser, unwinder and
 * writer of a live recording.
 *
 * Tasks are named by the file alone. The destination is opened only when there is something to
 * write, and is left a valid trace even if the file turns out to be damaged further on.
 */
#pragma once

#include "import/pt/convert.h"
#include "import/pt/raw.h"
#include "recorder/stream.h"

struct kymo_import_options {
    int fd;
    const char *name;  /* of the input */
    const char *symfs; /* the root of the recording's files, or NULL for this machine's */
    const struct kymo_pt_raw *raw; /* set if the input is bare packets */
    struct kymo_pt_options pt;
    struct kymo_destination *destination;
    /* Is given each line of the summary, and then each notice. They hold outside text. */
    void (*say)(const char *format, ...) KYMO_PRINTF(1, 2);
};

struct kymo_error *kymo_import_perf(const struct kymo_import_options *options);
