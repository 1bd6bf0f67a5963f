/*
 * The inside of libkymo: process.c owns the shared memory, writer.c hands out room in it to
 * threads, which keep their place in seats.c, and events.c fills that room.
 *
 * Threads: any, and their signal handlers. Nothing here locks or calls malloc(), and no offset
 * read from shared memory is used unchecked.
 */
#pragma once

/* Each static copy keeps to itself, so that the copies in a program and its plugins cannot mix. */
#ifdef KYMO_SHARED
#define KYMO_API_ __attribute__((visibility("default")))
#endif

#include <kymo.h>

#include "shm/protocol.h"

struct kymo_sdk {
    struct kymo_control *control; /* NULL if there is no shared memory; mapped on its own */
    _Atomic(uint8_t *) whole;     /* all of that memory; NULL until an event needs it */
};

extern struct kymo_sdk kymo_sdk;

/* The key of the gate if events are wanted, else 0. Sets the process up if it is new. */
uint64_t kymo_sdk_key(void);

/* Maps `kymo_sdk.whole` unless that is done. False if the process has no room for it. */
bool kymo_sdk_map(void);

/* These two are of use only once kymo_sdk_map() has succeeded. */
static inline uint64_t *kymo_sdk_sites(void)
{
    return (uint64_t *)(void *)(kymo_sdk.whole + KYMO_SITES_OFFSET);
}

static inline struct kymo_pages kymo_sdk_pages(void)
{
    return (struct kymo_pages){ kymo_sdk.whole + KYMO_PAGES_OFFSET, KYMO_SHM_PAGE_SIZE,
                                KYMO_SHM_PAGES };
}

/* Asks the recorder to drain now. Makes system calls, but at most once for each drain. */
void kymo_sdk_wake(void);

/*
 * If the recorder has died, switches events off and gives back the memory of the first `pages`.
 * Makes system calls.
 */
void kymo_sdk_check_recorder(uint32_t pages);

/* A record that is being written. */
struct kymo_slot {
    uint8_t *payload;
    struct kymo_cursor_ *cursor;
};

/* Stamps a record and makes room for its payload. False if it is not wanted, or was dropped. */
bool kymo_slot_open(uint32_t head, struct kymo_slot *slot);
void kymo_slot_commit(const struct kymo_slot *slot);

/* Whether events are wanted and this thread has a seat, without which it must keep off `whole`. */
bool kymo_writer_enter(void);

/* Starts hearing of threads that exit. */
void kymo_writers_load(void);

/* Stops that, once the gate is shut. True if no other thread can be writing. */
bool kymo_writers_unload(void);

/* Forgets the writers of the parent, in a child that has just been forked. */
void kymo_writers_reset(void);

/* Only in a child of fork(), which has no other thread. */
void kymo_writers_forget_others(void);

enum {
    KYMO_SEAT_SIZE = 192
};

/* Memory for one thread, zeroed or as its last user left it. NULL if there is none. */
void *kymo_seat_take(uint32_t *number);
void kymo_seat_leave(uint32_t number);
int kymo_seats_taken(void);

/* Zeroes and frees every other seat. No other thread may run. */
void kymo_seats_keep_only(uint32_t number);
