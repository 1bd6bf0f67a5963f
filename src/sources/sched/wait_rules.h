/*
 * Fires the `runnable=` and `blocked=` rules, once for each wait of a thread of the target, and
 * `busy=` once for each spell between two of its sleeps.
 *
 * Ownership: the recorder is borrowed. Threads: the loop thread only.
 */
#pragma once

#include "sources/sched/event.h"

struct kymo_wait_rules;

/* Leaves `*out` NULL when the recorder has no such rule. */
struct kymo_error *kymo_wait_rules_create(struct kymo_recorder *recorder, bool sees_wakings,
                                          struct kymo_wait_rules **out);
void kymo_wait_rules_destroy(struct kymo_wait_rules *waits);

void kymo_wait_rules_start(struct kymo_wait_rules *waits);

void kymo_wait_rules_switch(struct kymo_wait_rules *waits, unsigned cpu,
                            const struct kymo_switch *event);
void kymo_wait_rules_waking(struct kymo_wait_rules *waits, unsigned cpu,
                            const struct kymo_waking *event);
void kymo_wait_rules_lose(struct kymo_wait_rules *waits, unsigned cpu, uint64_t time_ns);

/* Judges the waits that ended by `complete_ns`, and those that were still going on then. */
void kymo_wait_rules_check(struct kymo_wait_rules *waits, uint64_t complete_ns);
