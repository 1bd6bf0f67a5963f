/*
 * What changed between two traces. Ids differ from run to run, so things are matched by name:
 * spans, programs, functions, and waits by program and place.
 */
#pragma once

#include "analysis/render.h"

enum kymo_measure {
    KYMO_MEASURE_SPAN_TOTAL,
    KYMO_MEASURE_SPAN_P50,
    KYMO_MEASURE_SPAN_P99,
    KYMO_MEASURE_SPAN_COUNT,
    KYMO_MEASURE_CPU,
    KYMO_MEASURE_QUEUED,
    KYMO_MEASURE_FUNCTION,
    KYMO_MEASURE_WAIT,
    KYMO_MEASURE_MEMORY,
    KYMO_MEASURE_RECLAIM,
    KYMO_MEASURES
};

struct kymo_change {
    uint32_t name;      /* in the comparison's names */
    uint64_t values[2]; /* before and after; 0 where a trace lacks the name */
    uint64_t weight;    /* how much it matters: for a percentile, the change times the count */
};

/* It starts zeroed, and borrows the summaries. */
struct kymo_comparison {
    const struct kymo_summary *summaries[2];
    struct kymo_intern names;
    struct kymo_changes {
        struct kymo_change *items; /* by weight */
        size_t count, capacity;
        kymo_places places;
    } measures[KYMO_MEASURES];
    bool failed; /* memory ran out */
};

struct kymo_error *kymo_compare(const struct kymo_summary *before, const struct kymo_summary *after,
                                struct kymo_comparison *comparison);
void kymo_comparison_deinit(struct kymo_comparison *comparison);

void kymo_comparison_print(const struct kymo_comparison *comparison, struct kymo_sheet *sheet);
struct json_object *kymo_comparison_json(const struct kymo_comparison *comparison, size_t rows);
