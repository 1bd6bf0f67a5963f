/*
 * Decides what each hit of a trigger does. Every rule has a cooldown of its own for every user,
 * so neither another rule nor another user can use it up; nor can a neighbour of the target. A
 * zeroed table is empty.
 */
#pragma once

#include "base/map.h"
#include "recorder/trigger.h"

/* One dump shows at most this many hits of one rule by one user. */
#define KYMO_MARKS_PER_DUMP 16

/* Beyond this many pairs of rule and user, further users share a cooldown. */
#define KYMO_COOLDOWNS_MAX 4096

enum kymo_verdict {
    KYMO_VERDICT_SUPPRESS, /* only count it */
    KYMO_VERDICT_MARK,     /* show it in the dump that is being gathered */
    KYMO_VERDICT_DUMP,     /* it gets a dump: that one, or a new one */
};

struct kymo_cooldowns {
    uint64_t duration_ns;
    struct kymo_map entries;
};

/*
 * `rule` is the index of the trigger's rule. `dump` numbers the dump that the hit would go in,
 * and `gathering` tells whether that has begun. Unless the hit is suppressed, `*suppressed`
 * gets how many were since the last that was not.
 */
enum kymo_verdict kymo_cooldowns_judge(struct kymo_cooldowns *cooldowns, size_t rule,
                                       const struct kymo_trigger *trigger, uint64_t dump,
                                       bool gathering, uint64_t *suppressed);

/* When the cooldown that a hit would meet ends, or ended. 0 if there has been none. */
uint64_t kymo_cooldowns_end_ns(struct kymo_cooldowns *cooldowns, size_t rule,
                               const struct kymo_trigger *trigger);

/* A dump was lost, so the cooldowns of the hits that it had end by `until_ns`. */
void kymo_cooldowns_shorten(struct kymo_cooldowns *cooldowns, uint64_t dump, uint64_t until_ns);

void kymo_cooldowns_deinit(struct kymo_cooldowns *cooldowns);
