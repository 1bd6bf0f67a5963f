#include "sources/perf/monitor.h"

#include <assert.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "sources/perf/attach.h"
#include "sources/perf/record.h"

#define ANY_CPU (-1)

/* Checks of CPUs, or of members, that one tick makes. */
#define CHECKS_PER_TICK 64U

struct descriptor {
    int fd, cpu;
    size_t event;
};

struct member {
    struct descriptor *items;
    size_t count, capacity;
    pid_t tid;
};

struct cpu {
    int output_fd;
    uint64_t output; /* the generation in which that last changed */
    size_t member;   /* for a target that is followed CPU by CPU; or 0 */
    ino_t plugging;  /* differs each time the CPU comes online */
};

struct kymo_monitor {
    const struct kymo_target *target;
    struct kymo_perf_event events[KYMO_FAMILY_MAX_EVENTS];
    size_t event_count;
    bool writes_records;
    struct kymo_family family;
    KYMO_ARRAY(struct member) members; /* by id; only a command gives the root descriptors */
    struct kymo_cpus present;
    struct cpu *cpus;
    int cgroup_fd;
    uint64_t cgroup_id;
    size_t next_check;
    bool intent_is_new;
    bool exact;
    uint64_t denied;
    struct kymo_buffer caveat;
};

/* Each family may use a quarter of the descriptors. */
static size_t member_capacity(const struct kymo_monitor *monitor)
{
    if (!kymo_perf_follows_threads(monitor->target->kind))
        return 1 + monitor->present.count;
    struct rlimit limit = { 0 };
    getrlimit(RLIMIT_NOFILE, &limit);
    size_t each = monitor->event_count * (monitor->writes_records ? monitor->present.count : 1);
    return 2 + limit.rlim_cur / 4 / each;
}

/* Since Linux 6.0 a read also tells of lost records that no ring has reported yet. */
static uint64_t read_format(void)
{
    struct perf_event_attr attr = kymo_perf_event_dummy().attr;
    attr.disabled = true;
    attr.read_format = KYMO_PERF_FORMAT_LOST;
    KYMO_AUTO_CLOSE int fd = kymo_perf_event_open(&attr, 0, ANY_CPU, 0);
    return PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING |
           (fd < 0 ? 0 : KYMO_PERF_FORMAT_LOST);
}

/* Opens the target's cgroup if it is a new one, and then tells so. Every CPU must join again. */
static bool follow_cgroup(struct kymo_monitor *monitor)
{
    uint64_t id = kymo_target_cgroup_id(monitor->target);
    int fd = id && id != monitor->cgroup_id
                 ? open(monitor->target->cgroup, O_RDONLY | O_DIRECTORY | O_CLOEXEC)
                 : -1;
    if (fd < 0)
        return false;
    kymo_close_fd(&monitor->cgroup_fd);
    monitor->cgroup_fd = fd;
    monitor->cgroup_id = id;
    for (unsigned cpu = 0; cpu < monitor->present.limit; cpu++)
        monitor->cpus[cpu].plugging = 0;
    return true;
}

static struct kymo_error *monitor_init(struct kymo_monitor *monitor,
                                       const struct kymo_monitor_config *config)
{
    assert(config->event_count && config->event_count <= KYMO_FAMILY_MAX_EVENTS);
    monitor->target = config->target;
    monitor->event_count = config->event_count;
    monitor->writes_records = config->writes_records;
    monitor->cgroup_fd = -1;
    monitor->exact = true;
    uint64_t format = read_format();
    for (size_t i = 0; i < config->event_count; i++) {
        monitor->events[i] = config->events[i];
        monitor->events[i].attr.read_format = format;
        monitor->events[i].attr.inherit = kymo_perf_follows_threads(config->target->kind);
    }

    struct kymo_error *err = kymo_cpus_read(KYMO_CPUS_PRESENT, &monitor->present);
    if (err)
        return err;
    monitor->cpus = calloc(monitor->present.limit, sizeof(*monitor->cpus));
    if (!monitor->cpus)
        return kymo_error_no_memory();
    kymo_family_init(&monitor->family, member_capacity(monitor), !config->paused);

    if (config->target->kind == KYMO_TARGET_CGROUP && !follow_cgroup(monitor))
        return kymo_error_from_errno(errno, "cannot open %s", config->target->cgroup);
    return NULL;
}

