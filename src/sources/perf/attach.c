/*
 * A thread that is born during the attach may have inherited all of its creator's events, some or
 * none, and the kernel does not tell which. Mostly no thread is born, and one pass is enough.
 * Otherwise the attach starts over and opens a witness before and after each member: an inherited
 * event that reports context switches. Once a newborn has run, the witnesses that speak for it
 * tell what it has.
 */
#include "sources/perf/attach.h"

#include <sys/ioctl.h>

#include "base/clock.h"
#include "base/map.h"
#include "base/proc.h"
#include "base/units.h"
#include "sources/perf/event.h"
#include "sources/perf/output.h"

#define PATIENCE_NS (2 * KYMO_SECOND)
#define WITNESS_RING_SIZE (256 * KYMO_KIB)

enum inheritance {
    INHERITED_NONE,
    INHERITED_SOME, /* the witness that was opened first speaks for it */
    INHERITED_ALL,  /* the one that was opened last does */
};

/* One joining of a thread. */
struct attempt {
    pid_t tid;
    size_t member;
    bool withdrawn;
};

struct run {
    const struct kymo_attach *attach;
    struct kymo_pids threads;
    struct kymo_map joined; /* by tid */
    KYMO_ARRAY(struct attempt) attempts;

    /* A testimony is an attempt's index, shifted left by two, and an enum inheritance. */
    struct kymo_map by_witness, by_thread;
    struct perf_event_attr witness;
    KYMO_ARRAY(int) witnesses;
    KYMO_ARRAY(struct kymo_perf_output) outputs;
    struct kymo_perf_scratch *scratch;
    bool testimony_lost;

    struct kymo_buffer text;
};

static void run_deinit(struct run *run)
{
    KYMO_ARRAY_FOREACH(fd, &run->witnesses)
        close(*fd);
    KYMO_ARRAY_FOREACH(output, &run->outputs)
        kymo_perf_output_deinit(output);
    free(run->threads.items);
    free(run->attempts.items);
    free(run->witnesses.items);
    free(run->outputs.items);
    free(run->scratch);
    kymo_map_deinit(&run->joined);
    kymo_map_deinit(&run->by_witness);
    kymo_map_deinit(&run->by_thread);
    kymo_buffer_deinit(&run->text);
}

static bool list_children(struct run *run, pid_t tid, struct kymo_pids *processes)
{
    const char *text = kymo_proc_read_all(tid, tid, "children", &run->text);
    for (char *end; text; text = end) {
        pid_t child = (pid_t)strtol(text, &end, 10);
        if (!child)
            break;
        if (child != getpid() && !KYMO_ARRAY_PUSH(processes, child))
            return false;
    }
    return true;
}

static bool list_process(struct run *run, pid_t pid, struct kymo_pids *processes)
{
    struct kymo_pids threads = { 0 };
    bool ok = true;
    if (kymo_proc_list(pid, &threads))
        KYMO_ARRAY_FOREACH(tid, &threads)
            ok = ok && KYMO_ARRAY_PUSH(&run->threads, *tid) && list_children(run, *tid, processes);
    free(threads.items);
    return ok;
}

/* Leaves in `threads` those of the tree that have not joined. */
static struct kymo_error *list_newcomers(struct run *run)
{
    struct kymo_pids processes = { 0 };
    run->threads.count = 0;
    bool ok = KYMO_ARRAY_PUSH(&processes, run->attach->pid);
    for (size_t i = 0; ok && i < processes.count; i++)
        ok = list_process(run, processes.items[i], &processes);
    free(processes.items);

    size_t kept = 0;
    KYMO_ARRAY_FOREACH(tid, &run->threads)
        if (!kymo_map_get_number(&run->joined, (uint64_t)*tid))
            run->threads.items[kept++] = *tid;
    run->threads.count = kept;
    return ok ? NULL : kymo_error_no_memory();
}

static struct kymo_error *prepare_witnesses(struct run *run)
{
    run->witness = kymo_perf_event_dummy().attr;
    run->witness.inherit = run->witness.context_switch = run->witness.sample_id_all = true;
    run->witness.sample_type = PERF_SAMPLE_TID | PERF_SAMPLE_ID;
    const struct kymo_cpus *cpus = run->attach->cpus;
    run->scratch = malloc(sizeof(*run->scratch));
    if (!run->scratch || !KYMO_ARRAY_RESERVE(&run->outputs, cpus->count))
        return kymo_error_no_memory();

    size_t allowed = kymo_perf_output_allowance() / 16;
    size_t size = kymo_perf_output_size(KYMO_MIN(WITNESS_RING_SIZE, allowed));
    for (unsigned cpu = 0; cpu < cpus->limit; cpu++) {
        if (!kymo_cpus_has(cpus, cpu))
            continue;
        struct kymo_error *err =
            kymo_perf_output_init(&run->outputs.items[run->outputs.count], cpu, size, size);
        if (err)
            return err;
        run->outputs.count++;
    }
    return NULL;
}

