#include "sources/perf/queue.h"

#include "base/units.h"

#define WORD sizeof(uint64_t)
#define KEPT_CAPACITY (128 * KYMO_KIB)

void kymo_perf_queue_deinit(struct kymo_perf_queue *queue)
{
    kymo_buffer_deinit(&queue->bytes);
    free(queue->entries.items);
    *queue = (struct kymo_perf_queue){ 0 };
}

/* A stack is its room, that many bytes, and, if there is any room, how many of them are filled. */
static size_t copy_trimmed(uint8_t *to, const uint8_t *from, struct kymo_cursor stack)
{
    uint64_t filled = kymo_cursor_left(&stack), room = (filled + WORD - 1) / WORD * WORD;
    size_t start = (size_t)(stack.at - from);
    memcpy(to, from, start + room);
    memcpy(to + start - WORD, &room, WORD);
    memcpy(to + start + room, &filled, WORD);
    uint16_t size = (uint16_t)(start + room + (room ? WORD : 0));
    memcpy(to + offsetof(struct perf_event_header, size), &size, sizeof(size));
    return size;
}

bool kymo_perf_queue_push(struct kymo_perf_queue *queue, struct kymo_cursor bytes,
                          const struct kymo_perf_record *record)
{
    size_t size = kymo_cursor_left(&bytes);
    uint8_t *to = kymo_buffer_reserve(&queue->bytes, size + 2 * WORD);
    struct kymo_perf_queue_entry entry = { record->time_ns, queue->bytes.size };
    if (!to || !KYMO_ARRAY_PUSH(&queue->entries, entry))
        return false;
    if (record->type == PERF_RECORD_SAMPLE && record->sample.stack.at &&
        (size_t)(bytes.end - record->sample.stack.end) > WORD)
        size = copy_trimmed(to, bytes.at, record->sample.stack);
    else
        memcpy(to, bytes.at, size);
    queue->bytes.size += size;
    return true;
}

static int compare_entries(const void *left, const void *right)
{
    const struct kymo_perf_queue_entry *a = left, *b = right;
    return a->time_ns != b->time_ns ? KYMO_COMPARE(a->time_ns, b->time_ns)
                                    : KYMO_COMPARE(a->offset, b->offset);
}

void kymo_perf_queue_sort(struct kymo_perf_queue *queue)
{
    struct kymo_perf_queue_entry *entries = queue->entries.items;
    size_t sorted = 1;
    while (sorted < queue->entries.count && entries[sorted - 1].time_ns <= entries[sorted].time_ns)
        sorted++;
    if (sorted < queue->entries.count)
        qsort(entries, queue->entries.count, sizeof(*entries), compare_entries);
}

void kymo_perf_queue_get(const struct kymo_perf_queue *queue, size_t index,
                         const struct perf_event_attr *attr, struct kymo_perf_record *record)
{
    const uint8_t *bytes = queue->bytes.data + queue->entries.items[index].offset;
    struct perf_event_header header;
    memcpy(&header, bytes, sizeof(header));
    kymo_perf_record_parse(attr, bytes, header.size, record);
    record->time_ns = queue->entries.items[index].time_ns;
}

void kymo_perf_queue_clear(struct kymo_perf_queue *queue)
{
    if (queue->bytes.capacity > KEPT_CAPACITY && queue->bytes.size < queue->bytes.capacity / 8)
        kymo_perf_queue_deinit(queue);
    queue->bytes.size = queue->entries.count = 0;
}
