/*
 * Keeps the slices of every thread, a few bytes each, in a temporary file until all are known.
 *
 * A trace that starts deep in a stack shows its callers only as it returns into them, yet their
 * slices must be written first. So a stretch of slices opens with a list that grows later.
 *
 * Threads: write on one. After the last flush, any may play chunks.
 */
#pragma once

#include "base/error.h"
#include "base/varint.h"
#include "import/pt/functions.h"

/* A step is a time delta and then one of these, with a number above it. */
enum kymo_pt_step {
    KYMO_PT_STEP_END,
    KYMO_PT_STEP_BEGIN,
    KYMO_PT_STEP_CALLERS,
};

#define KYMO_PT_STEP_BITS 2

/* How many slices are open, but for the callers of the stretch, which are not all known yet. */
struct kymo_pt_level {
    uint64_t stretch; /* its number plus 1, or 0 */
    int64_t open;     /* begins less ends since it started */
};

/* One thread's steps since the last flush. Zero it, set its track, and do not move it. */
struct kymo_pt_lane {
    uint64_t track_uuid;
    struct kymo_buffer steps;
    uint64_t time_ns; /* of the last of them, or 0 */
    struct kymo_pt_level before, after;
};

struct kymo_pt_chunk {
    uint64_t offset, size;
    uint64_t settled_ns; /* later chunks have nothing before it but the ends and long slices */
};

struct kymo_pt_caller {
    uint32_t name, inner; /* `inner` is the number of the caller that it called, or 0 */
    uint32_t count;       /* of it and those inside it */
};

struct kymo_pt_spool {
    KYMO_ARRAY(struct kymo_pt_chunk) chunks;
    KYMO_ARRAY(const char *) names; /* by number, less 1 */
    size_t waiting;                 /* steps since the last flush */

    /* Private. */
    int fd;
    uint64_t size;
    bool failed;
    KYMO_ARRAY(struct kymo_pt_lane *) lanes;   /* that have steps */
    KYMO_ARRAY(struct kymo_pt_caller) callers; /* by number, less 1 */
    KYMO_ARRAY(uint32_t) outermost;            /* by stretch: a caller's number, or 0 */
    struct kymo_buffer chunk;
};

/* Deinit even after a failure. */
struct kymo_error *kymo_pt_spool_init(struct kymo_pt_spool *spool);
void kymo_pt_spool_deinit(struct kymo_pt_spool *spool);

/* These two are for the inline functions. */
void kymo_pt_spool_name(struct kymo_pt_spool *spool, struct kymo_pt_function *function);
void kymo_pt_spool_enlist(struct kymo_pt_spool *spool, struct kymo_pt_lane *lane);

/* A lane's times never go back. */
static inline void kymo_pt_spool_step(struct kymo_pt_spool *spool, struct kymo_pt_lane *lane,
                                      uint64_t time_ns, enum kymo_pt_step step, uint64_t number)
{
    if (KYMO_UNLIKELY(!lane->steps.size))
        kymo_pt_spool_enlist(spool, lane);
    uint8_t *at = kymo_buffer_reserve(&lane->steps, 2 * KYMO_VARINT_MAX);
    if (KYMO_UNLIKELY(!at))
        return;
    at = kymo_varint_put(at, time_ns - lane->time_ns);
    kymo_buffer_advance_to(&lane->steps, kymo_varint_put(at, number << KYMO_PT_STEP_BITS | step));
    lane->time_ns = time_ns;
    lane->after.open += (step == KYMO_PT_STEP_BEGIN) - (step == KYMO_PT_STEP_END);
    spool->waiting++;
}

static inline void kymo_pt_spool_begin(struct kymo_pt_spool *spool, struct kymo_pt_lane *lane,
                                       uint64_t time_ns, struct kymo_pt_function *function)
{
    if (KYMO_UNLIKELY(!function->number))
        kymo_pt_spool_name(spool, function);
    kymo_pt_spool_step(spool, lane, time_ns, KYMO_PT_STEP_BEGIN, function->number);
}

/* Starts a stretch, and returns its number. */
size_t kymo_pt_spool_start_stretch(struct kymo_pt_spool *spool, struct kymo_pt_lane *lane,
                                   uint64_t time_ns);

/* Begins a slice at the start of a stretch, around all that the stretch has so far. */
void kymo_pt_spool_add_caller(struct kymo_pt_spool *spool, size_t stretch,
                              struct kymo_pt_function *function);

/* Makes a chunk of the lanes' steps. It reports any failure since the last flush. */
struct kymo_error *kymo_pt_spool_flush(struct kymo_pt_spool *spool, uint64_t settled_ns);

struct kymo_pt_player {
    void (*start_track)(void *context, uint64_t track_uuid);
    /* `name` is a number, or 0 for the end of a slice. The first delta on a track is from 0. */
    void (*step)(void *context, uint64_t delta_ns, uint32_t name);
    void *context;
};

/* Slices that are deeper than KYMO_SLICE_DEPTH_MAX are left out, and added to `*too_deep`. */
struct kymo_error *kymo_pt_spool_play(const struct kymo_pt_spool *spool, size_t chunk,
                                      const struct kymo_pt_player *player, uint64_t *too_deep);
