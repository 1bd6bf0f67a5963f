#include "sources/procfs/process_stats.h"

#include <limits.h>
#include <sys/resource.h>

#include "base/cgroup.h"

/* ProcessStats; the sizes are in KiB. */
enum {
    PB_STATS_PROCESS = 1,
    PB_STATS_PID = 1,
    PB_STATS_SIZE = 2,
    PB_STATS_RESIDENT = 3,
    PB_STATS_ANONYMOUS = 4,
    PB_STATS_FILE = 5,
    PB_STATS_SHARED = 6,
    PB_STATS_SWAP = 7,
    PB_STATS_LOCKED = 8,
    PB_STATS_PEAK_RESIDENT = 9,
    PB_STATS_OOM_ADJUSTMENT = 10,
};

/* Each open file holds a page of the kernel's. */
#define KEPT_OPEN_LIMIT 4096
/* status costs ten times what statm does, so only this many are read in one poll. */
#define STATUS_READS 32
/* Up to this many processes, a keyframe reads everything about each. */
#define FEW_PROCESSES 32
/* A process is often moved to its cgroup just after it starts. */
#define CGROUP_SETTLES_POLLS 4

struct polled_process {
    struct kymo_process *process;    /* a reference */
    int statm;                       /* or -1 */
    uint64_t size, resident, shared; /* in pages */
    uint64_t first_poll, seen_poll;
    clockid_t cpu_clock;
    uint64_t cpu_ns, main_uuid;
    uint64_t cgroup_key;
};

struct poll {
    struct kymo_process_stats *stats;
    struct kymo_samples *samples;
    uint64_t page_kib;
    size_t open_limit;
    unsigned status_reads;
};

static void forget(struct kymo_process_stats *stats, struct polled_process *polled)
{
    stats->kept_open -= polled->statm >= 0;
    kymo_close_fd(&polled->statm);
    kymo_process_unref(polled->process);
    free(polled);
}

void kymo_process_stats_deinit(struct kymo_process_stats *stats)
{
    KYMO_MAP_FOREACH(slot, &stats->processes)
        forget(stats, slot->pointer);
    kymo_map_deinit(&stats->processes);
    free(stats->tids.items);
}

static void mark_alive(struct kymo_process *process, void *context)
{
    const struct poll *poll = context;
    struct kymo_process_stats *stats = poll->stats;
    struct polled_process *polled = kymo_map_get(&stats->processes, process->track_uuid);
    if (!polled) {
        polled = malloc(sizeof(*polled));
        if (!polled || !kymo_map_put(&stats->processes, process->track_uuid, polled)) {
            free(polled);
            return;
        }
        *polled =
            (struct polled_process){ kymo_process_ref(process), -1, .first_poll = stats->polls };
        clock_getcpuclockid(process->pid, &polled->cpu_clock);
        if (stats->kept_open < poll->open_limit)
            polled->statm = kymo_proc_open(process->pid, 0, "statm");
        stats->kept_open += polled->statm >= 0;
    }
    polled->seen_poll = stats->polls;
}

static bool drop_if_unseen(struct kymo_map_entry *slot, void *context)
{
    struct kymo_process_stats *stats = context;
    struct polled_process *polled = slot->pointer;
    bool unseen = polled->seen_poll != stats->polls;
    if (unseen)
        forget(stats, polled);
    return unseen;
}

/* Whether any size has changed. A process that is gone, or has no memory, is all zeros. */
static bool read_statm(struct polled_process *polled)
{
    char text[128] = "", *at = text;
    if (polled->statm < 0)
        kymo_proc_read(polled->process->pid, 0, "statm", text, sizeof(text));
    else if (pread(polled->statm, text, sizeof(text) - 1, 0) < 0)
        text[0] = '\0';
    uint64_t size = strtoull(at, &at, 10);
    uint64_t resident = strtoull(at, &at, 10);
    uint64_t shared = strtoull(at, &at, 10);
    bool changed = size != polled->size || resident != polled->resident || shared != polled->shared;
    polled->size = size;
    polled->resident = resident;
    polled->shared = KYMO_MIN(shared, resident);
    return changed;
}

static void put_status(pid_t pid, struct kymo_buffer *out)
{
    static const struct {
        const char *key;
        uint32_t field;
    } lines[] = {
        { "RssFile:", PB_STATS_FILE },        { "RssShmem:", PB_STATS_SHARED },
        { "VmSwap:", PB_STATS_SWAP },         { "VmLck:", PB_STATS_LOCKED },
        { "VmHWM:", PB_STATS_PEAK_RESIDENT },
    };
    KYMO_AUTO_BUFFER struct kymo_buffer status = { 0 };
    const char *text = kymo_proc_status(pid, &status);
    uint64_t kib;
    for (size_t i = 0; i < KYMO_COUNT(lines); i++)
        if (kymo_keyed_number(text, lines[i].key, &kib))
            kymo_proto_uint(out, lines[i].field, kib);
    char adjustment[16];
    if (kymo_proc_read(pid, 0, "oom_score_adj", adjustment, sizeof(adjustment)))
        kymo_proto_int(out, PB_STATS_OOM_ADJUSTMENT, strtol(adjustment, NULL, 10));
}

/* Asks the process's CPU clock, which costs a fraction of any file in /proc. */
static bool has_run(struct polled_process *polled)
{
    struct timespec used;
    if (clock_gettime(polled->cpu_clock, &used) < 0)
        return true;
    uint64_t before_ns = polled->cpu_ns;
    polled->cpu_ns = (uint64_t)used.tv_sec * KYMO_SECOND + (uint64_t)used.tv_nsec;
    return polled->cpu_ns != before_ns;
}

