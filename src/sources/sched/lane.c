#include "sources/sched/lane.h"

void kymo_lane_deinit(struct kymo_lane *lane)
{
    kymo_buffer_deinit(&lane->records);
    kymo_map_deinit(&lane->places);
    free(lane->tasks.items);
}

uint32_t kymo_lane_add_task(struct kymo_lane *lane, struct kymo_task task)
{
    uint64_t place = kymo_map_get_number(&lane->places, (uint32_t)task.tid) - 1;
    if (!kymo_lane_has_task(lane, place, &task)) {
        struct kymo_sched_task added = { task.tid, task.priority, "" };
        if (task.name)
            memcpy(added.name, task.name, KYMO_TASK_NAME_SIZE);
        place = lane->tasks.count;
        if (!KYMO_ARRAY_PUSH(&lane->tasks, added) ||
            !kymo_map_put_number(&lane->places, (uint32_t)task.tid, place + 1))
            lane->records.failed = true;
    }
    return lane->recent[(uint8_t)task.tid] = (uint16_t)place;
}

void kymo_lane_note_running(struct kymo_lane *lane, uint32_t running)
{
    kymo_lane_put(lane, KYMO_SCHED_RUNNING | (uint64_t)running << KYMO_SCHED_TASK_SHIFT);
}

void kymo_lane_pass_time(struct kymo_lane *lane, uint64_t time_ns)
{
    /* An interrupt can stamp its event a little earlier than the one that it follows. */
    if (!lane->events)
        lane->first_ns = lane->last_ns = KYMO_MAX(time_ns, lane->last_ns);
    while (lane->last_ns < time_ns) {
        uint64_t left_ns = time_ns - lane->last_ns, coarse = left_ns >> KYMO_SCHED_COARSE_SHIFT;
        uint64_t number = coarse ? coarse << 1 | 1 : left_ns << 1;
        uint64_t record = KYMO_SCHED_TIME | number << KYMO_SCHED_TASK_SHIFT;
        kymo_lane_put(lane, record);
        lane->last_ns += kymo_sched_time_ns(record);
    }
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
        kymo_block_create(&kymo_sched_block_type,
                          sizeof(*block) + task_bytes + lane->records.size + sizeof(uint64_t));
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
    struct kymo_sched_task running = { 0 };
    if (lane->running_since_ns)
        running = lane->tasks.items[lane->running_place];
    lane->number++;
    lane->events = lane->tasks.count = lane->records.size = 0;
    lane->records.failed = false;
    kymo_map_deinit(&lane->places);

    lane->opened_since_ns = lane->running_since_ns;
    if (lane->opened_since_ns)
        lane->running_place = kymo_lane_add_task(
            lane, (struct kymo_task){ running.tid, running.priority, running.name });
    return block ? &block->header : NULL;
}
