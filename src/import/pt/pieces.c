#include "import/pt/pieces.h"

#include "import/pt/packets.h"

/* Far more than the packets of a sync point take, padding included. */
#define SYNC_SIZE_MAX 512

struct cutter {
    const struct kymo_pt_recording *recording;
    const struct kymo_pt_stream *stream;
    uint64_t piece_size;
    struct kymo_pt_pieces *pieces;
    size_t first; /* the index of the stream's first piece */
};

/* The packets from a PSB to its PSBEND. */
struct sync_point {
    uint64_t size; /* 0 if they are cut short */
    uint64_t ip, tsc;
};

static bool read_sync_point(const struct cutter *cutter, uint64_t position, uint64_t end,
                            struct sync_point *out)
{
    uint8_t bytes[SYNC_SIZE_MAX];
    size_t size = KYMO_MIN(end - position, sizeof(bytes));
    kymo_pt_stream_read(cutter->stream, position, size, bytes);
    struct pt_config config = kymo_pt_config(cutter->recording, bytes, size);
    KYMO_AUTO(kymo_pt_scan_deinit) struct kymo_pt_scan scan;
    if (!kymo_pt_scan_init(&scan, &config, 0))
        return false;
    kymo_pt_scan_next(&scan);
    while (kymo_pt_scan_next(&scan) && scan.packet.type != ppt_psbend &&
           scan.packet.type != ppt_ovf && scan.packet.type != ppt_psb)
        continue;
    *out =
        (struct sync_point){ scan.packet.type == ppt_psbend ? scan.offset : 0, scan.ip, scan.tsc };
    return true;
}

static struct kymo_pt_piece *last_piece(const struct cutter *cutter)
{
    size_t count = cutter->pieces->all.count;
    return count > cutter->first ? &cutter->pieces->all.items[count - 1] : NULL;
}

static bool start_piece(struct cutter *cutter, uint64_t position, uint64_t end,
                        const struct sync_point *sync)
{
    struct kymo_pt_piece piece = { cutter->stream, position, end - position,
                                   .next_ns = KYMO_PT_LATEST_NS };
    if (sync->tsc)
        piece.start_ns = kymo_pt_time_ns(&cutter->recording->clock, cutter->stream, sync->tsc);
    cutter->pieces->is_timed |= sync->tsc != 0;
    struct kymo_pt_piece *last = last_piece(cutter);
    if (last)
        last->next_ns = piece.start_ns = KYMO_MAX(piece.start_ns, last->start_ns);
    if (last && !last->ends_in_loss) {
        last->size = position - last->position;
        last->seam_size = sync->size;
        last->seam_ip = sync->ip;
    }
    kymo_pt_recording_pass(cutter->recording, cutter->pieces->all.count);
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): an array with room has items */
    return KYMO_ARRAY_PUSH(&cutter->pieces->all, piece);
}

/* Cuts bytes among which none were lost. */
static bool cut_stretch(struct cutter *cutter, uint64_t position, uint64_t end)
{
    bool is_first = true;
    while ((position = kymo_pt_stream_find_sync(cutter->stream, position, end)) < end) {
        struct sync_point sync;
        if (!read_sync_point(cutter, position, end, &sync))
            return false;
        bool cuts = is_first || sync.size;
        if (cuts && !start_piece(cutter, position, end, &sync))
            return false;
        position += KYMO_MAX(cuts ? cutter->piece_size : 0, KYMO_PT_PSB_SIZE);
        is_first = false;
    }
    return true;
}

static int by_value(const void *left, const void *right)
{
    return KYMO_COMPARE(*(const uint64_t *)left, *(const uint64_t *)right);
}

static bool cut_stream(struct cutter *cutter, struct kymo_pt_stream *stream)
{
    cutter->stream = stream;
    cutter->first = cutter->pieces->all.count;
    KYMO_ARRAY_SORT(&stream->breaks, by_value);
    uint64_t position = 0;
    KYMO_ARRAY_FOREACH(end, &stream->breaks) {
        if (!cut_stretch(cutter, position, *end))
            return false;
        if (last_piece(cutter))
            last_piece(cutter)->ends_in_loss = true;
        position = *end;
    }
    return cut_stretch(cutter, position, stream->size);
}

static int by_start(const void *left, const void *right)
{
    const struct kymo_pt_piece *a = left, *b = right;
    if (a->start_ns != b->start_ns)
        return KYMO_COMPARE(a->start_ns, b->start_ns);
    return a->stream != b->stream ? KYMO_COMPARE(a->stream, b->stream)
                                  : KYMO_COMPARE(a->position, b->position);
}

bool kymo_pt_cut(struct kymo_pt_recording *recording, uint64_t piece_size,
                 struct kymo_pt_pieces *out)
{
    *out = (struct kymo_pt_pieces){ 0 };
    struct cutter cutter = { .recording = recording, .piece_size = piece_size, .pieces = out };
    KYMO_ARRAY_FOREACH(stream, &recording->streams)
        if (!cut_stream(&cutter, stream))
            return false;
    KYMO_ARRAY_SORT(&out->all, by_start);
    return true;
}
