#include "import/pt/spool.h"

#include "base/cursor.h"
#include "base/file.h"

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
    return stretch;
}

void kymo_pt_spool_add_caller(struct kymo_pt_spool *spool, size_t stretch,
                              struct kymo_pt_function *function)
{
    if (!function->number)
        kymo_pt_spool_name(spool, function);
    if (spool->failed)
        return;
    struct kymo_pt_caller caller = { function->number, spool->outermost.items[stretch] };
    spool->failed = !KYMO_ARRAY_PUSH(&spool->callers, caller);
    spool->outermost.items[stretch] = (uint32_t)spool->callers.count;
}

struct kymo_error *kymo_pt_spool_flush(struct kymo_pt_spool *spool, uint64_t settled_ns)
{
    struct kymo_buffer *chunk = &spool->chunk;
    chunk->size = 0;
    for (size_t i = 0; i < spool->lanes.count; i++) {
        struct kymo_pt_lane *lane = spool->lanes.items[i];
        uint64_t header[] = { lane->track_uuid, lane->steps.size };
        kymo_buffer_append(chunk, header, sizeof(header));
        kymo_buffer_append(chunk, lane->steps.data, lane->steps.size);
        spool->failed |= lane->steps.failed;
        kymo_buffer_deinit(&lane->steps);
        *lane = (struct kymo_pt_lane){ .track_uuid = lane->track_uuid };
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

static void play_lane(const struct kymo_pt_spool *spool, struct kymo_cursor in,
                      const struct kymo_pt_player *player)
{
    for (uint64_t delta_ns = 0; kymo_cursor_left(&in);) {
        delta_ns += kymo_cursor_varint(&in);
        uint64_t code = kymo_cursor_varint(&in), number = code >> KYMO_PT_STEP_BITS;
        if (code % (1 << KYMO_PT_STEP_BITS) != KYMO_PT_STEP_CALLERS) {
            player->step(player->context, delta_ns, (uint32_t)number);
            delta_ns = 0;
            continue;
        }
        for (uint32_t next = spool->outermost.items[number]; next; delta_ns = 0) {
            const struct kymo_pt_caller *caller = &spool->callers.items[next - 1];
            player->step(player->context, delta_ns, caller->name);
            next = caller->inner;
        }
    }
}

struct kymo_error *kymo_pt_spool_play(const struct kymo_pt_spool *spool, size_t chunk,
                                      const struct kymo_pt_player *player)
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
        play_lane(spool, kymo_cursor_slice(&in, kymo_cursor_u64(&in)), player);
    }
    return NULL;
}