struct kymo_error *kymo_monitor_create(const struct kymo_monitor_config *config,
                                       struct kymo_monitor **out)
{
    struct kymo_monitor *monitor = calloc(1, sizeof(*monitor));
    if (!monitor)
        return kymo_error_no_memory();
    struct kymo_error *err = monitor_init(monitor, config);
    if (err)
        kymo_monitor_destroy(monitor);
    else
        *out = monitor;
    return err;
}

static void member_deinit(struct member *member)
{
    KYMO_ARRAY_FOREACH(descriptor, member)
        close(descriptor->fd);
    free(member->items);
    *member = (struct member){ 0 };
}

void kymo_monitor_destroy(struct kymo_monitor *monitor)
{
    if (!monitor)
        return;
    KYMO_ARRAY_FOREACH(member, &monitor->members)
        member_deinit(member);
    free(monitor->members.items);
    kymo_family_deinit(&monitor->family);
    kymo_buffer_deinit(&monitor->caveat);
    kymo_close_fd(&monitor->cgroup_fd);
    free(monitor->cpus);
    free(monitor);
}

const struct kymo_cpus *kymo_monitor_cpus(const struct kymo_monitor *monitor)
{
    return &monitor->present;
}

const struct kymo_family *kymo_monitor_family(const struct kymo_monitor *monitor)
{
    return &monitor->family;
}

static void member_switch(struct member *member, bool enabled)
{
    KYMO_ARRAY_FOREACH(descriptor, member)
        ioctl(descriptor->fd, enabled ? PERF_EVENT_IOC_ENABLE : PERF_EVENT_IOC_DISABLE, 0);
}

static void member_read(struct member *member, struct kymo_count *totals)
{
    KYMO_ARRAY_FOREACH(descriptor, member) {
        /* The fields are in the order of the read format. */
        struct kymo_count count = { 0 };
        if (read(descriptor->fd, &count, sizeof(count)) > 0)
            kymo_count_add(&totals[descriptor->event], &count);
    }
}

/* Whether its thread and every descendant of that have exited. */
static bool member_is_gone(const struct member *member)
{
    struct pollfd watched = { .fd = member->count ? member->items[0].fd : -1 };
    return poll(&watched, 1, 0) == 1 && watched.revents & POLLHUP;
}

static void retire(void *context, size_t id)
{
    struct kymo_monitor *monitor = context;
    struct member *member = &monitor->members.items[id];
    struct kymo_count counts[KYMO_FAMILY_MAX_EVENTS] = { 0 };
    kymo_family_disable(&monitor->family, id);
    member_switch(member, false);
    /* Its records are in rings that outlive it, so only its counts are left to take. */
    member_read(member, counts);
    kymo_family_drained(&monitor->family, id);
    if (kymo_family_retire(&monitor->family, id, counts, monitor->event_count) == KYMO_FAMILY_OK)
        member_deinit(member);
}

/* Opens every event for a thread, a cgroup's descriptor or -1. 0, or the errno. */
static int member_open(struct kymo_monitor *monitor, size_t id, pid_t subject, int cpu)
{
    const struct kymo_family_member *state = &monitor->family.members.items[id];
    struct member *member = &monitor->members.items[id];
    enum kymo_target_kind kind = monitor->target->kind;
    if (!KYMO_ARRAY_RESERVE(member, monitor->event_count))
        return ENOMEM;
    for (size_t i = 0; i < monitor->event_count; i++) {
        const struct kymo_perf_event *event = &monitor->events[i];
        if (cpu != ANY_CPU && event->cpus.count && !kymo_cpus_has(&event->cpus, (unsigned)cpu))
            continue;
        struct perf_event_attr attr = event->attr;
        attr.enable_on_exec = state->enabled && kind == KYMO_TARGET_COMMAND;
        attr.disabled = !state->enabled || attr.enable_on_exec;
        int fd = kymo_perf_event_open(&attr, subject, cpu,
                                      kind == KYMO_TARGET_CGROUP ? PERF_FLAG_PID_CGROUP : 0);
        if (fd < 0)
            return errno;
        member->items[member->count++] = (struct descriptor){ fd, cpu, i };
        if (cpu != ANY_CPU && monitor->cpus[cpu].output &&
            ioctl(fd, PERF_EVENT_IOC_SET_OUTPUT, monitor->cpus[cpu].output_fd) != 0)
            return errno;
    }
    return 0;
}

