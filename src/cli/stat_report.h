/* Prints what `kymo stat` counted, as text or JSON. */
#pragma once

#include <stdio.h>

#include "sources/perf/event.h"
#include "sources/perf/family.h"

struct kymo_stat_report {
    const struct kymo_target *target;
    uint64_t elapsed_ns;
    const struct kymo_perf_events *events;
    struct kymo_count totals[KYMO_FAMILY_MAX_EVENTS]; /* one for each event */
};

void kymo_stat_report_text(const struct kymo_stat_report *report, FILE *out);
struct kymo_error *kymo_stat_report_json(const struct kymo_stat_report *report, FILE *out);
