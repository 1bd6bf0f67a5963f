/*
 * The state of an event family: a perf event and all that inherits it. A member is the set of
 * descriptors opened on one thread, which the kernel extends to that thread's descendants.
 *
 * This is a pure state machine. It says what each member should be; monitor.c makes the system
 * calls and reports back. A refused step changes nothing. Threads: one at a time.
 */
#pragma once

#include <stdint.h>

#include "base/array.h"

#define KYMO_FAMILY_MAX_EVENTS 32

/* The first member to join. */
#define KYMO_FAMILY_ROOT 0

/* A counter's value, and how long it was enabled and really counting. */
struct kymo_count {
    uint64_t value, enabled_ns, running_ns;
    uint64_t lost; /* records that found their ring full */
};

enum kymo_family_verdict {
    KYMO_FAMILY_OK,
    KYMO_FAMILY_CLOSED,
    KYMO_FAMILY_FULL,
    KYMO_FAMILY_NO_MEMORY,
    KYMO_FAMILY_OLD_OUTPUT, /* the generation would not rise */
    KYMO_FAMILY_IS_ROOT,
    KYMO_FAMILY_RETIRED,
    KYMO_FAMILY_ACTIVE, /* not yet disabled and drained */
};

struct kymo_family_member {
    bool live, enabled, drained;
    uint64_t output; /* the generation that it writes to */
};

/* Read the fields freely; change them only through the functions. */
struct kymo_family {
    bool enabled; /* the intent */
    bool closed;
    uint64_t output; /* the newest generation; 0 while there is none */
    size_t live, capacity;
    uint64_t refused;                              /* joins, for want of capacity */
    KYMO_ARRAY(struct kymo_family_member) members; /* by id; ids are never reused */
    struct kymo_count retired[KYMO_FAMILY_MAX_EVENTS];
};

void kymo_family_init(struct kymo_family *family, size_t capacity, bool enabled);
void kymo_family_deinit(struct kymo_family *family);

/* The new member starts with the current intent and output. */
enum kymo_family_verdict kymo_family_join(struct kymo_family *family, size_t *id);

/* Sets the intent, which every live member takes on. */
enum kymo_family_verdict kymo_family_set_enabled(struct kymo_family *family, bool enabled);

/* Names a new output. Members go on writing to their old one until each is redirected. */
enum kymo_family_verdict kymo_family_set_output(struct kymo_family *family, uint64_t generation);
enum kymo_family_verdict kymo_family_redirect(struct kymo_family *family, size_t id);

/* The oldest generation that a live member may write to. Older ones can be drained and freed. */
uint64_t kymo_family_oldest_output(const struct kymo_family *family);

/* The steps by which a member leaves. `counts` are its last, one for each of `events`. */
enum kymo_family_verdict kymo_family_disable(struct kymo_family *family, size_t id);
enum kymo_family_verdict kymo_family_drained(struct kymo_family *family, size_t id);
enum kymo_family_verdict kymo_family_retire(struct kymo_family *family, size_t id,
                                            const struct kymo_count *counts, size_t events);

/* Final: clears the intent, and refuses joins, enabling and new outputs. */
void kymo_family_close(struct kymo_family *family);

void kymo_count_add(struct kymo_count *sum, const struct kymo_count *count);

/* What was counted between two reads. A read that races with an exit may seem to go back. */
struct kymo_count kymo_count_since(const struct kymo_count *now, const struct kymo_count *before);

/* The value, scaled up to the time enabled if the counter had to share its hardware. */
uint64_t kymo_count_scaled(const struct kymo_count *count);
