/* A recording's own copy of a request for a data source, ready to match and to send. */
#pragma once

#include "base/intern.h"
#include "sources/perfetto/port.h"

/* A name that a pattern has not matched after this many steps does not match. */
#define KYMO_PATTERN_STEPS_MAX 10000
#define KYMO_PATTERN_BYTES_MAX 1024

struct pcre2_real_code_8;

/* Which producers are wanted. An empty one wants all. */
struct kymo_producer_filter {
    struct kymo_intern names;
    KYMO_ARRAY(struct pcre2_real_code_8 *) patterns;
};

struct kymo_wish {
    char *name;
    unsigned buffer;
    struct kymo_buffer config;
    struct kymo_producer_filter filter;
};

/* Starts from a zeroed wish, which needs kymo_wish_deinit() even after a failure. */
struct kymo_error *kymo_wish_init(struct kymo_wish *wish, const struct kymo_port_request *request,
                                  uint16_t buffer_id);
void kymo_wish_deinit(struct kymo_wish *wish);

/* Takes the request's names and patterns of producers. A failure changes nothing. */
struct kymo_error *kymo_wish_set_filter(struct kymo_wish *wish,
                                        const struct kymo_port_request *request);

bool kymo_wish_matches(const struct kymo_wish *wish, const char *producer, const char *data_source);
