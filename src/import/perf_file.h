/*
 * A perf.data, in file or pipe format: its bytes, its events, and what it says of its machine.
 *
 * A file has its description around the records, and opening reads all of it. A pipe has it among
 * them, so it grows as they are given to kymo_perf_file_learn().
 *
 * Threads: one at a time.
 */
#pragma once

#include <sys/utsname.h>

#include "base/map.h"
#include "image/binary.h"
#include "sources/perf/event.h"
#include "sources/perf/record.h"

#define KYMO_PERF_FILE_MAX_EVENTS 4096

/* The records that perf itself adds to the kernel's. */
enum kymo_perf_tool_record {
    KYMO_PERF_RECORD_ATTR = 64,
    KYMO_PERF_RECORD_TRACING_DATA = 66,
    KYMO_PERF_RECORD_BUILD_ID = 67,
    KYMO_PERF_RECORD_FINISHED_ROUND = 68,
    KYMO_PERF_RECORD_AUXTRACE_INFO = 70,
    KYMO_PERF_RECORD_AUXTRACE = 71,
    KYMO_PERF_RECORD_EVENT_UPDATE = 78,
    KYMO_PERF_RECORD_FEATURE = 80,
    KYMO_PERF_RECORD_COMPRESSED = 81,
    KYMO_PERF_RECORD_COMPRESSED2 = 83,
};

struct kymo_perf_file {
    struct kymo_cursor bytes, records;
    bool is_pipe;
    bool records_are_cut; /* the file ends before they do, or never said where that is */
    bool is_truncated;    /* anywhere */
    bool has_intel_pt, has_hardware_trace;
    struct kymo_perf_events events;
    struct utsname system; /* a field is empty if the file does not tell */

    /* Private. */
    struct kymo_map event_numbers;    /* by id: 1 + the index */
    struct kymo_map build_id_numbers; /* by the hash of a path, likewise */
    KYMO_ARRAY(struct kymo_build_id) build_ids;
};

/* What cannot be mapped is first copied to a temporary file. Deinit even after a failure. */
struct kymo_error *kymo_perf_file_init(struct kymo_perf_file *file, int fd);
void kymo_perf_file_deinit(struct kymo_perf_file *file);

/* Takes in one of perf's own records, header included. It ignores those that describe nothing. */
struct kymo_error *kymo_perf_file_learn(struct kymo_perf_file *file, struct kymo_cursor record);

/* The index of the event with this id, or SIZE_MAX. */
size_t kymo_perf_file_event(const struct kymo_perf_file *file, uint64_t id);

/* NULL if the file lists none for this path. Borrowed until it next learns. */
const struct kymo_build_id *kymo_perf_file_build_id(const struct kymo_perf_file *file,
                                                    const char *path);
