/* Decodes bundles of kernel events. */
#include "trace/reader/decoder.h"

/* Tracepoints that open or close a stretch in which a thread frees memory instead of working. */
static const struct stall {
    const char *tracepoint, *name;
    uint32_t field;
    enum kymo_trace_event_kind kind;
} stalls[] = {
    { "mm_vmscan_direct_reclaim_begin", "direct reclaim", RD_FTRACE_DIRECT_RECLAIM_BEGIN,
      KYMO_READ_BEGIN },
    { "mm_vmscan_direct_reclaim_end", "", RD_FTRACE_DIRECT_RECLAIM_END, KYMO_READ_END },
    { "mm_vmscan_memcg_reclaim_begin", "cgroup reclaim", RD_FTRACE_MEMCG_RECLAIM_BEGIN,
      KYMO_READ_BEGIN },
    { "mm_vmscan_memcg_reclaim_end", "", RD_FTRACE_MEMCG_RECLAIM_END, KYMO_READ_END },
    { "mm_compaction_begin", "compaction", RD_FTRACE_COMPACTION_BEGIN, KYMO_READ_BEGIN },
    { "mm_compaction_end", "", RD_FTRACE_COMPACTION_END, KYMO_READ_END },
};

/* What every kernel event has. */
struct header {
    struct kymo_decoder *decoder;
    struct kymo_stream *stream;
    uint64_t time_ns, tid, flags;
};

#define PUSH(header, ...) \
    KYMO_DECODER_PUSH((header)->decoder, (header)->stream, (header)->time_ns, __VA_ARGS__)

struct kymo_decoded_cpu *kymo_decoder_cpu(struct kymo_decoder *decoder, uint64_t index)
{
    if (index >= KYMO_READER_CPU_LIMIT)
        return NULL;
    while (decoder->cpus.count <= index) {
        struct kymo_decoded_cpu *cpu =
            KYMO_ARRAY_RESERVE(&decoder->cpus, 1) ? calloc(1, sizeof(*cpu)) : NULL;
        if (!kymo_decoder_check(decoder, cpu))
            return NULL;
        cpu->index = (uint32_t)decoder->cpus.count;
        cpu->switches.cpu = cpu->wakings.cpu = cpu->events.cpu = cpu->samples.cpu = cpu;
        decoder->cpus.items[decoder->cpus.count++] = cpu;
    }
    return decoder->cpus.items[index];
}

/* Perfetto's daemons leave in events from before they had turned every tracepoint on. */
static bool is_too_early(const struct kymo_decoder *decoder, uint64_t time_ns)
{
    return time_ns < decoder->ftrace_from_ns && !decoder->keeps_early_ftrace;
}

static bool push_stall(const struct header *header, uint32_t field, const char *tracepoint)
{
    struct kymo_trace *trace = header->decoder->trace;
    for (const struct stall *stall = stalls; stall < stalls + KYMO_COUNT(stalls); stall++) {
        if (tracepoint ? strcmp(tracepoint, stall->tracepoint) == 0 : stall->field == field) {
            kymo_string_id name = kymo_trace_intern_text(trace, stall->name);
            kymo_string_id category = kymo_trace_intern_text(trace, KYMO_CATEGORY_RECLAIM);
            PUSH(header, KYMO_QUEUED_TRACEPOINT, header->tid, stall->kind, name, category);
            return true;
        }
    }
    return false;
}

/* Its arguments are in the decoder's scratch. */
static void push_instant(const struct header *header, kymo_string_id name)
{
    struct kymo_decoder *decoder = header->decoder;
    struct kymo_queued record = {
        .time_ns = header->time_ns,
        .kind = KYMO_QUEUED_TRACEPOINT,
        .fields = { header->tid, KYMO_READ_INSTANT, name,
                    kymo_trace_intern_text(decoder->trace, "ftrace") },
        .tail = kymo_cursor_over(decoder->scratch.data, decoder->scratch.size),
    };
    kymo_queue_push(&decoder->queue, header->stream, &record, 4);
}

static void decode_generic(const struct header *header, struct kymo_cursor bytes)
{
    struct kymo_decoder *decoder = header->decoder;
    kymo_string_id name = 0;
    decoder->scratch.size = 0;
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == RD_GENERIC_NAME)
            name = kymo_decoder_intern(decoder, field.bytes);
        if (field.number != RD_GENERIC_FIELD)
            continue;
        struct kymo_argument argument = { 0 };
        KYMO_WIRE_FOREACH(part, &field.bytes) {
            if (part.number == RD_GENERIC_FIELD_NAME) {
                argument.name = kymo_decoder_intern(decoder, part.bytes);
                continue;
            }
            argument.type = part.number == RD_GENERIC_FIELD_TEXT  ? KYMO_ARGUMENT_TEXT
                            : part.number == RD_GENERIC_FIELD_INT ? KYMO_ARGUMENT_INT
                                                                  : KYMO_ARGUMENT_UINT;
            argument.bits = part.value;
            argument.text = (const char *)part.bytes.at;
            argument.text_size = kymo_cursor_left(&part.bytes);
        }
        kymo_arguments_append(&decoder->scratch, &argument);
    }
    if (!push_stall(header, 0, kymo_trace_text(decoder->trace, name)))
        push_instant(header, name);
}

