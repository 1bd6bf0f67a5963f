/* A recording's own copy of a request for a data source, ready to match and to send. */
#pragma once

#include <regex.h>

#include "base/intern.h"
#include "sources/perfetto/port.h"

struct kymo_wish {
    char *name;
    unsigned buffer;
    struct kymo_buffer config;
    struct kymo_intern producer_names;
    KYMO_ARRAY(regex_t) producer_patterns;
};

/* Starts from a zeroed wish, which needs kymo_wish_deinit() even after a failure. */
struct kymo_error *kymo_wish_init(struct kymo_wish *wish, const struct kymo_port_request *request,
                                  uint16_t buffer_id);
void kymo_wish_deinit(struct kymo_wish *wish);

bool kymo_wish_matches(const struct kymo_wish *wish, const char *producer, const char *data_source);
