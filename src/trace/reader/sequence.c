/* The state that packets of one sequence share: interned data, defaults and clocks. */
#include <limits.h>

#include "trace/reader/decoder.h"

void kymo_sequence_clear(struct kymo_sequence *sequence)
{
    kymo_map_deinit(&sequence->interned);
    sequence->default_clock = 0;
    sequence->default_track = NULL;
    sequence->timebase = (struct kymo_timebase){ 0 };
    sequence->has_state = true;
}

static void remember(struct kymo_decoder *decoder, struct kymo_sequence *sequence, unsigned table,
                     uint64_t iid, uint32_t id)
{
    uint64_t key = kymo_sequence_key(table, iid);
    if (id)
        kymo_decoder_check(decoder, kymo_map_put_number(&sequence->interned, key, id));
    else
        kymo_map_remove(&sequence->interned, key);
}

static kymo_string_id intern_scratch(struct kymo_decoder *decoder)
{
    return kymo_trace_intern(decoder->trace, decoder->scratch.data, decoder->scratch.size);
}

static kymo_string_id intern_hex(struct kymo_decoder *decoder, struct kymo_cursor bytes)
{
    decoder->scratch.size = 0;
    while (kymo_cursor_left(&bytes))
        kymo_buffer_printf(&decoder->scratch, "%02x", kymo_cursor_u8(&bytes));
    return intern_scratch(decoder);
}

static void decode_string(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                          const struct kymo_wire_field *entry)
{
    struct kymo_cursor bytes = entry->bytes, text = { 0 };
    uint64_t iid = 0;
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_INTERNED_IID)
            iid = field.value;
        else if (field.number == PB_INTERNED_TEXT)
            text = field.bytes;
    }
    kymo_string_id id =
        entry->number == PB_INTERNED_BUILD_ID ? intern_hex(decoder, text)
        : entry->number == PB_INTERNED_ANNOTATION_STRING
            ? kymo_trace_intern_value(decoder->trace, text.at, kymo_cursor_left(&text))
            : kymo_decoder_intern(decoder, text);
    remember(decoder, sequence, entry->number, iid, id);
}

/* Paths come in parts. Names in brackets, such as "[vdso]", have no leading slash. */
static kymo_string_id intern_path(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                                  struct kymo_cursor mapping)
{
    decoder->scratch.size = 0;
    KYMO_WIRE_FOREACH(field, &mapping) {
        if (field.number != PB_MAPPING_PATH || decoder->scratch.size > PATH_MAX)
            continue;
        const char *part = kymo_trace_text(
            decoder->trace, kymo_sequence_lookup(sequence, PB_INTERNED_MAPPING_PATH, field.value));
        bool bare = !*part || *part == '/' || (*part == '[' && !decoder->scratch.size);
        kymo_buffer_printf(&decoder->scratch, "%s%.*s", bare ? "" : "/", PATH_MAX, part);
    }
    return intern_scratch(decoder);
}

static void decode_mapping(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                           struct kymo_cursor bytes)
{
    struct kymo_wire_message fields = kymo_wire_parse(bytes);
    struct kymo_trace_frame mapping = {
        .file = intern_path(decoder, sequence, bytes),
        .build_id = kymo_sequence_lookup(sequence, PB_INTERNED_BUILD_ID,
                                         fields.at[PB_MAPPING_BUILD_ID].value),
    };
    const char *path = kymo_trace_text(decoder->trace, mapping.file), *base = basename(path);
    mapping.in_kernel =
        strncmp(base, "[kernel", strlen("[kernel")) == 0 || !strcmp(path, "/kernel");
    decoder->scratch.size = 0;
    kymo_buffer_printf(&decoder->scratch, *base == '[' ? "%s" : "[%s]", *base ? base : "unknown");
    mapping.function = intern_scratch(decoder);
    if (kymo_decoder_check(decoder, KYMO_ARRAY_PUSH(&decoder->mappings, mapping)))
        remember(decoder, sequence, PB_INTERNED_MAPPING, fields.at[PB_INTERNED_IID].value,
                 (uint32_t)decoder->mappings.count);
}

static kymo_string_id name_from_symbols(struct kymo_decoder *decoder,
                                        const struct kymo_trace_frame *frame)
{
    const struct kymo_read_hooks *hooks = &decoder->hooks;
    if (hooks->name_frame && frame->build_id &&
        hooks->name_frame(hooks->context, kymo_trace_text(decoder->trace, frame->build_id),
                          frame->address, &decoder->scratch))
        return intern_scratch(decoder);
    return 0;
}

