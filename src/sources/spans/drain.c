/* Copies a producer's chunks into blocks, each writer's in the order of its sequence. */
#include "sources/spans/producer.h"

enum {
    /* Less than this waits for the tick, so that a slow producer's blocks are few. */
    WORTH_COPYING_BYTES = 256 << 10,
    /* Small enough to stay in the cache until it is reduced, and for malloc to reuse. */
    BLOCK_WORDS = (120 << 10) / sizeof(uint64_t),
    /* Past this the loop is behind, and records are better left, or dropped, in the producer. */
    QUEUED_BYTES_MAX = 8 << 20,
    /* A writer needs a chunk, so there cannot be more. */
    WRITERS_MAX = KYMO_SHM_PAGES * 14,
    /* Pages are used from the lowest up, and show it. Looking at any other takes a system call. */
    BLANK_PAGES_MAX = 64,
};

/* How far a writer has been read. It is never all zero, so that a map can hold it. */
union progress {
    uint64_t number;
    struct {
        uint64_t sequence : 32, words : 13, closed : 17, has_opened : 1, is_known : 1;
    };
};

/* A chunk, and what there is to copy from it. */
struct kymo_span_piece {
    struct kymo_chunk chunk;
    uint32_t writer, sequence;
    uint32_t from, to; /* words */
    uint32_t opened, closed;
    bool is_complete, is_last;
    union progress before; /* of its writer */
};

/* If the page is split next, a header that is yet to be written must not show old records. */
static void clear_page(struct kymo_producer *producer, uint32_t page)
{
    uint32_t split = kymo_word_of_layout(KYMO_LAYOUT_14);
    for (uint32_t index = 0; index < kymo_word_chunks(split); index++) {
        uint8_t *bytes = kymo_page_chunk(&producer->pages, page, split, index).bytes;
        if (kymo_foreign_is_filled(&producer->memory, bytes, KYMO_CHUNK_CLEARED))
            memset(bytes, 0, KYMO_CHUNK_CLEARED);
    }
}

static void free_chunk(struct kymo_producer *producer, const struct kymo_chunk *chunk)
{
    /* A producer that keeps to the protocol runs out of moves on a page before we run out of tries.
     */
    bool is_taken = kymo_moved(kymo_chunk_begin_read(&producer->pages, chunk));
    if (is_taken && chunk->size > KYMO_SHM_PAGE_SIZE / 2)
        clear_page(producer, chunk->page);
    if (!is_taken || !kymo_moved(kymo_chunk_end_read(&producer->pages, chunk)))
        producer->is_damaged = true;
}

/* Lists the chunks of a page that are in use. Returns the bytes of the complete ones. */
static size_t list_page(struct kymo_producer *producer, struct kymo_span_drain *drain,
                        uint32_t page, uint32_t word)
{
    size_t complete_bytes = 0;
    for (uint32_t index = 0; index < kymo_word_chunks(word); index++) {
        enum kymo_chunk_state state = kymo_word_state(word, index);
        if (state == KYMO_CHUNK_FREE || state == KYMO_CHUNK_BEING_READ) /* by a sweeper */
            continue;
        struct kymo_span_piece piece = { .chunk =
                                             kymo_page_chunk(&producer->pages, page, word, index) };
        complete_bytes += state == KYMO_CHUNK_COMPLETE ? piece.chunk.size : 0;
        if (!KYMO_ARRAY_PUSH(&drain->pieces, piece))
            break;
    }
    return complete_bytes;
}

static size_t list_chunks(struct kymo_producer *producer, struct kymo_span_drain *drain)
{
    /* Pairs with the producer's mark_touched(): the chunks that it counts are seen. */
    uint32_t touched =
        atomic_exchange_explicit(&producer->control->pages_touched, 0, memory_order_acquire);
    uint32_t limit = KYMO_MIN(KYMO_MAX(touched, producer->pages_in_use), KYMO_SHM_PAGES);
    size_t complete_bytes = 0;
    drain->pieces.count = producer->pages_in_use = 0;
    for (uint32_t page = 0, blank = 0; page < limit; page++) {
        bool is_used = kymo_foreign_page_is_used(&producer->memory, &producer->pages, page);
        uint32_t word = is_used ? kymo_page_word(&producer->pages, page) : 0;
        if (!is_used && ++blank > BLANK_PAGES_MAX) {
            producer->is_damaged = true;
            break;
        }
        if (!word)
            continue;
        if (!kymo_word_chunks(word))
            producer->is_damaged = true;
        producer->pages_in_use = page + 1;
        producer->page_age[page] = 1;
        complete_bytes += list_page(producer, drain, page, word);
    }
    return complete_bytes;
}

