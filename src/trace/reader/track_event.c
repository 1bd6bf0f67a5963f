/* Decodes track descriptors, and the slices, instants and counter values on tracks. */
#include "base/clock.h"
#include "trace/reader/decoder.h"

static void describe_counter(struct kymo_track_extras *extras, struct kymo_cursor bytes)
{
    struct kymo_wire_message counter = kymo_wire_parse(bytes);
    extras->is_incremental = counter.at[RD_COUNTER_IS_INCREMENTAL].value;
    extras->multiplier = (double)KYMO_MAX(counter.at[RD_COUNTER_MULTIPLIER].value, 1);
}

/* Notes what the track has besides a name and a parent. */
static void describe_extras(struct kymo_decoder *decoder, struct kymo_track_extras *extras,
                            uint64_t time_ns, bool has_time, struct kymo_cursor bytes)
{
    struct kymo_wire_message fields = kymo_wire_parse(bytes);
    describe_counter(extras, fields.at[PB_TRACK_COUNTER].bytes);

    bool is_thread = fields.at[PB_TRACK_THREAD].number;
    if (!is_thread && !fields.at[PB_TRACK_PROCESS].number)
        return;
    struct kymo_wire_message task =
        kymo_wire_parse(fields.at[is_thread ? PB_TRACK_THREAD : PB_TRACK_PROCESS].bytes);
    extras->pid = (pid_t)task.at[is_thread ? PB_TRACK_THREAD_PID : PB_TRACK_PROCESS_PID].value;
    extras->tid = is_thread ? (pid_t)task.at[PB_TRACK_THREAD_TID].value : 0;
    kymo_string_id name = kymo_decoder_intern(
        decoder, task.at[is_thread ? PB_TRACK_THREAD_NAME : PB_TRACK_PROCESS_NAME].bytes);
    KYMO_DECODER_PUSH(decoder, &extras->descriptors, time_ns, KYMO_QUEUED_DESCRIBE, name, has_time);
}

/* The tracks of async spans come in runs of one name. */
static kymo_string_id intern_track_name(struct kymo_decoder *decoder, struct kymo_cursor text)
{
    if (!kymo_cursor_left(&text))
        return 0;
    size_t size = 0;
    kymo_string_id *last = &decoder->last_track_name;
    const char *known = *last ? kymo_intern_get(&decoder->trace->strings, *last, &size) : "";
    if (size != kymo_cursor_left(&text) || memcmp(known, text.at, size) != 0)
        *last = kymo_decoder_intern(decoder, text);
    return *last;
}

void kymo_decode_descriptor(struct kymo_decoder *decoder, uint64_t time_ns, bool has_time,
                            const uint8_t *at, const uint8_t *end)
{
    struct kymo_cursor bytes = { at, end, false }, text = { 0 };
    uint64_t uuid = 0, parent_uuid = 0;
    bool has_name = false, has_extras = false;
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_TRACK_UUID) {
            uuid = field.value;
        } else if (field.number == PB_TRACK_PARENT_UUID) {
            parent_uuid = field.value;
        } else if (field.number == PB_TRACK_NAME ||
                   (field.number == RD_TRACK_STATIC_NAME && !has_name)) {
            text = field.bytes;
            has_name = field.number == PB_TRACK_NAME;
        } else {
            has_extras |= field.number == PB_TRACK_THREAD || field.number == PB_TRACK_PROCESS ||
                          field.number == PB_TRACK_COUNTER;
        }
    }
    struct kymo_trace_track *track = kymo_decoder_track(decoder, uuid);
    if (!track)
        return;
    if (!track->is_bound)
        track->parent_uuid = parent_uuid;
    kymo_string_id name = intern_track_name(decoder, text);
    if (name)
        track->name = name;
    struct kymo_track_extras *extras =
        has_extras || track->has_extras ? kymo_decoder_extras(decoder, track) : NULL;
    if (extras)
        describe_extras(decoder, extras, time_ns, has_time, (struct kymo_cursor){ at, end, false });
}

/* False for a kind of value that has no flat form: a dictionary or an array. */
static bool decode_value(const struct kymo_sequence *sequence, const struct kymo_wire_field *field,
                         struct kymo_argument *argument)
{
    static const enum kymo_argument_type types[] = {
        [PB_ANNOTATION_BOOL] = KYMO_ARGUMENT_BOOL,
        [PB_ANNOTATION_UINT] = KYMO_ARGUMENT_UINT,
        [PB_ANNOTATION_INT] = KYMO_ARGUMENT_INT,
        [PB_ANNOTATION_DOUBLE] = KYMO_ARGUMENT_DOUBLE,
        [PB_ANNOTATION_STRING] = KYMO_ARGUMENT_TEXT,
        [PB_ANNOTATION_POINTER] = KYMO_ARGUMENT_POINTER,
    };
    if (field->number == PB_ANNOTATION_STRING_IID) {
        argument->type = KYMO_ARGUMENT_TEXT;
        argument->text_id =
            kymo_sequence_lookup(sequence, PB_INTERNED_ANNOTATION_STRING, field->value);
        return true;
    }
    if (field->number >= KYMO_COUNT(types))
        return false;
    argument->type = types[field->number];
    argument->bits = field->value;
    argument->text = (const char *)field->bytes.at;
    argument->text_size = kymo_cursor_left(&field->bytes);
    return true;
}

