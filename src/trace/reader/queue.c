#include "trace/reader/queue.h"

#define SPARE_BYTES_MAX 512

static void destroy_run(struct kymo_run *run)
{
    if (run)
        kymo_buffer_deinit(&run->bytes);
    free(run);
}

void kymo_queue_deinit(struct kymo_queue *queue)
{
    KYMO_ARRAY_FOREACH(head, &queue->heap)
        destroy_run(head->run);
    free(queue->heap.items);
    KYMO_ARRAY_FOREACH(run, &queue->spare)
        destroy_run(*run);
    free(queue->spare.items);
    destroy_run(queue->spent);
    *queue = (struct kymo_queue){ 0 };
}

static inline bool is_before(const struct kymo_queue_head *a, const struct kymo_queue_head *b)
{
    return a->time_ns < b->time_ns || (a->time_ns == b->time_ns && a->rank < b->rank);
}

struct kymo_run *kymo_queue_start_run(struct kymo_queue *queue, struct kymo_stream *stream,
                                      uint64_t time_ns)
{
    if (!KYMO_ARRAY_RESERVE(&queue->heap, 1))
        return NULL;
    struct kymo_run *run =
        queue->spare.count ? queue->spare.items[--queue->spare.count] : calloc(1, sizeof(*run));
    if (!run)
        return NULL;
    run->bytes.size = run->read = 0;
    run->stream = stream;
    stream->run = run;

    uint64_t rank = (uint64_t)!stream->goes_first << 63 | queue->runs++;
    struct kymo_queue_head head = { time_ns, rank, run }, *heap = queue->heap.items;
    size_t at = queue->heap.count++;
    for (; at && is_before(&head, &heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = head;
    return run;
}

bool kymo_run_make_room(struct kymo_run *run, size_t size)
{
    struct kymo_buffer *bytes = &run->bytes;
    if (run->read > bytes->size / 2) {
        bytes->size -= run->read;
        memmove(bytes->data, bytes->data + run->read, bytes->size);
        run->read = 0;
    }
    return kymo_buffer_reserve(bytes, size);
}

/* Puts `head` in place of the earliest. */
static inline void replace_first(struct kymo_queue *queue, struct kymo_queue_head head)
{
    struct kymo_queue_head *heap = queue->heap.items;
    size_t at = 0, count = queue->heap.count;
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && is_before(&heap[child + 1], &heap[child]);
        if (!is_before(&heap[child], &head))
            break;
        heap[at] = heap[child];
    }
    heap[at] = head;
}

static void retire_first(struct kymo_queue *queue)
{
    struct kymo_run *run = queue->heap.items[0].run;
    if (run->stream->run == run)
        run->stream->run = NULL;
    if (queue->spent && (queue->spent->bytes.capacity > SPARE_BYTES_MAX ||
                         !KYMO_ARRAY_PUSH(&queue->spare, queue->spent)))
        destroy_run(queue->spent);
    queue->spent = run;
    replace_first(queue, queue->heap.items[--queue->heap.count]);
}

struct kymo_stream *kymo_queue_pop(struct kymo_queue *queue, uint64_t until_ns,
                                   struct kymo_queued *record)
{
    if (!queue->heap.count || queue->heap.items[0].time_ns > until_ns)
        return NULL;
    struct kymo_queue_head head = queue->heap.items[0];
    struct kymo_run *run = head.run;
    struct kymo_cursor bytes = { run->bytes.data + run->read, run->bytes.data + run->bytes.size,
                                 false };
    uint8_t header = kymo_cursor_u8(&bytes);
    record->time_ns = head.time_ns;
    record->kind = header >> 4;
    memset(record->fields, 0, sizeof(record->fields));
    for (unsigned i = 0; i < (header & 7U); i++)
        record->fields[i] = kymo_cursor_varint(&bytes);
    record->tail = header & 8 ? kymo_cursor_slice(&bytes, kymo_cursor_varint(&bytes))
                              : (struct kymo_cursor){ 0 };
    queue->popped++;

    if (kymo_cursor_left(&bytes)) {
        head.time_ns += kymo_cursor_varint(&bytes);
        run->read = (size_t)(bytes.at - run->bytes.data);
        replace_first(queue, head);
    } else {
        retire_first(queue);
    }
    return run->stream;
}
