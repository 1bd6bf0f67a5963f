#include "sources/ftrace/known.h"

#include <string.h>

#define BLOCK_IO "dev sector nr_sector bytes ioprio rwbs comm cmd"
#define RECLAIM_BEGIN "order may_writepage gfp_flags"

const struct kymo_known_event kymo_known_events[] = {
    { "raw_syscalls/sys_enter", "syscalls", 329, "id args", false },
    { "raw_syscalls/sys_exit", "syscalls", 330, "id ret", false },

    { "irq/irq_handler_entry", "irq", 36, "irq name", false },
    { "irq/irq_handler_exit", "irq", 37, "irq ret", false },
    { "irq/softirq_entry", "irq", 24, "vec", false },
    { "irq/softirq_exit", "irq", 25, "vec", false },

    { "block/block_io_start", "io", 546, BLOCK_IO, true },
    { "block/block_io_done", "io", 547, BLOCK_IO, true },
    { "block/block_rq_issue", "io", 0, NULL, false },
    { "block/block_rq_complete", "io", 0, NULL, false },

    { "vmscan/mm_vmscan_direct_reclaim_begin", "memory", 46, RECLAIM_BEGIN, false },
    { "vmscan/mm_vmscan_direct_reclaim_end", "memory", 47, "nr_reclaimed", false },
    { "vmscan/mm_vmscan_memcg_reclaim_begin", "memory", 607, RECLAIM_BEGIN, true },
    { "vmscan/mm_vmscan_memcg_reclaim_end", "memory", 608, "nr_reclaimed", true },
    { "vmscan/mm_vmscan_kswapd_wake", "memory", 0, NULL, false },
    { "vmscan/mm_vmscan_kswapd_sleep", "memory", 0, NULL, false },
    { "compaction/mm_compaction_begin", "memory", 0, NULL, false },
    { "compaction/mm_compaction_end", "memory", 0, NULL, false },
    { "kmem/rss_stat", "memory", 313, "member size curr mm_id", false },
    { "oom/mark_victim", "memory", 334, "pid", false },
    { "oom/oom_score_adj_update", "memory", 326, "comm oom_score_adj pid", false },

    { "workqueue/workqueue_execute_start", "workqueues", 58, "work function", false },
    { "workqueue/workqueue_execute_end", "workqueues", 57, "work function", false },

    { "power/cpu_frequency", "power", 11, "state cpu_id", false },
    { "power/cpu_frequency_limits", "power", 12, "min_freq max_freq cpu_id", false },
    { "power/cpu_idle", "power", 13, "state cpu_id", false },
    { "power/suspend_resume", "power", 113, "action val start", false },
    { "thermal/thermal_temperature", "power", 341, "id temp temp_prev thermal_zone", false },

    { "signal/signal_generate", "signals", 325, "code comm group pid result sig", false },
    { "signal/signal_deliver", "signals", 324, "code sa_flags sig", false },

    { KYMO_MARKER_EVENT, "marker", 3, "ip buf", false },

    { "sched/sched_switch", NULL, 4,
      "prev_comm prev_pid prev_prio prev_state next_comm next_pid next_prio", false },
    { "sched/sched_waking", NULL, 20, "comm pid prio success target_cpu", false },
    { "ftrace/funcgraph_entry", NULL, 437, "depth func", false },
    { "ftrace/funcgraph_exit", NULL, 438, "calltime depth func overrun rettime", false },
    { 0 },
};

const struct kymo_known_event *kymo_known_event_find(const char *group, const char *name)
{
    size_t length = strlen(group);
    for (const struct kymo_known_event *known = kymo_known_events; known->name; known++) {
        if (!strncmp(known->name, group, length) && known->name[length] == '/' &&
            !strcmp(known->name + length + 1, name))
            return known;
    }
    return NULL;
}
