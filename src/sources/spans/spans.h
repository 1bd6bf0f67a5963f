/*
 * The source of spans, instants and counters from programs that use libkymo.
 *
 * finder.c finds programs and producer.c maps their memory; drain.c copies it into blocks,
 * reduce.c finishes those, and encode.c writes them.
 */
#pragma once

#include "recorder/source.h"

struct kymo_spans_options {
    const char *categories; /* as kymo_categories_select() takes them; NULL for all */
    bool avoid_counter;     /* have programs call clock_gettime() even where the counter is sound */
};

struct kymo_error *kymo_spans_create(struct kymo_recorder *recorder,
                                     const struct kymo_spans_options *options,
                                     struct kymo_source **out);
