/* Looks entries up, and makes them from /proc. */
#include "recorder/catalog_entries.h"

/* How long an entry is trusted before a look-up checks it against /proc again. */
#define RECHECK_NS KYMO_SECOND
#define ANCESTOR_LIMIT 512

struct kymo_error *kymo_catalog_create(const struct kymo_target *target, struct kymo_catalog **out)
{
    struct kymo_catalog *catalog = calloc(1, sizeof(*catalog));
    if (!catalog)
        return kymo_error_no_memory();
    catalog->target = target;
    pthread_mutex_init(&catalog->lock, NULL);

    struct kymo_error *err = kymo_catalog_find_target(catalog);
    if (err)
        kymo_catalog_destroy(catalog);
    else
        *out = catalog;
    return err;
}

struct kymo_error *kymo_catalog_create_offline(struct kymo_catalog **out)
{
    static const struct kymo_target everything = { .kind = KYMO_TARGET_MACHINE };
    struct kymo_error *err = kymo_catalog_create(&everything, out);
    if (!err)
        (*out)->offline = true;
    return err;
}

void kymo_catalog_destroy(struct kymo_catalog *catalog)
{
    if (!catalog)
        return;
    struct task *mains = NULL;
    KYMO_MAP_FOREACH(slot, &catalog->tasks) {
        for (struct task *task = slot->pointer, *older; task; task = older) {
            older = task->older;
            if (task_is_main(task)) {
                task->older = mains;
                mains = task;
            } else {
                kymo_task_free(task);
            }
        }
    }
    for (struct task *next; mains; mains = next) {
        next = mains->older;
        kymo_task_free(mains);
    }
    kymo_map_deinit(&catalog->tasks);
    pthread_mutex_destroy(&catalog->lock);
    free(catalog->cgroup);
    free(catalog);
}

/* The last holder of the id that had started by `time_ns`, or else the first. */
struct task *kymo_catalog_find(const struct kymo_catalog *catalog, pid_t tid, uint64_t time_ns)
{
    struct task *task = kymo_map_get(&catalog->tasks, (uint64_t)tid);
    while (task && task->older && task->start_ns > time_ns)
        task = task->older;
    return task;
}

/* Whether /proc shows a task that began after this one was last known to have the id. */
static bool is_successor(const struct task *task, const struct kymo_task_stat *stat)
{
    if (stat->start_ns > task->start_ns)
        return true;
    /* Within one tick only an exit tells them apart. A main task lingers while others run. */
    return task->end_known && !task_is_main(task) && !stat->is_exiting &&
           kymo_clock_now() > task->end_ns + KYMO_SECOND;
}

/* Checks an entry that was not confirmed lately. False if the id has passed to another task. */
static bool confirm(struct task *task, uint64_t time_ns)
{
    bool ended = task->end_ns != STILL_ALIVE;
    uint64_t trusted_ns = ended ? KYMO_MAX(task->end_ns, task->checked_ns) + EXIT_GRACE_NS
                                : task->checked_ns + RECHECK_NS;
    if (time_ns <= trusted_ns || task->group->catalog->offline)
        return true;

    uint64_t now_ns = kymo_clock_now();
    struct kymo_task_stat stat;
    if (!kymo_task_stat_read(task->entry.tid, task->entry.tid, &stat)) {
        task->checked_ns = now_ns;
        return true;
    }
    if (is_successor(task, &stat)) {
        if (stat.start_ns <= time_ns)
            return false;
        task->checked_ns = time_ns;
        return true;
    }
    task->checked_ns = now_ns;
    /* A new name may be that of an exec that no source has reported. */
    task->group->stale |= task_is_main(task) && strcmp(task->name, stat.name) != 0;
    kymo_task_set_name(task, stat.name, now_ns);
    if (task_is_main(task) && !task->group->unplaced)
        kymo_group_refresh(task->group);
    return true;
}

/* When a new entry starts: as /proc says, if it can, but after the id's previous holder. */
static uint64_t choose_start(const struct kymo_catalog *catalog, pid_t tid,
                             const struct kymo_task_stat *stat, uint64_t time_ns)
{
    uint64_t start_ns = stat ? stat->start_ns : time_ns;
    const struct task *previous = kymo_catalog_find(catalog, tid, time_ns);
    if (previous && previous->start_ns <= time_ns) {
        start_ns = KYMO_MAX(start_ns, previous->start_ns);
        if (previous->end_known && previous->end_ns < time_ns)
            start_ns = KYMO_MAX(start_ns, previous->end_ns);
    }
    return KYMO_MAX(start_ns, 1);
}

/* Reads the task that had the id at `time_ns`, unless it is gone. */
static bool read_stat(const struct kymo_catalog *catalog, pid_t pid, pid_t tid, uint64_t time_ns,
                      struct kymo_task_stat *stat)
{
    return !catalog->offline && kymo_task_stat_read(pid, tid, stat) && stat->start_ns <= time_ns;
}

static void take_stat(struct task *task, const struct kymo_task_stat *stat)
{
    task->from_proc = true;
    task->checked_ns = kymo_clock_now();
    kymo_task_set_name(task, stat->name, task->checked_ns);
}

static struct group *known_group(const struct kymo_catalog *catalog, pid_t pid, uint64_t time_ns)
{
    struct task *task = kymo_catalog_find(catalog, pid, time_ns);
    if (!task || !task_is_main(task) || !confirm(task, time_ns))
        return NULL;
    return task->group;
}

