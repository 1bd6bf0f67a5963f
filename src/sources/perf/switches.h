/*
 * The back end of `sched` that needs no privilege: perf's context-switch records of the target's
 * threads. It tells preemption from sleep, but knows no wakings, priorities or kinds of sleep, and
 * shows a CPU that runs any other thread as idle.
 */
#pragma once

#include "recorder/source.h"

struct kymo_error *kymo_perf_sched_create(struct kymo_recorder *recorder, struct kymo_source **out);
