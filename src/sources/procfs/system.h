/* The `system` source: polls the memory, CPU and disk counters of the machine and the target. */
#pragma once

#include "recorder/source.h"

/* A `period_ns` of 0 chooses one to suit the recorder. */
struct kymo_error *kymo_system_create(struct kymo_recorder *recorder, uint64_t period_ns,
                                      struct kymo_source **out);
