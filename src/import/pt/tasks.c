#include "import/pt/tasks.h"

#include "base/map_values.h"

struct kymo_pt_process {
    struct kymo_pt_history layouts; /* never empty */
};

struct cpu {
    struct kymo_pt_history tasks;
    uint64_t vacated_ns; /* when the last of them left, or 0 while it runs */
};

void kymo_pt_tasks_deinit(struct kymo_pt_tasks *tasks)
{
    for (size_t i = 0; i < tasks->all.count; i++) {
        kymo_thread_unref(tasks->all.items[i]->thread);
        free(tasks->all.items[i]);
    }
    for (size_t i = 0; i < tasks->all_processes.count; i++) {
        free(tasks->all_processes.items[i]->layouts.items);
        free(tasks->all_processes.items[i]);
    }
    for (size_t i = 0; i < tasks->layouts.count; i++) {
        free(tasks->layouts.items[i]->mappings.items);
        free(tasks->layouts.items[i]);
    }
    KYMO_MAP_FOREACH(entry, &tasks->cpus) {
        free(((struct cpu *)entry->pointer)->tasks.items);
        free(entry->pointer);
    }
    free(tasks->all.items);
    free(tasks->all_processes.items);
    free(tasks->layouts.items);
    kymo_map_deinit(&tasks->by_tid);
    kymo_map_deinit(&tasks->processes);
    kymo_map_deinit(&tasks->cpus);
    kymo_pt_files_deinit(&tasks->files);
}

static void *out_of_memory(struct kymo_pt_tasks *tasks)
{
    tasks->failed = true;
    return NULL;
}

static void *latest(const struct kymo_pt_history *history)
{
    return history->count ? history->items[history->count - 1].value : NULL;
}

static void *change(struct kymo_pt_tasks *tasks, struct kymo_pt_history *history, uint64_t time_ns,
                    void *value)
{
    if (history->count)
        time_ns = KYMO_MAX(time_ns, history->items[history->count - 1].time_ns);
    if (!KYMO_ARRAY_PUSH(history, (struct kymo_pt_change){ time_ns, value }))
        return out_of_memory(tasks);
    return value;
}

size_t kymo_pt_history_at(const struct kymo_pt_history *history, uint64_t time_ns)
{
    size_t low = 0;
    for (size_t high = history->count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        *(history->items[middle].time_ns <= time_ns ? &low : &high) = middle;
    }
    return low;
}

static struct kymo_pt_layout *add_layout(struct kymo_pt_tasks *tasks,
                                         struct kymo_pt_process *process, uint64_t time_ns,
                                         uint32_t program)
{
    struct kymo_pt_layout *layout = calloc(1, sizeof(*layout));
    if (!layout || !KYMO_ARRAY_PUSH(&tasks->layouts, layout)) {
        free(layout);
        return out_of_memory(tasks);
    }
    layout->owner = process;
    layout->program = program;
    return change(tasks, &process->layouts, time_ns, layout);
}

static struct kymo_pt_process *add_process(struct kymo_pt_tasks *tasks, pid_t pid, uint64_t time_ns,
                                           const struct kymo_pt_process *parent)
{
    struct kymo_pt_process *process = calloc(1, sizeof(*process));
    if (!process || !KYMO_ARRAY_PUSH(&tasks->all_processes, process)) {
        free(process);
        return out_of_memory(tasks);
    }
    void *layout = parent ? change(tasks, &process->layouts, time_ns, latest(&parent->layouts))
                          : add_layout(tasks, process, time_ns, ++tasks->programs);
    if (!layout || !kymo_map_put(&tasks->processes, (uint64_t)pid, process))
        return out_of_memory(tasks);
    return process;
}

static struct kymo_pt_process *process_of(struct kymo_pt_tasks *tasks, pid_t pid)
{
    struct kymo_pt_process *process = kymo_map_get(&tasks->processes, (uint64_t)pid);
    return process ? process : add_process(tasks, pid, 0, NULL);
}

struct kymo_pt_task *kymo_pt_tasks_find(const struct kymo_pt_tasks *tasks, pid_t tid)
{
    return kymo_map_get(&tasks->by_tid, (uint64_t)tid);
}

struct kymo_pt_task *kymo_pt_tasks_see(struct kymo_pt_tasks *tasks, pid_t pid, pid_t tid,
                                       uint64_t time_ns)
{
    if (pid <= 0 || tid <= 0)
        return NULL;
    struct kymo_thread *thread = kymo_catalog_thread(tasks->catalog, pid, tid, time_ns);
    struct kymo_pt_process *process = process_of(tasks, pid);
    if (!thread || !process)
        return out_of_memory(tasks);
    struct kymo_pt_task *task = kymo_pt_tasks_find(tasks, tid);
    if (task && task->thread->track_uuid == thread->track_uuid) {
        /* An exec keeps the track and renames it. */
        kymo_thread_ref(thread);
        kymo_thread_unref(task->thread);
        task->thread = thread;
        task->process = process;
        return task;
    }
    task = malloc(sizeof(*task));
    if (!task || !KYMO_ARRAY_PUSH(&tasks->all, task)) {
        free(task);
        return out_of_memory(tasks);
    }
    *task = (struct kymo_pt_task){ kymo_thread_ref(thread), (uint32_t)tasks->all.count - 1, process,
                                   0 };
    return kymo_map_put(&tasks->by_tid, (uint64_t)tid, task) ? task : out_of_memory(tasks);
}

