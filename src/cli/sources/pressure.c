#include "sources/ftrace/pressure.h"
#include "cli/wiring.h"

const struct kymo_wiring kymo_wiring_pressure = {
    .name = "pressure",
    .rank = 74,
    .use = KYMO_WIRING_ON_DEMAND,
    .summary = "the memory trigger",
    .create = kymo_pressure_create,
};
