#include "import/pt/stream.h"

/* perf pads each buffer with zeros to a multiple of this. */
#define ALIGNMENT 8
#define SEARCH_STEP 4096

static const uint8_t psb[KYMO_PT_PSB_SIZE] = { 2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82,
                                               2, 0x82, 2, 0x82, 2, 0x82, 2, 0x82 };

void kymo_pt_stream_deinit(struct kymo_pt_stream *stream)
{
    free(stream->extents.items);
    free(stream->breaks.items);
}

static struct kymo_pt_extent *last_extent(struct kymo_pt_stream *stream)
{
    return stream->extents.count ? &stream->extents.items[stream->extents.count - 1] : NULL;
}

static bool append(struct kymo_pt_stream *stream, struct kymo_cursor bytes, uint64_t offset)
{
    struct kymo_pt_extent extent = { bytes.at, kymo_cursor_left(&bytes), stream->size, offset };
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): an array with room has items */
    if (extent.size && !KYMO_ARRAY_PUSH(&stream->extents, extent))
        return false;
    stream->size += extent.size;
    return true;
}

static void drop_padding(struct kymo_pt_stream *stream, uint64_t size)
{
    last_extent(stream)->size -= size;
    stream->size -= size;
}

bool kymo_pt_stream_add(struct kymo_pt_stream *stream, struct kymo_cursor bytes, uint64_t offset)
{
    const struct kymo_pt_extent *last = last_extent(stream);
    if (last && kymo_cursor_left(&bytes)) {
        uint64_t padding = last->offset + last->size - offset;
        if (padding < KYMO_MIN(ALIGNMENT, last->size))
            drop_padding(stream, padding);
        else if (!KYMO_ARRAY_PUSH(&stream->breaks, stream->size))
            return false;
    }
    return append(stream, bytes, offset);
}

static const uint8_t *find_psb(const uint8_t *at, const uint8_t *end)
{
    return memmem(at, (size_t)(end - at), psb, sizeof(psb));
}

/* Whether the stream, from `position` to `end`, is how `bytes` start. */
static bool repeats(const struct kymo_pt_stream *stream, uint64_t position, uint64_t end,
                    struct kymo_cursor bytes)
{
    uint8_t window[256];
    while (position < end) {
        size_t size = KYMO_MIN(end - position, sizeof(window));
        const uint8_t *theirs = kymo_cursor_bytes(&bytes, size);
        kymo_pt_stream_read(stream, position, size, window);
        if (!theirs || memcmp(window, theirs, size) != 0)
            return false;
        position += size;
    }
    return true;
}

/* Snapshots tell nothing of where they lie in the ring, so the overlap is found by content. */
bool kymo_pt_stream_add_snapshot(struct kymo_pt_stream *stream, struct kymo_cursor bytes)
{
    bytes.at = kymo_cursor_left(&bytes) ? find_psb(bytes.at, bytes.end) : NULL;
    const struct kymo_pt_extent *last = last_extent(stream);
    if (!bytes.at || !last)
        return !bytes.at || append(stream, bytes, 0);

    uint64_t padding = 0;
    while (padding + 1 < KYMO_MIN(ALIGNMENT, last->size) && !last->bytes[last->size - 1 - padding])
        padding++;
    uint64_t end = stream->size - padding;
    uint64_t from = stream->breaks.count ? stream->breaks.items[stream->breaks.count - 1] : 0;
    if (end > from && end - from > kymo_cursor_left(&bytes))
        from = end - kymo_cursor_left(&bytes);
    for (; (from = kymo_pt_stream_find_sync(stream, from, end)) < end; from += sizeof(psb)) {
        if (repeats(stream, from, end, bytes)) {
            drop_padding(stream, padding);
            bytes.at += end - from;
            return append(stream, bytes, 0);
        }
    }
    return KYMO_ARRAY_PUSH(&stream->breaks, stream->size) && append(stream, bytes, 0);
}

/* The last extent whose position, or else offset, is at most `value`. */
static const struct kymo_pt_extent *find_extent(const struct kymo_pt_stream *stream,
                                                bool by_position, uint64_t value)
{
    const struct kymo_pt_extent *first = stream->extents.items;
    for (size_t count = stream->extents.count; count > 1; count -= count / 2) {
        const struct kymo_pt_extent *middle = first + count / 2;
        if ((by_position ? middle->position : middle->offset) <= value)
            first = middle;
    }
    return first;
}

bool kymo_pt_stream_break(struct kymo_pt_stream *stream, uint64_t offset)
{
    const struct kymo_pt_extent *extent = find_extent(stream, false, offset);
    if (!extent || offset - extent->offset > extent->size)
        return true;
    return KYMO_ARRAY_PUSH(&stream->breaks, extent->position + offset - extent->offset);
}

void kymo_pt_stream_read(const struct kymo_pt_stream *stream, uint64_t position, size_t size,
                         uint8_t *out)
{
    for (const struct kymo_pt_extent *extent = find_extent(stream, true, position); size;
         extent++) {
        size_t skipped = position - extent->position, part = KYMO_MIN(size, extent->size - skipped);
        out = mempcpy(out, extent->bytes + skipped, part);
        position += part;
        size -= part;
    }
}

uint64_t kymo_pt_stream_find_sync(const struct kymo_pt_stream *stream, uint64_t position,
                                  uint64_t end)
{
    uint8_t window[SEARCH_STEP + 2 * sizeof(psb)];
    for (; position + sizeof(psb) <= end; position += SEARCH_STEP) {
        size_t size = KYMO_MIN(end - position, sizeof(window));
        kymo_pt_stream_read(stream, position, size, window);
        const uint8_t *found = find_psb(window, window + size);
        if (!found || found >= window + SEARCH_STEP)
            continue;
        /* The previous packet may end in the same two bytes. */
        while (found + 2 + sizeof(psb) <= window + size && memcmp(found + 2, psb, sizeof(psb)) == 0)
            found += 2;
        return position + (uint64_t)(found - window);
    }
    return end;
}