static bool is_complete(const struct kymo_producer *producer, const struct kymo_chunk *chunk)
{
    return kymo_word_state(kymo_page_word(&producer->pages, chunk->page), chunk->index) ==
           KYMO_CHUNK_COMPLETE;
}

/* Keeps the pieces of this recording, and frees those that an earlier one left. */
static void identify(struct kymo_producer *producer, struct kymo_span_drain *drain)
{
    size_t kept = 0;
    KYMO_ARRAY_FOREACH(piece, &drain->pieces) {
        const struct kymo_chunk_header *header = kymo_chunk_header(&piece->chunk);
        bool was_complete = is_complete(producer, &piece->chunk);
        /* Pairs with the release in the producer's next_chunk(). */
        uint32_t recording = kymo_foreign_is_filled(&producer->memory, header, sizeof(*header))
                                 ? atomic_load_explicit(&header->recording, memory_order_acquire)
                                 : 0;
        if (recording == producer->recording) {
            piece->writer = header->writer;
            piece->sequence = header->sequence;
            drain->pieces.items[kept++] = *piece;
        } else if (recording && producer->is_ours_from_birth) {
            producer->is_damaged = true;
        } else if (was_complete) {
            free_chunk(producer, &piece->chunk);
        }
    }
    drain->pieces.count = kept;
}

static int compare_pieces(const void *left, const void *right)
{
    const struct kymo_span_piece *a = left, *b = right;
    return a->writer != b->writer ? KYMO_COMPARE(a->writer, b->writer)
                                  : KYMO_COMPARE((int32_t)(a->sequence - b->sequence), 0);
}

/* Settles what is new in a piece, and moves its writer on. False if there is nothing to do. */
static bool measure(struct kymo_producer *producer, struct kymo_span_piece *piece)
{
    union progress at = { kymo_map_get_number(&producer->writers, piece->writer) };
    /* Its predecessor was taken behind the scan's back, or is still being written. */
    if (piece->sequence != at.sequence)
        return false;

    /* Each of these is final if the one before says so, hence the order and the acquires. */
    const struct kymo_chunk_header *header = kymo_chunk_header(&piece->chunk);
    piece->is_complete = is_complete(producer, &piece->chunk);
    uint32_t closed = atomic_load_explicit(&header->closed, memory_order_acquire);
    uint64_t committed = atomic_load_explicit(&header->committed, memory_order_acquire);
    closed = KYMO_MIN(closed, UINT16_MAX);
    if (committed > kymo_chunk_capacity(&piece->chunk) || committed < at.words ||
        closed < at.closed || producer->writers.count > WRITERS_MAX) {
        producer->is_damaged = true;
        return false;
    }
    piece->before = at;
    piece->from = at.words;
    piece->to = (uint32_t)committed;
    piece->opened = at.has_opened ? 0 : header->opened;
    piece->closed = closed - at.closed;
    piece->is_last = piece->is_complete && header->is_last;
    if (piece->from == piece->to && !piece->closed && !piece->is_complete)
        return false;

    at = piece->is_complete ? (union progress){ .sequence = piece->sequence + 1, .is_known = 1 }
                            : (union progress){ .sequence = piece->sequence,
                                                .words = piece->to,
                                                .closed = closed,
                                                .has_opened = 1,
                                                .is_known = 1 };
    if (piece->is_last)
        kymo_map_remove(&producer->writers, piece->writer);
    else if (!kymo_map_put_number(&producer->writers, piece->writer, at.number))
        return false;
    return true;
}

static void select_pieces(struct kymo_producer *producer, struct kymo_span_drain *drain)
{
    identify(producer, drain);
    KYMO_ARRAY_SORT(&drain->pieces, compare_pieces);
    size_t kept = 0;
    KYMO_ARRAY_FOREACH(piece, &drain->pieces)
        if (measure(producer, piece))
            drain->pieces.items[kept++] = *piece;
    drain->pieces.count = kept;
}

static uint32_t piece_words(const struct kymo_span_piece *piece)
{
    return piece->to - piece->from + !!piece->opened + !!piece->closed;
}

