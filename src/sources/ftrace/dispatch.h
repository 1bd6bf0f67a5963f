/* Hands each record of a page to the handler of its tracepoint. No system calls. */
#pragma once

#include "base/page_pool.h"
#include "sources/ftrace/feed.h"
#include "sources/ftrace/page.h"

struct kymo_route {
    kymo_record_handler *handler; /* or NULL, and the records are skipped */
    void *context;
    uint32_t min_size;
};

/* Set the first three fields and zero the rest. */
struct kymo_dispatch {
    struct kymo_page_layout layout;
    /* Told of every gap, and of each damaged page or record, which counts as one lost. */
    void (*lose)(void *context, unsigned cpu, uint64_t time_ns, uint64_t events);
    void *context;

    int64_t offset_ns;                    /* added to every time */
    KYMO_ARRAY(struct kymo_route) routes; /* by id */
};

void kymo_dispatch_deinit(struct kymo_dispatch *dispatch);

/* A tracepoint has one handler. */
struct kymo_error *kymo_dispatch_add(struct kymo_dispatch *dispatch,
                                     const struct kymo_format *format, kymo_record_handler *handler,
                                     void *context);
void kymo_dispatch_remove(struct kymo_dispatch *dispatch, const struct kymo_format *format);

void kymo_dispatch_page(const struct kymo_dispatch *dispatch, const uint8_t *bytes,
                        const struct kymo_page_label *label);
