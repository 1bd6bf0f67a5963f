/*
 * Writes scheduling blocks as Perfetto's ftrace bundles.
 *
 * The compact form leaves out the thread that was running, so a reader infers it from the switch
 * before. This encoder tracks what the reader believes, and where that would be wrong it writes an
 * event in full, or gives the time that it cannot account for to the idle task.
 */
#include "base/cursor.h"
#include "sources/ftrace/bundle.h"
#include "sources/sched/block.h"

enum column {
    SWITCH_TIME,
    SWITCH_STATE,
    SWITCH_TID,
    SWITCH_PRIORITY,
    SWITCH_NAME,
    WAKING_TIME,
    WAKING_TID,
    WAKING_CPU,
    WAKING_PRIORITY,
    WAKING_NAME,
    WAKING_FLAGS,
    COLUMNS
};

static const uint8_t column_fields[COLUMNS] = {
    PB_COMPACT_SWITCH_TIMESTAMP, PB_COMPACT_SWITCH_PREV_STATE, PB_COMPACT_SWITCH_NEXT_PID,
    PB_COMPACT_SWITCH_NEXT_PRIO, PB_COMPACT_SWITCH_NEXT_COMM,  PB_COMPACT_WAKING_TIMESTAMP,
    PB_COMPACT_WAKING_PID,       PB_COMPACT_WAKING_TARGET_CPU, PB_COMPACT_WAKING_PRIO,
    PB_COMPACT_WAKING_COMM,      PB_COMPACT_WAKING_FLAGS,
};

/* The kernel's common_flags for each waking context. */
static const uint8_t context_flags[] = { 0, 0x08, 0x10 };

enum {
    PB_FTRACE_COMMON_FLAGS = 5,
    PB_WAKING_COMM = 1,
    PB_WAKING_PID = 2,
    PB_WAKING_PRIO = 3,
    PB_WAKING_TARGET_CPU = 5,
};

/* What the reader knows of a CPU. */
struct cpu {
    bool seen, has_switch;
    pid_t running;
    uint64_t last_ns, next_number;
};

struct state {
    KYMO_ARRAY(struct cpu) cpus;
    struct kymo_buffer columns[COLUMNS];
};

/* One block being written. Full events go straight out, and the columns follow them. */
struct bundle {
    const struct kymo_sched_block *block;
    struct kymo_buffer *out;
    struct cpu *cpu;
    uint8_t *at[COLUMNS];
    uint64_t switch_ns, waking_ns;
    bool names_idle;
};

static void put_name(struct kymo_buffer *out, uint32_t field, const struct kymo_sched_task *task)
{
    kymo_proto_text(out, field, task->name, strnlen(task->name, sizeof(task->name)));
}

/* The idle task comes after the block's own in the table of names. */
static const struct kymo_sched_task idle = { 0, 120, "swapper" };

static inline void put(struct bundle *bundle, enum column column, uint64_t value)
{
    bundle->at[column] = kymo_varint_put(bundle->at[column], value);
}

static inline void compact_switch(struct bundle *bundle, uint64_t time_ns, uint64_t state,
                                  const struct kymo_sched_task *next, size_t name)
{
    put(bundle, SWITCH_TIME, time_ns - bundle->switch_ns);
    put(bundle, SWITCH_STATE, state);
    put(bundle, SWITCH_TID, (uint32_t)next->tid);
    put(bundle, SWITCH_PRIORITY, (uint64_t)next->priority);
    put(bundle, SWITCH_NAME, name);
    bundle->switch_ns = time_ns;
    bundle->cpu->running = next->tid;
}

static inline void compact_waking(struct bundle *bundle, uint64_t time_ns, size_t place,
                                  uint64_t target_cpu, unsigned context)
{
    const struct kymo_sched_task *task = &bundle->block->tasks[place];
    put(bundle, WAKING_TIME, time_ns - bundle->waking_ns);
    put(bundle, WAKING_TID, (uint32_t)task->tid);
    put(bundle, WAKING_CPU, target_cpu);
    put(bundle, WAKING_PRIORITY, (uint64_t)task->priority);
    put(bundle, WAKING_NAME, place);
    put(bundle, WAKING_FLAGS, context_flags[context]);
    bundle->waking_ns = time_ns;
}

