/* Tells the catalog what perf records say of tasks. */
#pragma once

#include "recorder/catalog.h"
#include "sources/perf/record.h"

/* Give it records in time order. It uses FORK, COMM and EXIT. */
void kymo_perf_record_note(const struct kymo_perf_record *record, struct kymo_catalog *catalog);
