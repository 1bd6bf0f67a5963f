/*
 * The file that an export or a page goes to.
 *
 * It is private, as a trace is, and never one of the traces being read. An existing file is
 * replaced only if it is of the same kind, and only once the new one is whole. One at a time.
 */
#pragma once

#include "analysis/summary.h"

struct kymo_export_kind {
    const char *noun;      /* "a pprof profile" */
    const char *signature; /* an extended regular expression for the start of such a file */
    bool is_text;          /* a terminal can show it */
    bool is_added_to;      /* an existing file is opened to be changed, not replaced */
};

struct kymo_export_file {
    int fd;
    const char *name;

    /* Private. */
    int dir;
    char *base;      /* its name in `dir` */
    char *temporary; /* the name to remove unless it is committed, or NULL */
    bool replaces;
};

/*
 * With no `path` it is standard output. `traces` ends with NULL. Deinitialise it whatever the
 * result, which removes a file that was not committed.
 */
struct kymo_error *kymo_export_file_init(struct kymo_export_file *file, const char *path,
                                         const struct kymo_export_kind *kind,
                                         const char *const *traces);
struct kymo_error *kymo_export_file_commit(struct kymo_export_file *file);
void kymo_export_file_deinit(struct kymo_export_file *file);

/* Prints, for the trace at `summary->path`, each reason why its figures are less than whole. */
void kymo_export_say_notices(const struct kymo_summary *summary);

/* Does all of that for the summary's HTML page. */
struct kymo_error *kymo_export_file_save_html(const char *path, const struct kymo_summary *summary);
