/*
 * Makes a recording of what a perf.data says: its buffers, its settings, and its tasks' doings.
 *
 * Ownership: the recording is borrowed. Zero the rest. Threads: one at a time.
 */
#pragma once

#include "import/perf_file.h"
#include "import/pt/recording.h"
#include "sources/perf/mappings.h"

/* Where a ring filled up, and tracing stopped until perf had emptied it. */
struct kymo_pt_truncation {
    uint32_t cpu;
    pid_t tid;
    uint64_t offset;
};

struct kymo_pt_sideband {
    struct kymo_pt_recording *recording;
    KYMO_ARRAY(struct kymo_pt_truncation) truncations;
};

void kymo_pt_sideband_deinit(struct kymo_pt_sideband *sideband);

/* Give it the records in order, each after the catalog and `mappings` have had it. */
void kymo_pt_sideband_apply(struct kymo_pt_sideband *sideband,
                            const struct kymo_perf_record *record, struct kymo_mappings *mappings);

/* After the last record of the recording's file. */
struct kymo_error *kymo_pt_sideband_finish(struct kymo_pt_sideband *sideband);
