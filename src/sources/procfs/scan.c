#include "sources/procfs/scan.h"

#include <signal.h>

#include "base/units.h"
#include "recorder/recorder.h"

/* A task execs and names itself early on, so a young one is read at every poll. */
#define YOUNG_NS KYMO_SECOND
#define NEWBORN_NS (200 * KYMO_MILLISECOND)
#define REREAD_NS (2 * KYMO_SECOND)
#define RESCAN_NS (10 * KYMO_SECOND)
/* Up to this many new ids are tried one by one, which is cheaper than listing /proc. */
#define FEW_IDS 512

struct polled_task {
    struct kymo_thread *thread; /* a reference */
    uint64_t start_ns, read_ns;
    char name[KYMO_TASK_NAME_SIZE];
};

void kymo_scan(struct kymo_recorder *recorder, bool whole_machine,
               void (*visit)(struct kymo_thread *thread, void *context), void *context)
{
    struct kymo_catalog *catalog = kymo_recorder_catalog(recorder);
    const struct kymo_target *target = kymo_recorder_target(recorder);
    struct kymo_pids pids = { 0 }, tids = { 0 };
    if (target->pid)
        kymo_catalog_process(catalog, target->pid, kymo_clock_now());
    kymo_proc_list(0, &pids);
    KYMO_ARRAY_FOREACH(pid, &pids) {
        /* What is older than the target cannot descend from it. */
        struct kymo_task_stat stat;
        if (!whole_machine && target->kind == KYMO_TARGET_COMMAND &&
            (!kymo_task_stat_read(*pid, *pid, &stat) ||
             stat.start_ns + kymo_proc_tick_ns() < kymo_recorder_start_ns(recorder)))
            continue;
        const struct kymo_process *process = kymo_catalog_process(catalog, *pid, kymo_clock_now());
        if (!process || !(whole_machine || process->in_target) || !kymo_proc_list(*pid, &tids))
            continue;
        KYMO_ARRAY_FOREACH(tid, &tids) {
            struct kymo_thread *thread = kymo_catalog_thread(catalog, *pid, *tid, kymo_clock_now());
            if (thread && visit && process->in_target)
                visit(thread, context);
        }
    }
    free(pids.items);
    free(tids.items);
}

bool kymo_scan_command(struct kymo_catalog *catalog, pid_t pid)
{
    char command[KYMO_COMMAND_LIMIT];
    uint64_t now_ns = kymo_clock_now();
    size_t size = kymo_proc_read(pid, 0, "cmdline", command, sizeof(command));
    if (size)
        kymo_catalog_note_command(catalog, pid, command, size, now_ns);
    return size;
}

static void forget(struct polled_task *task)
{
    kymo_thread_unref(task->thread);
    free(task);
}

void kymo_poller_deinit(struct kymo_poller *poller)
{
    KYMO_MAP_FOREACH(slot, &poller->tasks)
        forget(slot->pointer);
    kymo_map_deinit(&poller->tasks);
}

static void add_task(struct kymo_thread *thread, void *context)
{
    struct kymo_poller *poller = context;
    struct kymo_task_stat stat;
    if (kymo_map_get(&poller->tasks, thread->track_uuid) ||
        !kymo_task_stat_read(thread->pid, thread->tid, &stat))
        return;
    struct polled_task *task = malloc(sizeof(*task));
    if (!task || !kymo_map_put(&poller->tasks, thread->track_uuid, task)) {
        free(task);
        return;
    }
    uint64_t now_ns = kymo_clock_now();
    *task = (struct polled_task){ kymo_thread_ref(thread), stat.start_ns, now_ns, "" };
    memcpy(task->name, stat.name, sizeof(task->name));
    if (thread->pid == thread->tid && stat.start_ns + kymo_proc_tick_ns() >=
                                          kymo_recorder_start_ns(poller->lives->source->recorder))
        kymo_lives_follow(poller->lives, thread->pid, now_ns, 0);
}

static void find_new_tasks(struct kymo_poller *poller, uint64_t now_ns)
{
    struct kymo_recorder *recorder = poller->lives->source->recorder;
    /* An id is given out before its task shows in /proc, so each is tried at two polls. */
    pid_t from = poller->last_ids[0], to = kymo_proc_newest_pid();
    poller->last_ids[0] = poller->last_ids[1] ? poller->last_ids[1] : to;
    poller->last_ids[1] = to;
    if (!from || to < from || to - from > FEW_IDS || now_ns > poller->scanned_ns + RESCAN_NS) {
        poller->scanned_ns = now_ns;
        kymo_scan(recorder, false, add_task, poller);
        return;
    }
    for (pid_t tid = from + 1; tid <= to; tid++) {
        struct kymo_task_status status;
        if (!kymo_task_status_read(tid, &status))
            continue;
        struct kymo_thread *thread =
            kymo_catalog_thread(kymo_recorder_catalog(recorder), status.pid, tid, kymo_clock_now());
        if (thread && kymo_thread_process(thread)->in_target)
            add_task(thread, poller);
    }
}

struct poll {
    struct kymo_poller *poller;
    uint64_t now_ns;
    bool quick;
};

static void note_name(const struct poll *poll, struct polled_task *task, const char *name)
{
    struct kymo_catalog *catalog = kymo_recorder_catalog(poll->poller->lives->source->recorder);
    pid_t pid = task->thread->pid, tid = task->thread->tid;
    if (pid != tid) {
        kymo_catalog_note_name(catalog, pid, tid, name, kymo_clock_now());
    } else {
        /* From here an exec looks like a change of name, and may not have its arguments yet. */
        kymo_catalog_note_exec(catalog, pid, name, kymo_clock_now());
        kymo_scan_command(catalog, pid);
    }
    memcpy(task->name, name, sizeof(task->name));
}

static bool drop_if_gone(struct kymo_map_entry *slot, void *context)
{
    const struct poll *poll = context;
    struct polled_task *task = slot->pointer;
    pid_t pid = task->thread->pid, tid = task->thread->tid;
    bool young = poll->now_ns < task->start_ns + YOUNG_NS;
    if (!young && (poll->quick || (poll->now_ns < task->read_ns + REREAD_NS &&
                                   (tgkill(pid, tid, 0) == 0 || errno == EPERM))))
        return false;

    struct kymo_task_stat stat;
    bool found = kymo_task_stat_read(pid, tid, &stat) && stat.start_ns == task->start_ns;
    task->read_ns = poll->now_ns;
    if (found && strcmp(stat.name, task->name) != 0)
        note_name(poll, task, stat.name);
    else if (found && pid == tid && poll->now_ns < task->start_ns + NEWBORN_NS)
        /* It may have been found before an exec that keeps its name, as of one shell by another. */
        kymo_scan_command(kymo_recorder_catalog(poll->poller->lives->source->recorder), pid);
    if (found && !stat.is_exiting)
        return false;

    struct kymo_lives *lives = poll->poller->lives;
    if (pid == tid)
        kymo_lives_note_end(lives, pid, task->read_ns);
    kymo_catalog_note_exit(kymo_recorder_catalog(lives->source->recorder), pid, tid,
                           kymo_clock_now());
    forget(task);
    return true;
}

void kymo_poller_poll(struct kymo_poller *poller, bool quick)
{
    struct poll poll = { poller, kymo_clock_now(), quick };
    kymo_map_remove_if(&poller->tasks, drop_if_gone, &poll);
    find_new_tasks(poller, poll.now_ns);
}
