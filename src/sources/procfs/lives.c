#include "sources/procfs/lives.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "base/proc.h"
#include "sources/procfs/connector.h"
#include "trace/track.h"

#define NO_STATUS (-1)
#define PIDFD_LIMIT 256
#define SETTLE_NS (100 * KYMO_MILLISECOND)
#define CORE_WAIT_NS (500 * KYMO_MILLISECOND)
/* Roughly what the catalog keeps for a process while a block refers to it, besides arguments. */
#define ENTRY_BYTES 512

struct life {
    struct kymo_thread *main; /* a reference */
    uint64_t track_uuid;      /* of the process */
    uint64_t begin_ns, end_ns;
    bool begin_known; /* else `begin_ns` is from /proc, and rounded down */
    bool crash_fired;
    pid_t crash_tid; /* or 0: the thread that took a fatal signal */
    uint64_t crash_ns;
    int wait_status;
    int pidfd; /* or -1; only while the life is open */
    uid_t user;
    char name[KYMO_TASK_NAME_SIZE];
};

struct lives_block {
    struct kymo_block block;
    size_t count;
    struct life lives[];
};

static uint64_t encode_begin(const struct life *life, struct kymo_encoding *encoding)
{
    uint64_t uuid = kymo_writer_new_uuid(encoding->writer);
    kymo_track_describe(encoding->writer, uuid, life->track_uuid, "life");
    struct kymo_annotation began = { "kymo.began_ns", .number = (int64_t)life->begin_ns };
    struct kymo_track_event event = {
        PB_TYPE_BEGIN,
        uuid,
        KYMO_MAX(life->begin_ns, encoding->from_ns),
        *life->name ? life->name : "process",
        "kymo.process",
        .annotations = &began,
        .annotation_count = life->begin_ns < encoding->from_ns,
    };
    kymo_track_write(encoding->writer, &event);
    return uuid;
}

static void encode_end(const struct life *life, uint64_t uuid, struct kymo_writer *writer)
{
    struct kymo_annotation status[] = {
        { "exit_code", .number = WEXITSTATUS(life->wait_status) },
        { "signal_tid", .number = life->crash_tid },
    };
    if (WIFSIGNALED(life->wait_status))
        status[0] = (struct kymo_annotation){ "signal", .number = WTERMSIG(life->wait_status) };
    size_t count = life->wait_status == NO_STATUS ? 0 : life->crash_tid ? 2 : 1;
    struct kymo_track_event event = { PB_TYPE_END, uuid, life->end_ns, .annotations = status,
                                      .annotation_count = count };
    kymo_track_write(writer, &event);
}

static void encode(KYMO_UNUSED void *state, const struct kymo_block *block,
                   struct kymo_encoding *encoding)
{
    const struct lives_block *all = (const struct lives_block *)block;
    for (const struct life *life = all->lives; life < all->lives + all->count; life++) {
        if (life->end_ns && life->end_ns < encoding->from_ns)
            continue;
        uint64_t uuid = encode_begin(life, encoding);
        if (life->end_ns)
            encode_end(life, uuid, encoding->writer);
    }
}

static void release(struct kymo_block *block)
{
    struct lives_block *all = (struct lives_block *)block;
    for (size_t i = 0; i < all->count; i++)
        kymo_thread_unref(all->lives[i].main);
}

static const struct kymo_block_type block_type = { .encode = encode, .release = release };

static void close_pidfd(struct kymo_lives *lives, struct life *life)
{
    lives->pidfd_count -= life->pidfd >= 0;
    kymo_close_fd(&life->pidfd);
}

static void free_life(struct kymo_lives *lives, struct life *life)
{
    close_pidfd(lives, life);
    kymo_thread_unref(life->main);
    free(life);
}

void kymo_lives_deinit(struct kymo_lives *lives)
{
    KYMO_MAP_FOREACH(slot, &lives->open)
        free_life(lives, slot->pointer);
    kymo_map_deinit(&lives->open);
}

static struct life *follow(struct kymo_lives *lives, pid_t pid, uint64_t time_ns)
{
    struct kymo_catalog *catalog = kymo_recorder_catalog(lives->source->recorder);
    struct kymo_thread *main = kymo_catalog_thread(catalog, pid, pid, time_ns);
    const struct kymo_process *process = main ? kymo_thread_process(main) : NULL;
    if (!process || !process->in_target)
        return NULL;
    struct life *life = kymo_map_get(&lives->open, process->track_uuid);
    /* A late report must not bring back a life that has been published. */
    uint64_t end_ns = kymo_process_end_ns(process);
    if (life || (end_ns && end_ns < lives->published_ns))
        return life;

