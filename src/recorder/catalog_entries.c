#include "recorder/catalog_entries.h"

#include <stdio.h>

static void lock(const struct group *group)
{
    pthread_mutex_lock(&group->catalog->lock);
}

/* Unlocks, and marks an entry for writing if `version` is given. */
static void unlock(const struct group *group, uint64_t *version)
{
    if (version && !group->retired)
        *version = ++group->catalog->version;
    pthread_mutex_unlock(&group->catalog->lock);
}

/* Puts a task among the holders of its id, latest first. */
static bool link_task(struct kymo_catalog *catalog, struct task *task)
{
    struct task *newer = kymo_map_get(&catalog->tasks, (uint64_t)task->entry.tid);
    if (!newer || newer->start_ns <= task->start_ns) {
        task->older = newer;
        return kymo_map_put(&catalog->tasks, (uint64_t)task->entry.tid, task);
    }
    while (newer->older && newer->older->start_ns > task->start_ns)
        newer = newer->older;
    task->older = newer->older;
    newer->older = task;
    return true;
}

struct task *kymo_task_add(struct group *group, pid_t tid, uint64_t start_ns, uint64_t uuid)
{
    struct kymo_catalog *catalog = group->catalog;
    struct task *task = malloc(sizeof(*task));
    if (!task)
        return NULL;
    *task = (struct task){
        .entry = { group->program->entry.pid, tid, uuid ? uuid : (catalog->last_uuid += 2) },
        .group = group,
        .start_ns = start_ns,
        .end_ns = STILL_ALIVE,
        .checked_ns = start_ns,
    };

    lock(group);
    bool linked = link_task(catalog, task);
    if (linked) {
        group->main = group->main ? group->main : task;
        group->tasks++;
        group->live_tasks++;
    }
    unlock(group, &task->version);
    if (!linked) {
        free(task);
        return NULL;
    }
    catalog->added++;
    if (task->older && task->older->end_ns > start_ns)
        kymo_task_set_end(task->older, start_ns);
    return task;
}

struct group *kymo_group_add(struct kymo_catalog *catalog, pid_t pid, uint64_t start_ns)
{
    KYMO_AUTO_FREE struct group *group = malloc(sizeof(*group));
    KYMO_AUTO_FREE struct program *program = malloc(sizeof(*program));
    if (!group || !program)
        return NULL;
    *group = (struct group){
        .catalog = catalog,
        .program = program,
        .track_uuid = catalog->last_uuid += 2,
        .user = KYMO_USER_UNKNOWN,
    };
    *program = (struct program){
        .entry = { pid, 0, start_ns, group->track_uuid, KYMO_USER_UNKNOWN, false },
        .group = group,
    };
    if (!kymo_task_add(group, pid, start_ns, 0))
        return NULL;
    program = NULL;
    return KYMO_TAKE_PTR(group);
}

struct program *kymo_group_program(const struct group *group, uint64_t time_ns)
{
    struct program *program = group->program;
    while (program->older && program->since_ns > time_ns)
        program = program->older;
    return program;
}

struct program *kymo_program_add(struct group *group, uint64_t since_ns)
{
    struct program *program = malloc(sizeof(*program));
    if (!program)
        return NULL;
    uint32_t exec_count = 0;
    for (const struct program *other = group->program; other; other = other->older)
        exec_count = KYMO_MAX(exec_count, other->entry.exec_count);
    *program = (struct program){
        .entry = { group->main->entry.pid, exec_count + 1, group->main->start_ns, group->track_uuid,
                   group->user, group->in_target },
        .group = group,
        .since_ns = since_ns,
    };
    struct program **link = &group->program;
    while (*link && (*link)->since_ns > since_ns)
        link = &(*link)->older;
    program->older = *link;
    *link = program;
    return program;
}

void kymo_task_set_name(struct task *task, const char *name, uint64_t time_ns)
{
    if (time_ns < task->named_ns || !*name || kymo_task_is_misnamed(task, name))
        return;
    task->named_ns = time_ns;
    if (strncmp(task->name, name, sizeof(task->name) - 1) == 0)
        return;
    lock(task->group);
    snprintf(task->name, sizeof(task->name), "%s", name);
    unlock(task->group, &task->version);
}

void kymo_task_set_end(struct task *task, uint64_t end_ns)
{
    struct group *group = task->group;
    lock(group);
    group->live_tasks += (unsigned)((end_ns == STILL_ALIVE) - (task->end_ns == STILL_ALIVE));
    if (end_ns != STILL_ALIVE && (end_ns > group->end_ns || group->end_ns == task->end_ns))
        group->end_ns = end_ns;
    task->end_ns = end_ns;
    unlock(group, NULL);
}

static bool descends_from(const struct group *group, const struct group *ancestor)
{
    if (!ancestor->children)
        return group == ancestor;
    while (group && group != ancestor)
        group = group->parent;
    return group;
}

void kymo_group_set_parent(struct group *group, struct group *parent)
{
    if (group->parent == parent || (parent && descends_from(parent, group)))
        return;
    lock(group);
    if (!group->written || !parent) {
        if (group->parent)
            group->parent->children--;
        if (parent)
            parent->children++;
        group->parent = parent;
    }
    unlock(group, &group->version);
}

