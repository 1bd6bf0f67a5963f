/*
 * Turns an Intel PT recording into a slice for every call (docs/intel-pt.md).
 *
 *   streams --cut--> pieces --decode--> paths --stitch--> spool --encode--> trace
 *
 * Decoding and encoding are shared among threads; the trace does not depend on how many.
 */
#pragma once

#include "import/pt/recording.h"
#include "recorder/output.h"

#define KYMO_PT_THREADS_MAX 256

struct kymo_pt_options {
    unsigned threads;         /* 0 for one on each CPU that kymo may use */
    uint64_t min_duration_ns; /* shorter slices are left out */
    uint64_t piece_size;      /* 0 for the default */
};

struct kymo_pt_summary {
    uint64_t instructions, calls, gaps;
    uint64_t first_ns, last_ns;
    uint64_t too_deep; /* slices left out, which only writing counts */
    bool has_sync_point, is_timed;
};

struct kymo_pt_conversion;

/*
 * Decodes all of the recording, which must outlive the conversion. Times that are only instruction
 * counts start at `start_ns`. Destroy `*out` even after a failure.
 */
struct kymo_error *kymo_pt_convert(struct kymo_pt_recording *recording,
                                   const struct kymo_pt_options *options, uint64_t start_ns,
                                   struct kymo_pt_summary *summary,
                                   struct kymo_pt_conversion **out);
void kymo_pt_conversion_destroy(struct kymo_pt_conversion *conversion);

struct kymo_error *kymo_pt_conversion_write(struct kymo_pt_conversion *conversion,
                                            struct kymo_output *output,
                                            struct kymo_pt_summary *summary);
