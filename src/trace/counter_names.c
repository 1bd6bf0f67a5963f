#include "trace/counter_names.h"

#include "base/macros.h"

static const char *const names[] = {
    "cpu-clock",
    "cpu-clock",
    "page-faults",
    "task-clock",
    "context-switches",
    "cpu-migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
    "cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branch-instructions",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
};

const char *kymo_counter_name(uint64_t counter)
{
    return counter < KYMO_COUNT(names) ? names[counter] : NULL;
}
