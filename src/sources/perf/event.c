#include "sources/perf/event.h"

#include <sched.h>
#include <stdio.h>
#include <sys/syscall.h>

#include "base/file.h"

/* The highest perf_event_paranoid at which an ordinary user may do each thing. */
enum {
    PARANOID_OWN_PROGRAMS = 2,
    PARANOID_KERNEL = 1,
    PARANOID_CPUS = 0,
};

struct kymo_perf_event kymo_perf_event_dummy(void)
{
    return (struct kymo_perf_event){
        .name = "perf events",
        .attr = { .size = sizeof(struct perf_event_attr),
                  .type = PERF_TYPE_SOFTWARE,
                  .config = PERF_COUNT_SW_DUMMY,
                  .exclude_kernel = true,
                  .exclude_hv = true,
                  .use_clockid = true,
                  .clockid = KYMO_PERF_CLOCK },
    };
}

static bool is_software(const struct perf_event_attr *attr, uint64_t config)
{
    return attr->type == PERF_TYPE_SOFTWARE && attr->config == config;
}

bool kymo_perf_event_is_clock(const struct kymo_perf_event *event)
{
    return is_software(&event->attr, PERF_COUNT_SW_CPU_CLOCK) ||
           is_software(&event->attr, PERF_COUNT_SW_TASK_CLOCK);
}

static bool happens_only_in_kernel(const struct perf_event_attr *attr)
{
    return attr->exclude_user || attr->type == PERF_TYPE_TRACEPOINT ||
           is_software(attr, PERF_COUNT_SW_CONTEXT_SWITCHES) ||
           is_software(attr, PERF_COUNT_SW_CPU_MIGRATIONS);
}

int kymo_perf_event_open(const struct perf_event_attr *attr, pid_t pid, int cpu,
                         unsigned long flags)
{
    return (int)syscall(SYS_perf_event_open, attr, pid, cpu, -1, flags | PERF_FLAG_FD_CLOEXEC);
}

long kymo_perf_setting(const char *name, long otherwise)
{
    char path[80];
    snprintf(path, sizeof(path), "/proc/sys/kernel/perf_event_%s", name);
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    struct kymo_error *err = kymo_file_read(AT_FDCWD, path, 64, &text);
    long value = err ? otherwise : strtol(kymo_buffer_text(&text), NULL, 10);
    kymo_error_destroy(err);
    return value;
}

static struct kymo_error *explain_refusal(const struct kymo_perf_event *event, bool whole_cpus)
{
    int needed = PARANOID_OWN_PROGRAMS;
    const char *what = "perf events";
    if (whole_cpus) {
        needed = PARANOID_CPUS;
        what = "perf events of a cgroup or the whole machine";
    } else if (happens_only_in_kernel(&event->attr)) {
        needed = PARANOID_KERNEL;
        what = event->name;
    }
    long paranoid = kymo_perf_setting("paranoid", needed);
    if (paranoid > needed && geteuid() != 0)
        return kymo_error_format(KYMO_ERROR_PERMISSION,
                                 "no access to %s at perf_event_paranoid %ld; run as root, or "
                                 "`sudo sysctl kernel.perf_event_paranoid=%d`",
                                 what, paranoid, needed);
    return kymo_error_format(KYMO_ERROR_PERMISSION,
                             "a sandbox or security policy denies %s; in a container, add "
                             "CAP_PERFMON (CAP_SYS_ADMIN if perf_event_paranoid is above 2)",
                             what);
}

static struct kymo_error *explain(int errnum, const struct kymo_perf_event *event, bool whole_cpus)
{
    switch (errnum) {
    case EACCES:
    case EPERM:
        return explain_refusal(event, whole_cpus);
    case ENOSYS:
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "this kernel has no perf events; it needs CONFIG_PERF_EVENTS");
    case ENOENT:
    case ENODEV:
    case EOPNOTSUPP:
    case EINVAL:
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "this machine cannot %s %s (many virtual machines have no "
                                 "hardware counters); cpu-clock and page-faults work everywhere",
                                 event->attr.sample_period ? "sample" : "count", event->name);
    default:
        return kymo_error_from_errno(errnum, "cannot open %s", event->name);
    }
}

/* 0, or the errno. */
static int try_open(const struct kymo_perf_event *event, bool whole_cpus)
{
    struct perf_event_attr attr = event->attr;
    attr.disabled = true;
    int cpu = event->cpus.count ? (int)event->cpus.limit - 1 : sched_getcpu();
    KYMO_AUTO_CLOSE int fd = kymo_perf_event_open(&attr, whole_cpus ? -1 : 0, cpu, 0);
    return fd < 0 ? errno : 0;
}

struct kymo_error *kymo_perf_event_check(struct kymo_perf_event *event, enum kymo_target_kind kind)
{
    bool whole_cpus = !kymo_perf_follows_threads(kind);
    int errnum = try_open(event, whole_cpus);
    if (errnum == EACCES && !happens_only_in_kernel(&event->attr)) {
        event->attr.exclude_kernel = event->attr.exclude_hv = true;
        event->attr.exclude_callchain_kernel = true;
        errnum = try_open(event, whole_cpus);
        size_t length = strlen(event->name);
        /* The clocks count time in the kernel all the same. */
        if (!errnum && !kymo_perf_event_is_clock(event))
            (void)snprintf(event->name + length, sizeof(event->name) - length, ":u");
    }
    return errnum ? explain(errnum, event, whole_cpus) : NULL;
}
