/* Translates the thread ids of processes that are in a pid namespace below kymo's. */
#include "recorder/catalog_entries.h"

static struct alias *find_alias(struct group *group, const struct task *task)
{
    for (size_t i = group->aliases.count; i--;) {
        struct alias *alias = &group->aliases.items[i];
        if (alias->tid == task->entry.tid && alias->start_ns == task->start_ns)
            return alias;
    }
    struct alias alias = { task->entry.tid, 0, task->start_ns };
    if (!KYMO_ARRAY_PUSH(&group->aliases, alias))
        return NULL;
    return &group->aliases.items[group->aliases.count - 1];
}

void kymo_group_add_alias(struct group *group, const struct task *task)
{
    struct alias alias = { task->entry.tid, 0, task->start_ns };
    if (group->nesting != NESTING_NONE)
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

static bool was_alive(const struct group *group, const struct alias *alias, uint64_t time_ns)
{
    const struct task *task = alias->start_ns <= time_ns ? task_of(group, alias) : NULL;
    return task && task->end_ns >= time_ns;
}

static pid_t find_known(const struct group *group, pid_t inner_tid, uint64_t time_ns)
{
    for (size_t i = group->aliases.count; i--;) {
        const struct alias *alias = &group->aliases.items[i];
        if (alias->inner_tid == inner_tid && was_alive(group, alias, time_ns))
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

/* The one thread that was alive then and has no other id; 0 unless there is exactly one. */
static pid_t find_by_elimination(struct group *group, pid_t inner_tid, uint64_t time_ns)
{
    struct alias *only = NULL;
    KYMO_ARRAY_FOREACH(alias, &group->aliases) {
        if (alias->inner_tid || !was_alive(group, alias, time_ns))
            continue;
        if (only)
            return 0;
        only = alias;
    }
    if (only)
        only->inner_tid = inner_tid;
    return only ? only->tid : 0;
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
        const struct task *task = kymo_catalog_find(catalog, inner_tid, time_ns);
        if (task && task->group == group)
            return inner_tid;
    }

    pid_t tid = find_known(group, inner_tid, time_ns);
    if (tid)
        return tid;
    find_alias(group, group->main);
    read_live_threads(catalog, group);
    tid = find_known(group, inner_tid, time_ns);
    /* Only a source that reports forks makes the list of threads complete. */
    return tid || !group->main->start_known ? tid : find_by_elimination(group, inner_tid, time_ns);
}
