#include "cli/reserve.h"

#include <malloc.h>
#include <stdbool.h>
#include <sys/mman.h>

#include "base/units.h"

/* Too large to fit in a hole that is lower in the heap. */
#define FENCE_BYTES (128 * KYMO_KIB)

/* Holes above the reserve are worth a search once the heap has outgrown it by this much. */
#define TIDY_BYTES (512 * KYMO_KIB)

static bool is_locked;
static const char *reserve_end;

void kymo_heap_tune(void)
{
    /* Blocks are made on one thread and freed on another, so separate arenas would each grow. */
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MMAP_THRESHOLD, 16 * KYMO_MIB);
    mallopt(M_TRIM_THRESHOLD, 32 * KYMO_MIB);
}

struct kymo_error *kymo_heap_reserve(size_t bytes)
{
    mallopt(M_TRIM_THRESHOLD, -1);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    void **pieces = NULL; /* each starts with a link to the one before */
    size_t taken = 0;
    for (; taken < bytes; taken += KYMO_MIB) {
        void **piece = malloc(KYMO_MIB);
        if (!piece)
            break;
        for (size_t at = 0; at < KYMO_MIB; at += page)
            ((volatile char *)piece)[at] = 0;
        *piece = pieces;
        pieces = piece;
    }
    /* Never freed: glibc shrinks the heap only from its end, so this keeps all that is below. */
    static void *volatile fence;
    fence = malloc(FENCE_BYTES);
    reserve_end = sbrk(0);
    is_locked = mlockall(MCL_CURRENT) == 0;
    while (pieces) {
        void **piece = pieces;
        pieces = *piece;
        free(piece);
    }
    /* A backlog's buffers come and go. Kept for reuse, they would leave the size of the worst. */
    mallopt(M_MMAP_THRESHOLD, 256 * KYMO_KIB);
    mallopt(M_TRIM_THRESHOLD, 256 * KYMO_KIB);
    if (taken >= bytes && fence)
        return NULL;
    return kymo_error_format(KYMO_ERROR_NO_MEMORY,
                             "out of memory for a history and its recorder, which need %s; lower "
                             "--memory or raise ulimit -v",
                             kymo_size_format(bytes).text);
}

void kymo_heap_tidy(void)
{
    /* The kernel refuses to drop locked pages, and nothing else would spare the reserve. */
    if (is_locked && (const char *)sbrk(0) > reserve_end + TIDY_BYTES)
        malloc_trim(0);
}