static struct group *add_group(struct kymo_catalog *catalog, pid_t pid, uint64_t time_ns,
                               pid_t *parent_pid)
{
    struct kymo_task_stat stat;
    bool alive = read_stat(catalog, pid, pid, time_ns, &stat);
    struct group *group =
        kymo_group_add(catalog, pid, choose_start(catalog, pid, alive ? &stat : NULL, time_ns));
    if (group && alive)
        take_stat(group->main, &stat);
    *parent_pid = alive ? stat.parent_pid : 0;
    return group;
}

/* Adds a process and its unknown ancestors. */
static struct group *discover(struct kymo_catalog *catalog, pid_t pid, uint64_t time_ns)
{
    struct group *line[ANCESTOR_LIMIT], *parent = NULL;
    size_t count = 0;
    do {
        line[count] = add_group(catalog, pid, time_ns, &pid);
        if (!line[count])
            break;
        count++;
        parent = pid ? known_group(catalog, pid, time_ns) : NULL;
    } while (pid && !parent && count < ANCESTOR_LIMIT);
    if (!count)
        return NULL;
    while (count--) {
        kymo_group_set_parent(line[count], parent);
        kymo_group_place(line[count], parent);
        if (line[count]->main->from_proc)
            kymo_group_refresh(line[count]);
        parent = line[count];
    }
    return parent;
}

static void set_unplaced(struct group *group, bool unplaced)
{
    struct kymo_catalog *catalog = group->catalog;
    pthread_mutex_lock(&catalog->lock);
    group->unplaced = unplaced;
    group->version = group->main->version = ++catalog->version;
    pthread_mutex_unlock(&catalog->lock);
}

struct group *kymo_catalog_group(struct kymo_catalog *catalog, pid_t pid, uint64_t time_ns)
{
    struct group *group = known_group(catalog, pid, time_ns);
    if (group && group->unplaced)
        set_unplaced(group, false);
    return group ? group : discover(catalog, pid, time_ns);
}

/* Brings back a thread that was forgotten early, if it had the id at `time_ns`. */
struct task *kymo_catalog_exhume(struct kymo_catalog *catalog, pid_t pid, pid_t tid,
                                 uint64_t time_ns)
{
    struct tombstone *stone = &catalog->tombstones[(unsigned)tid % TOMBSTONES];
    uint32_t before_end_ms = stone->end_ms - (uint32_t)(time_ns / KYMO_MILLISECOND);
    if (!tid || stone->tid != tid || (pid && pid != stone->pid) || before_end_ms > INT32_MAX)
        return NULL;
    struct group *group = kymo_catalog_group(catalog, stone->pid, time_ns);
    uint64_t uuid = catalog->last_uuid - (uint32_t)((uint32_t)catalog->last_uuid - stone->uuid_low);
    struct task *task = group ? kymo_task_add(group, tid, time_ns, uuid) : NULL;
    if (task) {
        kymo_task_set_end(task, time_ns + before_end_ms * KYMO_MILLISECOND);
        task->named_ns = task->end_ns; /* its last name is already written */
        stone->tid = 0;
    }
    return task;
}

static struct task *add_thread(struct kymo_catalog *catalog, pid_t pid, pid_t tid, uint64_t time_ns)
{
    struct group *group = kymo_catalog_group(catalog, pid, time_ns);
    if (!group || pid == tid)
        return group ? group->main : NULL;

    struct kymo_task_stat stat;
    bool alive = read_stat(catalog, pid, tid, time_ns, &stat);
    uint64_t start_ns = choose_start(catalog, tid, alive ? &stat : NULL, time_ns);
    if (group->main->start_ns <= time_ns)
        start_ns = KYMO_MAX(start_ns, group->main->start_ns);
    struct task *task = kymo_task_add(group, tid, start_ns, 0);
    if (task && alive)
        take_stat(task, &stat);
    if (task)
        kymo_group_add_alias(group, task);
    return task;
}

struct task *kymo_catalog_task(struct kymo_catalog *catalog, pid_t pid, pid_t tid, uint64_t time_ns)
{
    if (pid == tid)
        return add_thread(catalog, pid, tid, time_ns);
    struct task *task = kymo_catalog_find(catalog, tid, time_ns);
    if (task && (!pid || task->entry.pid == pid) && confirm(task, time_ns))
        return task;
    task = kymo_catalog_exhume(catalog, pid, tid, time_ns);
    if (task || pid)
        return task ? task : add_thread(catalog, pid, tid, time_ns);

    struct kymo_task_status status;
    struct kymo_task_stat stat;
    if (!catalog->offline && kymo_task_status_read(tid, &status) &&
        read_stat(catalog, status.pid, tid, time_ns, &stat))
        return add_thread(catalog, status.pid, tid, time_ns);
    task = add_thread(catalog, tid, tid, time_ns);
    if (task && catalog->target->pid != tid)
        set_unplaced(task->group, true);
    return task;
}

struct kymo_process *kymo_catalog_process(struct kymo_catalog *catalog, pid_t pid, uint64_t time_ns)
{
    struct group *group = kymo_catalog_group(catalog, pid, time_ns);
    return group ? &kymo_group_program(group, time_ns)->entry : NULL;
}

struct kymo_thread *kymo_catalog_thread(struct kymo_catalog *catalog, pid_t pid, pid_t tid,
                                        uint64_t time_ns)
{
    struct task *task = kymo_catalog_task(catalog, pid, tid, time_ns);
    return task ? &task->entry : NULL;
}
