/* Notices exits that nobody reported, and forgets what is no longer needed. */
#include "recorder/catalog_entries.h"

#include <signal.h>

#include "base/cpus.h"
#include "recorder/source.h"

/* What the exited tasks of one user may take; more CPUs end more of them. */
#define USER_SHARE (4 * KYMO_MIB)
#define USER_SHARE_PER_CPU (256 * KYMO_KIB)
#define ALL_SHARES 4 /* how many such shares there are for all users */
/* With more exited threads than this, those that a streaming output has written go at once. */
#define CHURN_THREADS 512
/* A prune is due after this many new tasks. */
#define BATCH_TASKS ((size_t)1024)
/* With more exited tasks than this, the map takes all the room that their limit allows. */
#define ROOMY_TASKS 4096
/* A horizon this near means that outputs stream, and that no later one will need the past. */
#define STREAMING_NS (3 * KYMO_SECOND)
/* With a far horizon little is gained by haste, and there is more to go through. */
#define UNHURRIED_NS (2 * KYMO_SECOND)
/* Tasks are asked whether they live at every prune while young, and this often later on. */
#define ASK_EVERY_PRUNES 32
#define YOUNG_NS (2 * KYMO_SECOND)

struct share {
    size_t bytes;
    uint64_t horizon_ns;
};

struct exit {
    uint64_t end_ns;
    uint32_t bytes, share;
};

struct pruning {
    struct kymo_catalog *catalog;
    uint64_t horizon_ns, now_ns;
    size_t exited_threads;
    struct kymo_map users; /* to 1 + the index of a share */
    KYMO_ARRAY(struct share) shares;
    bool drop_written, mains;
};

static bool is_referenced(atomic_uint *references)
{
    /* Pairs with the releases in kymo_thread_unref() and kymo_process_unref(). */
    return atomic_load_explicit(references, memory_order_acquire);
}

static void notice_exit(const struct pruning *pruning, struct task *task)
{
    bool due = task->start_ns + YOUNG_NS > pruning->now_ns ||
               (task->entry.track_uuid / 2 + pruning->catalog->prunes) % ASK_EVERY_PRUNES == 0 ||
               !(task->start_known || task->from_proc);
    /* Signal 0 only asks. */
    if (due && tgkill(task->entry.pid, task->entry.tid, 0) != 0 && errno != EPERM)
        kymo_task_set_end(task, KYMO_MAX(pruning->now_ns, task->start_ns));
}

/* Whether a task counts against its user's share. */
static bool is_charged(const struct pruning *pruning, struct task *task)
{
    return task->end_ns != STILL_ALIVE && task->end_ns >= pruning->horizon_ns &&
           !is_referenced(&task->references);
}

static void charge(struct pruning *pruning, const struct task *task)
{
    const struct group *group = task->group;
    size_t index = kymo_map_get_number(&pruning->users, group->user);
    if (!index) {
        if (!KYMO_ARRAY_PUSH(&pruning->shares, (struct share){ 0 }))
            return;
        index = pruning->shares.count;
        kymo_map_put_number(&pruning->users, group->user, index);
    }
    pruning->shares.items[index - 1].bytes += kymo_task_bytes(task);
}

/* The most that a user may keep of `all` bytes. What the modest ones leave goes to the others. */
static size_t fair_share(const struct pruning *pruning, size_t all)
{
    for (size_t level = 0;;) {
        size_t left = all, over = 0;
        KYMO_ARRAY_FOREACH(share, &pruning->shares) {
            over += share->bytes > level;
            left -= share->bytes > level ? 0 : share->bytes;
        }
        if (!over || left / over <= level)
            return level;
        level = left / over;
    }
}

size_t kymo_catalog_user_share(void)
{
    static size_t cpus;
    if (!cpus)
        cpus = kymo_cpus_count_present();
    return KYMO_MAX(USER_SHARE, cpus * USER_SHARE_PER_CPU);
}

