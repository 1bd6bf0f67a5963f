#include "shm/pages.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    PAGE_SIZE_MIN = 4096,
    PAGE_SIZE_MAX = 65536,
    PAGE_HEADER_SIZE = 8,
    LAYOUT_SHIFT = 28,
    STATES = (1 << LAYOUT_SHIFT) - 1,
    ATTEMPTS = 64,
    SEALS = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL,
};

bool kymo_pages_init(struct kymo_pages *pages, void *start, size_t size, size_t page_size)
{
    if (!page_size || page_size % PAGE_SIZE_MIN || page_size > PAGE_SIZE_MAX || !size ||
        size % page_size || size / page_size > UINT32_MAX || (uintptr_t)start % PAGE_SIZE_MIN)
        return false;
    *pages = (struct kymo_pages){ start, (uint32_t)page_size, (uint32_t)(size / page_size) };
    return true;
}

int kymo_pages_create_file(const char *name, size_t size)
{
    /* Growing a file past this limit raises SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size) {
        errno = EFBIG;
        return -1;
    }
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd >= 0 && (ftruncate(fd, (off_t)size) || fcntl(fd, F_ADD_SEALS, SEALS))) {
        close(fd);
        return -1;
    }
    return fd;
}

size_t kymo_pages_file_size(int fd)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct stat status;
    if (seals < 0 || (seals & SEALS) != SEALS || fstat(fd, &status))
        return 0;
    return (size_t)status.st_size;
}

static _Atomic uint32_t *word_of(const struct kymo_pages *pages, uint32_t page)
{
    return (_Atomic uint32_t *)(void *)kymo_page_start(pages, page);
}

uint32_t kymo_page_word(const struct kymo_pages *pages, uint32_t page)
{
    /* Pairs with swap(): whoever sees a state sees what was written to the chunk before it. */
    return atomic_load_explicit(word_of(pages, page), memory_order_acquire);
}

/* A move hands a chunk's bytes to whoever makes the next one, so each acquires and releases. */
static bool swap(const struct kymo_pages *pages, uint32_t page, uint32_t from, uint32_t to)
{
    return atomic_compare_exchange_strong_explicit(word_of(pages, page), &from, to,
                                                   memory_order_acq_rel, memory_order_relaxed);
}

uint32_t kymo_word_chunks(uint32_t word)
{
    static const uint8_t counts[] = { 0, 1, 2, 4, 7, 14, 0, 0 };
    return counts[word >> LAYOUT_SHIFT & 7];
}

uint32_t kymo_word_of_layout(enum kymo_layout layout)
{
    return (uint32_t)layout << LAYOUT_SHIFT;
}

static uint32_t with_state(uint32_t word, uint32_t index, enum kymo_chunk_state state)
{
    return (word & ~(3U << 2 * index)) | (uint32_t)state << 2 * index;
}

/* The word of a page of the same layout with every chunk in `state`. */
static uint32_t with_all(uint32_t word, enum kymo_chunk_state state)
{
    uint32_t used_bits = (1U << 2 * kymo_word_chunks(word)) - 1;
    return (word & ~(uint32_t)STATES) | (0x55555555U * state & used_bits);
}

struct kymo_chunk kymo_page_chunk(const struct kymo_pages *pages, uint32_t page, uint32_t word,
                                  uint32_t index)
{
    uint32_t count = kymo_word_chunks(word);
    uint32_t size = count ? (pages->page_size - PAGE_HEADER_SIZE) / count & ~3U : 0;
    return (struct kymo_chunk){
        kymo_page_start(pages, page) + PAGE_HEADER_SIZE + (size_t)index * size, size, page, index
    };
}

enum kymo_move kymo_chunk_begin_write(const struct kymo_pages *pages, uint32_t page,
                                      enum kymo_layout layout, struct kymo_chunk *out)
{
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        uint32_t before = kymo_page_word(pages, page);
        uint32_t word = before ? before : kymo_word_of_layout(layout);
        uint32_t count = word >> LAYOUT_SHIFT == layout ? kymo_word_chunks(word) : 0, index = 0;
        while (index < count && kymo_word_state(word, index) != KYMO_CHUNK_FREE)
            index++;
        if (index == count)
            return KYMO_MOVE_ILLEGAL;
        if (swap(pages, page, before, with_state(word, index, KYMO_CHUNK_BEING_WRITTEN))) {
            *out = kymo_page_chunk(pages, page, word, index);
            return KYMO_MOVE_DONE;
        }
    }
    return KYMO_MOVE_CONTENDED;
}