    life = malloc(sizeof(*life));
    if (!life || !kymo_map_put(&lives->open, process->track_uuid, life)) {
        free(life);
        kymo_source_lose(lives->source, 1);
        return NULL;
    }
    *life = (struct life){ kymo_thread_ref(main), process->track_uuid, process->start_ns,
                           .wait_status = NO_STATUS, .pidfd = -1 };
    if (!lives->told_statuses && !end_ns && lives->pidfd_count < PIDFD_LIMIT)
        life->pidfd = (int)syscall(SYS_pidfd_open, pid, 0);
    lives->pidfd_count += life->pidfd >= 0;
    return life;
}

void kymo_lives_follow(struct kymo_lives *lives, pid_t pid, uint64_t time_ns, uint64_t begin_ns)
{
    struct life *life = follow(lives, pid, time_ns);
    if (life && begin_ns && !life->begin_known) {
        life->begin_ns = begin_ns;
        life->begin_known = true;
    }
}

static void fire_crash(struct kymo_lives *lives, struct life *life)
{
    if (!lives->crash || life->crash_fired)
        return;
    life->crash_fired = true;
    bool has_died = life->wait_status != NO_STATUS && kymo_is_crash(life->wait_status);
    char detail[128];
    snprintf(detail, sizeof(detail), "%s (pid %d) %s%s", kymo_thread_name(life->main),
             life->main->pid, has_died ? "died of SIG" : "is dumping core",
             has_died ? sigabbrev_np(WTERMSIG(life->wait_status)) : "");
    struct kymo_trigger trigger = {
        .rule = lives->crash,
        .time_ns = life->crash_ns,
        .user = kymo_thread_process(life->main)->user,
        .pid = life->main->pid,
        .tid = life->crash_tid,
        .detail = detail,
    };
    kymo_recorder_fire(lives->source->recorder, &trigger);
}

void kymo_lives_note_crash(struct kymo_lives *lives, pid_t pid, pid_t tid, uint64_t time_ns)
{
    struct life *life = follow(lives, pid, time_ns);
    if (life && !life->crash_ns) {
        life->crash_tid = tid;
        life->crash_ns = time_ns;
    }
}

void kymo_lives_note_status(struct kymo_lives *lives, pid_t pid, pid_t tid, int wait_status,
                            uint64_t time_ns)
{
    /* When a process is killed or calls exit(), each of its threads has the same status. */
    struct life *life = pid == tid || wait_status ? follow(lives, pid, time_ns) : NULL;
    if (!life || (life->wait_status != NO_STATUS && kymo_is_crash(life->wait_status)))
        return;
    if (wait_status || life->wait_status == NO_STATUS)
        life->wait_status = wait_status;
    /* Where the rule is not watched, kymo's own wait for the command covers that process. */
    const struct kymo_target *target = kymo_recorder_target(lives->source->recorder);
    bool covered =
        !lives->told_statuses && target->kind == KYMO_TARGET_COMMAND && pid == target->pid;
    if (kymo_is_crash(wait_status) && !covered) {
        life->crash_ns = life->crash_ns ?: time_ns;
        fire_crash(lives, life);
    }
}

/* Since Linux 6.15 a pidfd keeps the status of a process that has been reaped. */
static int ask_pidfd(int pidfd)
{
    enum {
        INFO_EXIT = 1 << 3
    };
    struct {
        uint64_t mask, cgroup;
        uint32_t ids[11];
        int32_t wait_status;
    } info = { .mask = INFO_EXIT };
    bool told = ioctl(pidfd, _IOWR(0xff, 11, info), &info) == 0 && info.mask & INFO_EXIT;
    return told ? info.wait_status : NO_STATUS;
}

void kymo_lives_note_end(struct kymo_lives *lives, pid_t pid, uint64_t time_ns)
{
    struct life *life = follow(lives, pid, time_ns);
    if (!life || lives->told_statuses)
        return;
    /* Until it is reaped /proc has the status, but shows 0 to those who may not see it. */
    struct kymo_task_stat stat;
    bool shown = kymo_task_stat_read(pid, pid, &stat) && stat.is_exiting &&
                 stat.start_ns <= time_ns &&
                 (stat.wait_status || kymo_thread_process(life->main)->user == geteuid());
    int wait_status = shown ? stat.wait_status : ask_pidfd(life->pidfd);
    if (wait_status == NO_STATUS)
        return;
    close_pidfd(lives, life);
    kymo_lives_note_status(lives, pid, pid, wait_status, time_ns);
}

