#include "sources/sched/lane.h"

/* An event, and the record that may precede it. */
#define MAX_EVENT_BYTES (4 * KYMO_VARINT_MAX)

void kymo_lane_deinit(struct kymo_lane *lane)
{
    kymo_buffer_deinit(&lane->records);
    kymo_map_deinit(&lane->places);
    free(lane->tasks.items);
}

static inline bool is_task_at(const struct kymo_lane *lane, uint64_t place,
                              const struct kymo_task *task)
{
    if (place >= lane->tasks.count)
        return false;
    const struct kymo_sched_task *known = &lane->tasks.items[place];
    return known->tid == task->tid && known->priority == task->priority &&
           (!task->name || !memcmp(known->name, task->name, KYMO_TASK_NAME_SIZE));
}

static uint32_t find_or_add_task(struct kymo_lane *lane, const struct kymo_task *task)
{
    uint64_t place = kymo_map_get_number(&lane->places, (uint32_t)task->tid) - 1;
    if (is_task_at(lane, place, task))
        return (uint32_t)place;
    struct kymo_sched_task added = { task->tid, task->priority, "" };
    if (task->name)
        memcpy(added.name, task->name, KYMO_TASK_NAME_SIZE);
    if (KYMO_ARRAY_PUSH(&lane->tasks, added) &&
        kymo_map_put_number(&lane->places, (uint32_t)task->tid, lane->tasks.count))
        return (uint32_t)lane->tasks.count - 1;
    lane->records.failed = true;
    return 0;
}

static inline uint32_t place_of(struct kymo_lane *lane, const struct kymo_task *task)
{
    uint32_t *recent = &lane->recent[(uint32_t)task->tid % KYMO_COUNT(lane->recent)];
    if (KYMO_UNLIKELY(!is_task_at(lane, *recent, task)))
        *recent = find_or_add_task(lane, task);
    return *recent;
}

static inline uint8_t *put_head(uint8_t *at, uint32_t task, unsigned kind)
{
    return kymo_varint_put(at, (uint64_t)task << KYMO_SCHED_KIND_BITS | kind);
}

static inline void put_event(struct kymo_lane *lane, uint8_t *at, uint64_t time_ns, uint32_t detail)
{
    /* An interrupt can stamp its event a little earlier than the one that it follows. */
    time_ns = KYMO_MAX(time_ns, lane->last_ns);
    if (KYMO_UNLIKELY(lane->events == 1))
        lane->first_ns = lane->last_ns = time_ns;
    at = kymo_varint_put(at, time_ns - lane->last_ns);
    kymo_buffer_advance_to(&lane->records, kymo_varint_put(at, detail));
    lane->last_ns = time_ns;
}

static inline bool is_running(const struct kymo_lane *lane, pid_t tid)
{
    return lane->running_since_ns && (tid == lane->running.tid || tid == KYMO_TID_CURRENT);
}

void kymo_lane_switch(struct kymo_lane *lane, const struct kymo_switch *event)
{
    lane->events++;
    uint8_t *at = kymo_buffer_reserve(&lane->records, MAX_EVENT_BYTES);
    if (!at)
        return;
    if (KYMO_UNLIKELY(!is_running(lane, event->prev.tid))) {
        static const struct kymo_task idle = { 0, 120, NULL };
        const struct kymo_task *prev = event->prev.tid == KYMO_TID_CURRENT ? &idle : &event->prev;
        at = put_head(at, place_of(lane, prev), KYMO_SCHED_PREV);
    }
    uint32_t next = place_of(lane, &event->next);
    put_event(lane, put_head(at, next, KYMO_SCHED_SWITCH), event->time_ns, event->prev_state);
    if (KYMO_LIKELY(!lane->records.failed))
        lane->running = lane->tasks.items[next];
    lane->running_since_ns = lane->last_ns;
}

void kymo_lane_waking(struct kymo_lane *lane, const struct kymo_waking *event)
{
    lane->events++;
    uint8_t *at = kymo_buffer_reserve(&lane->records, MAX_EVENT_BYTES);
    if (!at)
        return;
    if (KYMO_UNLIKELY(!is_running(lane, event->waker_tid)))
        at = put_head(at, (uint32_t)KYMO_MAX(event->waker_tid, 0), KYMO_SCHED_WAKER);
    at = put_head(at, place_of(lane, &event->task), KYMO_SCHED_WAKING + event->context);
    put_event(lane, at, event->time_ns, event->target_cpu);
}

void kymo_lane_lose(struct kymo_lane *lane, uint64_t events)
{
    lane->lost += events;
    lane->after_gap = true;
    lane->running_since_ns = lane->opened_since_ns = 0;
}

static struct kymo_sched_block *make_block(const struct kymo_lane *lane)
{
    size_t task_bytes = lane->tasks.count * sizeof(struct kymo_sched_task);
    struct kymo_sched_block *block =
        kymo_block_create(&kymo_sched_block_type, sizeof(*block) + task_bytes + lane->records.size);
    if (!block)
        return NULL;
    block->header.first_ns = lane->first_ns;
    block->header.last_ns = lane->last_ns;
    block->header.events = lane->events;
    block->header.lost = lane->lost;
    block->header.stream = lane->cpu;
    block->number = lane->number;
    block->after_gap = lane->after_gap;
    block->running_since_ns = lane->opened_since_ns;
    block->task_count = lane->tasks.count;
    block->size = lane->records.size;
    if (task_bytes)
        memcpy(block->tasks, lane->tasks.items, task_bytes);
    if (block->size)
        memcpy(block->tasks + block->task_count, lane->records.data, block->size);
    return block;
}

struct kymo_block *kymo_lane_seal(struct kymo_lane *lane, uint64_t time_ns)
{
    if (!lane->events)
        lane->first_ns = lane->last_ns = KYMO_MAX(time_ns, lane->last_ns);
    struct kymo_sched_block *block = lane->records.failed ? NULL : make_block(lane);
    if (block) {
        lane->lost = 0;
        lane->after_gap = false;
    } else {
        kymo_lane_lose(lane, lane->events);
    }
    lane->number++;
    lane->events = lane->tasks.count = lane->records.size = 0;
    lane->records.failed = false;
    kymo_map_deinit(&lane->places);

    lane->opened_since_ns = lane->running_since_ns;
    if (lane->opened_since_ns) {
        const struct kymo_sched_task *running = &lane->running;
        place_of(lane, &(struct kymo_task){ running->tid, running->priority, running->name });
    }
    return block ? &block->header : NULL;
}
