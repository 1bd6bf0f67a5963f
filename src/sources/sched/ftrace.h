/* The ftrace back end of `sched`: every CPU's switches and wakings, for the whole machine. */
#pragma once

#include "recorder/source.h"

struct kymo_error *kymo_ftrace_sched_create(struct kymo_recorder *recorder,
                                            struct kymo_source **out);
