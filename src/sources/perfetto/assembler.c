#include "sources/perfetto/assembler.h"

#include "base/clock.h"
#include "sources/perfetto/packet.h"

enum {
    DROP_MARKER = (1 << 28) - 1, /* in place of a length: the writer gave this packet up */
    LENGTH_BYTES = 4,            /* of a length that is not known yet */
};

/* Nothing is parsed in shared memory, where it could change between a check and its use. */
struct kymo_chunk_copy {
    STAILQ_ENTRY(kymo_chunk_copy) link;
    uint32_t id, size;
    uint16_t fragments;
    uint8_t flags;
    bool after_gap;  /* earlier chunks never came */
    bool loses_last; /* its last fragment will never be finished or patched */
    uint8_t payload[];
};

/* Valid packets that are not published yet: one that was pieced together, then a run. */
struct batch {
    struct kymo_cursor pieced, run;
    uint64_t packets;
    bool after_gap;
};

void kymo_assembler_init(struct kymo_assembler *assembler, struct kymo_route *route)
{
    static _Atomic uint64_t last_sequence;
    *assembler = (struct kymo_assembler){ .route = route, .sequence = ++last_sequence };
    STAILQ_INIT(&assembler->waiting);
}

static void hold(const struct kymo_route *route, size_t bytes)
{
    route->holdings->bytes += bytes;
    *route->holdings->user_bytes += bytes;
}

static void release(const struct kymo_route *route, size_t bytes)
{
    route->holdings->bytes -= bytes;
    *route->holdings->user_bytes -= bytes;
}

static bool may_hold(const struct kymo_route *route, size_t more)
{
    size_t bytes = route->holdings->bytes + more;
    return bytes <= KYMO_HELD_BYTES_ASSURED ||
           (bytes <= KYMO_HELD_BYTES_MAX &&
            *route->holdings->user_bytes + more <= KYMO_HELD_BYTES_PER_USER);
}

static void publish(struct kymo_assembler *assembler, struct batch *batch, bool is_last)
{
    struct kymo_route *route = assembler->route;
    size_t pieced = kymo_cursor_left(&batch->pieced), run = kymo_cursor_left(&batch->run);
    size_t size = (pieced ? kymo_varint_size(pieced) + pieced : 0) + run;
    struct kymo_packet_block *block = kymo_packet_block_create(size);
    if (!block) {
        assembler->lost += batch->packets;
        *batch = (struct batch){ 0 };
        return;
    }
    if (pieced)
        memcpy(kymo_varint_put(block->packets, pieced), batch->pieced.at, pieced);
    if (run)
        memcpy(block->packets + size - run, batch->run.at, run);
    block->block.first_ns = block->block.last_ns = kymo_clock_now();
    block->block.events = batch->packets;
    block->block.lost = assembler->lost;
    block->block.user = route->user;
    block->block.stream = route->producer;
    block->sequence = assembler->sequence;
    block->number = assembler->blocks++;
    block->pid = route->pid;
    block->after_gap = assembler->lost || batch->after_gap;
    block->is_last = is_last;

    route->stats->bytes += size;
    route->stats->packets += batch->packets;
    route->stats->lost += assembler->lost;
    assembler->lost = 0;
    *batch = (struct batch){ 0 };
    route->publish(route, &block->block);
}

static void end_batch(struct kymo_assembler *assembler, struct batch *batch)
{
    if (batch->packets)
        publish(assembler, batch, false);
}

static void lose_packet(struct kymo_assembler *assembler)
{
    assembler->lost++;
    assembler->gap_is_counted = true;
}

static void end_partial(struct kymo_assembler *assembler, enum kymo_partial state)
{
    release(assembler->route, assembler->partial.size);
    kymo_buffer_deinit(&assembler->partial);
    assembler->partial_state = state;
}

/* Gives up the packet that is being pieced together, if there is one. */
static void break_off(struct kymo_assembler *assembler)
{
    if (assembler->partial_state == KYMO_PARTIAL_OPEN)
        lose_packet(assembler);
    end_partial(assembler, KYMO_PARTIAL_NONE);
}