/* A reader drops a CPU's first switch if it is compact. */
static void full_switch(struct bundle *bundle, uint64_t time_ns, uint64_t state,
                        const struct kymo_sched_task *prev, const struct kymo_sched_task *next)
{
    struct kymo_buffer *out = bundle->out;
    size_t event = kymo_bundle_event_begin(out, time_ns, prev->tid);
    size_t fields = kymo_proto_begin(out, PB_FTRACE_SCHED_SWITCH);
    put_name(out, PB_SWITCH_PREV_COMM, prev);
    kymo_proto_int(out, PB_SWITCH_PREV_PID, prev->tid);
    kymo_proto_int(out, PB_SWITCH_PREV_PRIO, prev->priority);
    kymo_proto_uint(out, PB_SWITCH_PREV_STATE, state);
    put_name(out, PB_SWITCH_NEXT_COMM, next);
    kymo_proto_int(out, PB_SWITCH_NEXT_PID, next->tid);
    kymo_proto_int(out, PB_SWITCH_NEXT_PRIO, next->priority);
    kymo_proto_end(out, fields);
    kymo_proto_end(out, event);
    bundle->cpu->running = next->tid;
    bundle->cpu->has_switch = true;
}

static void full_waking(struct kymo_buffer *out, uint64_t time_ns, pid_t waker,
                        const struct kymo_sched_task *task, uint64_t target_cpu, unsigned context)
{
    size_t event = kymo_bundle_event_begin(out, time_ns, waker);
    kymo_proto_uint(out, PB_FTRACE_COMMON_FLAGS, context_flags[context]);
    size_t fields = kymo_proto_begin(out, PB_FTRACE_SCHED_WAKING);
    put_name(out, PB_WAKING_COMM, task);
    kymo_proto_int(out, PB_WAKING_PID, task->tid);
    kymo_proto_int(out, PB_WAKING_PRIO, task->priority);
    kymo_proto_uint(out, PB_WAKING_TARGET_CPU, target_cpu);
    kymo_proto_end(out, fields);
    kymo_proto_end(out, event);
}

/* Ends the running thread's slice at the last event that vouches for it. */
static void close_slice(struct bundle *bundle)
{
    if (!bundle->cpu->running)
        return;
    compact_switch(bundle, bundle->cpu->last_ns, KYMO_TASK_RUNNABLE, &idle,
                   bundle->block->task_count);
    bundle->names_idle = true;
}

/* A switch away from a thread other than the one that the reader thinks is running. */
static void switch_from(struct bundle *bundle, uint64_t time_ns, uint64_t state, size_t prev,
                        size_t next)
{
    const struct kymo_sched_task *tasks = bundle->block->tasks;
    if (!bundle->cpu->has_switch) {
        full_switch(bundle, time_ns, state, &tasks[prev], &tasks[next]);
        return;
    }
    close_slice(bundle);
    if (tasks[prev].tid)
        compact_switch(bundle, time_ns, KYMO_TASK_RUNNABLE, &tasks[prev], prev);
    compact_switch(bundle, time_ns, state, &tasks[next], next);
}

/* Brings the reader up to the block's start, after the window's start or a gap. */
static void resume(struct bundle *bundle, uint64_t from_ns)
{
    const struct kymo_sched_block *block = bundle->block;
    struct cpu *cpu = bundle->cpu;
    close_slice(bundle);
    if (!block->running_since_ns)
        return;
    /* Before the block's first event, since a reader puts a full event after a compact tie. */
    uint64_t start_ns = KYMO_MIN(KYMO_MAX(block->running_since_ns, from_ns),
                                 kymo_clock_before(block->header.first_ns, 1));
    start_ns = cpu->last_ns = KYMO_MAX(start_ns, cpu->last_ns);
    if (cpu->has_switch)
        compact_switch(bundle, start_ns, KYMO_TASK_RUNNABLE, &block->tasks[0], 0);
    else
        full_switch(bundle, start_ns, KYMO_TASK_RUNNABLE, &idle, &block->tasks[0]);
}