static void open_witness(struct run *run, pid_t tid, enum inheritance proves)
{
    KYMO_ARRAY_FOREACH(output, &run->outputs) {
        KYMO_AUTO_CLOSE int fd = kymo_perf_event_open(&run->witness, tid, (int)output->cpu, 0);
        if (fd < 0 && (errno == ESRCH || errno == EACCES))
            return;
        uint64_t id = 0;
        if (fd >= 0 && ioctl(fd, PERF_EVENT_IOC_SET_OUTPUT, output->fd) == 0 &&
            ioctl(fd, PERF_EVENT_IOC_ID, &id) == 0 &&
            kymo_map_put_number(&run->by_witness, id, run->attempts.count << 2 | proves) &&
            KYMO_ARRAY_PUSH(&run->witnesses, fd))
            kymo_take_fd(&fd);
        else
            run->testimony_lost = true;
    }
}

static void hear_witnesses(struct run *run)
{
    KYMO_ARRAY_FOREACH(output, &run->outputs) {
        struct kymo_perf_ring *ring = &output->ring;
        /* A ring that is nearly full may have turned records away. */
        run->testimony_lost |= kymo_perf_ring_refresh(ring) > ring->size - 128;
        for (struct kymo_cursor bytes; (bytes = kymo_perf_ring_peek(ring, run->scratch)).at;) {
            struct kymo_perf_record record;
            size_t size = kymo_cursor_left(&bytes);
            kymo_perf_record_parse(&run->witness, bytes.at, size, &record);
            kymo_perf_ring_pop(ring, size);
            uint64_t testimony = kymo_map_get_number(&run->by_witness, record.event_id);
            if (testimony > kymo_map_get_number(&run->by_thread, (uint64_t)record.tid) &&
                !kymo_map_put_number(&run->by_thread, (uint64_t)record.tid, testimony))
                run->testimony_lost = true;
        }
    }
}

static struct kymo_error *join(struct run *run, pid_t tid)
{
    if (!KYMO_ARRAY_RESERVE(&run->attempts, 1) ||
        !kymo_map_put_number(&run->joined, (uint64_t)tid, 1))
        return kymo_error_no_memory();
    struct attempt attempt = { .tid = tid };
    open_witness(run, tid, INHERITED_SOME);
    struct kymo_error *err = run->attach->join(run->attach->context, tid, &attempt.member);
    open_witness(run, tid, INHERITED_ALL);
    run->attempts.items[run->attempts.count++] = attempt;
    return err;
}

static void withdraw(struct run *run, struct attempt *attempt)
{
    if (attempt->member)
        run->attach->leave(run->attach->context, attempt->member);
    attempt->withdrawn = true;
    kymo_map_remove(&run->joined, (uint64_t)attempt->tid);
}

static void pause_briefly(void)
{
    nanosleep(&(struct timespec){ .tv_nsec = KYMO_MILLISECOND }, NULL);
}

/* Whether a thread has yet to spend any time on a CPU. */
static bool is_newborn(pid_t tid)
{
    char text[2];
    return kymo_proc_read(tid, tid, "schedstat", text, sizeof(text)) && text[0] == '0';
}

/* Sets `*changed` unless the thread has inherited every event. */
static struct kymo_error *settle(struct run *run, pid_t tid, uint64_t deadline_ns, bool *changed)
{
    while (run->witnesses.count && is_newborn(tid) && kymo_clock_now() < deadline_ns) {
        hear_witnesses(run);
        pause_briefly();
    }
    hear_witnesses(run);
    uint64_t testimony = kymo_map_get_number(&run->by_thread, (uint64_t)tid);
    struct attempt *creator = testimony ? &run->attempts.items[testimony >> 2] : NULL;
    bool inherits = creator && !creator->withdrawn;
    if (inherits && (testimony & 3) == INHERITED_ALL)
        return NULL;
    *changed = true;
    if (!inherits)
        return join(run, tid);
    withdraw(run, creator);
    return NULL;
}

static struct kymo_error *attach_with_witnesses(struct run *run, bool *exact)
{
    KYMO_ARRAY_FOREACH(attempt, &run->attempts)
        withdraw(run, attempt);
    uint64_t deadline_ns = kymo_clock_now() + PATIENCE_NS;
    struct kymo_error *err = prepare_witnesses(run);
    bool changed = true;
    while (!err && changed && kymo_clock_now() < deadline_ns) {
        changed = false;
        pause_briefly();
        err = list_newcomers(run);
        for (size_t i = 0; !err && i < run->threads.count; i++)
            err = settle(run, run->threads.items[i], deadline_ns, &changed);
    }
    /* Out of patience: a long-lived creator must not stay withdrawn. */
    for (size_t i = 0, count = run->attempts.count; !err && changed && i < count; i++)
        if (!kymo_map_get_number(&run->joined, (uint64_t)run->attempts.items[i].tid))
            err = join(run, run->attempts.items[i].tid);
    *exact = !changed && !run->testimony_lost;
    return err;
}

struct kymo_error *kymo_attach_run(const struct kymo_attach *attach, bool *exact)
{
    KYMO_AUTO(run_deinit) struct run run = { .attach = attach };
    *exact = true;
    struct kymo_error *err = list_newcomers(&run);
    if (!err && !run.threads.count)
        return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                                 "/proc does not show process %d; it has ended, or /proc is that "
                                 "of another pid namespace",
                                 attach->pid);
    for (size_t i = 0; !err && i < run.threads.count; i++)
        err = join(&run, run.threads.items[i]);
    if (err)
        return err;

    /* A thread inherits before /proc shows it, so let the clones that are under way finish. */
    pause_briefly();
    err = list_newcomers(&run);
    return err || !run.threads.count ? err : attach_with_witnesses(&run, exact);
}