static enum kymo_move move_chunk(const struct kymo_pages *pages, const struct kymo_chunk *chunk,
                                 enum kymo_chunk_state from, enum kymo_chunk_state to)
{
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        uint32_t before = kymo_page_word(pages, chunk->page);
        if (chunk->index >= kymo_word_chunks(before) ||
            kymo_page_chunk(pages, chunk->page, before, chunk->index).size != chunk->size ||
            kymo_word_state(before, chunk->index) != from)
            return KYMO_MOVE_ILLEGAL;
        if (to == KYMO_CHUNK_FREE)
            memset(chunk->bytes, 0, KYMO_CHUNK_CLEARED);
        uint32_t word = with_state(before, chunk->index, to);
        bool whole = word == with_all(word, to);
        if (swap(pages, chunk->page, before, whole && to == KYMO_CHUNK_FREE ? 0 : word))
            return whole ? KYMO_MOVE_PAGE_DONE : KYMO_MOVE_DONE;
    }
    return KYMO_MOVE_CONTENDED;
}

enum kymo_move kymo_chunk_end_write(const struct kymo_pages *pages, const struct kymo_chunk *chunk)
{
    return move_chunk(pages, chunk, KYMO_CHUNK_BEING_WRITTEN, KYMO_CHUNK_COMPLETE);
}

enum kymo_move kymo_chunk_begin_read(const struct kymo_pages *pages, const struct kymo_chunk *chunk)
{
    return move_chunk(pages, chunk, KYMO_CHUNK_COMPLETE, KYMO_CHUNK_BEING_READ);
}

enum kymo_move kymo_chunk_end_read(const struct kymo_pages *pages, const struct kymo_chunk *chunk)
{
    return move_chunk(pages, chunk, KYMO_CHUNK_BEING_READ, KYMO_CHUNK_FREE);
}

enum kymo_move kymo_page_begin_read(const struct kymo_pages *pages, uint32_t page, uint32_t *word)
{
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        *word = kymo_page_word(pages, page);
        /* Of the four states, only "being written" has its low bit alone set. */
        bool written = *word & ~(*word >> 1) & 0x55555555U & STATES;
        if (!kymo_word_chunks(*word) || written)
            return KYMO_MOVE_ILLEGAL;
        if (swap(pages, page, *word, with_all(*word, KYMO_CHUNK_BEING_READ)))
            return KYMO_MOVE_PAGE_DONE;
    }
    return KYMO_MOVE_CONTENDED;
}

enum kymo_move kymo_page_end_read(const struct kymo_pages *pages, uint32_t page)
{
    uint32_t word = kymo_page_word(pages, page), count = kymo_word_chunks(word);
    if (!count || word != with_all(word, KYMO_CHUNK_BEING_READ))
        return KYMO_MOVE_ILLEGAL;
    for (uint32_t index = 0; index < count; index++)
        memset(kymo_page_chunk(pages, page, word, index).bytes, 0, KYMO_CHUNK_CLEARED);
    /* The producer has no legal move on this page, so there is nothing to retry for. */
    return swap(pages, page, word, 0) ? KYMO_MOVE_PAGE_DONE : KYMO_MOVE_ILLEGAL;
}

void kymo_page_reclaim(const struct kymo_pages *pages, uint32_t page)
{
    uint32_t word = kymo_page_word(pages, page);
    for (uint32_t index = 0; index < kymo_word_chunks(word); index++) {
        struct kymo_chunk chunk = kymo_page_chunk(pages, page, word, index);
        if (kymo_word_state(word, index) == KYMO_CHUNK_COMPLETE)
            kymo_chunk_begin_read(pages, &chunk);
        kymo_chunk_end_read(pages, &chunk);
    }
}

enum kymo_move kymo_page_begin_discard(const struct kymo_pages *pages, uint32_t page)
{
    uint32_t word = with_all(kymo_word_of_layout(KYMO_LAYOUT_1), KYMO_CHUNK_BEING_READ);
    return swap(pages, page, 0, word) ? KYMO_MOVE_PAGE_DONE : KYMO_MOVE_ILLEGAL;
}

enum kymo_move kymo_page_end_discard(const struct kymo_pages *pages, uint32_t page)
{
    /* MADV_DONTNEED would only unmap a memfd's pages. This punches a hole. */
    size_t kept = (size_t)getpagesize();
    if (kept < pages->page_size)
        madvise(kymo_page_start(pages, page) + kept, pages->page_size - kept, MADV_REMOVE);
    return kymo_page_end_read(pages, page);
}
