#include "sources/perf/family.h"

#include <assert.h>

#include "base/macros.h"

void kymo_family_init(struct kymo_family *family, size_t capacity, bool enabled)
{
    *family = (struct kymo_family){ .capacity = capacity, .enabled = enabled };
}

void kymo_family_deinit(struct kymo_family *family)
{
    free(family->members.items);
    *family = (struct kymo_family){ 0 };
}

enum kymo_family_verdict kymo_family_join(struct kymo_family *family, size_t *id)
{
    if (family->closed)
        return KYMO_FAMILY_CLOSED;
    if (family->live == family->capacity) {
        family->refused++;
        return KYMO_FAMILY_FULL;
    }
    struct kymo_family_member member = { .live = true,
                                         .enabled = family->enabled,
                                         .output = family->output };
    if (!KYMO_ARRAY_PUSH(&family->members, member))
        return KYMO_FAMILY_NO_MEMORY;
    family->live++;
    *id = family->members.count - 1;
    return KYMO_FAMILY_OK;
}

enum kymo_family_verdict kymo_family_set_enabled(struct kymo_family *family, bool enabled)
{
    if (family->closed && enabled)
        return KYMO_FAMILY_CLOSED;
    family->enabled = enabled;
    KYMO_ARRAY_FOREACH(member, &family->members) {
        member->enabled = enabled && member->live;
        if (member->enabled)
            member->drained = false;
    }
    return KYMO_FAMILY_OK;
}

enum kymo_family_verdict kymo_family_set_output(struct kymo_family *family, uint64_t generation)
{
    if (family->closed)
        return KYMO_FAMILY_CLOSED;
    if (generation <= family->output)
        return KYMO_FAMILY_OLD_OUTPUT;
    family->output = generation;
    return KYMO_FAMILY_OK;
}

/* NULL once it has retired. */
static struct kymo_family_member *live_member(struct kymo_family *family, size_t id)
{
    assert(id < family->members.count);
    return family->members.items[id].live ? &family->members.items[id] : NULL;
}

enum kymo_family_verdict kymo_family_redirect(struct kymo_family *family, size_t id)
{
    struct kymo_family_member *member = live_member(family, id);
    if (!member)
        return KYMO_FAMILY_RETIRED;
    member->output = family->output;
    return KYMO_FAMILY_OK;
}

uint64_t kymo_family_oldest_output(const struct kymo_family *family)
{
    uint64_t oldest = family->output;
    for (size_t id = 0; id < family->members.count; id++)
        if (family->members.items[id].live)
            oldest = KYMO_MIN(oldest, family->members.items[id].output);
    return oldest;
}

enum kymo_family_verdict kymo_family_disable(struct kymo_family *family, size_t id)
{
    struct kymo_family_member *member = live_member(family, id);
    if (!member)
        return KYMO_FAMILY_RETIRED;
    member->enabled = false;
    return KYMO_FAMILY_OK;
}

enum kymo_family_verdict kymo_family_drained(struct kymo_family *family, size_t id)
{
    struct kymo_family_member *member = live_member(family, id);
    if (!member)
        return KYMO_FAMILY_RETIRED;
    if (member->enabled)
        return KYMO_FAMILY_ACTIVE;
    member->drained = true;
    return KYMO_FAMILY_OK;
}

enum kymo_family_verdict kymo_family_retire(struct kymo_family *family, size_t id,
                                            const struct kymo_count *counts, size_t events)
{
    assert(events <= KYMO_FAMILY_MAX_EVENTS);
    struct kymo_family_member *member = live_member(family, id);
    if (id == KYMO_FAMILY_ROOT)
        return KYMO_FAMILY_IS_ROOT;
    if (!member)
        return KYMO_FAMILY_RETIRED;
    if (!member->drained)
        return KYMO_FAMILY_ACTIVE;
    member->live = false;
    family->live--;
    for (size_t i = 0; i < events; i++)
        kymo_count_add(&family->retired[i], &counts[i]);
    return KYMO_FAMILY_OK;
}

void kymo_family_close(struct kymo_family *family)
{
    kymo_family_set_enabled(family, false);
    family->closed = true;
}

void kymo_count_add(struct kymo_count *sum, const struct kymo_count *count)
{
    sum->value += count->value;
    sum->enabled_ns += count->enabled_ns;
    sum->running_ns += count->running_ns;
    sum->lost += count->lost;
}

static uint64_t rise(uint64_t now, uint64_t before)
{
    return now > before ? now - before : 0;
}

struct kymo_count kymo_count_since(const struct kymo_count *now, const struct kymo_count *before)
{
    return (struct kymo_count){ rise(now->value, before->value),
                                rise(now->enabled_ns, before->enabled_ns),
                                rise(now->running_ns, before->running_ns),
                                rise(now->lost, before->lost) };
}

uint64_t kymo_count_scaled(const struct kymo_count *count)
{
    if (!count->running_ns || count->running_ns >= count->enabled_ns)
        return count->value;
    unsigned __int128 scaled =
        (unsigned __int128)count->value * count->enabled_ns / count->running_ns;
    return (uint64_t)KYMO_MIN(scaled, UINT64_MAX);
}
