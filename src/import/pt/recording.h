/*
 * An Intel PT recording that is ready to decode: how the hardware was set, and what it wrote.
 *
 * Threads: build it on one; after that any may read it.
 */
#pragma once

#include "import/perf_file.h"
#include "import/pt/stream.h"
#include "import/pt/tasks.h"

/* Later times are damage, and are moved back to this one so that sums cannot overflow. */
#define KYMO_PT_LATEST_NS (UINT64_C(1) << 61)

struct kymo_pt_cpu {
    uint16_t family; /* 0 if it is not known */
    uint8_t model, stepping;
};

struct kymo_pt_clock {
    /* A time is `zero_ns` + (TSC * `multiplier` >> `shift`). With no multiplier, it is the TSC. */
    uint64_t zero_ns, multiplier;
    uint8_t shift;
    uint32_t tsc_ticks, crystal_ticks; /* in the same time: CPUID leaf 0x15; 0 if not known */
    uint8_t mtc_period;                /* an MTC packet comes every 2^N crystal ticks */
    uint8_t nominal_ratio;             /* of the TSC to the bus clock; 0 if not known */
};

struct kymo_pt_recording {
    struct kymo_pt_cpu cpu;
    struct kymo_pt_clock clock;
    bool hides_kernel;  /* the kernel may have been traced, and its code is not at hand */
    bool tasks_untimed; /* the tasks' changes have no times that can be compared with the TSC */
    KYMO_ARRAY(struct kymo_pt_stream) streams;
    struct kymo_pt_tasks tasks;
    const struct kymo_perf_file *file; /* that holds the streams' bytes, or NULL */
};

void kymo_pt_recording_deinit(struct kymo_pt_recording *recording);

/* Call it for each piece that has been read, to keep little of a large file in memory. */
void kymo_pt_recording_pass(const struct kymo_pt_recording *recording, size_t piece);

/* The time of a packet's TSC. */
uint64_t kymo_pt_time_ns(const struct kymo_pt_clock *clock, const struct kymo_pt_stream *stream,
                         uint64_t tsc);
