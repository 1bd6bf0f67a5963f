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

/* The words of an AUXTRACE_INFO record for Intel PT. Older versions of perf write fewer. */
enum kymo_perf_pt_info {
    KYMO_PERF_PT_EVENT_TYPE,
    KYMO_PERF_PT_TIME_SHIFT,
    KYMO_PERF_PT_TIME_MULTIPLIER,
    KYMO_PERF_PT_TIME_ZERO,
    KYMO_PERF_PT_HAS_TIME_ZERO,
    KYMO_PERF_PT_SNAPSHOT = 8,
    KYMO_PERF_PT_PER_CPU,
    KYMO_PERF_PT_MTC_PERIOD_BITS = 11, /* in the event's config */
    KYMO_PERF_PT_TSC_TICKS,
    KYMO_PERF_PT_CRYSTAL_TICKS,
    KYMO_PERF_PT_NOMINAL_RATIO = 15,
    KYMO_PERF_PT_INFO_WORDS,
};

/* A buffer of a hardware trace. */
struct kymo_perf_aux {
    struct kymo_cursor bytes;
    uint64_t offset;    /* in all that went through its ring */
    uint64_t reference; /* the TSC when perf saved it */
    pid_t tid;
    uint32_t cpu;
};

struct kymo_perf_file {
    struct kymo_cursor bytes, records;
    bool is_pipe;
    bool records_are_cut; /* the file ends before they do, or never said where that is */
    bool is_truncated;    /* anywhere */
    bool has_intel_pt, has_hardware_trace;
    struct kymo_perf_events events;
    struct utsname system;      /* a field is empty if the file does not tell */
    unsigned long intel_cpu[3]; /* family, model and stepping, or 0 */
    uint64_t pt_info[KYMO_PERF_PT_INFO_WORDS];
    KYMO_ARRAY(struct kymo_perf_aux) aux;

    /* Private. */
    struct kymo_map event_numbers;    /* by id: 1 + the index */
    struct kymo_map build_id_numbers; /* by the hash of a path, likewise */
    KYMO_ARRAY(struct kymo_build_id) build_ids;
};

/* What cannot be mapped is first copied to a temporary file. Deinit even after a failure. */
struct kymo_error *kymo_perf_file_init(struct kymo_perf_file *file, int fd);
void kymo_perf_file_deinit(struct kymo_perf_file *file);

/* Likewise for a file that is no perf.data: it has only its bytes. */
struct kymo_error *kymo_perf_file_init_bare(struct kymo_perf_file *file, int fd);

/* Lets go of the pages that have been read, which come back when needed. Safe on any thread. */
void kymo_perf_file_release(const struct kymo_perf_file *file);

/* Takes in an AUXTRACE record and what there is of its buffer, both in the file's own bytes. */
struct kymo_error *kymo_perf_file_add_aux(struct kymo_perf_file *file, struct kymo_cursor bytes);

/* Takes in one of perf's own records, header included. It ignores those that describe nothing. */
struct kymo_error *kymo_perf_file_learn(struct kymo_perf_file *file, struct kymo_cursor record);

/* The index of the event with this id, or SIZE_MAX. */
size_t kymo_perf_file_event(const struct kymo_perf_file *file, uint64_t id);

/* NULL if the file lists none for this path. Borrowed until it next learns. */
const struct kymo_build_id *kymo_perf_file_build_id(const struct kymo_perf_file *file,
                                                    const char *path);
