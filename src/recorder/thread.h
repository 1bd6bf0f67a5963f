/* The loop, and how the recorder's threads wake it. */
#pragma once

#include "base/thread.h"

struct event_base;

/* Any thread rings it; the loop then calls `answer`, once for any number of rings. */
struct kymo_bell {
    void (*answer)(void *context);
    void *context;
    int fd;
    struct event *event;
};

struct kymo_error *kymo_bell_init(struct kymo_bell *bell, struct event_base *loop,
                                  void (*answer)(void *context), void *context);
/* Also takes a zeroed bell. */
void kymo_bell_deinit(struct kymo_bell *bell);
void kymo_bell_ring(struct kymo_bell *bell);

/* Its timers are precise, and arming one needs no memory. `*out` may be set after a failure. */
struct kymo_error *kymo_loop_create(struct event_base **out);
