/* Cuts down bundles of kernel events. A CPU that runs an unwanted thread is shown as idle. */
#include "analysis/export/cut.h"
#include "trace/reader/fields.h"

enum {
    BUNDLE_PREVIOUS_END = 10,
    BUNDLE_DESCRIPTORS = 11,
    CPU_LIMIT = 1024, /* Perfetto's */
    IDLE_PRIORITY = 120,
};

typedef struct kymo_cursor columns_read[PB_COMPACT_WAKING_FLAGS + 1];

static struct kymo_cut_task idle_task(void)
{
    return (struct kymo_cut_task){ 0, IDLE_PRIORITY,
                                   kymo_cursor_over("swapper", strlen("swapper")) };
}

static void put_cell(struct kymo_cut *cut, unsigned column, uint64_t value)
{
    uint8_t *at = kymo_buffer_reserve(&cut->columns[column], KYMO_VARINT_MAX);
    if (kymo_cut_check(cut, at))
        kymo_buffer_advance_to(&cut->columns[column], kymo_varint_put(at, value));
}

/* Many events may share a name, and each one that is kept goes through it. */
static struct kymo_cursor shortened(struct kymo_cursor name)
{
    return kymo_cursor_over(name.at, KYMO_MIN(kymo_cursor_left(&name), KYMO_TRACE_NAME_LIMIT));
}

static struct kymo_cursor read_name(const struct kymo_cut *cut, struct kymo_cursor *column)
{
    uint64_t index = kymo_cursor_varint(column);
    return index < cut->names_read.count ? cut->names_read.items[index] : kymo_cursor_over("", 0);
}

static void put_name(struct kymo_cut *cut, unsigned column, struct kymo_cursor name)
{
    uint32_t id = kymo_intern_add(&cut->names_written, name.at ? name.at : (const uint8_t *)"",
                                  kymo_cursor_left(&name), NULL);
    if (kymo_cut_check(cut, id))
        put_cell(cut, column, id - 1);
}

static void write_full_switch(struct kymo_buffer *out, const struct kymo_cut_switch *change)
{
    const struct kymo_cut_task *previous = &change->previous, *next = &change->next;
    size_t event = kymo_proto_begin(out, PB_BUNDLE_EVENT);
    kymo_proto_uint(out, PB_FTRACE_TIMESTAMP, change->time_ns);
    kymo_proto_uint(out, PB_FTRACE_PID, previous->tid);
    size_t payload = kymo_proto_begin(out, PB_FTRACE_SCHED_SWITCH);
    kymo_proto_bytes(out, PB_SWITCH_PREV_COMM, previous->name.at,
                     kymo_cursor_left(&previous->name));
    kymo_proto_uint(out, PB_SWITCH_PREV_PID, previous->tid);
    kymo_proto_uint(out, PB_SWITCH_PREV_PRIO, previous->priority);
    kymo_proto_uint(out, PB_SWITCH_PREV_STATE, change->state);
    kymo_proto_bytes(out, PB_SWITCH_NEXT_COMM, next->name.at, kymo_cursor_left(&next->name));
    kymo_proto_uint(out, PB_SWITCH_NEXT_PID, next->tid);
    kymo_proto_uint(out, PB_SWITCH_NEXT_PRIO, next->priority);
    kymo_proto_end(out, payload);
    kymo_proto_end(out, event);
}

void kymo_cut_release_switches(struct kymo_cut *cut)
{
    struct kymo_buffer *out = &cut->writer.packets;
    KYMO_ARRAY_FOREACH(cpu, &cut->cpus) {
        if (!cpu->holds_switch)
            continue;
        cpu->holds_switch = false;
        struct kymo_cursor name =
            kymo_cursor_over(cpu->held_name, strnlen(cpu->held_name, sizeof(cpu->held_name)));
        size_t packet = kymo_packet_begin(&cut->writer, KYMO_SEQUENCE_PLAIN, 0);
        size_t bundle = kymo_proto_begin(out, PB_PACKET_FTRACE_EVENTS);
        kymo_proto_uint(out, PB_BUNDLE_CPU, (uint64_t)(cpu - cut->cpus.items));
        write_full_switch(
            out, &(struct kymo_cut_switch){ .time_ns = cut->from_ns,
                                            .next = { cpu->held_tid, cpu->held_priority, name },
                                            .previous = idle_task() });
        kymo_proto_end(out, bundle);
        kymo_packet_end(&cut->writer, packet);
    }
}

static void hold(struct kymo_cut_cpu *cpu, const struct kymo_cut_task *task)
{
    cpu->holds_switch = true;
    cpu->held_tid = task->tid;
    cpu->held_priority = task->priority;
    memset(cpu->held_name, 0, sizeof(cpu->held_name));
    if (task->name.at)
        memcpy(cpu->held_name, task->name.at,
               KYMO_MIN(kymo_cursor_left(&task->name), sizeof(cpu->held_name)));
}

