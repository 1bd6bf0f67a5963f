/* Takes in what sources report, in any order and any number of times. */
#include "recorder/catalog_entries.h"

#include <stdio.h>

/*
 * Each source takes its own timestamp, so two reports of one event differ a little. No id is
 * reused, and no program execs, within this time.
 */
#define SAME_EVENT_NS (100 * KYMO_MICROSECOND)
/* How far apart they can be when the kernel was interrupted in between. */
#define DELAYED_EVENT_NS (20 * KYMO_MILLISECOND)

static uint64_t distance(uint64_t a, uint64_t b)
{
    return a > b ? a - b : b - a;
}

/* Whether a fork at `time_ns` made this very task. */
static bool was_born_at(const struct task *task, pid_t pid, uint64_t time_ns)
{
    if (task->entry.pid != pid || task->end_ns < time_ns)
        return false;
    if (task->start_known)
        return distance(task->start_ns, time_ns) <= DELAYED_EVENT_NS;
    /* The kernel takes the start time before it copies the address space. */
    if (task->from_proc)
        return time_ns <= task->checked_ns + DELAYED_EVENT_NS &&
               task->start_ns <= time_ns + DELAYED_EVENT_NS;
    return time_ns <= task->start_ns + SAME_EVENT_NS;
}

static struct task *find_born_at(struct kymo_catalog *catalog, pid_t pid, pid_t tid,
                                 uint64_t time_ns)
{
    struct task *best = NULL;
    for (struct task *task = kymo_map_get(&catalog->tasks, (uint64_t)tid); task; task = task->older)
        if (was_born_at(task, pid, time_ns))
            best = task;
    return best ? best : kymo_catalog_exhume(catalog, pid, tid, time_ns);
}

static void inherit(struct group *group, struct group *parent, uint64_t time_ns)
{
    kymo_group_set_parent(group, parent);
    kymo_group_place(group, parent);
    if (group->user == KYMO_USER_UNKNOWN)
        kymo_group_set_user(group, parent->user);
    if (group->nesting == NESTING_UNKNOWN && parent->nesting == NESTING_NESTED)
        group->nesting = NESTING_NESTED;
    if (!group->command_ns && kymo_group_program(parent, time_ns) == parent->program)
        kymo_group_set_command(group, parent->command, parent->command_size, time_ns);
}

void kymo_catalog_note_clone(struct kymo_catalog *catalog, pid_t parent_pid, pid_t parent_tid,
                             pid_t pid, pid_t tid, uint64_t time_ns)
{
    if (pid <= 0 || tid <= 0)
        return;
    pid_t maker_pid = pid == tid ? parent_pid : pid;
    struct group *maker = maker_pid > 0 ? kymo_catalog_group(catalog, maker_pid, time_ns) : NULL;
    struct task *task = find_born_at(catalog, pid, tid, time_ns);
    if (!task && pid == tid) {
        struct group *group = kymo_group_add(catalog, pid, time_ns);
        task = group ? group->main : NULL;
    } else if (!task && maker) {
        task = kymo_task_add(maker, tid, time_ns, 0);
        if (task)
            kymo_group_add_alias(maker, task);
    }
    if (!task || task->start_known)
        return;
    task->start_known = true;

    if (pid == tid) {
        /* Through the look-up, so that an entry that was only a guess takes its place. */
        if (task->group->unplaced)
            kymo_catalog_group(catalog, pid, task->start_ns);
        task->group->stale = true;
        kymo_group_set_birth(task->group, time_ns);
        if (maker)
            inherit(task->group, maker, time_ns);
        else
            kymo_group_place(task->group, NULL);
    }
    const struct task *caller = kymo_catalog_find(catalog, parent_tid, time_ns);
    if (maker && !task->named_ns)
        kymo_task_set_name(task, (caller && caller->group == maker ? caller : maker->main)->name,
                           0);
}

void kymo_catalog_note_fork(struct kymo_catalog *catalog, pid_t parent_pid, pid_t pid, pid_t tid,
                            uint64_t time_ns)
{
    kymo_catalog_note_clone(catalog, parent_pid, parent_pid, pid, tid, time_ns);
}

/* The program that another report of this exec has already started, or NULL. */
static struct program *find_exec(const struct group *group, const char *name, uint64_t time_ns)
{
    struct program *best = NULL;
    for (struct program *program = group->program; program; program = program->older) {
        bool same_name =
            !*name || !*program->name || !strncmp(program->name, name, sizeof(program->name) - 1);
        /* A source reports a process's execs in order, so an earlier time is a second source's. */
        bool near = time_ns < program->since_ns ? program->since_ns - time_ns <= DELAYED_EVENT_NS
                                                : time_ns - program->since_ns <= SAME_EVENT_NS;
        if (program->since_ns && same_name && near)
            best = program;
    }
    return best;
}

