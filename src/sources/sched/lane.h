/* Packs one CPU's scheduling events into blocks. No system calls. */
#pragma once

#include "base/map.h"
#include "sources/sched/packed.h"

/* Small enough for history to be dropped finely, and large enough for the tasks to cost little. */
#define KYMO_LANE_FULL_BYTES (60 * KYMO_KIB)

/* Set `cpu`, and zero the rest. */
struct kymo_lane {
    unsigned cpu;
    uint64_t events, lost; /* since the last block */
    uint64_t breaks;       /* ever: switches from another thread than the last one brought in */
    bool after_gap;
    pid_t running_tid;         /* brought in by the last switch */
    uint64_t running_since_ns; /* 0 before the first switch, and after a gap */

    /* Private. */
    struct kymo_buffer records;
    KYMO_ARRAY(struct kymo_sched_task) tasks; /* an empty name is yet to be looked up */
    struct kymo_map places;                   /* tid to 1 + the latest of its places in `tasks` */
    uint16_t recent[256];                     /* a place by a tid's low bits, unchecked */
    uint32_t running_place;
    uint64_t first_ns, last_ns, number, opened_since_ns;
};

void kymo_lane_deinit(struct kymo_lane *lane);

/* Marks a gap. Seal the lane first if it has events. */
void kymo_lane_lose(struct kymo_lane *lane, uint64_t events);

/*
 * Makes a block of what has gathered, at `time_ns` if that is no event, and starts the next. Out of
 * memory, it returns NULL and the next block reports the loss.
 */
struct kymo_block *kymo_lane_seal(struct kymo_lane *lane, uint64_t time_ns);

/* A full lane must be sealed before the next event, which can add two tasks. */
static inline bool kymo_lane_is_full(const struct kymo_lane *lane)
{
    return lane->records.size >= KYMO_LANE_FULL_BYTES || lane->tasks.count >= KYMO_SCHED_MAX_FIELD;
}

/* The rare paths of what follows, which is inline because it runs for every event. */
uint32_t kymo_lane_add_task(struct kymo_lane *lane, struct kymo_task task);
void kymo_lane_note_running(struct kymo_lane *lane, uint32_t running);
void kymo_lane_pass_time(struct kymo_lane *lane, uint64_t time_ns);

static inline bool kymo_lane_has_task(const struct kymo_lane *lane, uint64_t place,
                                      const struct kymo_task *task)
{
    if (place >= lane->tasks.count)
        return false;
    const struct kymo_sched_task *known = &lane->tasks.items[place];
    return known->tid == task->tid && known->priority == task->priority &&
           (!task->name || !memcmp(known->name, task->name, KYMO_TASK_NAME_SIZE));
}

KYMO_ALWAYS_INLINE uint32_t kymo_lane_place(struct kymo_lane *lane, const struct kymo_task *task)
{
    uint32_t place = lane->recent[(uint8_t)task->tid];
    return KYMO_LIKELY(kymo_lane_has_task(lane, place, task)) ? place
                                                              : kymo_lane_add_task(lane, *task);
}

static inline void kymo_lane_put(struct kymo_lane *lane, uint64_t record)
{
    uint8_t *at = kymo_buffer_reserve(&lane->records, sizeof(record));
    if (!at)
        return;
    lane->records.size += KYMO_SCHED_RECORD_BYTES;
    memcpy(at, &record, sizeof(record));
}

KYMO_ALWAYS_INLINE void kymo_lane_put_event(struct kymo_lane *lane, unsigned kind, uint32_t place,
                                            uint32_t detail, uint64_t time_ns)
{
    uint64_t delta_ns;
    bool is_earlier = __builtin_sub_overflow(time_ns, lane->last_ns, &delta_ns);
    if (KYMO_UNLIKELY(is_earlier || delta_ns > KYMO_SCHED_MAX_DELTA_NS || !lane->events)) {
        kymo_lane_pass_time(lane, time_ns);
        delta_ns = 0;
    }
    lane->events++;
    lane->last_ns += delta_ns;
    kymo_lane_put(lane, kind | place << KYMO_SCHED_TASK_SHIFT |
                            (detail & KYMO_SCHED_MAX_FIELD) << KYMO_SCHED_DETAIL_SHIFT |
                            delta_ns << KYMO_SCHED_DELTA_SHIFT);
}

static inline bool kymo_lane_is_running(const struct kymo_lane *lane, pid_t tid)
{
    return lane->running_since_ns && tid == lane->running_tid;
}

KYMO_ALWAYS_INLINE void kymo_lane_switch(struct kymo_lane *lane, const struct kymo_switch *event)
{
    if (KYMO_UNLIKELY(!kymo_lane_is_running(lane, event->prev.tid))) {
        lane->breaks += lane->running_since_ns != 0;
        kymo_lane_note_running(lane, kymo_lane_add_task(lane, event->prev));
    }
    lane->running_place = kymo_lane_place(lane, &event->next);
    lane->running_tid = event->next.tid;
    kymo_lane_put_event(lane, KYMO_SCHED_SWITCH, lane->running_place, event->prev_state,
                        event->time_ns);
    lane->running_since_ns = lane->last_ns;
}

KYMO_ALWAYS_INLINE void kymo_lane_waking(struct kymo_lane *lane, const struct kymo_waking *event)
{
    if (KYMO_UNLIKELY(!kymo_lane_is_running(lane, event->waker_tid)))
        kymo_lane_note_running(lane, (uint32_t)KYMO_MAX(event->waker_tid, 0));
    kymo_lane_put_event(lane, KYMO_SCHED_WAKING + event->context,
                        kymo_lane_place(lane, &event->task), event->target_cpu, event->time_ns);
}
