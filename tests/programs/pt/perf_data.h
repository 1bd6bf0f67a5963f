/*
 * Writes a perf.data as `perf record -e intel_pt//u` lays one out. Failures end the program.
 */
#pragma once

#include <stdio.h>

#include "base/array.h"
#include "packets.h"

/* perf's clock when the TSC read 0. */
#define TIME_ZERO_NS 5000000000

struct perf_data_options {
    unsigned cpus; /* 0 for a buffer per thread */
    bool is_pipe;
    bool is_cpu_wide; /* of the context switches, as root records them */
    bool untimed_records;
    uint64_t ring_size; /* of which each buffer is a snapshot; 0 if they follow one another */
    const struct packet_options *packets;
};

/* Who a record is about, where and when. */
struct origin {
    int32_t pid, tid, cpu;
    uint64_t ticks;
};

struct perf_data {
    struct perf_data_options options;
    FILE *file;
    struct kymo_buffer build_ids;
    KYMO_ARRAY(uint64_t) index; /* the offset and size of each AUXTRACE record */
};

static inline uint64_t perf_data_ns(uint64_t ticks)
{
    return TIME_ZERO_NS + ticks / TICKS_PER_NS;
}

void perf_data_start(struct perf_data *data, FILE *file, const struct perf_data_options *options);
void perf_data_finish(struct perf_data *data);

/* For a fork, an exit, a name or a mapping. */
void perf_data_note(struct perf_data *data, struct origin origin, const struct path_step *step,
                    const struct path_text *text);

void perf_data_trace_starts(struct perf_data *data, struct origin origin);
void perf_data_switch(struct perf_data *data, struct origin origin, bool is_out);

/* `offset` counts the bytes that buffer number `buffer` has given before. */
void perf_data_trace(struct perf_data *data, struct origin origin, uint32_t buffer, uint64_t offset,
                     const struct kymo_buffer *bytes);
void perf_data_end_round(struct perf_data *data);
