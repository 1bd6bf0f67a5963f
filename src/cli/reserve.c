#include "cli/reserve.h"

#include <malloc.h>
#include <sys/mman.h>

#include "base/units.h"

void kymo_heap_tune(void)
{
    /* Blocks are made on one thread and freed on another, so separate arenas would each grow. */
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MMAP_THRESHOLD, 16 * KYMO_MIB);
    mallopt(M_TRIM_THRESHOLD, 32 * KYMO_MIB);
}

void kymo_heap_reserve(size_t bytes)
{
    mallopt(M_TRIM_THRESHOLD, -1);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    void **pieces = NULL; /* each starts with a link to the one before */
    for (size_t taken = 0; taken < bytes; taken += KYMO_MIB) {
        void **piece = malloc(KYMO_MIB);
        if (!piece)
            break;
        for (size_t at = 0; at < KYMO_MIB; at += page)
            ((volatile char *)piece)[at] = 0;
        *piece = pieces;
        pieces = piece;
    }
    mlockall(MCL_CURRENT);
    while (pieces) {
        void **piece = pieces;
        pieces = *piece;
        free(piece);
    }
}
