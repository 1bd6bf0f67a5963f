#include "import/pt/sideband.h"

#include "sources/perf/handovers.h"

#define MTC_PERIOD_MAX 15

void kymo_pt_sideband_deinit(struct kymo_pt_sideband *sideband)
{
    free(sideband->truncations.items);
}

static void apply_mmap(struct kymo_pt_tasks *tasks, const struct kymo_perf_record *record,
                       struct kymo_mappings *mappings)
{
    if (!record->mmap.executable || record->pid <= 0)
        return;
    const struct kymo_space *space = kymo_mappings_space(mappings, record->pid, UINT64_MAX);
    const struct kymo_mapping *mapping = space ? kymo_space_find(space, record->mmap.start) : NULL;
    if (mapping)
        kymo_pt_tasks_map(tasks, record->pid, record->time_ns, mapping);
}

/* A thread whose events are its own has no switch after its exit. */
static bool is_leaving(const struct kymo_perf_record *record)
{
    return record->type == PERF_RECORD_EXIT ||
           (kymo_perf_record_is_switch(record) && record->misc & PERF_RECORD_MISC_SWITCH_OUT);
}

static void apply_switch(struct kymo_pt_tasks *tasks, const struct kymo_perf_record *record,
                         struct kymo_pt_task *task)
{
    if (is_leaving(record) && record->type == PERF_RECORD_SWITCH_CPU_WIDE)
        task = kymo_pt_tasks_see(tasks, record->other.pid, record->other.tid, record->time_ns);
    else if (is_leaving(record))
        task = NULL;
    kymo_pt_tasks_switch(tasks, record->cpu, record->time_ns, task);
}

void kymo_pt_sideband_apply(struct kymo_pt_sideband *sideband,
                            const struct kymo_perf_record *record, struct kymo_mappings *mappings)
{
    struct kymo_pt_tasks *tasks = &sideband->recording->tasks;
    if (record->type == PERF_RECORD_FORK && record->pid != record->other.pid && record->pid > 0)
        kymo_pt_tasks_fork(tasks, record->misc & KYMO_PERF_MISC_FORK_EXEC ? 0 : record->other.pid,
                           record->pid, record->time_ns);
    else if (record->type == PERF_RECORD_COMM && record->misc & PERF_RECORD_MISC_COMM_EXEC)
        kymo_pt_tasks_exec(tasks, record->pid, record->time_ns);
    else if (record->type == PERF_RECORD_MMAP || record->type == PERF_RECORD_MMAP2)
        apply_mmap(tasks, record, mappings);

    /* Records that follow a thread's exit must not make a new thread of it. */
    struct kymo_pt_task *task = kymo_pt_tasks_find(tasks, record->tid);
    if (!task || !(is_leaving(record) || record->type == PERF_RECORD_AUX))
        task = kymo_pt_tasks_see(tasks, record->pid, record->tid, record->time_ns);
    if (task && record->type == PERF_RECORD_EXIT)
        task->exit_ns = record->time_ns;
    if (is_leaving(record) || kymo_perf_record_is_switch(record) ||
        record->type == PERF_RECORD_ITRACE_START)
        apply_switch(tasks, record, task);
    if (record->type == PERF_RECORD_AUX && record->aux.flags & PERF_AUX_FLAG_TRUNCATED) {
        struct kymo_pt_truncation truncation = { record->cpu, record->tid,
                                                 record->aux.offset + record->aux.size };
        tasks->failed |= !KYMO_ARRAY_PUSH(&sideband->truncations, truncation);
    }
}