/* Whether the packet may join the batch, which ends first if there is a gap here. */
static inline bool admit(struct kymo_assembler *assembler, struct batch *batch,
                         struct kymo_cursor packet)
{
    unsigned traits = kymo_packet_traits(packet);
    if (KYMO_UNLIKELY(traits & (KYMO_PACKET_INVALID | KYMO_PACKET_AFTER_DROP))) {
        end_batch(assembler, batch);
        if (traits & KYMO_PACKET_INVALID) {
            assembler->route->stats->invalid_packets++;
            lose_packet(assembler);
            return false;
        }
        assembler->lost += !assembler->gap_is_counted;
        batch->after_gap = true;
    }
    assembler->gap_is_counted = false;
    batch->packets++;
    return true;
}

/* Takes one fragment of a packet that has several. A finished packet stays in `partial`. */
static void add_piece(struct kymo_assembler *assembler, struct batch *batch,
                      struct kymo_cursor piece, bool is_final)
{
    size_t size = kymo_cursor_left(&piece);
    struct kymo_buffer *partial = &assembler->partial;
    if (assembler->partial_state == KYMO_PARTIAL_OPEN) {
        if (may_hold(assembler->route, size) && kymo_buffer_reserve(partial, size)) {
            kymo_buffer_append(partial, piece.at, size);
            hold(assembler->route, size);
        } else {
            break_off(assembler);
            assembler->partial_state = KYMO_PARTIAL_LOST;
        }
    }
    if (!is_final)
        return;
    struct kymo_cursor packet = kymo_cursor_over(partial->data, partial->size);
    if (partial->size && admit(assembler, batch, packet))
        batch->pieced = packet;
    assembler->partial_state = KYMO_PARTIAL_NONE;
}

/* Publishes the batch, and frees the packet that it may have borrowed from `partial`. */
static void settle(struct kymo_assembler *assembler, struct batch *batch)
{
    end_batch(assembler, batch);
    if (assembler->partial_state != KYMO_PARTIAL_OPEN)
        end_partial(assembler, assembler->partial_state);
}

/* Sets the state of `partial` for a fragment that does, or does not, continue a packet. */
static void expect(struct kymo_assembler *assembler, bool continues)
{
    if (!continues) {
        break_off(assembler);
    } else if (assembler->partial_state == KYMO_PARTIAL_NONE) {
        assembler->lost += !assembler->gap_is_counted;
        assembler->gap_is_counted = true;
        assembler->partial_state = KYMO_PARTIAL_LOST;
    }
}

/* The fragment at an edge of a chunk, or one that is no packet. False if the chunk is nonsense. */
static bool take_odd_fragment(struct kymo_assembler *assembler, struct batch *batch,
                              struct kymo_cursor *payload, bool continues, bool is_final,
                              bool is_lost)
{
    settle(assembler, batch);
    expect(assembler, continues);
    uint64_t size = is_lost ? 0 : kymo_cursor_varint(payload);
    is_lost |= size == DROP_MARKER;
    struct kymo_cursor piece = kymo_cursor_slice(payload, is_lost ? 0 : size);
    if (!continues)
        assembler->partial_state = KYMO_PARTIAL_OPEN;
    if (!is_lost && !payload->failed) {
        add_piece(assembler, batch, piece, is_final);
        return true;
    }
    break_off(assembler);
    assembler->partial_state = is_final ? KYMO_PARTIAL_NONE : KYMO_PARTIAL_LOST;
    return !payload->failed;
}

/* Takes whole packets, up to `count` or the first fragment that is none. Returns how many. */
static uint32_t take_packets(struct kymo_assembler *assembler, struct batch *batch,
                             struct kymo_cursor *payload, uint32_t count)
{
    struct kymo_cursor rest = *payload;
    uint32_t taken = 0;
    for (; taken < count; taken++) {
        const uint8_t *start = rest.at;
        struct kymo_cursor packet = kymo_packets_next(&rest);
        if (KYMO_UNLIKELY(packet.at == packet.end)) {
            rest.at = start;
            break;
        }
        if (admit(assembler, batch, packet)) {
            batch->run.at = batch->run.at ? batch->run.at : start;
            batch->run.end = rest.at;
        }
    }
    payload->at = rest.at;
    return taken;
}

