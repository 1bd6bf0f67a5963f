/* Decodes track descriptors, and the slices, instants and counter values on tracks. */
#include "base/clock.h"
#include "trace/reader/decoder.h"

struct kymo_decoded_track *kymo_decoder_track(struct kymo_decoder *decoder, uint64_t uuid)
{
    struct kymo_decoded_track *track = kymo_map_get(&decoder->tracks, uuid);
    if (track)
        return track;
    track = kymo_decoder_new_track(decoder);
    if (track) {
        track->shown.uuid = uuid;
        kymo_decoder_check(decoder, kymo_map_put(&decoder->tracks, uuid, track));
    }
    return track;
}

void kymo_decode_descriptor(struct kymo_decoder *decoder, uint64_t time_ns, bool has_time,
                            struct kymo_cursor bytes)
{
    struct kymo_wire_message fields = kymo_wire_parse(bytes);
    struct kymo_decoded_track *track = kymo_decoder_track(decoder, fields.at[PB_TRACK_UUID].value);
    if (!track)
        return;
    track->parent_uuid = fields.at[PB_TRACK_PARENT_UUID].value;
    kymo_string_id name = kymo_decoder_intern(
        decoder,
        fields.at[fields.at[PB_TRACK_NAME].number ? PB_TRACK_NAME : RD_TRACK_STATIC_NAME].bytes);
    if (name)
        track->shown.name = name;

    struct kymo_wire_message counter = kymo_wire_parse(fields.at[PB_TRACK_COUNTER].bytes);
    track->is_incremental = counter.at[RD_COUNTER_IS_INCREMENTAL].value;
    track->multiplier = (double)KYMO_MAX(counter.at[RD_COUNTER_MULTIPLIER].value, 1);

    bool is_thread = fields.at[PB_TRACK_THREAD].number;
    if (!is_thread && !fields.at[PB_TRACK_PROCESS].number)
        return;
    struct kymo_wire_message task =
        kymo_wire_parse(fields.at[is_thread ? PB_TRACK_THREAD : PB_TRACK_PROCESS].bytes);
    track->pid = (pid_t)task.at[is_thread ? PB_TRACK_THREAD_PID : PB_TRACK_PROCESS_PID].value;
    track->tid = is_thread ? (pid_t)task.at[PB_TRACK_THREAD_TID].value : 0;
    name = kymo_decoder_intern(
        decoder, task.at[is_thread ? PB_TRACK_THREAD_NAME : PB_TRACK_PROCESS_NAME].bytes);
    KYMO_DECODER_PUSH(decoder, &track->descriptors, time_ns, KYMO_QUEUED_DESCRIBE, name, has_time);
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
    const char *name = field->number == PB_EVENT_FLOW ? "flow" : "terminating_flow";
    struct kymo_argument flow = { .name = kymo_trace_intern_text(decoder->trace, name),
                                  .type = KYMO_ARGUMENT_UINT,
                                  .bits = field->value };
    kymo_arguments_append(&decoder->scratch, &flow);
}

static void push_counter(struct kymo_decoder *decoder, struct kymo_decoded_track *track,
                         uint64_t time_ns, double value)
{
    value *= track->multiplier;
    if (track->is_incremental)
        value = track->sum += value;
    uint64_t bits;
    memcpy(&bits, &value, sizeof(bits));
    /* Round numbers end in zeros, which this moves to where a varint drops them. */
    KYMO_DECODER_PUSH(decoder, &track->events, time_ns, KYMO_QUEUED_COUNTER,
                      __builtin_bswap64(bits));
}

/* The type of an event in the older form that Chromium still writes; pushes a whole slice's end. */
static uint64_t decode_legacy(struct kymo_decoder *decoder, struct kymo_decoded_track *track,
                              uint64_t time_ns, struct kymo_cursor bytes)
{
    struct kymo_wire_message legacy = kymo_wire_parse(bytes);
    switch (legacy.at[RD_LEGACY_PHASE].value) {
    case 'X':
        if (!legacy.at[RD_LEGACY_DURATION_US].value)
            return PB_TYPE_INSTANT;
        time_ns += legacy.at[RD_LEGACY_DURATION_US].value * KYMO_MICROSECOND;
        /* Otherwise this end could close the next slice, if that begins at the same moment. */
        track->early_ends.goes_first = true;
        KYMO_DECODER_PUSH(decoder, &track->early_ends, time_ns, KYMO_QUEUED_EARLY_END, 0);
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
                                                                   struct kymo_decoded_track *track,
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
    struct kymo_decoded_track *track = sequence->default_track;
    struct kymo_cursor bytes = { at, end, false }, legacy = { 0 };
    uint64_t type = 0, name = 0, category = 0, stack = 0, arguments = 0;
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
        else if (field.number == PB_EVENT_ANNOTATION && arguments++ < KYMO_TRACE_ARGUMENTS_LIMIT)
            decode_annotation(decoder, sequence, field.bytes);
        else if (field.number == PB_EVENT_NAME)
            name = kymo_decoder_intern(decoder, field.bytes);
        else if (field.number == PB_EVENT_CATEGORY && !category)
            category = kymo_decoder_intern(decoder, field.bytes);
        else if (field.number == PB_EVENT_COUNTER_VALUE)
            value = (double)(int64_t)field.value;
        else if (field.number == PB_EVENT_COUNTER_DOUBLE)
            memcpy(&value, &field.value, sizeof(value));
        else if (field.number == PB_EVENT_FLOW || field.number == PB_EVENT_TERMINATING_FLOW)
            append_flow(decoder, &field);
        else if (field.number == RD_EVENT_CALLSTACK_IID)
            stack = kymo_sequence_lookup(sequence, PB_INTERNED_CALLSTACK, field.value);
        else if (field.number == RD_EVENT_LEGACY)
            legacy = field.bytes;
    }
    bytes.failed |= arguments > KYMO_TRACE_ARGUMENTS_LIMIT;
    decoder->is_kymos |= category == decoder->recorder_category;
    track = track ? track : kymo_decoder_track(decoder, 0);
    if (track && !type && !bytes.failed)
        type = decode_legacy(decoder, track, time_ns, legacy);
    if (!track || bytes.failed || !type || type > PB_TYPE_COUNTER) {
        decoder->trace->skipped_events++;
    } else if (type == PB_TYPE_COUNTER) {
        push_counter(decoder, track, time_ns, value);
    } else {
        struct kymo_queued record = { .time_ns = time_ns,
                                      .kind = KYMO_QUEUED_BEGIN + (unsigned)(type - PB_TYPE_BEGIN),
                                      .fields = { name, category, stack } };
        push_slice_event(decoder, track, &record);
    }
}

/* Perfetto's own mark of a trigger reads like kymo's, under another name. */
void kymo_decode_trigger(struct kymo_decoder *decoder, uint64_t time_ns, struct kymo_cursor bytes)
{
    struct kymo_decoded_track *track = kymo_decoder_track(decoder, 0);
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
