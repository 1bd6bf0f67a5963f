#include "recorder/cooldown.h"

struct cooldown {
    uint64_t until_ns;
    uint64_t suppressed;
    uint64_t dump; /* the last that it marked */
    unsigned marks;
};

static struct cooldown *find(struct kymo_map *entries, size_t rule,
                             const struct kymo_trigger *trigger)
{
    uint64_t key = ((uint64_t)rule << 1 | trigger->is_outside) << 32 | trigger->user;
    if (trigger->user && entries->count >= KYMO_COOLDOWNS_MAX && !kymo_map_get(entries, key))
        key |= UINT32_MAX;
    struct cooldown *cooldown = kymo_map_get(entries, key);
    if (cooldown)
        return cooldown;

    cooldown = calloc(1, sizeof(*cooldown));
    if (cooldown && kymo_map_put(entries, key, cooldown))
        return cooldown;
    free(cooldown);
    return NULL;
}

enum kymo_verdict kymo_cooldowns_judge(struct kymo_cooldowns *cooldowns, size_t rule,
                                       const struct kymo_trigger *trigger, uint64_t dump,
                                       bool gathering, uint64_t *suppressed)
{
    struct cooldown *cooldown = find(&cooldowns->entries, rule, trigger);
    if (!cooldown)
        return KYMO_VERDICT_SUPPRESS;
    if (cooldown->dump != dump)
        cooldown->marks = 0;

    cooldown->suppressed += trigger->repeats;
    bool cooling = trigger->time_ns < cooldown->until_ns;
    if ((cooling && !gathering) || cooldown->marks == KYMO_MARKS_PER_DUMP) {
        cooldown->suppressed++;
        return KYMO_VERDICT_SUPPRESS;
    }

    *suppressed = cooldown->suppressed;
    cooldown->suppressed = 0;
    cooldown->dump = dump;
    cooldown->marks++;
    if (cooling)
        return KYMO_VERDICT_MARK;
    if (trigger->rule->kind != KYMO_RULE_SNAP)
        cooldown->until_ns = trigger->time_ns + cooldowns->duration_ns;
    return KYMO_VERDICT_DUMP;
}

uint64_t kymo_cooldowns_end_ns(struct kymo_cooldowns *cooldowns, size_t rule,
                               const struct kymo_trigger *trigger)
{
    const struct cooldown *cooldown = find(&cooldowns->entries, rule, trigger);
    return cooldown ? cooldown->until_ns : 0;
}

void kymo_cooldowns_shorten(struct kymo_cooldowns *cooldowns, uint64_t dump, uint64_t until_ns)
{
    KYMO_MAP_FOREACH(entry, &cooldowns->entries) {
        struct cooldown *cooldown = entry->pointer;
        if (cooldown->dump == dump)
            cooldown->until_ns = KYMO_MIN(cooldown->until_ns, until_ns);
    }
}

void kymo_cooldowns_deinit(struct kymo_cooldowns *cooldowns)
{
    KYMO_MAP_FOREACH(entry, &cooldowns->entries)
        free(entry->pointer);
    kymo_map_deinit(&cooldowns->entries);
}
