/* The BPF back end of `sched`: every CPU's switches and wakings, for the whole machine. */
#pragma once

#include "recorder/source.h"

/* With `waits_follows`, the programs of `waits` are loaded in the same step. */
struct kymo_error *kymo_bpf_sched_create(struct kymo_recorder *recorder, bool waits_follows,
                                         struct kymo_source **out);