static void poll_memory(struct poll *poll, struct polled_process *polled)
{
    const struct kymo_process_stats *stats = poll->stats;
    bool keyframe = poll->samples->keyframe;
    bool changed = read_statm(polled);
    if (!polled->size || !(changed || keyframe))
        return;

    struct kymo_buffer *out = &poll->samples->packets;
    size_t entry = kymo_proto_begin(out, PB_STATS_PROCESS);
    kymo_proto_int(out, PB_STATS_PID, polled->process->pid);
    kymo_proto_uint(out, PB_STATS_SIZE, polled->size * poll->page_kib);
    kymo_proto_uint(out, PB_STATS_RESIDENT, polled->resident * poll->page_kib);
    kymo_proto_uint(out, PB_STATS_ANONYMOUS, (polled->resident - polled->shared) * poll->page_kib);
    if ((changed || stats->processes.count <= FEW_PROCESSES) && poll->status_reads++ < STATUS_READS)
        put_status(polled->process->pid, out);
    kymo_proto_end(out, entry);
    poll->samples->events++;
}

static void poll_cgroup(const struct poll *poll, struct polled_process *polled)
{
    struct kymo_process_stats *stats = poll->stats;
    uint64_t age = stats->polls - polled->first_poll, old_key = polled->cgroup_key;
    bool old = polled->process->start_ns + KYMO_SECOND < poll->samples->time_ns;
    char name[PATH_MAX];
    if ((!age || (!old && age < CGROUP_SETTLES_POLLS) ||
         (poll->samples->keyframe && stats->processes.count <= FEW_PROCESSES)) &&
        kymo_cgroup_of(polled->process->pid, name, sizeof(name)))
        polled->cgroup_key = kymo_cgroup_stats_add(stats->cgroups, name);
    if (poll->samples->keyframe || polled->cgroup_key != old_key)
        kymo_cgroup_stats_add_member(stats->cgroups, polled->cgroup_key,
                                     polled->process->track_uuid, poll->samples);
}

/* Returns the thread's CPU time, or 0 if it is gone. `*track_uuid` is looked up if it is 0. */
static uint64_t poll_thread(const struct poll *poll, pid_t pid, pid_t tid, uint64_t *track_uuid)
{
    char text[96], *rest;
    if (!kymo_proc_read(pid, pid == tid ? 0 : tid, "schedstat", text, sizeof(text)))
        return 0;
    if (!*track_uuid) {
        const struct kymo_thread *thread =
            kymo_catalog_thread(poll->stats->catalog, pid, tid, kymo_clock_now());
        if (!thread)
            return 0;
        *track_uuid = thread->track_uuid;
    }
    uint64_t used_ns = strtoull(text, &rest, 10);
    struct kymo_counter counter = { *track_uuid, NULL, "cpu.time_ns", PB_UNIT_NS };
    kymo_samples_add(poll->samples, &counter, used_ns);
    counter.name = "cpu.runnable_ns";
    kymo_samples_add(poll->samples, &counter, strtoull(rest, NULL, 10));
    return used_ns;
}

static void poll_cpu_time(const struct poll *poll, struct polled_process *polled)
{
    pid_t pid = polled->process->pid;
    /* If the main thread's time is all of the process's, there is no other to list. */
    if (poll_thread(poll, pid, pid, &polled->main_uuid) == polled->cpu_ns)
        return;
    struct kymo_pids *tids = &poll->stats->tids;
    kymo_proc_list(pid, tids);
    KYMO_ARRAY_FOREACH(tid, tids)
        if (*tid != pid)
            poll_thread(poll, pid, *tid, &(uint64_t){ 0 });
}

static void summarize(struct kymo_process_summary *summary, struct kymo_process_size size)
{
    summary->resident_bytes += size.resident_bytes;
    for (size_t i = KYMO_COUNT(summary->largest);
         i-- && summary->largest[i].resident_bytes < size.resident_bytes;) {
        if (i + 1 < KYMO_COUNT(summary->largest))
            summary->largest[i + 1] = summary->largest[i];
        summary->largest[i] = size;
    }
}

void kymo_process_stats_poll(struct kymo_process_stats *stats, struct kymo_samples *samples)
{
    struct rlimit files = { 0 };
    getrlimit(RLIMIT_NOFILE, &files);
    struct poll poll = { stats, samples, (uint64_t)getpagesize() / KYMO_KIB,
                         KYMO_MIN(files.rlim_cur / 4, KEPT_OPEN_LIMIT), 0 };
    stats->polls++;
    kymo_catalog_each_in_target(stats->catalog, mark_alive, &poll);
    kymo_map_remove_if(&stats->processes, drop_if_unseen, stats);

    stats->summary = (struct kymo_process_summary){ 0 };
    struct kymo_sample_packet packet = kymo_samples_begin(samples, PB_PACKET_PROCESS_STATS);
    KYMO_MAP_FOREACH(slot, &stats->processes) {
        struct polled_process *polled = slot->pointer;
        bool ran = (stats->cpu_time || stats->spare_idle) && has_run(polled);
        if (ran || samples->keyframe || !stats->spare_idle)
            poll_memory(&poll, polled);
        if (!polled->size)
            continue;
        poll_cgroup(&poll, polled);
        if (stats->cpu_time &&
            (ran || (samples->keyframe && stats->processes.count <= FEW_PROCESSES)))
            poll_cpu_time(&poll, polled);
        summarize(&stats->summary,
                  (struct kymo_process_size){ polled->process,
                                              polled->resident * poll.page_kib * KYMO_KIB });
    }
    kymo_samples_end(samples, packet);
}
