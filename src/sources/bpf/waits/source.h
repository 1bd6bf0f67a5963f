/* The `waits` source: where the target's threads blocked for long, and who woke them. */
#pragma once

#include "recorder/source.h"

struct kymo_error *kymo_waits_create(struct kymo_recorder *recorder, uint64_t min_wait_ns,
                                     struct kymo_source **out);
