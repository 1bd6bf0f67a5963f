/* Packs one CPU's scheduling events into blocks. No system calls. */
#pragma once

#include "base/map.h"
#include "sources/sched/block.h"

/* Small enough for history to be dropped finely, and large enough for the tasks to cost little. */
#define KYMO_LANE_FULL_BYTES (48 * KYMO_KIB)

/* Set `cpu`, and zero the rest. */
struct kymo_lane {
    unsigned cpu;
    uint64_t events, lost; /* since the last block */
    bool after_gap;
    struct kymo_sched_task running; /* brought in by the last switch */
    uint64_t running_since_ns;      /* 0 before the first switch, and after a gap */
    struct kymo_buffer records;
    KYMO_ARRAY(struct kymo_sched_task) tasks; /* an empty name is yet to be looked up */

    /* Private. */
    struct kymo_map places; /* tid to 1 + the latest of its places in `tasks` */
    uint32_t recent[64];    /* the same by a tid's low bits, unchecked */
    uint64_t first_ns, last_ns, number, opened_since_ns;
};

void kymo_lane_deinit(struct kymo_lane *lane);

void kymo_lane_switch(struct kymo_lane *lane, const struct kymo_switch *event);
void kymo_lane_waking(struct kymo_lane *lane, const struct kymo_waking *event);

/* Marks a gap. Seal the lane first if it has events. */
void kymo_lane_lose(struct kymo_lane *lane, uint64_t events);

/*
 * Makes a block of what has gathered, at `time_ns` if that is no event, and starts the next. Out of
 * memory, it returns NULL and the next block reports the loss.
 */
struct kymo_block *kymo_lane_seal(struct kymo_lane *lane, uint64_t time_ns);
