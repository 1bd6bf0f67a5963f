/* Sources that poll /proc for just what a config names, each file at its own period. */
#pragma once

#include "recorder/source.h"
#include "serve/config.h"

/* linux.sys_stats. */
struct kymo_error *kymo_machine_polls_create(struct kymo_recorder *recorder,
                                             const Kymo__Tc__SysStats *config,
                                             struct kymo_intern *warnings,
                                             struct kymo_source **out);

/* The memory counters of linux.process_stats, for the processes that `procs` has found. */
struct kymo_error *kymo_process_polls_create(struct kymo_recorder *recorder, uint32_t period_ms,
                                             struct kymo_source **out);