static int by_time(const void *left, const void *right)
{
    const struct kymo_cut_switch *a = left, *b = right;
    return a->time_ns != b->time_ns ? KYMO_COMPARE(a->time_ns, b->time_ns)
                                    : KYMO_COMPARE(a->order, b->order);
}

/* A compact switch says who left only through the one before, so each CPU's first is kept. */
static void cut_switches(struct kymo_cut *cut, struct kymo_cut_cpu *cpu)
{
    uint64_t last_ns = 0;
    KYMO_ARRAY_FOREACH(change, &cut->switches) {
        if (change->time_ns > cut->to_ns)
            break;
        if (!kymo_cut_has_tid(cut, change->next.tid))
            change->next = idle_task();
        if (change->is_full && !kymo_cut_has_tid(cut, change->previous.tid))
            change->previous = idle_task();
        bool matters = !cut->is_narrowed || !cpu->has_switched || cpu->is_busy ||
                       change->next.tid || change->previous.tid;
        if (cut->is_narrowed && cpu->has_switched && !cpu->is_busy && !change->previous.tid)
            change->state = 0;
        bool replaces_held = cpu->holds_switch && change->time_ns == cut->from_ns;
        cpu->has_switched = true;
        cpu->is_busy = change->next.tid;
        if (change->time_ns < cut->from_ns || replaces_held) {
            hold(cpu, &change->next);
        } else if (matters && change->is_full) {
            write_full_switch(&cut->writer.packets, change);
        } else if (matters) {
            put_cell(cut, PB_COMPACT_SWITCH_TIMESTAMP, change->time_ns - last_ns);
            put_cell(cut, PB_COMPACT_SWITCH_PREV_STATE, change->state);
            put_cell(cut, PB_COMPACT_SWITCH_NEXT_PID, change->next.tid);
            put_cell(cut, PB_COMPACT_SWITCH_NEXT_PRIO, change->next.priority);
            put_name(cut, PB_COMPACT_SWITCH_NEXT_COMM, change->next.name);
            last_ns = change->time_ns;
        }
    }
}

static void gather_compact_switches(struct kymo_cut *cut, columns_read in)
{
    for (uint64_t time_ns = 0; kymo_cursor_left(&in[PB_COMPACT_SWITCH_TIMESTAMP]);) {
        time_ns += kymo_cursor_varint(&in[PB_COMPACT_SWITCH_TIMESTAMP]);
        struct kymo_cut_switch change = {
            .time_ns = time_ns,
            .next = { kymo_cursor_varint(&in[PB_COMPACT_SWITCH_NEXT_PID]),
                      kymo_cursor_varint(&in[PB_COMPACT_SWITCH_NEXT_PRIO]),
                      read_name(cut, &in[PB_COMPACT_SWITCH_NEXT_COMM]) },
            .state = kymo_cursor_varint(&in[PB_COMPACT_SWITCH_PREV_STATE]),
            .order = (uint32_t)cut->switches.count,
        };
        if (in[PB_COMPACT_SWITCH_NEXT_PID].failed ||
            !kymo_cut_check(cut, KYMO_ARRAY_PUSH(&cut->switches, change)))
            return;
    }
}

static void cut_wakings(struct kymo_cut *cut, columns_read in)
{
    static const unsigned copied[] = { PB_COMPACT_WAKING_TARGET_CPU, PB_COMPACT_WAKING_PRIO,
                                       PB_COMPACT_WAKING_FLAGS };
    for (uint64_t time_ns = 0, last_ns = 0; kymo_cursor_left(&in[PB_COMPACT_WAKING_TIMESTAMP]);) {
        time_ns += kymo_cursor_varint(&in[PB_COMPACT_WAKING_TIMESTAMP]);
        uint64_t tid = kymo_cursor_varint(&in[PB_COMPACT_WAKING_PID]);
        struct kymo_cursor name = read_name(cut, &in[PB_COMPACT_WAKING_COMM]);
        bool wanted = kymo_cut_has_time(cut, time_ns) && kymo_cut_has_tid(cut, tid);
        for (size_t i = 0; i < KYMO_COUNT(copied); i++) {
            uint64_t value = kymo_cursor_varint(&in[copied[i]]);
            if (wanted && !in[copied[i]].failed)
                put_cell(cut, copied[i], value);
        }
        if (wanted) {
            put_cell(cut, PB_COMPACT_WAKING_TIMESTAMP, time_ns - last_ns);
            put_cell(cut, PB_COMPACT_WAKING_PID, tid);
            put_name(cut, PB_COMPACT_WAKING_COMM, name);
            last_ns = time_ns;
        }
    }
}