/* The kernel maps no ring of an inherited event unless it is bound to a CPU. */
static int member_open_thread(struct kymo_monitor *monitor, size_t id, pid_t tid)
{
    if (!monitor->writes_records)
        return member_open(monitor, id, tid, ANY_CPU);
    int errnum = 0;
    for (unsigned cpu = 0; !errnum && cpu < monitor->present.limit; cpu++)
        if (kymo_cpus_has(&monitor->present, cpu))
            errnum = member_open(monitor, id, tid, (int)cpu);
    return errnum;
}

static enum kymo_family_verdict add_member(struct kymo_monitor *monitor, size_t *id)
{
    if (!KYMO_ARRAY_RESERVE(&monitor->members, 1))
        return KYMO_FAMILY_NO_MEMORY;
    enum kymo_family_verdict verdict = kymo_family_join(&monitor->family, id);
    if (verdict == KYMO_FAMILY_OK)
        monitor->members.items[monitor->members.count++] = (struct member){ 0 };
    return verdict;
}

static struct kymo_error *cannot_follow(const struct kymo_monitor *monitor, int errnum)
{
    const char *name = monitor->events[0].name;
    if ((errnum == EACCES || errnum == EPERM) && monitor->target->pid)
        return kymo_error_format(KYMO_ERROR_PERMISSION,
                                 "process %d is another user's or is protected; run as root",
                                 monitor->target->pid);
    if (errnum == ENOENT && monitor->target->kind == KYMO_TARGET_CGROUP)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "this cgroup lacks the perf_event controller; take that out of "
                                 "cgroup v1 and enable any controller in the root, or use -p");
    if (errnum == EMFILE)
        return kymo_error_format(KYMO_ERROR_LIMIT, "too few descriptors for %s; raise `ulimit -Hn`",
                                 name);
    return kymo_error_from_errno(errnum, "cannot open %s on the target", name);
}

static struct kymo_error *join_thread(void *context, pid_t tid, size_t *member)
{
    struct kymo_monitor *monitor = context;
    size_t id = 0;
    enum kymo_family_verdict verdict = add_member(monitor, &id);
    if (verdict != KYMO_FAMILY_OK)
        return verdict == KYMO_FAMILY_NO_MEMORY ? kymo_error_no_memory() : NULL;
    int errnum = member_open_thread(monitor, id, tid);
    if (!errnum) {
        monitor->members.items[id].tid = tid;
        *member = id;
        return NULL;
    }
    retire(monitor, id);
    bool denied = errnum == EACCES && tid != monitor->target->pid;
    monitor->denied += denied;
    return denied || errnum == ESRCH ? NULL : cannot_follow(monitor, errnum);
}

/* The kernel makes a CPU's topology folder anew each time it comes online. 0 while offline. */
static ino_t current_plugging(unsigned cpu)
{
    char path[64];
    snprintf(path, sizeof(path), "/sys/devices/system/cpu/cpu%u/topology", cpu);
    struct stat status;
    return stat(path, &status) == 0 ? status.st_ino : 0;
}

/* A CPU's events die when it goes offline. 0, or the errno. */
static int join_cpu(struct kymo_monitor *monitor, unsigned cpu, ino_t plugging)
{
    struct cpu *state = &monitor->cpus[cpu];
    if (state->member)
        retire(monitor, state->member);
    state->member = 0;
    if (add_member(monitor, &state->member) != KYMO_FAMILY_OK)
        return ENOMEM;
    int errnum = member_open(monitor, state->member, monitor->cgroup_fd, (int)cpu);
    state->plugging = errnum ? 0 : plugging;
    return errnum == ENODEV ? 0 : errnum;
}

struct kymo_error *kymo_monitor_start(struct kymo_monitor *monitor)
{
    const struct kymo_target *target = monitor->target;
    size_t root = 0;
    if (add_member(monitor, &root) != KYMO_FAMILY_OK)
        return kymo_error_no_memory();
    if (target->kind == KYMO_TARGET_PROCESS) {
        struct kymo_attach attach = { target->pid, &monitor->present, join_thread, retire,
                                      monitor };
        return kymo_attach_run(&attach, &monitor->exact);
    }

