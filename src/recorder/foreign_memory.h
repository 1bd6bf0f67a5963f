/*
 * Memory that another process shares with a recorder, mapped so that the recorder allocates none.
 *
 * A hole in a memfd is filled by whoever touches it first, even to read, and at that one's cost.
 * The other process can keep the page for ever. So where an honest process may have left a hole,
 * look with the calls below. Touching one, which a process can also punch at any moment, cuts the
 * memory off: from then on it is the recorder's alone, and holds zeros. Where the kernel refuses
 * userfaultfd, the touch fills the hole.
 *
 * Nothing here takes the file's lock, as lseek() would: the other process can hold that for ever.
 *
 * Threads: any may use the mapping; one at a time may make these calls.
 */
#pragma once

#include "base/guard.h"
#include "shm/pages.h"

/* The smallest page of any machine. */
#define KYMO_FOREIGN_UNIT 4096
#define KYMO_FOREIGN_PEEK_MAX 64

struct kymo_foreign_memory {
    struct kymo_guard *guard;
    uint8_t *start;
    int fd;           /* borrowed */
    uint64_t *filled; /* a bit for each unit in which something was seen */
};

/* False with errno set. `size` is a number of whole units. */
bool kymo_foreign_map(struct kymo_foreign_memory *memory, int fd, size_t size);

/* Also takes a zeroed one. */
void kymo_foreign_unmap(struct kymo_foreign_memory *memory);

static inline bool kymo_foreign_is_cut_off(const struct kymo_foreign_memory *memory)
{
    return memory->guard->is_zeroed;
}

/* `bytes` if they hold no hole; otherwise `spare`, with a copy of them. */
const uint8_t *kymo_foreign_read(struct kymo_foreign_memory *memory, const uint8_t *bytes,
                                 size_t size, uint8_t *spare);

/* If not, the `size` bytes are all zero. They are few, and within one unit. */
bool kymo_foreign_is_filled(struct kymo_foreign_memory *memory, const void *bytes, size_t size);

/* If not, the page's word is zero. One that was used and freed mostly has other bytes to show. */
static inline bool kymo_foreign_page_is_used(struct kymo_foreign_memory *memory,
                                             const struct kymo_pages *pages, uint32_t page)
{
    return kymo_foreign_is_filled(memory, kymo_page_start(pages, page), KYMO_FOREIGN_PEEK_MAX);
}

/* For whole units in which the recorder itself has punched a hole. */
void kymo_foreign_forget(struct kymo_foreign_memory *memory, const uint8_t *bytes, size_t size);