/* Goes on through a chunk until `count` of its fragments are done. */
static void take_fragments(struct kymo_assembler *assembler, struct kymo_chunk_copy *chunk,
                           uint32_t count)
{
    struct kymo_cursor payload = kymo_cursor_over(chunk->payload, chunk->size);
    kymo_cursor_bytes(&payload, assembler->offset);
    if (chunk->after_gap) {
        bool was_open = assembler->partial_state == KYMO_PARTIAL_OPEN;
        break_off(assembler);
        if (!was_open)
            lose_packet(assembler);
        chunk->after_gap = false;
    }

    bool runs_on = chunk->flags & KYMO_CHUNK_CONTINUES_IN_NEXT;
    uint32_t whole = chunk->fragments - (chunk->fragments && (runs_on || chunk->loses_last));
    uint32_t done = assembler->fragments_done;
    struct batch batch = { 0 };
    while (done < count) {
        bool continues = !done && chunk->flags & KYMO_CHUNK_CONTINUES_PREVIOUS;
        if (!continues && assembler->partial_state != KYMO_PARTIAL_NONE)
            break_off(assembler);
        if (!continues && done < whole)
            done += take_packets(assembler, &batch, &payload, KYMO_MIN(count, whole) - done);
        if (done == count)
            break;
        bool is_last = ++done == chunk->fragments;
        if (!take_odd_fragment(assembler, &batch, &payload, continues, !is_last || !runs_on,
                               is_last && chunk->loses_last)) {
            assembler->route->stats->abi_violations++;
            assembler->lost += count - done;
            done = count;
        }
    }
    settle(assembler, &batch);
    if (assembler->lost)
        publish(assembler, &batch, false);
    assembler->fragments_done = done;
    assembler->offset = (uint32_t)(payload.at - chunk->payload);
}

/* Takes the waiting chunks up to the first missing patch; with `give_up`, all of them. */
static void pump(struct kymo_assembler *assembler, bool give_up)
{
    for (struct kymo_chunk_copy *chunk; (chunk = STAILQ_FIRST(&assembler->waiting));) {
        if (chunk->fragments && chunk->flags & KYMO_CHUNK_NEEDS_PATCHES && !chunk->loses_last) {
            if (!give_up) {
                take_fragments(assembler, chunk, chunk->fragments - 1U);
                return;
            }
            chunk->loses_last = true;
        }
        STAILQ_REMOVE_HEAD(&assembler->waiting, link);
        release(assembler->route, chunk->size);
        take_fragments(assembler, chunk, chunk->fragments);
        assembler->fragments_done = assembler->offset = 0;
        free(chunk);
    }
}

static struct kymo_chunk_copy *copy_chunk(const struct kymo_chunk_view *view)
{
    size_t size = kymo_cursor_left(&view->payload);
    struct kymo_chunk_copy *chunk = malloc(sizeof(*chunk) + size);
    if (chunk) {
        *chunk = (struct kymo_chunk_copy){ .id = view->id,
                                           .size = (uint32_t)size,
                                           .fragments = view->fragments,
                                           .flags = view->flags };
        memcpy(chunk->payload, view->payload.at, size);
    }
    return chunk;
}

/* Whether the chunk has been had in full. Ids wrap around. */
static bool is_past(const struct kymo_assembler *assembler, uint32_t id)
{
    return assembler->has_begun && (int32_t)(id - assembler->next_chunk) < 0;
}

/* A chunk that there is no memory for shows as a gap before the next. */
static void enqueue(struct kymo_assembler *assembler, const struct kymo_chunk_view *view,
                    bool loses_last)
{
    struct kymo_chunk_copy *chunk = is_past(assembler, view->id) ? NULL : copy_chunk(view);
    if (!chunk)
        return;
    chunk->loses_last = loses_last;
    chunk->after_gap = view->id != assembler->next_chunk;
    if (chunk->after_gap && STAILQ_EMPTY(&assembler->waiting))
        assembler->fragments_done = assembler->offset = 0;
    assembler->has_begun = true;
    assembler->next_chunk = view->id + 1;
    assembler->route->stats->chunks++;
    STAILQ_INSERT_TAIL(&assembler->waiting, chunk, link);
    hold(assembler->route, chunk->size);
    pump(assembler, !may_hold(assembler->route, 0));
}