    int errnum = 0;
    if (target->kind == KYMO_TARGET_COMMAND)
        errnum = member_open_thread(monitor, root, target->pid);
    else
        for (unsigned cpu = 0; !errnum && cpu < monitor->present.limit; cpu++)
            if (kymo_cpus_has(&monitor->present, cpu))
                errnum = join_cpu(monitor, cpu, current_plugging(cpu));
    return errnum ? cannot_follow(monitor, errnum) : NULL;
}

const char *kymo_monitor_caveat(struct kymo_monitor *monitor)
{
    const char *cause = NULL;
    if (monitor->family.refused)
        cause = "leave out some threads, for want of descriptors; raise `ulimit -Hn`";
    else if (monitor->denied)
        cause = "leave out some threads that are another user's or are protected; run as root";
    else if (!monitor->exact)
        cause = "may miss or double a few threads, which were born too fast during the attach";
    if (!cause)
        return NULL;
    monitor->caveat.size = 0;
    kymo_buffer_printf(&monitor->caveat, "perf events %s", cause);
    return kymo_buffer_text(&monitor->caveat);
}

static void apply_intent(struct kymo_monitor *monitor)
{
    for (size_t id = 0; id < monitor->members.count; id++)
        member_switch(&monitor->members.items[id], monitor->family.members.items[id].enabled);
}

void kymo_monitor_set_enabled(struct kymo_monitor *monitor, bool enabled)
{
    if (kymo_family_set_enabled(&monitor->family, enabled) != KYMO_FAMILY_OK)
        return;
    apply_intent(monitor);
    monitor->intent_is_new = true;
}

void kymo_monitor_set_output(struct kymo_monitor *monitor, unsigned cpu, int fd)
{
    if (kymo_family_set_output(&monitor->family, monitor->family.output + 1) != KYMO_FAMILY_OK)
        return;
    monitor->cpus[cpu].output_fd = fd;
    monitor->cpus[cpu].output = monitor->family.output;
}

void kymo_monitor_redirect(struct kymo_monitor *monitor, uint64_t deadline_ns)
{
    for (size_t id = 0; id < monitor->members.count; id++) {
        uint64_t output = monitor->family.members.items[id].output;
        if (output == monitor->family.output)
            continue;
        if (kymo_clock_now() > deadline_ns)
            return;
        bool moved = true;
        KYMO_ARRAY_FOREACH(descriptor, &monitor->members.items[id]) {
            const struct cpu *cpu = &monitor->cpus[descriptor->cpu];
            if (cpu->output > output)
                moved &= ioctl(descriptor->fd, PERF_EVENT_IOC_SET_OUTPUT, cpu->output_fd) == 0;
        }
        if (moved)
            kymo_family_redirect(&monitor->family, id);
    }
}

static void check_cpu(struct kymo_monitor *monitor, unsigned cpu)
{
    ino_t plugging = current_plugging(cpu);
    if (plugging && plugging != monitor->cpus[cpu].plugging)
        join_cpu(monitor, cpu, plugging); /* after a failure, the next check tries again */
}

void kymo_monitor_tick(struct kymo_monitor *monitor)
{
    if (monitor->family.closed)
        return;
    /* A thread that was being born as the intent changed may have copied the old state. */
    if (monitor->intent_is_new)
        apply_intent(monitor);
    monitor->intent_is_new = false;

    follow_cgroup(monitor);
    bool by_thread = kymo_perf_follows_threads(monitor->target->kind);
    size_t count = by_thread ? monitor->members.count : monitor->present.limit;
    for (size_t i = 0; i < KYMO_MIN(count, CHECKS_PER_TICK); i++) {
        size_t next = monitor->next_check++ % count;
        if (!by_thread)
            check_cpu(monitor, (unsigned)next);
        else if (monitor->writes_records && next != KYMO_FAMILY_ROOT &&
                 member_is_gone(&monitor->members.items[next]))
            retire(monitor, next);
    }
}

pid_t kymo_monitor_thread(const struct kymo_monitor *monitor, size_t member)
{
    return monitor->members.items[member].tid;
}

void kymo_monitor_read(struct kymo_monitor *monitor, struct kymo_count *totals)
{
    memcpy(totals, monitor->family.retired, monitor->event_count * sizeof(*totals));
    KYMO_ARRAY_FOREACH(member, &monitor->members)
        member_read(member, totals);
}

void kymo_monitor_close(struct kymo_monitor *monitor)
{
    kymo_family_close(&monitor->family);
    apply_intent(monitor);
}
