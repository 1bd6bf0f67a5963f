/* Translates the thread ids of processes that are in a pid namespace below kymo's. */
#include "recorder/catalog_entries.h"

/* Ids do not go all the way round within this time. */
#define NEARBY_NS KYMO_SECOND

static struct alias *find_alias(struct group *group, const struct task *task)
{
    for (size_t i = group->aliases.count; i--;) {
        struct alias *alias = &group->aliases.items[i];
        if (alias->tid == task->entry.tid && alias->start_ns == task->start_ns)
            return alias;
    }
    struct alias alias = { task->entry.tid, 0, task->start_ns, 0 };
    if (!KYMO_ARRAY_PUSH(&group->aliases, alias))
        return NULL;
    return &group->aliases.items[group->aliases.count - 1];
}

void kymo_group_add_alias(struct group *group, const struct task *task)
{
    struct alias alias = { task->entry.tid, 0, task->start_ns, 0 };
    if (group->nesting == NESTING_NONE)
        return;
    if (!group->aliases.count)
        find_alias(group, group->main);
    (void)KYMO_ARRAY_PUSH(&group->aliases, alias);
}

static struct task *task_of(const struct group *group, const struct alias *alias)
{
    struct task *task = kymo_catalog_find(group->catalog, alias->tid, alias->start_ns);
    return task && task->group == group ? task : NULL;
}

void kymo_group_prune_aliases(struct group *group)
{
    size_t kept = 0;
    KYMO_ARRAY_FOREACH(alias, &group->aliases)
        if (group->nesting != NESTING_NONE && task_of(group, alias))
            group->aliases.items[kept++] = *alias;
    group->aliases.count = kept;
}

void kymo_catalog_note_inner_tid(struct kymo_catalog *catalog, pid_t pid, pid_t tid,
                                 pid_t inner_tid, uint64_t time_ns)
{
    struct task *task = kymo_catalog_task(catalog, pid, tid, time_ns);
    if (!task)
        return;
    task->group->nesting = NESTING_NESTED;
    struct alias *alias = find_alias(task->group, task);
    if (alias)
        alias->inner_tid = inner_tid;
}

void kymo_catalog_note_own_pid(struct kymo_catalog *catalog, pid_t pid, pid_t own_pid,
                               uint64_t time_ns)
{
    struct group *group = kymo_catalog_group(catalog, pid, time_ns);
    if (group && own_pid == pid)
        group->claims_our_pid = true;
    else if (own_pid > 0)
        kymo_catalog_note_inner_tid(catalog, pid, pid, own_pid, time_ns);
}

static bool was_alive(const struct group *group, struct alias *alias, uint64_t time_ns)
{
    if (alias->start_ns > time_ns)
        return false;
    if (alias->end_ns)
        return alias->end_ns >= time_ns;
    const struct task *task = task_of(group, alias);
    if (task && task->end_known && !task_is_main(task))
        alias->end_ns = task->end_ns;
    return task && task->end_ns >= time_ns;
}

static pid_t find_known(const struct group *group, pid_t inner_tid, uint64_t time_ns)
{
    for (size_t i = group->aliases.count; i--;) {
        struct alias *alias = &group->aliases.items[i];
        /* An inner id is not reused so soon, whatever the clocks say to the microsecond. */
        if (alias->inner_tid == inner_tid &&
            (was_alive(group, alias, time_ns) ||
             was_alive(group, alias, kymo_clock_before(time_ns, EXIT_GRACE_NS)) ||
             (alias->start_ns < time_ns && time_ns < alias->start_ns + EXIT_GRACE_NS)))
            return alias->tid;
    }
    return 0;
}

static void read_live_threads(struct kymo_catalog *catalog, struct group *group)
{
    pid_t pid = group->main->entry.pid;
    struct kymo_pids tids = { 0 };
    kymo_proc_list(pid, &tids);
    KYMO_ARRAY_FOREACH(tid, &tids) {
        struct task *task = kymo_catalog_task(catalog, pid, *tid, kymo_clock_now());
        struct alias *alias = task && task->group == group ? find_alias(group, task) : NULL;
        struct kymo_task_status status;
        if (alias && !alias->inner_tid && kymo_task_status_read(*tid, &status))
            alias->inner_tid = status.inner_tid;
    }
    free(tids.items);
}

/*
 * Each new task takes the next id both inside and outside, and other tasks take more of them
 * outside. So from a thread whose ids are known, a candidate's inner id lies in the same direction
 * as its outer one, no further away, and at least as far as there are threads between them.
 */
static bool fits_anchor(const struct group *group, const struct alias *candidate, pid_t inner_tid,
                        int direction)
{
    const struct alias *first = group->aliases.items, *end = first + group->aliases.count;
    pid_t steps = 0;
    for (const struct alias *anchor = candidate;
         direction < 0 ? anchor > first : anchor + 1 < end;) {
        const struct alias *previous = anchor;
        anchor += direction;
        steps++;
        uint64_t apart_ns = KYMO_MAX(anchor->start_ns, candidate->start_ns) -
                            KYMO_MIN(anchor->start_ns, candidate->start_ns);
        /* Out of order, or wrapped around: there is nothing to go by. */
        if ((anchor->tid - previous->tid) * direction <= 0 || apart_ns > NEARBY_NS)
            return true;
        if (!anchor->inner_tid)
            continue;
        pid_t inside = (anchor->inner_tid - inner_tid) * direction;
        return inside >= steps && inside <= (anchor->tid - candidate->tid) * direction;
    }
    return true;
}

/* The one thread, of those alive then, that can have this id; 0 unless there is exactly one. */
static pid_t find_by_elimination(struct group *group, pid_t inner_tid, uint64_t time_ns)
{
    struct alias *only = NULL;
    KYMO_ARRAY_FOREACH(alias, &group->aliases) {
        if (alias->inner_tid || !was_alive(group, alias, time_ns) ||
            !fits_anchor(group, alias, inner_tid, -1) || !fits_anchor(group, alias, inner_tid, 1))
            continue;
        if (only)
            return 0;
        only = alias;
    }
    /* Only a source that reports forks makes the list of threads complete. */
    const struct task *task = only ? task_of(group, only) : NULL;
    if (!task || !task->start_known)
        return 0;
    only->inner_tid = inner_tid;
    return only->tid;
}

pid_t kymo_catalog_outer_tid(struct kymo_catalog *catalog, pid_t pid, pid_t inner_tid,
                             uint64_t time_ns)
{
    struct group *group = kymo_catalog_group(catalog, pid, time_ns);
    if (!group)
        return 0;
    if (group->nesting == NESTING_UNKNOWN)
        kymo_group_refresh(group);
    if (group->nesting == NESTING_NONE)
        return inner_tid;
    if (group->nesting == NESTING_UNKNOWN) {
        /* /proc says nothing of a process that is gone, but its own idea of its pid tells as much.
         */
        const struct task *task = kymo_catalog_find(catalog, inner_tid, time_ns);
        if (group->claims_our_pid || (task && task->group == group))
            return inner_tid;
    }

    pid_t tid = find_known(group, inner_tid, time_ns);
    if (tid)
        return tid;
    find_alias(group, group->main);
    read_live_threads(catalog, group);
    tid = find_known(group, inner_tid, time_ns);
    /* The thread is gone. Until a source has caught up with that, it may not even be listed. */
    return tid || catalog->exits_ns < time_ns ? tid
                                              : find_by_elimination(group, inner_tid, time_ns);
}
