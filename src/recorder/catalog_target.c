/* Decides which processes are in the target, and reads what is kept only about those. */
#include "recorder/catalog_entries.h"

#include <limits.h>

#include "base/cgroup.h"

struct kymo_error *kymo_catalog_find_target(struct kymo_catalog *catalog)
{
    pid_t self = getpid();
    struct kymo_task_stat stat;
    if (kymo_task_stat_read(self, self, &stat))
        memcpy(catalog->own_name, stat.name, sizeof(stat.name));
    catalog->own_command_size =
        kymo_proc_read(self, 0, "cmdline", catalog->own_command, sizeof(catalog->own_command));
    if (catalog->target->kind != KYMO_TARGET_CGROUP)
        return NULL;
    return kymo_cgroup_name(catalog->target->cgroup, &catalog->cgroup);
}

static bool is_command(const struct group *group)
{
    const struct kymo_target *target = group->catalog->target;
    return target->kind == KYMO_TARGET_COMMAND && group->in_target && target->argv &&
           group->main->entry.pid == target->pid && !group->program->entry.exec_count;
}

bool kymo_task_is_misnamed(const struct task *task, const char *name)
{
    const struct group *group = task->group;
    return task_is_main(task) && *task->name && is_command(group) &&
           strcmp(name, group->catalog->own_name) == 0;
}

/* Until it execs, the command is a copy of kymo. It goes by what it is about to run. */
static void describe_command(struct group *group)
{
    const struct kymo_target *target = group->catalog->target;
    KYMO_AUTO_BUFFER struct kymo_buffer command = { 0 };
    for (char *const *word = target->argv; *word; word++)
        kymo_buffer_append(&command, *word, strlen(*word) + 1);
    kymo_group_set_command(group, (const char *)command.data, command.size, 1);
    kymo_group_set_user(group, target->user);

    struct task *main = group->main;
    if (target->argv[0] && (!*main->name || strcmp(main->name, group->catalog->own_name) == 0)) {
        main->named_ns = 0;
        kymo_task_set_name(main, basename(target->argv[0]), 1);
    }
}

static bool is_in_cgroup(const struct group *group, const struct group *parent)
{
    char name[PATH_MAX];
    if (kymo_cgroup_of(group->main->entry.pid, name, sizeof(name)))
        return kymo_cgroup_contains(group->catalog->cgroup, name);
    return parent && parent->in_target;
}

void kymo_group_place(struct group *group, const struct group *parent)
{
    struct kymo_catalog *catalog = group->catalog;
    const struct kymo_target *target = catalog->target;
    if (group->in_target)
        return;
    if (target->kind == KYMO_TARGET_CGROUP) {
        if (is_in_cgroup(group, parent))
            kymo_group_admit(group);
    } else if (target->kind == KYMO_TARGET_MACHINE || (parent && parent->in_target)) {
        kymo_group_admit(group);
    } else if (target->pid && group->main->entry.pid == target->pid && !catalog->root_seen) {
        catalog->root_seen = true;
        kymo_group_admit(group);
        if (is_command(group))
            describe_command(group);
    }
}

void kymo_group_refresh(struct group *group)
{
    struct kymo_catalog *catalog = group->catalog;
    pid_t pid = group->main->entry.pid;
    uint64_t now_ns = kymo_clock_now();
    struct kymo_task_status status;
    if (catalog->offline || !kymo_task_status_read(pid, &status) || status.pid != pid) {
        group->stale = false;
        return;
    }
    kymo_group_place(group, NULL);
    group->nesting = status.inner_tid ? NESTING_NESTED : NESTING_NONE;

    /*
     * Only when it is news. The kernel holds on to the process's memory while it allocates for this
     * read, so an OOM kill of the process meanwhile frees nothing, and others are killed too.
     */
    bool caught = group->program->entry.exec_count && group->command_ns >= group->program->since_ns;
    bool wanted = group->in_target && (!group->command_size || (group->stale && !caught));
    char command[KYMO_COMMAND_LIMIT];
    size_t size = wanted ? kymo_proc_read(pid, 0, "cmdline", command, sizeof(command)) : 0;
    group->stale = false;
    if (is_command(group) && size == catalog->own_command_size &&
        memcmp(command, catalog->own_command, size) == 0)
        return;
    kymo_group_set_user(group, status.user);
    /* It is empty during an exec or an exit. */
    if (size)
        kymo_group_set_command(group, command, size, now_ns);
}

void kymo_catalog_each_in_target(struct kymo_catalog *catalog,
                                 void (*visit)(struct kymo_process *process, void *context),
                                 void *context)
{
    KYMO_MAP_FOREACH(slot, &catalog->tasks) {
        const struct task *task = slot->pointer;
        if (task_is_main(task) && task->group->in_target && task->group->live_tasks)
            visit(&task->group->program->entry, context);
    }
}
