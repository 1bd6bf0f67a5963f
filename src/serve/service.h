/*
 * Perfetto's tracing service: a producer port, a consumer port, and the sessions between them.
 *
 * Ownership: the options' pointers are borrowed. Threads: the loop thread.
 */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "recorder/target.h"

#define KYMO_SERVICE_SESSIONS_MAX 64

struct event_base;
struct kymo_service;

struct kymo_service_options {
    struct event_base *loop;
    struct kymo_target *target; /* of kymo's own sources */
    /* Besides root and the service's own user, members of this group may be consumers. */
    bool has_group;
    gid_t group;
    uint64_t memory; /* for the buffers of all sessions */
    void (*log)(const char *format, ...) KYMO_PRINTF(1, 2);
};

/* Takes both listeners, even on failure. */
struct kymo_error *kymo_service_create(const struct kymo_service_options *options,
                                       int producer_listener, int consumer_listener,
                                       struct kymo_service **out);
void kymo_service_destroy(struct kymo_service *service);

/* Stops every session and refuses new ones. Breaks the loop once their consumers have left. */
void kymo_service_wind_down(struct kymo_service *service);
