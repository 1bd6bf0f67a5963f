/*
 * The `memory` trigger. Reclaim or compaction starts a one-second measurement of the time stalled,
 * and only a share over the rule's threshold fires. Without ftrace it measures all the time.
 */
#pragma once

#include "recorder/source.h"

/* Leaves `*out` NULL when there is no such rule. */
struct kymo_error *kymo_pressure_create(struct kymo_recorder *recorder, struct kymo_source **out);
