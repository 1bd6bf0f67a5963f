#include "import/pt/spool.h"

#include "base/cursor.h"
#include "base/file.h"
#include "trace/sequence.h"

struct kymo_error *kymo_pt_spool_init(struct kymo_pt_spool *spool)
{
    *spool = (struct kymo_pt_spool){ .fd = -1 };
    return kymo_file_temporary(&spool->fd);
}

void kymo_pt_spool_deinit(struct kymo_pt_spool *spool)
{
    kymo_close_fd(&spool->fd);
    free(spool->chunks.items);
    free(spool->names.items);
    free(spool->lanes.items);
    free(spool->callers.items);
    free(spool->outermost.items);
    kymo_buffer_deinit(&spool->chunk);
}

void kymo_pt_spool_name(struct kymo_pt_spool *spool, struct kymo_pt_function *function)
{
    spool->failed |= !KYMO_ARRAY_PUSH(&spool->names, function->name);
    function->number = (uint32_t)spool->names.count;
}

void kymo_pt_spool_enlist(struct kymo_pt_spool *spool, struct kymo_pt_lane *lane)
{
    spool->failed |= lane->steps.failed || !KYMO_ARRAY_PUSH(&spool->lanes, lane);
}

size_t kymo_pt_spool_start_stretch(struct kymo_pt_spool *spool, struct kymo_pt_lane *lane,
                                   uint64_t time_ns)
{
    size_t stretch = spool->outermost.count;
    spool->failed |= !KYMO_ARRAY_PUSH(&spool->outermost, 0);
    kymo_pt_spool_step(spool, lane, time_ns, KYMO_PT_STEP_CALLERS, stretch);
    lane->after = (struct kymo_pt_level){ .stretch = stretch + 1 };
    return stretch;
}

static uint32_t count_callers(const struct kymo_pt_spool *spool, size_t stretch)
{
    uint32_t outermost = spool->outermost.items[stretch];
    return outermost ? spool->callers.items[outermost - 1].count : 0;
}

void kymo_pt_spool_add_caller(struct kymo_pt_spool *spool, size_t stretch,
                              struct kymo_pt_function *function)
{
    if (!function->number)
        kymo_pt_spool_name(spool, function);
    if (spool->failed)
        return;
    struct kymo_pt_caller caller = { function->number, spool->outermost.items[stretch],
                                     count_callers(spool, stretch) + 1 };
    spool->failed = !KYMO_ARRAY_PUSH(&spool->callers, caller);
    spool->outermost.items[stretch] = (uint32_t)spool->callers.count;
}

struct kymo_error *kymo_pt_spool_flush(struct kymo_pt_spool *spool, uint64_t settled_ns)
{
    struct kymo_buffer *chunk = &spool->chunk;
    chunk->size = 0;
    for (size_t i = 0; i < spool->lanes.count; i++) {
        struct kymo_pt_lane *lane = spool->lanes.items[i];
        uint64_t header[] = { lane->track_uuid, lane->before.stretch, (uint64_t)lane->before.open,
                              lane->steps.size };
        kymo_buffer_append(chunk, header, sizeof(header));
        kymo_buffer_append(chunk, lane->steps.data, lane->steps.size);
        spool->failed |= lane->steps.failed;
        kymo_buffer_deinit(&lane->steps);
        *lane =
            (struct kymo_pt_lane){ lane->track_uuid, .before = lane->after, .after = lane->after };
    }
    spool->lanes.count = spool->waiting = 0;
    struct kymo_pt_chunk entry = { spool->size, chunk->size, settled_ns };
    if (spool->failed || chunk->failed || (chunk->size && !KYMO_ARRAY_PUSH(&spool->chunks, entry)))
        return kymo_error_no_memory();
    spool->size += chunk->size;
    if (!kymo_fd_write_all(spool->fd, chunk->data, chunk->size))
        return kymo_error_from_errno(errno, "cannot write a temporary file (TMPDIR chooses where)");
    return NULL;
}

struct playing {
    const struct kymo_pt_player *player;
    uint64_t delta_ns; /* since the last step that was played */
    uint64_t depth, too_deep;
};

static inline void play_step(struct playing *playing, uint32_t name)
{
    uint64_t depth = name ? ++playing->depth : playing->depth--;
    if (KYMO_UNLIKELY(depth > KYMO_SLICE_DEPTH_MAX)) {
        playing->too_deep += name != 0;
        return;
    }
    playing->player->step(playing->player->context, playing->delta_ns, name);
    playing->delta_ns = 0;
}

/* Returns how many slices were too deep. */
static uint64_t play_lane(const struct kymo_pt_spool *spool, struct kymo_cursor in, uint64_t depth,
                          const struct kymo_pt_player *player)
{
    struct playing playing = { player, .depth = depth };
    while (kymo_cursor_left(&in)) {
        playing.delta_ns += kymo_cursor_varint(&in);
        uint64_t code = kymo_cursor_varint(&in), number = code >> KYMO_PT_STEP_BITS;
        if (code % (1 << KYMO_PT_STEP_BITS) != KYMO_PT_STEP_CALLERS) {
            play_step(&playing, (uint32_t)number);
            continue;
        }
        for (uint32_t next = spool->outermost.items[number]; next;) {
            const struct kymo_pt_caller *caller = &spool->callers.items[next - 1];
            play_step(&playing, caller->name);
            next = caller->inner;
        }
    }
    return playing.too_deep;
}

struct kymo_error *kymo_pt_spool_play(const struct kymo_pt_spool *spool, size_t chunk,
                                      const struct kymo_pt_player *player, uint64_t *too_deep)
{
    const struct kymo_pt_chunk *entry = &spool->chunks.items[chunk];
    KYMO_AUTO_FREE uint8_t *bytes = malloc(entry->size);
    if (!bytes)
        return kymo_error_no_memory();
    ssize_t got = pread(spool->fd, bytes, entry->size, (off_t)entry->offset);
    if (got != (ssize_t)entry->size)
        return kymo_error_from_errno(got < 0 ? errno : EIO, "cannot read a temporary file");
    for (struct kymo_cursor in = kymo_cursor_over(bytes, entry->size); kymo_cursor_left(&in);) {
        player->start_track(player->context, kymo_cursor_u64(&in));
        uint64_t stretch = kymo_cursor_u64(&in);
        uint64_t depth = kymo_cursor_u64(&in) + (stretch ? count_callers(spool, stretch - 1) : 0);
        *too_deep += play_lane(spool, kymo_cursor_slice(&in, kymo_cursor_u64(&in)), depth, player);
    }
    return NULL;
}