void kymo_pt_tasks_fork(struct kymo_pt_tasks *tasks, pid_t parent_pid, pid_t pid, uint64_t time_ns)
{
    add_process(tasks, pid, time_ns, kymo_map_get(&tasks->processes, (uint64_t)parent_pid));
}

void kymo_pt_tasks_exec(struct kymo_pt_tasks *tasks, pid_t pid, uint64_t time_ns)
{
    struct kymo_pt_process *process = process_of(tasks, pid);
    const struct kymo_pt_layout *layout = process ? latest(&process->layouts) : NULL;
    if (layout && (layout->owner != process || layout->mappings.count))
        add_layout(tasks, process, time_ns, ++tasks->programs);
}

/* A copy of `old`, less the mappings that `added` will hide whole. */
static struct kymo_pt_layout *replace(struct kymo_pt_tasks *tasks, struct kymo_pt_process *process,
                                      uint64_t time_ns, const struct kymo_pt_mapping *added)
{
    const struct kymo_pt_layout *old = latest(&process->layouts);
    struct kymo_pt_layout *layout = add_layout(tasks, process, time_ns, old->program);
    if (!layout || !KYMO_ARRAY_RESERVE(&layout->mappings, old->mappings.count + 1))
        return out_of_memory(tasks);
    KYMO_ARRAY_FOREACH(mapping, &old->mappings)
        if (mapping->start < added->start || mapping->end > added->end)
            layout->mappings.items[layout->mappings.count++] = *mapping;
    return layout;
}

static bool is_same_code(const struct kymo_pt_mapping *a, const struct kymo_pt_mapping *b)
{
    return a->file == b->file && (!a->file || a->start - a->offset == b->start - b->offset);
}

void kymo_pt_tasks_map(struct kymo_pt_tasks *tasks, pid_t pid, uint64_t time_ns,
                       const struct kymo_mapping *mapping)
{
    struct kymo_pt_mapping added = { mapping->start, mapping->end, mapping->offset, mapping->bias,
                                     NULL };
    struct kymo_pt_process *process = process_of(tasks, pid);
    if (mapping->binary && !(added.file = kymo_pt_files_add(&tasks->files, mapping->binary)))
        out_of_memory(tasks);
    if (!process || tasks->failed)
        return;

    struct kymo_pt_layout *layout = latest(&process->layouts);
    bool replaces = false;
    for (size_t i = layout->mappings.count; !replaces && i-- > 0;) {
        const struct kymo_pt_mapping *old = &layout->mappings.items[i];
        if (old->start >= added.end || old->end <= added.start)
            continue;
        replaces = !is_same_code(old, &added);
        if (!replaces && old->start <= added.start && old->end >= added.end)
            return;
    }
    if (!added.file && !replaces)
        return;
    if (replaces || layout->owner != process)
        layout = replace(tasks, process, time_ns, &added);
    if (layout && !KYMO_ARRAY_PUSH(&layout->mappings, added))
        out_of_memory(tasks);
}

void kymo_pt_tasks_switch(struct kymo_pt_tasks *tasks, uint32_t cpu, uint64_t time_ns,
                          struct kymo_pt_task *task)
{
    struct cpu *known = kymo_map_get_or_add(&tasks->cpus, cpu, sizeof(*known));
    if (!known) {
        out_of_memory(tasks);
        return;
    }
    /* Tracing starts, and notes the time, just before the kernel reports who has come. */
    if (task && task != latest(&known->tasks))
        change(tasks, &known->tasks, known->vacated_ns ? known->vacated_ns : time_ns, task);
    known->vacated_ns = task ? 0 : time_ns;
}

const struct kymo_pt_history *kymo_pt_tasks_on(const struct kymo_pt_tasks *tasks, uint32_t cpu)
{
    const struct cpu *known = kymo_map_get(&tasks->cpus, cpu);
    return known && known->tasks.count ? &known->tasks : NULL;
}

const struct kymo_pt_layout *kymo_pt_task_layout(const struct kymo_pt_task *task, uint64_t time_ns)
{
    const struct kymo_pt_history *layouts = &task->process->layouts;
    return layouts->items[kymo_pt_history_at(layouts, time_ns)].value;
}

const struct kymo_pt_mapping *kymo_pt_layout_find(const struct kymo_pt_layout *layout,
                                                  uint64_t address)
{
    for (size_t i = layout->mappings.count; i-- > 0;) {
        const struct kymo_pt_mapping *mapping = &layout->mappings.items[i];
        if (address >= mapping->start && address < mapping->end)
            return mapping;
    }
    return NULL;
}