static uint64_t *copy_piece(struct kymo_span_block *block, const struct kymo_span_piece *piece,
                            uint64_t *at)
{
    if (!block->run_count || block->runs[block->run_count - 1].writer != piece->writer)
        block->runs[block->run_count++] = (struct kymo_run){ .writer = piece->writer };
    block->runs[block->run_count - 1].words += piece_words(piece);
    block->runs[block->run_count - 1].is_last = piece->is_last;

    if (piece->opened)
        *at++ = kymo_note_with_count(KYMO_NOTE_OPENED, piece->opened);
    const uint64_t *words = (const uint64_t *)(kymo_chunk_header(&piece->chunk) + 1);
    at = mempcpy(at, words + piece->from, (piece->to - piece->from) * sizeof(*at));
    if (piece->closed)
        *at++ = kymo_note_with_count(KYMO_NOTE_CLOSED, piece->closed);
    return at;
}

/* Leaves the pieces from `first` on for a later drain. Meanwhile the program counts its drops. */
static void put_back(struct kymo_producer *producer, const struct kymo_span_drain *drain,
                     size_t first)
{
    for (size_t i = drain->pieces.count; i-- > first;) {
        const struct kymo_span_piece *piece = &drain->pieces.items[i];
        if (!piece->before.number)
            kymo_map_remove(&producer->writers, piece->writer);
        else if (!kymo_map_put_number(&producer->writers, piece->writer, piece->before.number))
            producer->is_damaged = true;
    }
}

/* Makes a block of the pieces from `*next` on, as many as fit. */
static struct kymo_span_block *make_block(struct kymo_producer *producer,
                                          struct kymo_span_drain *drain, size_t *next)
{
    size_t end = *next, words = 0, runs = 0;
    for (; end < drain->pieces.count; end++) {
        const struct kymo_span_piece *piece = &drain->pieces.items[end];
        if (words + piece_words(piece) > BLOCK_WORDS)
            break;
        words += piece_words(piece);
        runs += end == *next || piece->writer != piece[-1].writer;
    }
    const struct kymo_timeline *timeline = &drain->timeline;
    size_t line =
        kymo_timeline_since(timeline, kymo_clock_before(producer->drained_ns, KYMO_TICK_NS));
    struct kymo_span_block *block = kymo_span_block_create(timeline->count - line, runs, words);
    if (!block) {
        put_back(producer, drain, *next);
        return NULL;
    }
    block->producer = producer;
    block->floor_ns = drain->start_ns;
    block->ceiling_ns = kymo_clock_now();
    memcpy(block->lines, timeline->lines + line, block->line_count * sizeof(*block->lines));

    for (uint64_t *at = block->words; *next < end; ++*next) {
        const struct kymo_span_piece *piece = &drain->pieces.items[*next];
        at = copy_piece(block, piece, at);
        if (piece->is_complete)
            free_chunk(producer, &piece->chunk);
    }
    producer->queued_bytes += block->block.bytes;
    *drain->last_block = block;
    drain->last_block = &block->next;
    return block;
}

bool kymo_producer_drain(struct kymo_producer *producer, struct kymo_span_drain *drain,
                         bool everything, bool is_last)
{
    uint64_t now_ns = kymo_clock_now();
    size_t complete_bytes = list_chunks(producer, drain);
    drain->complete_bytes = KYMO_MAX(drain->complete_bytes, complete_bytes);
    if (!is_last && ((!everything && complete_bytes < WORTH_COPYING_BYTES) ||
                     producer->queued_bytes > QUEUED_BYTES_MAX))
        return false;

    select_pieces(producer, drain);
    uint64_t lost = atomic_load_explicit(&producer->control->lost, memory_order_relaxed);
    /* No program drops an event a nanosecond on each of a thousand CPUs. */
    if (lost - producer->lost > (kymo_clock_now() - drain->start_ns) * 1000) {
        producer->is_damaged = true;
        lost = producer->lost;
    }
    struct kymo_span_block *block = NULL;
    if (drain->pieces.count || lost != producer->lost || is_last) {
        /* After the lengths were read, so that the lines reach past every record. */
        kymo_timeline_add(&drain->timeline, kymo_clock_pair_read(drain->tick_source));
        size_t next = 0;
        do
            block = make_block(producer, drain, &next);
        while (block && next < drain->pieces.count);
        if (!block)
            return false;
    }
    if (kymo_foreign_is_cut_off(&producer->memory))
        producer->is_damaged = true;
    if (block) {
        block->block.lost = lost - producer->lost;
        block->is_last = is_last;
        producer->lost = lost;
    }
    /* Pairs with the acquire in the producer's find_chunk(). */
    atomic_fetch_add_explicit(&producer->control->drains, 1, memory_order_release);
    producer->drained_ns = now_ns;
    return block && is_last;
}
