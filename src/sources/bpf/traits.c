#include "sources/bpf/traits.h"

#include <bpf/btf.h>
#include <stdint.h>
#include <string.h>

#include "image/unwind.h"

/* The count of nested interrupts moved up when that of interrupt disabling was put below it. */
#define HARDIRQ_MASK 0x000f0000
#define HARDIRQ_MASK_MOVED 0x0f000000

static const struct btf_type *find(const struct btf *btf, const char *name, unsigned kind)
{
    int id = btf__find_by_name_kind(btf, name, kind);
    return id > 0 ? btf__type_by_id(btf, (uint32_t)id) : NULL;
}

/* The place of a member in bytes, or -1. It may be inside unnamed members. */
/* NOLINTNEXTLINE(misc-no-recursion): as deep as the kernel's own types */
static int64_t member_offset(const struct btf *btf, const struct btf_type *type, const char *name)
{
    for (unsigned i = 0; type && btf_is_composite(type) && i < btf_vlen(type); i++) {
        const struct btf_member *member = &btf_members(type)[i];
        const char *own = btf__name_by_offset(btf, member->name_off);
        int64_t inner = !*own ? member_offset(btf, btf__type_by_id(btf, member->type), name)
                        : strcmp(own, name) == 0 ? 0
                                                 : -1;
        if (inner >= 0)
            return btf_member_bit_offset(type, i) / 8 + inner;
    }
    return -1;
}

static const struct btf_var_secinfo *variable(const struct btf *btf, const struct btf_type *section,
                                              const char *name)
{
    for (unsigned i = 0; section && i < btf_vlen(section); i++) {
        const struct btf_var_secinfo *entry = &btf_var_secinfos(section)[i];
        uint32_t own = btf__type_by_id(btf, entry->type)->name_off;
        if (strcmp(btf__name_by_offset(btf, own), name) == 0)
            return entry;
    }
    return NULL;
}

/* An arm64 task holds its own count. On x86-64 it is a per-CPU variable. */
static struct kymo_error *locate_preempt_count(const struct btf *btf,
                                               const struct btf_type *per_cpu,
                                               struct kymo_bpf_settings *settings)
{
    if (KYMO_MACHINE_NATIVE == KYMO_MACHINE_ARM64)
        return NULL;
    const struct btf_var_secinfo *queue = variable(btf, per_cpu, "runqueues");
    const struct btf_var_secinfo *holder = variable(btf, per_cpu, "__preempt_count");
    int64_t inside = 0;
    if (!holder) {
        /* Linux 6.2 to 6.14. */
        holder = variable(btf, per_cpu, "pcpu_hot");
        inside = member_offset(btf, find(btf, "pcpu_hot", BTF_KIND_STRUCT), "preempt_count");
    }
    if (!queue || !holder || inside < 0)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "BPF needs a kernel whose BTF has its per-CPU variables, as when "
                                 "it was built with pahole 1.22 or later");
    if (member_offset(btf, find(btf, "cfs_rq", BTF_KIND_STRUCT), "rq") < 0)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "BPF needs a kernel with CONFIG_FAIR_GROUP_SCHED");
    settings->preempt_count_distance = (int64_t)holder->offset + inside - queue->offset;
    return NULL;
}

/* How many arguments a tracepoint has; 0 if there is no such tracepoint. */
static unsigned arguments_of(const struct btf *btf, const char *name)
{
    const struct btf_type *type = find(btf, name, BTF_KIND_TYPEDEF);
    if (!type)
        return 0;
    const struct btf_type *pointer = btf__type_by_id(btf, type->type);
    return btf_vlen(btf__type_by_id(btf, pointer->type)) - 1U;
}

static bool has_helper(const struct btf *btf, const char *name)
{
    const struct btf_type *type = find(btf, "bpf_func_id", BTF_KIND_ENUM);
    for (unsigned i = 0; type && i < btf_vlen(type); i++)
        if (strcmp(btf__name_by_offset(btf, btf_enum(type)[i].name_off), name) == 0)
            return true;
    return false;
}

struct kymo_error *kymo_traits_read(struct kymo_bpf_settings *settings, bool *can_wait)
{
    struct btf *btf = btf__parse_raw("/sys/kernel/btf/vmlinux");
    if (!btf)
        return kymo_error_from_errno(errno, "BPF needs a kernel with CONFIG_DEBUG_INFO_BTF");

    const struct btf_type *per_cpu = find(btf, ".data..percpu", BTF_KIND_DATASEC);
    struct kymo_error *err = locate_preempt_count(btf, per_cpu, settings);
    settings->hardirq_mask =
        variable(btf, per_cpu, "local_interrupt_disable_state") ? HARDIRQ_MASK_MOVED : HARDIRQ_MASK;
    settings->switch_has_state = arguments_of(btf, "btf_trace_sched_switch") >= 4;
    settings->has_resume = arguments_of(btf, "btf_trace_sched_exit_tp") > 0;
    settings->has_cast = find(btf, "bpf_rdonly_cast", BTF_KIND_FUNC) != NULL;
    *can_wait = has_helper(btf, "BPF_FUNC_task_pt_regs");
    btf__free(btf);
    return err;
}