struct flushing {
    struct kymo_lives *lives;
    uint64_t until_ns; /* the lives that ended before this are over */
    KYMO_ARRAY(struct life) due;
};

static void add_due(struct flushing *flushing, struct life *life)
{
    const struct kymo_process *process = kymo_thread_process(life->main);
    uint64_t end_ns = kymo_process_end_ns(process);
    life->begin_ns = KYMO_MAX(life->begin_ns, flushing->lives->earliest_ns);
    life->end_ns = end_ns ? KYMO_MAX(end_ns, life->begin_ns) : 0;
    life->user = process->user;
    snprintf(life->name, sizeof(life->name), "%s", kymo_thread_name(life->main));
    if (KYMO_ARRAY_PUSH(&flushing->due, *life))
        kymo_thread_ref(life->main);
    else
        kymo_source_lose(flushing->lives->source, 1);
}

static bool take_if_over(struct kymo_map_entry *slot, void *context)
{
    struct flushing *flushing = context;
    struct life *life = slot->pointer;
    /* A large core takes so long to write that history would no longer reach back to the crash. */
    if (life->crash_ns && life->crash_ns + CORE_WAIT_NS < flushing->until_ns)
        fire_crash(flushing->lives, life);
    uint64_t end_ns = kymo_process_end_ns(kymo_thread_process(life->main));
    if (!end_ns || end_ns >= flushing->until_ns)
        return false;
    add_due(flushing, life);
    free_life(flushing->lives, life);
    return true;
}

static int compare_lives(const void *left, const void *right)
{
    const struct life *a = left, *b = right;
    return a->user != b->user ? KYMO_COMPARE(a->user, b->user)
                              : KYMO_COMPARE(a->begin_ns, b->begin_ns);
}

/* Takes the references. */
static void publish(struct kymo_source *source, const struct life *due, size_t count,
                    bool snapshot_only)
{
    size_t size = sizeof(struct lives_block) + count * sizeof(*due);
    struct lives_block *all = kymo_block_create(&block_type, size);
    if (!all) {
        for (size_t i = 0; i < count; i++)
            kymo_thread_unref(due[i].main);
        kymo_source_lose(source, count);
        return;
    }
    all->count = all->block.events = count;
    memcpy(all->lives, due, count * sizeof(*due));
    all->block.bytes = size;
    all->block.user = due->user;
    all->block.snapshot_only = snapshot_only;
    all->block.first_ns = all->block.last_ns = kymo_clock_now();
    for (size_t i = 0; i < count; i++) {
        size_t command_size;
        kymo_process_command(kymo_thread_process(due[i].main), &command_size);
        all->block.bytes += ENTRY_BYTES + command_size;
    }
    kymo_source_publish(source, &all->block);
}

/* Each user gets a block, so that one's fork storm evicts nothing of another. */
static void publish_due(struct flushing *flushing, bool snapshot_only)
{
    struct life *due = flushing->due.items;
    size_t count = flushing->due.count;
    if (count)
        qsort(due, count, sizeof(*due), compare_lives);
    for (size_t first = 0, next; first < count; first = next) {
        for (next = first + 1; next < count && due[next].user == due[first].user;)
            next++;
        publish(flushing->lives->source, due + first, next - first, snapshot_only);
    }
    flushing->due.count = 0;
}

void kymo_lives_flush(struct kymo_lives *lives, enum kymo_flush flush, uint64_t complete_ns)
{
    /* For a moment after a life ends, other reports of it may come. */
    uint64_t until_ns = kymo_clock_before(complete_ns, SETTLE_NS);
    struct flushing flushing = { lives, flush == KYMO_FLUSH_FINAL ? UINT64_MAX : until_ns, { 0 } };
    kymo_map_remove_if(&lives->open, take_if_over, &flushing);
    publish_due(&flushing, false);
    lives->published_ns = until_ns;

    if (flush >= KYMO_FLUSH_SNAPSHOT) {
        KYMO_MAP_FOREACH(slot, &lives->open)
            add_due(&flushing, slot->pointer);
        publish_due(&flushing, true);
    }
    free(flushing.due.items);
}