static void read_settings(struct kymo_pt_recording *recording, const struct kymo_perf_file *file)
{
    const uint64_t *info = file->pt_info;
    struct kymo_pt_clock *clock = &recording->clock;
    if (info[KYMO_PERF_PT_HAS_TIME_ZERO] && info[KYMO_PERF_PT_TIME_SHIFT] < 64) {
        clock->zero_ns = info[KYMO_PERF_PT_TIME_ZERO];
        clock->multiplier = (uint32_t)info[KYMO_PERF_PT_TIME_MULTIPLIER];
        clock->shift = (uint8_t)info[KYMO_PERF_PT_TIME_SHIFT];
    }
    clock->tsc_ticks = (uint32_t)info[KYMO_PERF_PT_TSC_TICKS];
    clock->crystal_ticks = (uint32_t)info[KYMO_PERF_PT_CRYSTAL_TICKS];
    clock->nominal_ratio = (uint8_t)info[KYMO_PERF_PT_NOMINAL_RATIO];
    recording->cpu =
        (struct kymo_pt_cpu){ (uint16_t)file->intel_cpu[0], (uint8_t)file->intel_cpu[1],
                              (uint8_t)file->intel_cpu[2] };
    recording->tasks_untimed = true;

    uint64_t period_bits = info[KYMO_PERF_PT_MTC_PERIOD_BITS];
    KYMO_ARRAY_FOREACH(event, &file->events) {
        if (event->attr.sample_type & PERF_SAMPLE_TIME && clock->multiplier)
            recording->tasks_untimed = false;
        if (event->attr.type != info[KYMO_PERF_PT_EVENT_TYPE])
            continue;
        recording->hides_kernel |= !event->attr.exclude_kernel;
        if (period_bits)
            clock->mtc_period =
                (event->attr.config & period_bits) >> __builtin_ctzll(period_bits) & MTC_PERIOD_MAX;
    }
}

/* Streams are found by their CPU, or else by their thread. */
static uint64_t stream_key(const struct kymo_perf_file *file, uint32_t cpu, pid_t tid)
{
    return file->pt_info[KYMO_PERF_PT_PER_CPU] ? cpu : (uint32_t)tid;
}

static bool add_buffer(struct kymo_pt_recording *recording, struct kymo_map *numbers,
                       const struct kymo_perf_file *file, const struct kymo_perf_aux *aux)
{
    uint64_t key = stream_key(file, aux->cpu, aux->tid);
    struct kymo_pt_stream added = {
        .cpu = file->pt_info[KYMO_PERF_PT_PER_CPU] ? aux->cpu : UINT32_MAX,
        .tid = aux->tid,
        .tsc_reference = aux->reference,
    };
    if (!kymo_map_get_number(numbers, key) &&
        !(KYMO_ARRAY_PUSH(&recording->streams, added) &&
          kymo_map_put_number(numbers, key, recording->streams.count)))
        return false;
    struct kymo_pt_stream *stream =
        &recording->streams.items[kymo_map_get_number(numbers, key) - 1];
    return file->pt_info[KYMO_PERF_PT_SNAPSHOT]
               ? kymo_pt_stream_add_snapshot(stream, aux->bytes)
               : kymo_pt_stream_add(stream, aux->bytes, aux->offset);
}

struct kymo_error *kymo_pt_sideband_finish(struct kymo_pt_sideband *sideband)
{
    struct kymo_pt_recording *recording = sideband->recording;
    const struct kymo_perf_file *file = recording->file;
    read_settings(recording, file);
    KYMO_AUTO(kymo_map_deinit) struct kymo_map numbers = { 0 };
    KYMO_ARRAY_FOREACH(aux, &file->aux)
        if (!add_buffer(recording, &numbers, file, aux))
            return kymo_error_no_memory();
    KYMO_ARRAY_FOREACH(cut, &sideband->truncations) {
        uint64_t number = kymo_map_get_number(&numbers, stream_key(file, cut->cpu, cut->tid));
        if (number && !file->pt_info[KYMO_PERF_PT_SNAPSHOT] &&
            !kymo_pt_stream_break(&recording->streams.items[number - 1], cut->offset))
            return kymo_error_no_memory();
    }
    return NULL;
}
