/*
 * Pages and chunks of memory that a producer shares with a recorder, laid out as Perfetto's are.
 *
 * The first word of a page holds its layout and the state of each of its chunks:
 *
 *     free ──▶ being written ──▶ complete ──▶ being read ──▶ free
 *        producer          producer       recorder        recorder
 *
 * Each move is a compare-and-swap with bounded retries, so neither side waits for the other, and
 * neither trusts the other: a word that makes no sense fails the move. What a chunk holds is its
 * users' business. Page numbers are the caller's own and must be in range.
 *
 * Threads: any. Nothing here locks or allocates, and it needs only libc.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum kymo_chunk_state {
    KYMO_CHUNK_FREE = 0,
    KYMO_CHUNK_BEING_WRITTEN = 1,
    KYMO_CHUNK_BEING_READ = 2,
    KYMO_CHUNK_COMPLETE = 3,
};

enum kymo_layout {
    KYMO_LAYOUT_NONE, /* unpartitioned */
    KYMO_LAYOUT_1,
    KYMO_LAYOUT_2,
    KYMO_LAYOUT_4,
    KYMO_LAYOUT_7,
    KYMO_LAYOUT_14,
};

enum kymo_move {
    KYMO_MOVE_DONE,
    KYMO_MOVE_PAGE_DONE, /* done, and now every chunk of the page is in the new state */
    KYMO_MOVE_ILLEGAL,   /* the state was not one that this move starts from */
    KYMO_MOVE_CONTENDED, /* the word kept changing; the move may be tried again */
};

struct kymo_pages {
    uint8_t *start;
    uint32_t page_size, count;
};

struct kymo_chunk {
    uint8_t *bytes; /* aligned to 4 */
    uint32_t size, page, index;
};

static inline bool kymo_moved(enum kymo_move move)
{
    return move <= KYMO_MOVE_PAGE_DONE;
}

/* False unless pages are a multiple of 4 KiB up to 64 KiB, aligned, and fill `size` exactly. */
bool kymo_pages_init(struct kymo_pages *pages, void *start, size_t size, size_t page_size);

/* A new memfd whose size is sealed, or -1 with errno set. */
int kymo_pages_create_file(const char *name, size_t size);

/* The size of a memfd, or 0 unless it is sealed so that a mapping of it cannot fault. */
size_t kymo_pages_file_size(int fd);

static inline uint8_t *kymo_page_start(const struct kymo_pages *pages, uint32_t page)
{
    return pages->start + (size_t)page * pages->page_size;
}

/* A page's word, and what it says. The chunks of a layout that does not exist number 0. */
uint32_t kymo_page_word(const struct kymo_pages *pages, uint32_t page);
uint32_t kymo_word_chunks(uint32_t word);
uint32_t kymo_word_of_layout(enum kymo_layout layout); /* with every chunk free */

static inline enum kymo_chunk_state kymo_word_state(uint32_t word, uint32_t index)
{
    return (enum kymo_chunk_state)(word >> 2 * index & 3);
}

/* Where a chunk is, given a word of its page for which `index` is in range. */
struct kymo_chunk kymo_page_chunk(const struct kymo_pages *pages, uint32_t page, uint32_t word,
                                  uint32_t index);

/* The producer's moves. A page must have `layout` already, or none. */
enum kymo_move kymo_chunk_begin_write(const struct kymo_pages *pages, uint32_t page,
                                      enum kymo_layout layout, struct kymo_chunk *out);
enum kymo_move kymo_chunk_end_write(const struct kymo_pages *pages, const struct kymo_chunk *chunk);

/*
 * The recorder's moves. Ending a read zeroes the first KYMO_CHUNK_CLEARED bytes of the chunk, and
 * a page whose chunks are then all free becomes unpartitioned.
 */
#define KYMO_CHUNK_CLEARED 16
enum kymo_move kymo_chunk_begin_read(const struct kymo_pages *pages,
                                     const struct kymo_chunk *chunk);
enum kymo_move kymo_chunk_end_read(const struct kymo_pages *pages, const struct kymo_chunk *chunk);

/*
 * Takes a page that has no chunk being written, all in one move. `*word` is the word from before,
 * which tells the complete chunks from the free ones. Ending the read frees them all.
 */
enum kymo_move kymo_page_begin_read(const struct kymo_pages *pages, uint32_t page, uint32_t *word);
enum kymo_move kymo_page_end_read(const struct kymo_pages *pages, uint32_t page);

/* Frees the chunks that a dead recorder was reading, or had yet to read. */
void kymo_page_reclaim(const struct kymo_pages *pages, uint32_t page);

/*
 * Takes an unpartitioned page, as if to read it; then gives its memory back to the kernel, but for
 * its first system page, and frees it.
 */
enum kymo_move kymo_page_begin_discard(const struct kymo_pages *pages, uint32_t page);
enum kymo_move kymo_page_end_discard(const struct kymo_pages *pages, uint32_t page);