static void write_records(struct bundle *bundle)
{
    const struct kymo_sched_block *block = bundle->block;
    struct kymo_cursor records = kymo_cursor_over(block->tasks + block->task_count, block->size);
    uint64_t time_ns = block->header.first_ns;
    while (kymo_cursor_left(&records)) {
        const uint64_t kind_mask = (1 << KYMO_SCHED_KIND_BITS) - 1;
        uint64_t head = kymo_cursor_varint(&records), running = head >> KYMO_SCHED_KIND_BITS;
        bool told = (head & kind_mask) >= KYMO_SCHED_PREV;
        if (KYMO_UNLIKELY(told))
            head = kymo_cursor_varint(&records);
        unsigned kind = head & kind_mask;
        size_t place = head >> KYMO_SCHED_KIND_BITS;
        time_ns += kymo_cursor_varint(&records);
        uint64_t detail = kymo_cursor_varint(&records);

        if (kind == KYMO_SCHED_SWITCH && !told)
            compact_switch(bundle, time_ns, detail, &block->tasks[place], place);
        else if (kind == KYMO_SCHED_SWITCH)
            switch_from(bundle, time_ns, detail, running, place);
        else if (!told)
            compact_waking(bundle, time_ns, place, detail, kind);
        else
            full_waking(bundle->out, time_ns, (pid_t)running, &block->tasks[place], detail, kind);
        /* A waking by another thread is no sign that the running one still ran. */
        if (!told || kind == KYMO_SCHED_SWITCH)
            bundle->cpu->last_ns = time_ns;
    }
}

static void write_columns(const struct state *state, const struct bundle *bundle)
{
    struct kymo_buffer *out = bundle->out;
    size_t compact = kymo_proto_begin(out, PB_BUNDLE_COMPACT_SCHED);
    for (size_t i = 0; i < bundle->block->task_count; i++)
        put_name(out, PB_COMPACT_INTERN_TABLE, &bundle->block->tasks[i]);
    if (bundle->names_idle)
        put_name(out, PB_COMPACT_INTERN_TABLE, &idle);
    for (size_t i = 0; i < COLUMNS; i++) {
        const uint8_t *start = state->columns[i].data;
        if (bundle->at[i] != start)
            kymo_proto_bytes(out, column_fields[i], start, (size_t)(bundle->at[i] - start));
    }
    kymo_proto_end(out, compact);
}

static bool prepare(struct state *state, struct bundle *bundle)
{
    const struct kymo_block *header = &bundle->block->header;
    while (state->cpus.count <= header->stream) {
        if (!KYMO_ARRAY_PUSH(&state->cpus, (struct cpu){ 0 }))
            return false;
    }
    bundle->cpu = &state->cpus.items[header->stream];
    /* An event becomes at most three switches, and the block's start two. */
    for (size_t i = 0; i < COLUMNS; i++) {
        bundle->at[i] =
            kymo_buffer_reserve(&state->columns[i], (3 * header->events + 2) * KYMO_VARINT_MAX);
        if (!bundle->at[i])
            return false;
    }
    return true;
}

static void encode(void *state, const struct kymo_block *header, struct kymo_encoding *encoding)
{
    const struct kymo_sched_block *block = (const struct kymo_sched_block *)header;
    struct kymo_buffer *out = &encoding->writer->packets;
    struct bundle bundle = { .block = block, .out = out };
    if (!prepare(state, &bundle)) {
        kymo_writer_out_of_memory(encoding->writer);
        return;
    }
    struct cpu *cpu = bundle.cpu;
    bool gap = block->after_gap || (cpu->seen && block->number != cpu->next_number);

    size_t packet = kymo_packet_begin(encoding->writer, KYMO_SEQUENCE_PLAIN, 0);
    size_t events = kymo_bundle_begin(out, header->stream, gap);
    if (gap || !cpu->seen)
        resume(&bundle, encoding->from_ns);
    write_records(&bundle);
    write_columns(state, &bundle);
    kymo_proto_end(out, events);
    kymo_packet_end(encoding->writer, packet);
    cpu->seen = true;
    cpu->next_number = block->number + 1;
}

static void finish(void *opaque, KYMO_UNUSED struct kymo_encoding *encoding)
{
    struct state *state = opaque;
    free(state->cpus.items);
    for (size_t i = 0; i < COLUMNS; i++)
        kymo_buffer_deinit(&state->columns[i]);
}

const struct kymo_block_type kymo_sched_block_type = {
    .state_size = sizeof(struct state),
    .encode = encode,
    .finish = finish,
};
