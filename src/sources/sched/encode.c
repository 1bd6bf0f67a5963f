/*
 * Writes scheduling blocks as Perfetto's ftrace bundles.
 *
 * The compact form leaves out the thread that was running, so a reader infers it from the switch
 * before. This encoder tracks what the reader believes, and where that would be wrong it writes an
 * event in full, or gives the time that it cannot account for to the idle task.
 */
#include "sources/ftrace/bundle.h"
#include "sources/sched/packed.h"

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

/* A varint of up to 8 bytes, to be stored in one move. */
struct varint {
    uint64_t bytes, size;
};

/* A task's entries in the columns, worked out once for a block. */
struct entries {
    struct varint tid, priority, name;
    pid_t id;
};

struct state {
    KYMO_ARRAY(struct cpu) cpus;
    struct kymo_buffer columns[COLUMNS];
    struct entries entries[KYMO_SCHED_MAX_FIELD + 2];
};

/* One block being written. Full events go straight out, and the columns follow them. */
struct bundle {
    const struct kymo_sched_block *block;
    const struct entries *entries;
    struct kymo_buffer *out;
    struct cpu cpu;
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

/* For values below 2^14 and 2^28, with no branch. Adding bits to themselves moves them up one. */
static inline struct varint tiny_varint(uint32_t value)
{
    uint32_t is_long = value > 0x7f;
    return (struct varint){ value + (value & ~0x7fU) + (is_long << 7), 1 + is_long };
}

static inline struct varint short_varint(uint32_t value)
{
    static const uint32_t continuations[] = { 0, 0x80, 0x8080, 0x808080 };
    uint64_t last = (uint64_t)(value >= 1 << 7) + (value >= 1 << 14) + (value >= 1 << 21);
    value += value & ~0x7fU;
    value += value & ~0x7fffU;
    value += value & ~0x7fffffU;
    return (struct varint){ value | continuations[last], last + 1 };
}

static inline uint8_t *put_varint(uint8_t *at, struct varint varint)
{
    memcpy(at, &varint.bytes, sizeof(varint.bytes));
    return at + varint.size;
}

static inline uint8_t *put_number(uint8_t *at, uint64_t value)
{
    return KYMO_LIKELY(value < 1 << 28) ? put_varint(at, short_varint((uint32_t)value))
                                        : kymo_varint_put(at, value);
}

/* Readers take the low 32 bits of an int32, so the -1 of a deadline task needs only five bytes. */
static struct varint varint_of(uint32_t value)
{
    uint8_t bytes[KYMO_VARINT_MAX] = { 0 };
    struct varint varint = { .size = (uint64_t)(kymo_varint_put(bytes, value) - bytes) };
    memcpy(&varint.bytes, bytes, sizeof(varint.bytes));
    return varint;
}

static struct entries entries_of(const struct kymo_sched_task *task, uint32_t place)
{
    return (struct entries){ varint_of((uint32_t)task->tid), varint_of((uint32_t)task->priority),
                             varint_of(place), task->tid };
}

KYMO_ALWAYS_INLINE void compact_switch(struct bundle *bundle, uint64_t time_ns, uint64_t state,
                                       size_t place)
{
    const struct entries *next = &bundle->entries[place];
    uint8_t **at = bundle->at;
    at[SWITCH_TIME] = put_number(at[SWITCH_TIME], time_ns - bundle->switch_ns);
    at[SWITCH_STATE] = put_varint(at[SWITCH_STATE], tiny_varint((uint32_t)state));
    at[SWITCH_TID] = put_varint(at[SWITCH_TID], next->tid);
    at[SWITCH_PRIORITY] = put_varint(at[SWITCH_PRIORITY], next->priority);
    at[SWITCH_NAME] = put_varint(at[SWITCH_NAME], next->name);
    bundle->switch_ns = time_ns;
    bundle->cpu.running = next->id;
}

KYMO_ALWAYS_INLINE void compact_waking(struct bundle *bundle, uint64_t time_ns, size_t place,
                                       uint64_t target_cpu, unsigned context)
{
    const struct entries *task = &bundle->entries[place];
    uint8_t **at = bundle->at;
    at[WAKING_TIME] = put_number(at[WAKING_TIME], time_ns - bundle->waking_ns);
    at[WAKING_TID] = put_varint(at[WAKING_TID], task->tid);
    at[WAKING_CPU] = put_varint(at[WAKING_CPU], tiny_varint((uint32_t)target_cpu));
    at[WAKING_PRIORITY] = put_varint(at[WAKING_PRIORITY], task->priority);
    at[WAKING_NAME] = put_varint(at[WAKING_NAME], task->name);
    *at[WAKING_FLAGS]++ = context_flags[context];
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
    bundle->cpu.running = next->tid;
    bundle->cpu.has_switch = true;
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

/*
 * Ends the running thread's slice at the last event that vouches for it. Perfetto has no unknown
 * state, and would count a runnable thread as queued for as long as it then sleeps.
 */
static void close_slice(struct bundle *bundle)
{
    if (!bundle->cpu.running)
        return;
    compact_switch(bundle, bundle->cpu.last_ns, PB_STATE_UNSEEN, bundle->block->task_count);
    bundle->names_idle = true;
}

/* A switch away from a thread other than the one that the reader thinks is running. */
static void switch_from(struct bundle *bundle, uint64_t time_ns, uint64_t state, size_t prev,
                        size_t next)
{
    const struct kymo_sched_task *tasks = bundle->block->tasks;
    if (!bundle->cpu.has_switch) {
        full_switch(bundle, time_ns, state, &tasks[prev], &tasks[next]);
        return;
    }
    close_slice(bundle);
    if (tasks[prev].tid)
        compact_switch(bundle, time_ns, PB_STATE_UNSEEN, prev);
    compact_switch(bundle, time_ns, state, next);
}

/* Brings the reader up to the block's start, after the window's start or a gap. */
static void resume(struct bundle *bundle, uint64_t from_ns)
{
    const struct kymo_sched_block *block = bundle->block;
    struct cpu *cpu = &bundle->cpu;
    close_slice(bundle);
    if (!block->running_since_ns)
        return;
    /* Before the block's first event, since a reader puts a full event after a compact tie. */
    uint64_t start_ns = KYMO_MIN(KYMO_MAX(block->running_since_ns, from_ns),
                                 kymo_clock_before(block->header.first_ns, 1));
    start_ns = cpu->last_ns = KYMO_MAX(start_ns, cpu->last_ns);
    if (cpu->has_switch)
        compact_switch(bundle, start_ns, KYMO_TASK_RUNNABLE, 0);
    else
        full_switch(bundle, start_ns, KYMO_TASK_RUNNABLE, &idle, &block->tasks[0]);
}

struct event {
    unsigned kind;
    size_t place;
    uint64_t detail, delta_ns;
};

static inline uint64_t record_at(const uint8_t *at)
{
    uint64_t record;
    memcpy(&record, at, sizeof(record));
    return record & KYMO_SCHED_RECORD_MASK;
}

static inline struct event event_of(uint64_t record)
{
    return (struct event){ record & ((1 << KYMO_SCHED_TASK_SHIFT) - 1),
                           record >> KYMO_SCHED_TASK_SHIFT & KYMO_SCHED_MAX_FIELD,
                           record >> KYMO_SCHED_DETAIL_SHIFT & KYMO_SCHED_MAX_FIELD,
                           record >> KYMO_SCHED_DELTA_SHIFT };
}

/* Writes records up to the next that names the running thread, and returns where that is. */
static const uint8_t *write_compact(struct bundle *shared, const uint8_t *at, const uint8_t *end,
                                    uint64_t *last_ns)
{
    /* A copy that no pointer leads to, so that storing bytes does not make the compiler reload it.
     */
    struct bundle bundle = *shared;
    uint64_t time_ns = *last_ns;
    for (; at < end; at += KYMO_SCHED_RECORD_BYTES) {
        struct event event = event_of(record_at(at));
        if (event.kind == KYMO_SCHED_SWITCH)
            compact_switch(&bundle, time_ns += event.delta_ns, event.detail, event.place);
        else if (event.kind < KYMO_SCHED_SWITCH)
            compact_waking(&bundle, time_ns += event.delta_ns, event.place, event.detail,
                           event.kind);
        else if (event.kind == KYMO_SCHED_TIME)
            time_ns += kymo_sched_time_ns(record_at(at));
        else
            break;
    }
    bundle.cpu.last_ns = KYMO_MAX(bundle.cpu.last_ns, KYMO_MAX(bundle.switch_ns, bundle.waking_ns));
    *shared = bundle;
    *last_ns = time_ns;
    return at;
}

static void write_records(struct bundle *bundle)
{
    const struct kymo_sched_block *block = bundle->block;
    const uint8_t *at = (const uint8_t *)(block->tasks + block->task_count),
                  *end = at + block->size;
    uint64_t time_ns = block->header.first_ns;
    for (; (at = write_compact(bundle, at, end, &time_ns)) < end; at += KYMO_SCHED_RECORD_BYTES) {
        uint64_t running = record_at(at) >> KYMO_SCHED_TASK_SHIFT;
        struct event event;
        while ((event = event_of(record_at(at += KYMO_SCHED_RECORD_BYTES))).kind == KYMO_SCHED_TIME)
            time_ns += kymo_sched_time_ns(record_at(at));
        time_ns += event.delta_ns;
        if (event.kind == KYMO_SCHED_SWITCH) {
            switch_from(bundle, time_ns, event.detail, running, event.place);
            bundle->cpu.last_ns = time_ns;
        } else {
            full_waking(bundle->out, time_ns, (pid_t)running, &block->tasks[event.place],
                        event.detail, event.kind);
        }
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
    bundle->cpu = state->cpus.items[header->stream];
    bundle->entries = state->entries;
    size_t count = bundle->block->task_count;
    for (uint32_t i = 0; i <= count; i++)
        state->entries[i] = entries_of(i < count ? &bundle->block->tasks[i] : &idle, i);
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
    struct cpu *cpu = &bundle.cpu;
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
    ((struct state *)state)->cpus.items[header->stream] = *cpu;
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
