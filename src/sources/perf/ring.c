#include "sources/perf/ring.h"

void kymo_perf_ring_init(struct kymo_perf_ring *ring, void *memory)
{
    struct perf_event_mmap_page *control = memory;
    *ring = (struct kymo_perf_ring){
        .control = control,
        .data = (const uint8_t *)memory + control->data_offset,
        .size = control->data_size,
        .head = control->data_tail,
        .tail = control->data_tail,
    };
}

size_t kymo_perf_ring_refresh(struct kymo_perf_ring *ring)
{
    /* Pairs with the kernel's barrier before it stores data_head: the records are complete. */
    ring->head = __atomic_load_n(&ring->control->data_head, __ATOMIC_ACQUIRE);
    return ring->head - ring->tail;
}

void kymo_perf_ring_pop(struct kymo_perf_ring *ring, size_t size)
{
    ring->tail += size;
    /* Pairs with the kernel's load of data_tail: it overwrites nothing that is still being read. */
    __atomic_store_n(&ring->control->data_tail, ring->tail, __ATOMIC_RELEASE);
}

struct kymo_cursor kymo_perf_ring_peek(struct kymo_perf_ring *ring,
                                       struct kymo_perf_scratch *scratch)
{
    size_t unread = ring->head - ring->tail;
    if (!unread)
        return (struct kymo_cursor){ 0 };

    /* Records are multiples of the header's size, so a header never wraps. */
    size_t start = ring->tail & (ring->size - 1), to_end = ring->size - start;
    struct perf_event_header header = { 0 };
    if (to_end >= sizeof(header))
        memcpy(&header, ring->data + start, sizeof(header));
    if (!header.size || header.size % sizeof(header) ||
        header.size > KYMO_MIN(unread, ring->size)) {
        kymo_perf_ring_pop(ring, unread);
        return (struct kymo_cursor){ .failed = true };
    }
    if (header.size <= to_end)
        return kymo_cursor_over(ring->data + start, header.size);

    memcpy(scratch->bytes, ring->data + start, to_end);
    memcpy(scratch->bytes + to_end, ring->data, header.size - to_end);
    return kymo_cursor_over(scratch->bytes, header.size);
}
