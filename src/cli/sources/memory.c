#include "sources/ftrace/memory.h"
#include "cli/wiring.h"
#include "recorder/queries.h"

static struct kymo_error *create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    return kymo_recorder_has_source(recorder, "system") ? kymo_memory_create(recorder, out) : NULL;
}

const struct kymo_wiring kymo_wiring_memory = {
    .name = "memory",
    .rank = 70,
    .use = KYMO_WIRING_ON_DEMAND,
    .summary = "with system: time in reclaim and compaction, and fast changes of RSS",
    .create = create,
};
