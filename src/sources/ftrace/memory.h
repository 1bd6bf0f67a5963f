/*
 * The part of `system` that polling cannot give: each thread's time in reclaim and compaction, and
 * the resident size of the target's processes as it changes.
 */
#pragma once

#include "recorder/source.h"

/* Leaves `*out` NULL where ftrace is not allowed. */
struct kymo_error *kymo_memory_create(struct kymo_recorder *recorder, struct kymo_source **out);