static void decode_victim(const struct header *header, uint64_t victim)
{
    struct kymo_decoder *decoder = header->decoder;
    struct kymo_argument pid = { .name = kymo_trace_intern_text(decoder->trace, "pid"),
                                 .bits = victim };
    decoder->scratch.size = 0;
    kymo_arguments_append(&decoder->scratch, &pid);
    push_instant(header, kymo_trace_intern_text(decoder->trace, "mark_victim"));
}

/* Lines written to trace_marker: "B|pid|name", "E|pid", "I|pid|name", and C, S, F with a value. */
static bool decode_marker(const struct header *header, struct kymo_cursor text)
{
    struct kymo_buffer *line = &header->decoder->scratch;
    line->size = 0;
    kymo_buffer_append(line, text.at, kymo_cursor_left(&text));
    const char *start = kymo_buffer_text(line);
    char phase = *start;
    if (!phase || !strchr("BEICSF", phase) || (start[1] != '|' && start[1] != '\n' && start[1]))
        return false;
    char *name;
    uint64_t pid = strtoull(start + 1 + (start[1] == '|'), &name, 10), value = 0;
    if (*name != '|' && phase != 'E')
        return false;
    name += *name == '|';
    size_t size = strcspn(name, strchr("CSF", phase) ? "|\n" : "\n");
    if (name[size] == '|')
        value = (uint64_t)strtoll(name + size + 1, NULL, 10);
    kymo_string_id id = kymo_trace_intern(header->decoder->trace, name, size);
    PUSH(header, KYMO_QUEUED_MARKER, header->tid, (uint64_t)phase, pid, id, value);
    return true;
}

static bool decode_rss(const struct header *header, const struct kymo_wire_field *at)
{
    static const char *const members[] = { "mem.rss.file", "mem.rss.anon", "mem.swap",
                                           "mem.rss.shmem" };
    if (at[RD_RSS_MEMBER].value >= KYMO_COUNT(members))
        return false;
    kymo_string_id name =
        kymo_trace_intern_text(header->decoder->trace, members[at[RD_RSS_MEMBER].value]);
    PUSH(header, KYMO_QUEUED_RSS, header->tid, name, at[RD_RSS_SIZE].value, at[RD_RSS_MM_ID].value,
         at[RD_RSS_IS_CURRENT].value || !at[RD_RSS_MM_ID].number);
    return true;
}

static void decode_switch(const struct header *header, const struct kymo_wire_field *at)
{
    kymo_string_id next = kymo_decoder_intern(header->decoder, at[PB_SWITCH_NEXT_COMM].bytes);
    kymo_string_id previous = kymo_decoder_intern(header->decoder, at[PB_SWITCH_PREV_COMM].bytes);
    PUSH(header, KYMO_QUEUED_SWITCH, at[PB_SWITCH_NEXT_PID].value, next,
         at[PB_SWITCH_PREV_STATE].value, at[PB_SWITCH_PREV_PID].value + 1, previous);
}

/* False for an event that the reader has no use for. */
static bool decode_payload(const struct header *header, const struct kymo_wire_field *payload)
{
    struct kymo_decoder *decoder = header->decoder;
    struct kymo_wire_message message = kymo_wire_parse(payload->bytes);
    const struct kymo_wire_field *at = message.at;
    kymo_string_id name;
    switch (payload->number) {
    case PB_FTRACE_SCHED_SWITCH:
        decode_switch(header, at);
        return true;
    case PB_FTRACE_SCHED_WAKING:
        name = kymo_decoder_intern(decoder, at[RD_WAKING_COMM].bytes);
        PUSH(header, KYMO_QUEUED_WAKING, at[RD_WAKING_PID].value, name, header->flags,
             header->tid + 1);
        return true;
    case PB_FTRACE_TASK_NEWTASK:
        name = kymo_decoder_intern(decoder, at[RD_NEWTASK_COMM].bytes);
        PUSH(header, KYMO_QUEUED_FORK, at[RD_NEWTASK_PID].value, name, header->tid,
             at[RD_NEWTASK_CLONE_FLAGS].value);
        return true;
    case PB_FTRACE_TASK_RENAME:
        name = kymo_decoder_intern(decoder, at[RD_RENAME_NEW_COMM].bytes);
        KYMO_DECODER_PUSH(decoder, &decoder->tasks, header->time_ns, KYMO_QUEUED_THREAD,
                          at[RD_RENAME_PID].value ? at[RD_RENAME_PID].value : header->tid, name);
        return true;
    case PB_FTRACE_SCHED_PROCESS_FREE: /* the thread's last switch has said as much */
        return true;
    case PB_FTRACE_PRINT:
        return decode_marker(header, at[RD_PRINT_TEXT].bytes);
    case RD_FTRACE_RSS_STAT:
        return decode_rss(header, at);
    case RD_FTRACE_MARK_VICTIM:
        decode_victim(header, at[RD_VICTIM_PID].value);
        return true;
    case PB_FTRACE_GENERIC:
        decode_generic(header, payload->bytes);
        return true;
    default:
        return push_stall(header, payload->number, NULL);
    }
}