static void write_columns(struct kymo_cut *cut)
{
    struct kymo_buffer *out = &cut->writer.packets;
    if (!cut->names_written.starts.count)
        return;
    size_t compact = kymo_proto_begin(out, PB_BUNDLE_COMPACT_SCHED);
    for (uint32_t id = 1; id <= cut->names_written.starts.count; id++) {
        size_t size;
        const char *name = kymo_intern_get(&cut->names_written, id, &size);
        kymo_proto_bytes(out, PB_COMPACT_INTERN_TABLE, name, size);
    }
    for (uint32_t column = 0; column < KYMO_COUNT(cut->columns); column++) {
        if (cut->columns[column].size)
            kymo_proto_bytes(out, column, cut->columns[column].data, cut->columns[column].size);
        cut->columns[column].size = 0;
    }
    kymo_proto_end(out, compact);
    kymo_intern_deinit(&cut->names_written);
}

static void gather_full_switch(struct kymo_cut *cut, uint64_t time_ns, struct kymo_cursor bytes)
{
    struct kymo_wire_message message = kymo_wire_parse(bytes);
    const struct kymo_wire_field *at = message.at;
    struct kymo_cut_switch change = {
        .time_ns = time_ns,
        .next = { at[PB_SWITCH_NEXT_PID].value, at[PB_SWITCH_NEXT_PRIO].value,
                  at[PB_SWITCH_NEXT_COMM].bytes },
        .previous = { at[PB_SWITCH_PREV_PID].value, at[PB_SWITCH_PREV_PRIO].value,
                      at[PB_SWITCH_PREV_COMM].bytes },
        .state = at[PB_SWITCH_PREV_STATE].value,
        .order = (uint32_t)cut->switches.count,
        .is_full = true,
    };
    kymo_cut_check(cut, KYMO_ARRAY_PUSH(&cut->switches, change));
}

/* Whether to copy the event. A switch is gathered instead. */
static bool sift_event(struct kymo_cut *cut, struct kymo_cursor event)
{
    uint64_t time_ns = 0, tid = 0;
    struct kymo_wire_field payload = { 0 };
    KYMO_WIRE_FOREACH(field, &event) {
        if (field.number == PB_FTRACE_TIMESTAMP)
            time_ns = field.value;
        else if (field.number == PB_FTRACE_PID)
            tid = field.value;
        else if (field.bytes.at)
            payload = field;
    }
    if (payload.number == PB_FTRACE_SCHED_SWITCH) {
        gather_full_switch(cut, time_ns, payload.bytes);
        return false;
    }
    /* These are about another thread than the one that they happen in. */
    if (payload.number == PB_FTRACE_SCHED_WAKING)
        tid = kymo_wire_parse(payload.bytes).at[RD_WAKING_PID].value;
    else if (payload.number == PB_FTRACE_TASK_NEWTASK)
        tid = kymo_wire_parse(payload.bytes).at[RD_NEWTASK_PID].value;
    else if (payload.number == RD_FTRACE_MARK_VICTIM)
        tid = kymo_wire_parse(payload.bytes).at[RD_VICTIM_PID].value;
    return kymo_cut_has_time(cut, time_ns) && kymo_cut_has_tid(cut, tid);
}

static void read_columns(struct kymo_cut *cut, struct kymo_cursor compact, columns_read in)
{
    KYMO_WIRE_FOREACH(field, &compact) {
        if (field.number == PB_COMPACT_INTERN_TABLE)
            kymo_cut_check(cut, KYMO_ARRAY_PUSH(&cut->names_read, shortened(field.bytes)));
        else if (field.number < KYMO_COUNT(cut->columns))
            in[field.number] = field.bytes;
    }
}

bool kymo_cut_bundle(struct kymo_cut *cut, struct kymo_cursor bundle)
{
    struct kymo_buffer *out = &cut->writer.packets;
    columns_read in = { 0 };
    uint64_t index = CPU_LIMIT;
    bool wanted = false;
    const uint8_t *start;
    cut->switches.count = cut->names_read.count = 0;
    KYMO_CUT_FOREACH(field, start, &bundle)
    {
        if (field.number == PB_BUNDLE_CPU)
            index = field.value;
        if (field.number == PB_BUNDLE_COMPACT_SCHED) {
            read_columns(cut, field.bytes, in);
        } else if (field.number == PB_BUNDLE_EVENT ? sift_event(cut, field.bytes)
                                                   : field.number != BUNDLE_PREVIOUS_END) {
            kymo_cut_copy(cut, start, &bundle);
            wanted |= field.number == PB_BUNDLE_EVENT || field.number == BUNDLE_DESCRIPTORS;
        }
    }
    if (index >= CPU_LIMIT)
        return false;
    struct kymo_cut_cpu *cpu = KYMO_ARRAY_SLOT(&cut->cpus, index);
    if (!kymo_cut_check(cut, cpu))
        return false;

    size_t full_count = cut->switches.count, size = out->size;
    gather_compact_switches(cut, in);
    if (full_count && cut->switches.count > full_count &&
        by_time(&cut->switches.items[full_count - 1], &cut->switches.items[full_count]) > 0)
        KYMO_ARRAY_SORT(&cut->switches, by_time);
    cut_switches(cut, cpu);
    cut_wakings(cut, in);
    write_columns(cut);
    return wanted || out->size != size;
}
