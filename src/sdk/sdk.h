/*
 * The inside of libkymo: process.c owns the shared memory, writer.c hands out room in it to
 * threads, and events.c fills that room.
 *
 * Threads: any, and their signal handlers. Nothing here locks or allocates, and no offset read
 * from shared memory is used unchecked.
 */
#pragma once

/* Each static copy keeps to itself, so that the copies in a program and its plugins cannot mix. */
#ifdef KYMO_SHARED
#define KYMO_API_ __attribute__((visibility("default")))
#endif

#include <kymo.h>

#include "shm/protocol.h"

struct kymo_sdk {
    struct kymo_control *control; /* NULL if there is no shared memory */
    uint64_t *sites;
    struct kymo_pages pages;
};

extern struct kymo_sdk kymo_sdk;

/* The key of the gate if events are wanted, else 0. Sets the process up if it is new. */
uint64_t kymo_sdk_key(void);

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

/* Start and stop hearing of threads that exit. */
void kymo_writers_load(void);
void kymo_writers_unload(void);

/* Forgets the writers of the parent, in a child that has just been forked. */
void kymo_writers_reset(void);