static void decode_event(struct kymo_decoder *decoder, struct kymo_decoded_cpu *cpu,
                         struct kymo_cursor bytes)
{
    struct header header = { .decoder = decoder, .stream = &cpu->events.stream };
    struct kymo_wire_field payload = { 0 };
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_FTRACE_TIMESTAMP)
            header.time_ns = field.value;
        else if (field.number == PB_FTRACE_PID)
            header.tid = field.value;
        else if (field.number == RD_FTRACE_COMMON_FLAGS)
            header.flags = field.value;
        else
            payload = field;
    }
    if (!is_too_early(decoder, header.time_ns) &&
        (bytes.failed || !decode_payload(&header, &payload)))
        decoder->trace->skipped_events++;
}

/* Four columns of compact scheduling. Only the last may be empty. */
struct columns {
    struct kymo_cursor times, tids, comms, extras;
    uint64_t first_extra; /* bits to add to the first row */
};

static void decode_columns(struct kymo_decoder *decoder, struct kymo_stream *stream,
                           enum kymo_queued_kind kind, struct columns columns)
{
    uint64_t time_ns = 0;
    while (kymo_cursor_left(&columns.times)) {
        time_ns += kymo_cursor_varint(&columns.times);
        uint64_t tid = kymo_cursor_varint(&columns.tids), comm = kymo_cursor_varint(&columns.comms);
        uint64_t extra = kymo_cursor_varint(&columns.extras) | columns.first_extra;
        columns.first_extra = 0;
        if (columns.times.failed || columns.tids.failed || comm >= decoder->comms.count)
            decoder->trace->skipped_events++;
        else if (!is_too_early(decoder, time_ns))
            KYMO_DECODER_PUSH(decoder, stream, time_ns, kind, tid, decoder->comms.items[comm],
                              extra);
    }
    decoder->latest_ns = KYMO_MAX(decoder->latest_ns, time_ns);
}

static void decode_compact(struct kymo_decoder *decoder, struct kymo_decoded_cpu *cpu,
                           bool follows_loss, struct kymo_cursor bytes)
{
    struct kymo_cursor at[PB_COMPACT_WAKING_FLAGS + 1] = { 0 };
    decoder->comms.count = 0;
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_COMPACT_INTERN_TABLE)
            kymo_decoder_check(decoder, KYMO_ARRAY_PUSH(&decoder->comms,
                                                        kymo_decoder_intern(decoder, field.bytes)));
        else if (field.number < KYMO_COUNT(at))
            at[field.number] = field.bytes;
    }
    decode_columns(
        decoder, &cpu->switches.stream, KYMO_QUEUED_SWITCH,
        (struct columns){ at[PB_COMPACT_SWITCH_TIMESTAMP], at[PB_COMPACT_SWITCH_NEXT_PID],
                          at[PB_COMPACT_SWITCH_NEXT_COMM], at[PB_COMPACT_SWITCH_PREV_STATE],
                          follows_loss ? KYMO_TASK_UNSEEN : 0 });
    decode_columns(decoder, &cpu->wakings.stream, KYMO_QUEUED_WAKING,
                   (struct columns){ at[PB_COMPACT_WAKING_TIMESTAMP], at[PB_COMPACT_WAKING_PID],
                                     at[PB_COMPACT_WAKING_COMM], at[PB_COMPACT_WAKING_FLAGS], 0 });
}

void kymo_decode_ftrace(struct kymo_decoder *decoder, struct kymo_cursor bytes)
{
    struct kymo_wire_message bundle = kymo_wire_parse(bytes);
    struct kymo_decoded_cpu *cpu = kymo_decoder_cpu(decoder, bundle.at[PB_BUNDLE_CPU].value);
    if (!cpu || !bundle.at[PB_BUNDLE_CPU].number) {
        decoder->trace->unknown_packets++;
        return;
    }
    bool follows_loss = bundle.at[PB_BUNDLE_LOST_EVENTS].value;
    decoder->trace->gaps += follows_loss;
    decode_compact(decoder, cpu, follows_loss, bundle.at[PB_BUNDLE_COMPACT_SCHED].bytes);
    KYMO_WIRE_FOREACH(field, &bytes)
        if (field.number == PB_BUNDLE_EVENT)
            decode_event(decoder, cpu, field.bytes);
}
