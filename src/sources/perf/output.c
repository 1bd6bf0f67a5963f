#include "sources/perf/output.h"

#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include "base/units.h"
#include "sources/perf/event.h"

struct kymo_error *kymo_perf_output_init(struct kymo_perf_output *output, unsigned cpu, size_t size,
                                         size_t wake_bytes)
{
    struct perf_event_attr attr = kymo_perf_event_dummy().attr;
    attr.disabled = true;
    attr.watermark = true;
    attr.wakeup_watermark = (uint32_t)wake_bytes;
    /* An event on a thread, unlike one on a CPU, needs no privilege and outlasts CPU hotplug. */
    KYMO_AUTO_CLOSE int fd = kymo_perf_event_open(&attr, getpid(), (int)cpu, 0);
    if (fd < 0)
        return kymo_error_from_errno(errno, "cannot open a perf ring for CPU %u", cpu);

    void *memory =
        mmap(NULL, (size_t)getpagesize() + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED && (errno == EPERM || errno == ENOMEM))
        return kymo_error_format(KYMO_ERROR_LIMIT,
                                 "cannot lock %s for each CPU's perf ring; raise `ulimit -l` or "
                                 "kernel.perf_event_mlock_kb",
                                 kymo_size_format(size).text);
    if (memory == MAP_FAILED)
        return kymo_error_from_errno(errno, "cannot map a perf ring for CPU %u", cpu);

    output->fd = kymo_take_fd(&fd);
    output->cpu = cpu;
    kymo_perf_ring_init(&output->ring, memory);
    return NULL;
}

void kymo_perf_output_deinit(struct kymo_perf_output *output)
{
    if (!output->ring.control)
        return;
    munmap(output->ring.control, (size_t)getpagesize() + output->ring.size);
    close(output->fd);
    *output = (struct kymo_perf_output){ 0 };
}

static bool may_lock_freely(void)
{
    struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = { 0 };
    return (syscall(SYS_capget, &header, sets) == 0 && sets[0].effective >> CAP_IPC_LOCK & 1) ||
           kymo_perf_setting("paranoid", 2) < 0;
}

size_t kymo_perf_output_allowance(void)
{
    struct rlimit limit = { 0 };
    getrlimit(RLIMIT_MEMLOCK, &limit);
    if (limit.rlim_cur == RLIM_INFINITY || may_lock_freely())
        return SIZE_MAX;
    size_t for_each_online = (size_t)kymo_perf_setting("mlock_kb", 516) * KYMO_KIB;
    return (for_each_online * (size_t)sysconf(_SC_NPROCESSORS_ONLN) + limit.rlim_cur) /
           kymo_cpus_count_present();
}

size_t kymo_perf_output_size(size_t bytes)
{
    size_t size = (size_t)getpagesize();
    while (size <= bytes / 2)
        size *= 2;
    return size;
}