void kymo_assembler_commit(struct kymo_assembler *assembler, const struct kymo_chunk_view *chunk)
{
    enqueue(assembler, chunk, false);
}

void kymo_assembler_scrape(struct kymo_assembler *assembler, const struct kymo_chunk_view *chunk)
{
    if (chunk->id != assembler->next_chunk)
        return;
    if (chunk->is_complete) {
        enqueue(assembler, chunk, false);
    } else if (STAILQ_EMPTY(&assembler->waiting) &&
               chunk->fragments > assembler->fragments_done + 1) {
        KYMO_AUTO_FREE struct kymo_chunk_copy *copy = copy_chunk(chunk);
        if (copy)
            take_fragments(assembler, copy, chunk->fragments - 1U);
    }
}

/*
 * Between packets a writer counts one fragment ahead. It has begun that one only if it has zeroed
 * the length and written something after it.
 */
static bool has_begun_last(const struct kymo_chunk_view *chunk)
{
    if (chunk->flags & KYMO_CHUNK_CONTINUES_IN_NEXT ||
        (chunk->fragments == 1 && chunk->flags & KYMO_CHUNK_CONTINUES_PREVIOUS))
        return true;
    struct kymo_cursor payload = chunk->payload;
    for (uint32_t i = 1; i < chunk->fragments; i++)
        kymo_packets_next(&payload);
    return !kymo_cursor_uint(&payload, LENGTH_BYTES) && kymo_cursor_u8(&payload);
}

void kymo_assembler_salvage(struct kymo_assembler *assembler, const struct kymo_chunk_view *chunk)
{
    struct kymo_chunk_view rest = *chunk;
    bool loses_last = !chunk->is_complete && chunk->fragments && has_begun_last(chunk);
    if (!chunk->is_complete && chunk->fragments && !loses_last) {
        rest.fragments--;
        rest.flags &= KYMO_CHUNK_CONTINUES_PREVIOUS;
    }
    enqueue(assembler, &rest, loses_last);
}

static struct kymo_chunk_copy *find_unpatched(struct kymo_assembler *assembler, uint32_t id)
{
    struct kymo_chunk_copy *chunk;
    STAILQ_FOREACH(chunk, &assembler->waiting, link)
        if (chunk->id == id)
            return chunk->flags & KYMO_CHUNK_NEEDS_PATCHES ? chunk : NULL;
    return NULL;
}

bool kymo_assembler_patch(struct kymo_assembler *assembler, uint32_t chunk_id, uint32_t offset,
                          struct kymo_cursor bytes)
{
    struct kymo_chunk_copy *chunk = find_unpatched(assembler, chunk_id);
    if (!chunk || kymo_cursor_left(&bytes) != LENGTH_BYTES ||
        (uint64_t)offset + LENGTH_BYTES > chunk->size)
        return false;
    memcpy(chunk->payload + offset, bytes.at, LENGTH_BYTES);
    return true;
}

void kymo_assembler_patched(struct kymo_assembler *assembler, uint32_t chunk_id, bool applied)
{
    struct kymo_chunk_copy *chunk = find_unpatched(assembler, chunk_id);
    if (chunk) {
        chunk->flags &= (uint8_t)~KYMO_CHUNK_NEEDS_PATCHES;
        chunk->loses_last |= !applied;
        pump(assembler, false);
    }
}

void kymo_assembler_finish(struct kymo_assembler *assembler)
{
    pump(assembler, true);
    break_off(assembler);
    if (assembler->blocks || assembler->lost)
        publish(assembler, &(struct batch){ 0 }, true);
}

void kymo_route_lose(struct kymo_route *route, uint64_t packets)
{
    struct kymo_assembler stand_in;
    kymo_assembler_init(&stand_in, route);
    stand_in.lost = packets;
    kymo_assembler_finish(&stand_in);
}