static int compare_exits(const void *a, const void *b)
{
    return KYMO_COMPARE(((const struct exit *)a)->end_ns, ((const struct exit *)b)->end_ns);
}

/* Moves up the horizon of each user who has more than `limit`, past that user's oldest exits. */
static void cut_shares(struct pruning *pruning, size_t limit)
{
    KYMO_ARRAY(struct exit) exits = { 0 };
    KYMO_MAP_FOREACH(slot, &pruning->catalog->tasks) {
        for (struct task *task = slot->pointer; task; task = task->older) {
            size_t index = kymo_map_get_number(&pruning->users, task->group->user);
            if (!index || pruning->shares.items[index - 1].bytes <= limit ||
                !is_charged(pruning, task))
                continue;
            /* Out of memory, it cuts more deeply, which is just what is needed. */
            struct exit exit = { task->end_ns, (uint32_t)kymo_task_bytes(task),
                                 (uint32_t)index - 1 };
            if (!KYMO_ARRAY_PUSH(&exits, exit))
                pruning->shares.items[index - 1].horizon_ns = pruning->now_ns;
        }
    }
    KYMO_ARRAY_SORT(&exits, compare_exits);
    KYMO_ARRAY_FOREACH(exit, &exits) {
        struct share *share = &pruning->shares.items[exit->share];
        if (share->bytes <= limit)
            continue;
        share->bytes -= KYMO_MIN(share->bytes, exit->bytes);
        share->horizon_ns = KYMO_MAX(share->horizon_ns, exit->end_ns + 1);
    }
    free(exits.items);
}

static void enforce_shares(struct pruning *pruning)
{
    size_t one = kymo_catalog_user_share();
    size_t all = KYMO_MAX(one, pruning->catalog->exited_limit ?: ALL_SHARES * one);
    size_t limit = KYMO_MIN(one, fair_share(pruning, all));
    bool is_over = false;
    KYMO_ARRAY_FOREACH(share, &pruning->shares)
        is_over |= share->bytes > limit;
    if (is_over)
        cut_shares(pruning, limit);
}

static uint64_t horizon_of(const struct pruning *pruning, const struct group *group)
{
    size_t index = kymo_map_get_number(&pruning->users, group->user);
    uint64_t user_ns = index ? pruning->shares.items[index - 1].horizon_ns : 0;
    return KYMO_MAX(pruning->horizon_ns, user_ns);
}

static void prune_programs(struct group *group, uint64_t horizon_ns)
{
    /* An exec loop must not grow the list, however far back the horizon is. */
    enum {
        KEPT_PROGRAMS = 64
    };
    unsigned kept = 1;
    for (struct program *newer = group->program, *program; (program = newer->older);) {
        if ((newer->since_ns < horizon_ns || kept >= KEPT_PROGRAMS) &&
            !is_referenced(&program->references)) {
            newer->older = program->older;
            free(program);
        } else {
            newer = program;
            kept++;
        }
    }
}

static void survey(struct pruning *pruning, struct task *task)
{
    struct group *group = task->group;
    if (task->end_ns == STILL_ALIVE)
        notice_exit(pruning, task);
    if (is_charged(pruning, task)) {
        charge(pruning, task);
        pruning->exited_threads += !task_is_main(task);
    }
    if (!task_is_main(task))
        return;
    if (group->stale && group->live_tasks)
        kymo_group_refresh(group);
    prune_programs(group, pruning->horizon_ns);
    kymo_group_prune_aliases(group);
}

static bool release_thread(const struct pruning *pruning, struct task *task)
{
    struct kymo_catalog *catalog = pruning->catalog;
    if (task->end_ns < pruning->horizon_ns)
        return true;
    if (task->end_ns >= horizon_of(pruning, task->group) &&
        !(pruning->drop_written && task->version <= catalog->written_version &&
          task->group->nesting != NESTING_NESTED))
        return false;
    catalog->tombstones[(unsigned)task->entry.tid % TOMBSTONES] = (struct tombstone){
        task->entry.tid,
        task->entry.pid,
        (uint32_t)task->entry.track_uuid,
        (uint32_t)((task->end_ns + EXIT_GRACE_NS) / KYMO_MILLISECOND),
    };
    return true;
}

