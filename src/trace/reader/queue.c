#include "trace/reader/queue.h"

#define RUN_HEADER_BYTES offsetof(struct kymo_queue_head, piece)
#define FIRST_PIECE_BYTES ((size_t)80)
#define LONG_PIECE_BYTES ((size_t)4000)
#define SLAB_BYTES ((size_t)64 << 10)

/*
 * Pieces are cut one after another from slabs. Each async span has a run, and these are then read
 * in about the order in which they lie in memory.
 */
struct kymo_slab {
    size_t used, capacity;
    size_t users; /* its pieces, and the queue while it cuts from it */
    uint8_t bytes[];
};

static void release_slab(struct kymo_slab *slab)
{
    if (slab && !--slab->users)
        free(slab);
}

static void release_piece(struct kymo_piece *piece)
{
    if (piece)
        release_slab((struct kymo_slab *)(void *)((uint8_t *)piece - piece->slab_offset));
}

static struct kymo_piece *cut_piece(struct kymo_queue *queue, size_t capacity)
{
    size_t unit = _Alignof(struct kymo_piece);
    size_t size = (sizeof(struct kymo_piece) + capacity + unit - 1) / unit * unit;
    struct kymo_slab *slab = queue->slab;
    if (!slab || slab->capacity - slab->used < size) {
        slab = size <= UINT32_MAX ? malloc(sizeof(*slab) + KYMO_MAX(size, SLAB_BYTES)) : NULL;
        if (!slab)
            return NULL;
        *slab = (struct kymo_slab){ .capacity = KYMO_MAX(size, SLAB_BYTES), .users = 1 };
        release_slab(queue->slab);
        queue->slab = slab;
    }
    struct kymo_piece *piece = (void *)(slab->bytes + slab->used);
    *piece = (struct kymo_piece){ .capacity = (uint32_t)capacity,
                                  .slab_offset = (uint32_t)(sizeof(*slab) + slab->used) };
    slab->used += size;
    slab->users++;
    return piece;
}

void kymo_queue_deinit(struct kymo_queue *queue)
{
    for (struct kymo_queued record; kymo_queue_pop(queue, UINT64_MAX, &record);)
        continue;
    free(queue->heap.items);
    release_piece(queue->spent);
    release_slab(queue->slab);
    *queue = (struct kymo_queue){ 0 };
}

static inline bool is_before(const struct kymo_queue_head *a, const struct kymo_queue_head *b)
{
    return a->time_ns < b->time_ns || (a->time_ns == b->time_ns && a->rank < b->rank);
}

static void add_head(struct kymo_queue *queue, struct kymo_queue_head head)
{
    struct kymo_queue_head *heap = queue->heap.items;
    size_t at = queue->heap.count++;
    for (; at && is_before(&head, &heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = head;
}

static struct kymo_queue_head first_head(struct kymo_piece *piece)
{
    struct kymo_queue_head head = { .piece = piece };
    memcpy(&head, piece->bytes, RUN_HEADER_BYTES);
    return head;
}

/* Runs mostly start in order. Such a one stays out of the heap until the one before has begun. */
static void start_run(struct kymo_queue *queue, struct kymo_queue_head head)
{
    struct kymo_piece *piece = head.piece;
    memcpy(piece->bytes, &head, RUN_HEADER_BYTES);
    piece->last_ns = head.time_ns;
    piece->size = RUN_HEADER_BYTES;
    piece->read = RUN_HEADER_BYTES + 1; /* past a step of 0 */
    if (queue->newest.piece && is_before(&queue->newest, &head)) {
        queue->newest.piece->follower = piece;
        queue->followers++;
    } else {
        add_head(queue, head);
    }
    queue->newest = head;
}

struct kymo_piece *kymo_queue_add_piece(struct kymo_queue *queue, struct kymo_stream *stream,
                                        uint64_t time_ns, bool goes_first, size_t size)
{
    struct kymo_piece *last = stream->last;
    bool continues = last && time_ns >= last->last_ns;
    size_t usual =
        continues ? KYMO_MIN((size_t)last->capacity * 2, LONG_PIECE_BYTES) : FIRST_PIECE_BYTES;
    size = KYMO_MAX(size + RUN_HEADER_BYTES, usual);
    struct kymo_piece *piece =
        KYMO_ARRAY_RESERVE(&queue->heap, queue->followers + 1) ? cut_piece(queue, size) : NULL;
    if (!piece) {
        queue->failed = true;
        return NULL;
    }
    piece->stream = stream;
    if (continues) {
        piece->last_ns = last->last_ns;
        last->next = piece;
    } else {
        uint64_t rank = (uint64_t)!goes_first << 63 | queue->runs++;
        start_run(queue, (struct kymo_queue_head){ time_ns, rank, piece });
    }
    return stream->last = piece;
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

static inline struct kymo_cursor unread(const struct kymo_piece *piece)
{
    return (struct kymo_cursor){ piece->bytes + piece->read, piece->bytes + piece->size, false };
}

struct kymo_stream *kymo_queue_pop(struct kymo_queue *queue, uint64_t until_ns,
                                   struct kymo_queued *record)
{
    if (!queue->heap.count || queue->heap.items[0].time_ns > until_ns)
        return NULL;
    struct kymo_queue_head head = queue->heap.items[0];
    struct kymo_piece *piece = head.piece;
    struct kymo_cursor bytes = unread(piece);
    uint8_t header = kymo_cursor_u8(&bytes);
    record->time_ns = head.time_ns;
    record->kind = header >> 4;
    memset(record->fields, 0, sizeof(record->fields));
    for (unsigned i = 0; i < (header & 7U); i++)
        record->fields[i] = kymo_cursor_varint(&bytes);
    record->tail = header & 8 ? kymo_cursor_slice(&bytes, kymo_cursor_varint(&bytes))
                              : (struct kymo_cursor){ 0 };
    queue->popped++;

    if (KYMO_UNLIKELY(piece->follower)) {
        add_head(queue, first_head(KYMO_TAKE_PTR(piece->follower)));
        queue->followers--;
    } else if (KYMO_UNLIKELY(piece == queue->newest.piece)) {
        queue->newest.piece = NULL;
    }
    if (!kymo_cursor_left(&bytes)) {
        release_piece(queue->spent);
        queue->spent = piece;
        if (!piece->next) {
            if (piece->stream->last == piece)
                piece->stream->last = NULL;
            replace_first(queue, queue->heap.items[--queue->heap.count]);
            return piece->stream;
        }
        head.piece = piece->next;
        bytes = unread(head.piece);
    }
    head.time_ns += kymo_cursor_varint(&bytes);
    head.piece->read = (uint32_t)(bytes.at - head.piece->bytes);
    replace_first(queue, head);
    return piece->stream;
}
