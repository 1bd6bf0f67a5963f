/*
 * Writes what a query selects of a trace in other tools' formats. docs/export.md describes them.
 *
 * Ownership: an export borrows all but its summary. Threads: one at a time.
 */
#pragma once

#include "analysis/summary.h"

struct kymo_export {
    const struct kymo_query *query;
    int fd;
    const char *name; /* of the output, for messages */
    bool of_waits;    /* a profile is of time blocked, not of CPU samples */

    /* Starts zeroed; deinitialise it whatever the result. Filled enough to give its notices. */
    struct kymo_summary summary;
    bool was_present; /* the database already held this selection, so nothing was added */
};

/* Only reads, for the errors and notices that any export would give. */
struct kymo_error *kymo_export_check(struct kymo_export *export);

struct kymo_error *kymo_export_pprof(struct kymo_export *export);
struct kymo_error *kymo_export_folded(struct kymo_export *export);
struct kymo_error *kymo_export_json(struct kymo_export *export);

/* Its output starts with this empty packet, which tells it from a recording. */
#define KYMO_EXPORT_PERFETTO_START "\n\x02\x50\x01"
struct kymo_error *kymo_export_perfetto(struct kymo_export *export);

/* Adds to the file, which is empty or an earlier export: all or nothing. Needs KYMO_SQLITE. */
struct kymo_error *kymo_export_sqlite(struct kymo_export *export);