/* An exec leaves one thread. If the caller was not the main one, its old id has no exit. */
static void end_other_threads(struct group *group, uint64_t time_ns)
{
    KYMO_MAP_FOREACH(slot, &group->catalog->tasks) {
        struct task *task = slot->pointer;
        uint64_t seen_ns = task->start_known ? task->start_ns : task->checked_ns;
        if (task->group == group && !task_is_main(task) && task->end_ns == STILL_ALIVE &&
            seen_ns < time_ns)
            kymo_task_set_end(task, time_ns);
    }
}

void kymo_catalog_note_exec(struct kymo_catalog *catalog, pid_t pid, const char *name,
                            uint64_t time_ns)
{
    struct group *group = pid > 0 ? kymo_catalog_group(catalog, pid, time_ns) : NULL;
    if (!group)
        return;
    name = name ? name : "";
    struct program *program = find_exec(group, name, time_ns);
    if (program) {
        if (!program->older || program->older->since_ns < time_ns)
            program->since_ns = KYMO_MIN(program->since_ns, time_ns);
    } else if ((program = kymo_program_add(group, time_ns))) {
        /* The command's first exec is the one that its arguments describe. */
        bool first = catalog->target->kind == KYMO_TARGET_COMMAND && catalog->target->pid == pid &&
                     program->entry.exec_count == 1;
        if (!first)
            kymo_group_set_command(group, NULL, 0, time_ns);
        /* Anything is better than the name of the program that it has replaced. */
        if (!first && !*name)
            kymo_task_set_name(group->main, "(unknown)", time_ns);
        group->stale = true;
        kymo_group_place(group, NULL);
    }
    if (program && *name)
        snprintf(program->name, sizeof(program->name), "%s", name);
    kymo_task_set_name(group->main, name, time_ns);

    /* Another thread made the call: the main one exited, and the caller took over its id. */
    if (group->main->end_ns < time_ns) {
        group->main->end_known = false;
        kymo_task_set_end(group->main, STILL_ALIVE);
    }
    if (group->live_tasks > 1 && program && program->since_ns == time_ns)
        end_other_threads(group, time_ns);
}

void kymo_catalog_note_name(struct kymo_catalog *catalog, pid_t pid, pid_t tid, const char *name,
                            uint64_t time_ns)
{
    struct task *task = tid > 0 ? kymo_catalog_task(catalog, pid, tid, time_ns) : NULL;
    if (task)
        kymo_task_set_name(task, name, time_ns);
}

void kymo_catalog_note_exit(struct kymo_catalog *catalog, pid_t pid, pid_t tid, uint64_t time_ns)
{
    catalog->exits_ns = KYMO_MAX(catalog->exits_ns, time_ns);
    struct task *task = tid > 0 ? kymo_catalog_find(catalog, tid, time_ns) : NULL;
    /* There is no point in checking this one against /proc. */
    if (tid > 0 && (!task || task->end_ns != STILL_ALIVE || (pid && task->entry.pid != pid)))
        task = kymo_catalog_task(catalog, pid, tid, time_ns);
    if (!task || task->end_known ||
        (task_is_main(task) && time_ns < task->group->program->since_ns))
        return;
    task->end_known = true;
    kymo_task_set_end(task, KYMO_MAX(time_ns, task->start_ns));
}

void kymo_catalog_note_command(struct kymo_catalog *catalog, pid_t pid, const char *arguments,
                               size_t size, uint64_t time_ns)
{
    struct group *group = pid > 0 ? kymo_catalog_group(catalog, pid, time_ns) : NULL;
    if (group && size)
        kymo_group_set_command(group, arguments, size, time_ns);
}

void kymo_catalog_note_user(struct kymo_catalog *catalog, pid_t pid, uid_t user, uint64_t time_ns)
{
    struct group *group = pid > 0 ? kymo_catalog_group(catalog, pid, time_ns) : NULL;
    if (group)
        kymo_group_set_user(group, user);
}

void kymo_catalog_vouch(struct kymo_catalog *catalog, pid_t pid, uint64_t time_ns)
{
    struct group *group = pid > 0 ? kymo_catalog_group(catalog, pid, time_ns) : NULL;
    if (!group || group->in_target)
        return;
    kymo_group_admit(group);
    kymo_group_refresh(group);
}