static void decode_frame(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                         struct kymo_cursor bytes)
{
    struct kymo_wire_message fields = kymo_wire_parse(bytes);
    uint32_t mapping =
        kymo_sequence_lookup(sequence, PB_INTERNED_MAPPING, fields.at[PB_FRAME_MAPPING].value);
    struct kymo_trace_frame frame = { 0 };
    if (mapping)
        frame = decoder->mappings.items[mapping - 1];
    else
        frame.function = kymo_trace_intern_text(decoder->trace, "[unknown]");
    frame.address = fields.at[PB_FRAME_REL_PC].value;

    const struct kymo_wire_field *name_iid = &fields.at[PB_FRAME_FUNCTION_NAME];
    kymo_string_id name =
        name_iid->number
            ? kymo_sequence_lookup(sequence, PB_INTERNED_FUNCTION_NAME, name_iid->value)
            : 0;
    name = name ? name : name_from_symbols(decoder, &frame);
    if (name) {
        frame.function = name;
        frame.named = true;
    }
    remember(decoder, sequence, PB_INTERNED_FRAME, fields.at[PB_INTERNED_IID].value,
             kymo_trace_add_frame(decoder->trace, &frame) + 1);
}

static size_t name_size(const struct kymo_trace *trace, uint32_t frame)
{
    size_t size = 0;
    if (frame < trace->frames.count && trace->frames.items[frame].function)
        kymo_intern_get(&trace->strings, trace->frames.items[frame].function, &size);
    return size;
}

static void decode_callstack(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                             struct kymo_cursor bytes)
{
    uint64_t iid = 0;
    uint32_t frames[KYMO_TRACE_STACK_LIMIT]; /* a ring, since the innermost come last */
    size_t count = 0;
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_INTERNED_IID)
            iid = field.value;
        if (field.number != PB_CALLSTACK_FRAME)
            continue;
        do { /* the ids may be packed */
            uint64_t frame_iid = field.bytes.at ? kymo_cursor_varint(&field.bytes) : field.value;
            uint32_t frame = kymo_sequence_lookup(sequence, PB_INTERNED_FRAME, frame_iid);
            if (frame)
                frames[count++ % KYMO_COUNT(frames)] = frame - 1;
        } while (kymo_cursor_left(&field.bytes));
    }
    kymo_stack_id stack = 0;
    size_t first = count, names = 0;
    while (first && count - first < KYMO_COUNT(frames) &&
           (names += name_size(decoder->trace, frames[(first - 1) % KYMO_COUNT(frames)])) <=
               KYMO_TRACE_STACK_NAMES_LIMIT)
        first--;
    for (size_t i = first; i < count; i++)
        stack = kymo_trace_add_stack(decoder->trace, stack, frames[i % KYMO_COUNT(frames)]);
    remember(decoder, sequence, PB_INTERNED_CALLSTACK, iid, stack);
}

void kymo_decode_interned(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                          struct kymo_cursor bytes)
{
    struct kymo_cursor rest = bytes;
    KYMO_WIRE_FOREACH(entry, &rest) {
        switch (entry.number) {
        case PB_INTERNED_CATEGORY:
        case PB_INTERNED_EVENT_NAME:
        case PB_INTERNED_ANNOTATION_NAME:
        case PB_INTERNED_FUNCTION_NAME:
        case PB_INTERNED_BUILD_ID:
        case PB_INTERNED_MAPPING_PATH:
        case PB_INTERNED_ANNOTATION_STRING:
            decode_string(decoder, sequence, &entry);
            break;
        default:
            break;
        }
    }

    /* Each of these refers to those before it, which may come later in the message. */
    static const struct {
        uint32_t table;
        void (*decode)(struct kymo_decoder *, struct kymo_sequence *, struct kymo_cursor);
    } passes[] = {
        { PB_INTERNED_MAPPING, decode_mapping },
        { PB_INTERNED_FRAME, decode_frame },
        { PB_INTERNED_CALLSTACK, decode_callstack },
    };
    for (size_t i = 0; i < KYMO_COUNT(passes); i++) {
        rest = bytes;
        KYMO_WIRE_FOREACH(entry, &rest)
            if (entry.number == passes[i].table)
                passes[i].decode(decoder, sequence, entry.bytes);
    }
}