static void decode_annotation(struct kymo_decoder *decoder, const struct kymo_sequence *sequence,
                              struct kymo_cursor bytes)
{
    struct kymo_argument argument = { 0 };
    bool has_value = false;
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_ANNOTATION_NAME_IID)
            argument.name =
                kymo_sequence_lookup(sequence, PB_INTERNED_ANNOTATION_NAME, field.value);
        else if (field.number == PB_ANNOTATION_NAME)
            argument.name = kymo_decoder_intern(decoder, field.bytes);
        else
            has_value |= decode_value(sequence, &field, &argument);
    }
    if (argument.name == decoder->callstack || argument.name == decoder->waker_callstack)
        argument.bits = kymo_sequence_lookup(sequence, PB_INTERNED_CALLSTACK, argument.bits);
    if (has_value)
        kymo_arguments_append(&decoder->scratch, &argument);
}

static void append_flow(struct kymo_decoder *decoder, const struct kymo_wire_field *field)
{
    bool goes_on = field->number == PB_EVENT_FLOW;
    kymo_string_id *name = goes_on ? &decoder->flow : &decoder->terminating_flow;
    if (!*name)
        *name = kymo_trace_intern_text(decoder->trace, goes_on ? "flow" : "terminating_flow");
    struct kymo_argument flow = { .name = *name, .type = KYMO_ARGUMENT_UINT, .bits = field->value };
    kymo_arguments_append(&decoder->scratch, &flow);
}

static inline bool is_argument(const struct kymo_wire_field *field)
{
    return field->number == PB_EVENT_ANNOTATION || field->number == PB_EVENT_FLOW ||
           field->number == PB_EVENT_TERMINATING_FLOW;
}

/* Appends those among an event's fields to the scratch buffer. */
static void decode_arguments(struct kymo_decoder *decoder, const struct kymo_sequence *sequence,
                             const uint8_t *at, const uint8_t *end)
{
    struct kymo_cursor bytes = { at, end, false };
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_EVENT_ANNOTATION)
            decode_annotation(decoder, sequence, field.bytes);
        else if (is_argument(&field))
            append_flow(decoder, &field);
    }
}

static inline bool wants_arguments(const struct kymo_decoder *decoder, uint64_t type,
                                   uint64_t category)
{
    return !decoder->hooks.ignores_arguments || type == PB_TYPE_END ||
           category == decoder->wait_category || category == decoder->recorder_category;
}

static void push_counter(struct kymo_decoder *decoder, struct kymo_trace_track *track,
                         uint64_t time_ns, double value)
{
    struct kymo_track_extras *extras = kymo_decoder_find_extras(decoder, track);
    if (extras) {
        value *= extras->multiplier;
        if (extras->is_incremental)
            value = extras->sum += value;
    }
    uint64_t bits;
    memcpy(&bits, &value, sizeof(bits));
    /* Round numbers end in zeros, which this moves to where a varint drops them. */
    KYMO_DECODER_PUSH(decoder, &track->events, time_ns, KYMO_QUEUED_COUNTER,
                      __builtin_bswap64(bits));
}

/* The type of an event in the older form that Chromium still writes; pushes a whole slice's end. */
static uint64_t decode_legacy(struct kymo_decoder *decoder, struct kymo_trace_track *track,
                              uint64_t time_ns, struct kymo_cursor bytes)
{
    struct kymo_wire_message legacy = kymo_wire_parse(bytes);
    switch (legacy.at[RD_LEGACY_PHASE].value) {
    case 'X':
        if (!legacy.at[RD_LEGACY_DURATION_US].value)
            return PB_TYPE_INSTANT;
        time_ns += legacy.at[RD_LEGACY_DURATION_US].value * KYMO_MICROSECOND;
        /* Otherwise this end could close the next slice, if that begins at the same moment. */
        struct kymo_queued end = { time_ns, KYMO_QUEUED_EARLY_END, .goes_first = true };
        struct kymo_track_extras *extras = kymo_decoder_extras(decoder, track);
        if (extras)
            kymo_queue_push(&decoder->queue, &extras->early_ends, &end, 0);
        return PB_TYPE_BEGIN;
    case 'B':
        return PB_TYPE_BEGIN;
    case 'E':
        return PB_TYPE_END;
    case 'I':
    case 'i':
    case 'R':
        return PB_TYPE_INSTANT;
    default:
        return 0;
    }
}