static bool release_group(const struct pruning *pruning, struct group *group)
{
    if (group->tasks > 1 || group->end_ns >= horizon_of(pruning, group))
        return false;
    for (struct program *program = group->program; program; program = program->older)
        if (is_referenced(&program->references))
            return false;
    /* Letting go of its own parent keeps a line of daemons from holding all its ancestors. */
    group->retired = true;
    if (group->parent)
        KYMO_TAKE_PTR(group->parent)->children--;
    return !group->children;
}

static bool sweep_holders(struct kymo_map_entry *slot, void *context)
{
    const struct pruning *pruning = context;
    struct task *first = slot->pointer;
    for (struct task **link = &first, *task; (task = *link);) {
        bool unused = task->end_ns != STILL_ALIVE && !is_referenced(&task->references) &&
                      task_is_main(task) == pruning->mains;
        if (unused && (pruning->mains ? release_group(pruning, task->group)
                                      : release_thread(pruning, task))) {
            *link = task->older;
            kymo_task_free(task);
        } else {
            link = &task->older;
        }
    }
    if (first)
        slot->pointer = first;
    return !first;
}

void kymo_catalog_limit_exited(struct kymo_catalog *catalog, size_t bytes)
{
    catalog->exited_limit = bytes;
}

/* A prune visits every task, so its cost must be spread over enough new ones. */
static size_t batch_tasks(const struct kymo_catalog *catalog)
{
    return KYMO_MAX(BATCH_TASKS, catalog->tasks.count / 8);
}

bool kymo_catalog_wants_prune(struct kymo_catalog *catalog)
{
    if (catalog->asked || catalog->added < batch_tasks(catalog))
        return false;
    catalog->asked = true;
    return true;
}

uint64_t kymo_catalog_prune(struct kymo_catalog *catalog, uint64_t horizon_ns)
{
    struct pruning pruning = { .catalog = catalog,
                               .horizon_ns = horizon_ns,
                               .now_ns = kymo_clock_now() };
    bool streaming = horizon_ns + STREAMING_NS > pruning.now_ns;
    uint64_t elapsed_ns = pruning.now_ns - catalog->pruned_ns;
    size_t added = catalog->added;
    if (!streaming && elapsed_ns < UNHURRIED_NS && added < batch_tasks(catalog))
        return UINT64_MAX;
    catalog->pruned_ns = pruning.now_ns;
    catalog->prunes++;
    catalog->added = 0;
    catalog->asked = false;
    size_t exited = 0;
    KYMO_MAP_FOREACH(slot, &catalog->tasks)
        for (struct task *task = slot->pointer; task; task = task->older) {
            survey(&pruning, task);
            exited += task->end_ns != STILL_ALIVE;
        }
    enforce_shares(&pruning);
    pruning.drop_written = pruning.exited_threads > CHURN_THREADS && streaming;

    if (exited) {
        pthread_mutex_lock(&catalog->lock);
        kymo_map_remove_if(&catalog->tasks, sweep_holders, &pruning);
        pruning.mains = true;
        kymo_map_remove_if(&catalog->tasks, sweep_holders, &pruning);
        /* At once, while the heap has a hole that large. A calm machine's map stays quick to visit.
         */
        if (exited > ROOMY_TASKS)
            kymo_map_reserve(&catalog->tasks, catalog->exited_limit / TASK_BYTES);
        pthread_mutex_unlock(&catalog->lock);
    }
    kymo_map_deinit(&pruning.users);
    free(pruning.shares.items);
    if (!streaming || !added)
        return UINT64_MAX;
    return KYMO_MIN(elapsed_ns, KYMO_TICK_NS) / added * batch_tasks(catalog);
}