void kymo_decode_defaults(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                          struct kymo_cursor bytes)
{
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_DEFAULTS_TIMESTAMP_CLOCK)
            sequence->default_clock = (uint32_t)field.value;
        else if (field.number == PB_DEFAULTS_TRACK_EVENT)
            sequence->default_track = kymo_decoder_track(
                decoder, kymo_wire_parse(field.bytes).at[PB_EVENT_TRACK_UUID].value);
        else if (field.number == PB_DEFAULTS_PERF_SAMPLE)
            kymo_decode_sample_defaults(decoder, sequence, field.bytes);
    }
}

/* By the last snapshot at or before the time, or else by the first. */
static bool convert_builtin(struct kymo_decoder *decoder, uint64_t clock, uint64_t *time)
{
    if (!clock || clock == PB_CLOCK_BOOTTIME)
        return true;
    if (clock >= KYMO_BUILTIN_CLOCKS || !decoder->clocks[clock].count)
        return false;
    const struct kymo_clock_offset *offset = decoder->clocks[clock].items;
    for (size_t count = decoder->clocks[clock].count; count > 1; count -= count / 2)
        if (offset[count / 2].from <= *time)
            offset += count / 2;
    *time += offset->offset_ns;
    return true;
}

/* The sequence's clock with this id, or else a free slot, or else the last. */
static struct kymo_sequence_clock *sequence_clock(struct kymo_sequence *sequence, uint64_t id)
{
    struct kymo_sequence_clock *clock = sequence->clocks;
    while (clock->id && clock->id != id && clock < &sequence->clocks[KYMO_SEQUENCE_CLOCKS - 1])
        clock++;
    return clock;
}

bool kymo_decoder_convert_time(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                               uint32_t clock, uint64_t *time)
{
    if (clock < PB_CLOCK_FIRST_OF_SEQUENCE)
        return convert_builtin(decoder, clock, time);
    struct kymo_sequence_clock *own = sequence_clock(sequence, clock);
    if (own->id != clock)
        return false;
    own->last = own->is_incremental ? own->last + *time : *time;
    *time = own->last * own->unit_ns + own->offset_ns;
    return true;
}

/* When a snapshot was taken. A trace that never mentions CLOCK_BOOTTIME keeps its own clock. */
static uint64_t snapshot_time(struct kymo_decoder *decoder, struct kymo_cursor bytes)
{
    uint64_t best = 0;
    bool converted = false;
    KYMO_WIRE_FOREACH(field, &bytes) {
        struct kymo_wire_message clock = kymo_wire_parse(field.bytes);
        uint64_t id = clock.at[PB_CLOCK_ID].value, time = clock.at[PB_CLOCK_TIMESTAMP].value;
        if (id == PB_CLOCK_BOOTTIME)
            return time;
        if (id && id < KYMO_BUILTIN_CLOCKS && !converted) {
            converted = convert_builtin(decoder, id, &time);
            best = time;
        }
    }
    return best;
}

void kymo_decode_clocks(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                        struct kymo_cursor bytes)
{
    uint64_t now_ns = snapshot_time(decoder, bytes);
    KYMO_WIRE_FOREACH(field, &bytes) {
        struct kymo_wire_message clock = kymo_wire_parse(field.bytes);
        uint64_t id = clock.at[PB_CLOCK_ID].value, time = clock.at[PB_CLOCK_TIMESTAMP].value;
        uint64_t unit_ns = KYMO_MAX(clock.at[PB_CLOCK_UNIT_NS].value, 1);
        if (id >= PB_CLOCK_FIRST_OF_SEQUENCE) {
            *sequence_clock(sequence, id) = (struct kymo_sequence_clock){
                .id = (uint32_t)id,
                .is_incremental = clock.at[PB_CLOCK_IS_INCREMENTAL].value,
                .unit_ns = unit_ns,
                .last = time,
                .offset_ns = now_ns - time * unit_ns,
            };
        } else if (id && id < KYMO_BUILTIN_CLOCKS && id != PB_CLOCK_BOOTTIME) {
            __auto_type offsets = &decoder->clocks[id];
            struct kymo_clock_offset offset = { time, now_ns - time };
            if (!offsets->count || offsets->items[offsets->count - 1].from < time)
                kymo_decoder_check(decoder, KYMO_ARRAY_PUSH(offsets, offset));
        }
    }
}