void kymo_group_set_birth(struct group *group, uint64_t birth_ns)
{
    lock(group);
    group->birth_ns = birth_ns;
    unlock(group, &group->version);
}

void kymo_group_set_user(struct group *group, uid_t user)
{
    if (group->user == user)
        return;
    lock(group);
    group->user = user;
    unlock(group, &group->version);
    for (struct program *program = group->program; program; program = program->older)
        program->entry.user = user;
}

void kymo_group_set_command(struct group *group, const char *command, size_t size, uint64_t time_ns)
{
    if (!group->in_target || time_ns < group->command_ns)
        return;
    group->command_ns = time_ns;
    size = KYMO_MIN(size, KYMO_COMMAND_LIMIT - 1);
    while (size && !command[size - 1])
        size--;
    if (size == group->command_size && (!size || memcmp(command, group->command, size) == 0))
        return;

    char *copy = size ? calloc(1, size + 1) : NULL;
    if (copy)
        memcpy(copy, command, size);
    KYMO_AUTO_FREE char *previous = group->command;
    lock(group);
    group->command = copy;
    group->command_size = copy ? size : 0;
    unlock(group, &group->version);
}

static void admit_alone(struct group *group)
{
    group->in_target = group->stale = true;
    for (struct program *program = group->program; program; program = program->older)
        program->entry.in_target = true;
}

void kymo_group_admit(struct group *group)
{
    if (group->in_target)
        return;
    admit_alone(group);
    /* Children do not follow their parent into a cgroup. */
    if (!group->children || group->catalog->target->kind == KYMO_TARGET_CGROUP)
        return;
    KYMO_MAP_FOREACH(slot, &group->catalog->tasks)
        for (struct task *task = slot->pointer; task; task = task->older)
            if (task_is_main(task) && !task->group->in_target && descends_from(task->group, group))
                admit_alone(task->group);
}

void kymo_task_free(struct task *task)
{
    struct group *group = task->group;
    group->tasks--;
    if (task_is_main(task)) {
        while (group->program) {
            KYMO_AUTO_FREE struct program *program = group->program;
            group->program = program->older;
        }
        free(group->aliases.items);
        free(group->command);
        free(group);
    }
    free(task);
}

static struct program *program_of(const struct kymo_process *process)
{
    return KYMO_CONTAINER_OF(process, struct program, entry);
}

static struct task *task_of(const struct kymo_thread *thread)
{
    return KYMO_CONTAINER_OF(thread, struct task, entry);
}

struct kymo_process *kymo_process_ref(struct kymo_process *process)
{
    if (process)
        atomic_fetch_add_explicit(&program_of(process)->references, 1, memory_order_relaxed);
    return process;
}

/* Both releases pair with the acquire in is_referenced(): the last use precedes the free. */
void kymo_process_unref(struct kymo_process *process)
{
    if (process)
        atomic_fetch_sub_explicit(&program_of(process)->references, 1, memory_order_release);
}

struct kymo_thread *kymo_thread_ref(struct kymo_thread *thread)
{
    if (thread)
        atomic_fetch_add_explicit(&task_of(thread)->references, 1, memory_order_relaxed);
    return thread;
}

void kymo_thread_unref(struct kymo_thread *thread)
{
    if (thread)
        atomic_fetch_sub_explicit(&task_of(thread)->references, 1, memory_order_release);
}

struct kymo_process *kymo_thread_process(struct kymo_thread *thread)
{
    const struct task *task = task_of(thread);
    uint64_t time_ns = task_is_main(task) ? STILL_ALIVE : task->start_ns;
    /* A start from /proc is rounded down, perhaps to before the exec. */
    if (!task->start_known)
        time_ns = task->end_ns;
    return &kymo_group_program(task->group, time_ns)->entry;
}

size_t kymo_task_bytes(const struct task *task)
{
    size_t bytes = TASK_BYTES;
    if (task_is_main(task))
        bytes += sizeof(struct group) + 2 * sizeof(struct program) + task->group->command_size;
    return bytes;
}

static size_t charge(struct task *task, unsigned source)
{
    if (task->charged >> source & 1)
        return 0;
    task->charged |= (uint16_t)(1U << source);
    return kymo_task_bytes(task);
}

size_t kymo_thread_charge(struct kymo_thread *thread, unsigned source)
{
    struct task *task = task_of(thread);
    size_t bytes = charge(task, source);
    return bytes + charge(task->group->main, source);
}

const char *kymo_thread_name(const struct kymo_thread *thread)
{
    const struct task *task = task_of(thread);
    return *task->name ? task->name : task->group->main->name;
}

const char *kymo_process_name(const struct kymo_process *process)
{
    return program_of(process)->group->main->name;
}

const char *kymo_process_command(const struct kymo_process *process, size_t *size)
{
    const struct group *group = program_of(process)->group;
    *size = group->command_size;
    return group->command;
}

bool kymo_process_is_nested(const struct kymo_process *process)
{
    return program_of(process)->group->nesting == NESTING_NESTED;
}

uint64_t kymo_process_end_ns(const struct kymo_process *process)
{
    const struct group *group = program_of(process)->group;
    return group->live_tasks ? 0 : group->end_ns;
}