static inline __attribute__((always_inline)) void push_slice_event(struct kymo_decoder *decoder,
                                                                   struct kymo_trace_track *track,
                                                                   struct kymo_queued *record)
{
    record->tail = kymo_cursor_over(decoder->scratch.data, decoder->scratch.size);
    if (record->kind == KYMO_QUEUED_END)
        kymo_queue_push(&decoder->queue, &track->events, record, 0);
    else if (!record->fields[2])
        kymo_queue_push(&decoder->queue, &track->events, record, 2);
    else
        kymo_queue_push(&decoder->queue, &track->events, record, 3);
}

void kymo_decode_track_event(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                             uint64_t time_ns, const uint8_t *at, const uint8_t *end)
{
    struct kymo_trace_track *track = sequence->default_track;
    struct kymo_cursor bytes = { at, end, false }, legacy = { 0 };
    uint64_t type = 0, name = 0, category = 0, stack = 0, annotations = 0;
    const uint8_t *arguments_end = NULL;
    double value = 0;
    decoder->scratch.size = 0;
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number == PB_EVENT_TYPE)
            type = field.value;
        else if (field.number == PB_EVENT_NAME_IID)
            name = kymo_sequence_lookup(sequence, PB_INTERNED_EVENT_NAME, field.value);
        else if (field.number == PB_EVENT_CATEGORY_IID && !category)
            category = kymo_sequence_lookup(sequence, PB_INTERNED_CATEGORY, field.value);
        else if (field.number == PB_EVENT_TRACK_UUID)
            track = kymo_decoder_track(decoder, field.value);
        else if (is_argument(&field))
            arguments_end = bytes.at;
        else if (field.number == PB_EVENT_NAME)
            name = kymo_decoder_intern(decoder, field.bytes);
        else if (field.number == PB_EVENT_CATEGORY && !category)
            category = kymo_decoder_intern(decoder, field.bytes);
        else if (field.number == PB_EVENT_COUNTER_VALUE)
            value = (double)(int64_t)field.value;
        else if (field.number == PB_EVENT_COUNTER_DOUBLE)
            memcpy(&value, &field.value, sizeof(value));
        else if (field.number == RD_EVENT_CALLSTACK_IID)
            stack = kymo_sequence_lookup(sequence, PB_INTERNED_CALLSTACK, field.value);
        else if (field.number == RD_EVENT_LEGACY)
            legacy = field.bytes;
        annotations += field.number == PB_EVENT_ANNOTATION;
    }
    bytes.failed |= annotations > KYMO_TRACE_ARGUMENTS_LIMIT;
    decoder->is_kymos |= category == decoder->recorder_category;
    track = track ? track : kymo_decoder_track(decoder, 0);
    if (track && !type && !bytes.failed)
        type = decode_legacy(decoder, track, time_ns, legacy);
    if (!track || bytes.failed || !type || type > PB_TYPE_COUNTER) {
        decoder->trace->skipped_events++;
    } else if (type == PB_TYPE_COUNTER) {
        push_counter(decoder, track, time_ns, value);
    } else {
        if (arguments_end && wants_arguments(decoder, type, category))
            decode_arguments(decoder, sequence, at, arguments_end);
        struct kymo_queued record = { .time_ns = time_ns,
                                      .kind = KYMO_QUEUED_BEGIN + (unsigned)(type - PB_TYPE_BEGIN),
                                      .fields = { name, category, stack } };
        push_slice_event(decoder, track, &record);
    }
}

/* Perfetto's own mark of a trigger reads like kymo's, under another name. */
void kymo_decode_trigger(struct kymo_decoder *decoder, uint64_t time_ns, struct kymo_cursor bytes)
{
    struct kymo_trace_track *track = kymo_decoder_track(decoder, 0);
    struct kymo_argument name = {
        .name = kymo_trace_intern_text(decoder->trace, "name"),
        .type = KYMO_ARGUMENT_TEXT,
        .text_id = kymo_decoder_intern(decoder, kymo_wire_parse(bytes).at[PB_TRIGGER_NAME].bytes),
    };
    decoder->scratch.size = 0;
    kymo_arguments_append(&decoder->scratch, &name);
    struct kymo_queued record = {
        .time_ns = time_ns,
        .kind = KYMO_QUEUED_INSTANT,
        .fields = { kymo_trace_intern_text(decoder->trace, "perfetto trigger"),
                    decoder->recorder_category },
    };
    if (track)
        push_slice_event(decoder, track, &record);
}
