/*
 * A recorder with no threads, for targets that feed a source. Each block is encoded as it is
 * published, and at the end the trace must be one that the reader takes whole.
 */
#pragma once

#include "fuzz/support/fuzz.h"
#include "recorder/output.h"

/* The target's process. */
#define FUZZ_PID 100

struct fuzz_stage {
    struct kymo_recorder *recorder;
    struct kymo_target target;
    /* Each block takes the lowest bit. If that is set, the block is left out, as by eviction. */
    uint64_t evictions;

    /* Private. */
    struct kymo_sink sink;
    struct kymo_rules rules;
    struct kymo_preamble preamble;
    struct kymo_source *sources[KYMO_SOURCES_MAX];
    struct kymo_output output;
    struct fuzz_file file;
};

/* `rules` are as for --on, and end with NULL. With any, it is a flight recorder. */
void fuzz_stage_init(struct fuzz_stage *stage, const char *const *rules);

/* Takes the source, which may be NULL, and starts it. */
void fuzz_stage_add(struct fuzz_stage *stage, struct kymo_source *source);
void fuzz_stage_start(struct fuzz_stage *stage);

/* Lets a tick pass, and has each source drained and reduced. */
void fuzz_stage_flush(struct fuzz_stage *stage, enum kymo_flush flush);

/* Flushes for the last time, checks the trace, and destroys everything. */
void fuzz_stage_finish(struct fuzz_stage *stage);

/* Checks a trace that kymo wrote. Returns how many of its events the reader had to skip. */
uint64_t fuzz_check_trace(const struct fuzz_file *file);
