/*
 * Memory for each thread that writes events. Thread-local variables will not do for more than a few
 * bytes: glibc allocates the dynamic kind, and has little room for the static kind of plugins.
 */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "sdk/sdk.h"

enum {
    ROW_SEATS = 64,
    ROW_SIZE = ROW_SEATS * KYMO_SEAT_SIZE,
    ROWS = 1024,
};

_Static_assert(ROWS *ROW_SEATS > KYMO_SHM_PAGES * 14, "chunks run out before seats do");

static struct row {
    _Atomic uint64_t taken; /* a bit for each seat */
    _Atomic(uint8_t *) seats;
} rows[ROWS];

static bool map_row(struct row *row)
{
    if (row->seats)
        return true;
    /* Threads that race each map one, so that none waits. */
    int saved_errno = errno;
    uint8_t *none = NULL;
    uint8_t *seats =
        mmap(NULL, ROW_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (seats != MAP_FAILED && !atomic_compare_exchange_strong(&row->seats, &none, seats))
        munmap(seats, ROW_SIZE);
    errno = saved_errno;
    return row->seats;
}

void *kymo_seat_take(uint32_t *number)
{
    for (struct row *row = rows; row < rows + ROWS && map_row(row); row++) {
        for (uint64_t taken = row->taken; ~taken;) {
            size_t index = (size_t)__builtin_ctzll(~taken);
            /* Pairs with kymo_seat_leave(), and so hands over the seat's contents. */
            if (atomic_compare_exchange_weak(&row->taken, &taken, taken | UINT64_C(1) << index)) {
                *number = (uint32_t)((size_t)(row - rows) * ROW_SEATS + index);
                return row->seats + index * KYMO_SEAT_SIZE;
            }
        }
    }
    return NULL;
}

void kymo_seat_leave(uint32_t number)
{
    atomic_fetch_and(&rows[number / ROW_SEATS].taken, ~(UINT64_C(1) << number % ROW_SEATS));
}

int kymo_seats_taken(void)
{
    int count = 0;
    for (const struct row *row = rows; row < rows + ROWS && row->seats; row++)
        count += __builtin_popcountll(row->taken);
    return count;
}

void kymo_seats_keep_only(uint32_t number)
{
    for (struct row *row = rows; row < rows + ROWS && row->seats; row++) {
        for (uint64_t taken = row->taken; taken; taken &= taken - 1) {
            size_t index = (size_t)__builtin_ctzll(taken);
            uint32_t other = (uint32_t)((size_t)(row - rows) * ROW_SEATS + index);
            if (other == number)
                continue;
            memset(row->seats + index * KYMO_SEAT_SIZE, 0, KYMO_SEAT_SIZE);
            kymo_seat_leave(other);
        }
    }
}
