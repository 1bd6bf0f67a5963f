/* Writes records as track events. */
#include "base/text.h"
#include "sources/spans/encoder.h"

/* Records encoded between two checks for room. */
#define BATCH_RECORDS ((size_t)512)
/* A byte of text can become three. */
#define EVENT_BYTES_MAX (3 * sizeof(uint64_t) * KYMO_PAYLOAD_WORDS_MAX + KYMO_KIB)

static uint64_t lane_key(const struct kymo_shown_lane *lane, uint32_t head)
{
    return (uint64_t)lane->generation << 32 | head;
}

static uint8_t *put_string(struct kymo_span_encoder *encoder, uint8_t *at, uint32_t name_id,
                           struct kymo_text text)
{
    if (kymo_text_ascii_size(text.bytes, text.size) < text.size) {
        encoder->text.size = 0;
        kymo_text_append_utf8(&encoder->text, text.bytes, text.size);
        if (encoder->text.failed) {
            kymo_writer_out_of_memory(encoder->encoding->writer);
            return at;
        }
        text = (struct kymo_text){ encoder->text.data, encoder->text.size };
    }
    size_t size = 2 + kymo_varint_size(name_id) + kymo_varint_size(text.size) + text.size;
    at = kymo_proto_put_length(at, PB_EVENT_ANNOTATION, size);
    at = kymo_proto_put_uint(at, PB_ANNOTATION_NAME_IID, name_id);
    return mempcpy(kymo_proto_put_length(at, PB_ANNOTATION_STRING, text.size), text.bytes,
                   text.size);
}

static uint8_t *put_number(uint8_t *at, uint32_t name_id, const struct kymo_parsed_arg *arg)
{
    uint8_t *start = kymo_proto_put_length(at, PB_EVENT_ANNOTATION, 0);
    at = kymo_proto_put_uint(start, PB_ANNOTATION_NAME_IID, name_id);
    if (arg->type == KYMO_ARG_INT)
        at = kymo_proto_put_uint(at, PB_ANNOTATION_INT, arg->bits);
    else if (arg->type == KYMO_ARG_DOUBLE)
        at = kymo_proto_put_fixed64(at, PB_ANNOTATION_DOUBLE, arg->bits);
    else
        at = kymo_proto_put_uint(at, PB_ANNOTATION_UINT, arg->bits);
    start[-1] = (uint8_t)(at - start);
    return at;
}

static inline uint8_t *put_args(struct kymo_span_encoder *encoder, uint8_t *at,
                                const struct kymo_form *form)
{
    for (size_t i = 0; i < form->event.count; i++) {
        const struct kymo_parsed_arg *arg = &form->event.args[i];
        if (arg->type == KYMO_ARG_STRING)
            at = put_string(encoder, at, form->arg_names[i], arg->text);
        else if (kymo_arg_is_annotation(arg))
            at = put_number(at, form->arg_names[i], arg);
        else if (arg->type == KYMO_ARG_FLOW)
            at = kymo_proto_put_fixed64(at, PB_EVENT_FLOW, arg->bits);
        else if (arg->type == KYMO_ARG_FLOW_END)
            at = kymo_proto_put_fixed64(at, PB_EVENT_TERMINATING_FLOW, arg->bits);
    }
    return at;
}

static inline uint8_t *put_counter(uint8_t *at, const struct kymo_form *form)
{
    const struct kymo_parsed_arg *value = form->event.args;
    at = kymo_proto_put_uint(at, PB_EVENT_TRACK_UUID, form->counter_uuid);
    if (form->event.count && value->type == KYMO_ARG_DOUBLE)
        return kymo_proto_put_fixed64(at, PB_EVENT_COUNTER_DOUBLE, value->bits);
    return kymo_proto_put_uint(at, PB_EVENT_COUNTER_VALUE,
                               form->event.count && value->type <= KYMO_ARG_UINT ? value->bits : 0);
}

/* An annotation of kymo's own, whose name is short. */
static uint8_t *put_mark(uint8_t *at, const char *name, uint64_t value)
{
    uint8_t *start = kymo_proto_put_length(at, PB_EVENT_ANNOTATION, 0);
    size_t size = strlen(name);
    at = mempcpy(kymo_proto_put_length(start, PB_ANNOTATION_NAME, size), name, size);
    at = kymo_proto_put_uint(at, PB_ANNOTATION_INT, value);
    start[-1] = (uint8_t)(at - start);
    return at;
}

/* `mark` may be NULL. */
KYMO_ALWAYS_INLINE void write_event(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                                    struct kymo_form *form, uint64_t time_ns, const char *mark,
                                    uint64_t mark_value)
{
    bool is_async = form->kind == KYMO_EVENT_ASYNC_BEGIN || form->kind == KYMO_EVENT_ASYNC_END;
    uint64_t uuid = is_async ? kymo_form_async_track(encoder, form) : 0;
    struct kymo_open_event open;
    uint8_t *at =
        kymo_sequence_begin_event(&lane->sequence, &form->stamp, time_ns, EVENT_BYTES_MAX, &open);
    if (!at)
        return;
    if (is_async)
        at = kymo_proto_put_uint(at, PB_EVENT_TRACK_UUID, uuid);
    at = form->kind == KYMO_EVENT_COUNTER ? put_counter(at, form) : put_args(encoder, at, form);
    kymo_sequence_end_event(&lane->sequence, open, mark ? put_mark(at, mark, mark_value) : at);
}

static void write_rare_event(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                             struct kymo_form *form, uint64_t time_ns, const char *mark,
                             uint64_t mark_value)
{
    write_event(encoder, lane, form, time_ns, mark, mark_value);
}

/* Leaves the event's large arrays alone. */
static void init_end(const struct kymo_shown_lane *lane, struct kymo_form *form)
{
    form->kind = KYMO_EVENT_END;
    form->event.count = 0;
    kymo_stamp_init(&form->stamp, &lane->sequence, PB_TYPE_END, 0, 0);
}

void kymo_encode_cuts(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                      uint64_t count, uint64_t time_ns, const char *mark)
{
    struct kymo_form form;
    init_end(lane, &form);
    for (; count; count--)
        write_rare_event(encoder, lane, &form, time_ns, mark, 1);
}

static void write_trigger(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                          const uint64_t *record, uint64_t time_ns)
{
    struct kymo_form form = {
        .kind = KYMO_EVENT_INSTANT,
        .event.name = kymo_text_of("kymo_trigger"),
        .event.count = 1,
        .event.args = { { KYMO_ARG_STRING, kymo_text_of("reason"), kymo_note_text(record), 0 } },
    };
    kymo_form_fill(encoder, lane, &form, false);
    write_rare_event(encoder, lane, &form, time_ns, NULL, 0);
}

/* The form of a record, good until the next call. */
static inline struct kymo_form *form_of(struct kymo_span_encoder *encoder,
                                        struct kymo_shown_lane *lane, const uint64_t *record)
{
    uint32_t site = kymo_record_site(*record);
    uint32_t head = kymo_record_head(kymo_record_kind(*record), site, 0);
    struct kymo_form *form = &encoder->forms[kymo_head_slot(head, KYMO_FORMS)];
    bool is_sound = form->key == lane_key(lane, head) && kymo_record_reparse(record, &form->event);
    if (is_sound && !form->event.has_own_name)
        return form;
    if (is_sound)
        kymo_form_fill(encoder, lane, form, true);
    else if (kymo_record_kind(*record) == KYMO_EVENT_END)
        init_end(lane, form);
    else
        is_sound = kymo_form_init(encoder, lane, form, record);
    form->key = site && is_sound ? lane_key(lane, head) : 0;
    return form;
}

static struct kymo_cached_stamp *stamp_slot(struct kymo_span_encoder *encoder, uint32_t head)
{
    return &encoder->stamps[kymo_head_slot(head, KYMO_STAMPS)];
}

/* Writes any record, and remembers how to write a plain one faster next time. */
static inline void write_record(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                                const uint64_t *record, uint64_t *base)
{
    uint32_t kind = kymo_record_kind(*record);
    uint64_t time_ns = kymo_span_block_time(encoder->block, *base + (*record >> 32));
    if (kind != KYMO_RECORD_NOTE && kind != KYMO_HIDDEN_BEGIN_) {
        struct kymo_form *form = form_of(encoder, lane, record);
        write_event(encoder, lane, form, time_ns, NULL, 0);
        if (kind <= KYMO_EVENT_INSTANT && !kymo_record_payload_words(*record))
            *stamp_slot(encoder, (uint32_t)*record) =
                (struct kymo_cached_stamp){ lane_key(lane, (uint32_t)*record), form->stamp };
    } else if (kymo_record_is_note(*record, KYMO_NOTE_BASE)) {
        *base = record[1];
    } else if (kymo_record_is_note(*record, KYMO_NOTE_CLOSED)) {
        kymo_encode_cuts(encoder, lane, *record >> 32, 0, "kymo.end_lost");
    } else if (kymo_record_is_note(*record, KYMO_NOTE_TRIGGER)) {
        write_trigger(encoder, lane, record, time_ns);
    }
}

/* Writes records that have a stamp and lie on one line of the clock, up to the first other one. */
static inline const uint64_t *write_stamped(struct kymo_span_encoder *encoder,
                                            struct kymo_shown_lane *lane, const uint64_t *record,
                                            const uint64_t *end, uint64_t base)
{
    const uint64_t generation = lane_key(lane, 0);
    if (stamp_slot(encoder, (uint32_t)*record)->key != (generation | (uint32_t)*record))
        return record;
    struct kymo_writer *writer = lane->sequence.writer;
    uint8_t *out = kymo_buffer_reserve(&writer->packets, BATCH_RECORDS * KYMO_STAMPED_MAX);
    if (!out)
        return end;
    const struct kymo_span_block *block = encoder->block;
    const struct kymo_tick_line line =
        *kymo_lines_find(block->lines, block->line_count, base + (*record >> 32));
    /* The newest line may stop just short of the last records. */
    const uint64_t length = line.ticks == block->lines[block->line_count - 1].ticks
                                ? 2 * line.length + KYMO_SECOND
                                : line.length;
    const uint64_t ceiling_ns = block->ceiling_ns;
    uint64_t last_ns = lane->sequence.time_ns;

    for (end = KYMO_MIN((size_t)(end - record), BATCH_RECORDS) + record; record < end; record++) {
        const struct kymo_cached_stamp *cached = stamp_slot(encoder, (uint32_t)*record);
        uint64_t ticks = base + (*record >> 32), time_ns = kymo_line_time(&line, ticks);
        if (cached->key != (generation | (uint32_t)*record) || ticks - line.ticks > length ||
            time_ns > ceiling_ns)
            break;
        time_ns = KYMO_MAX(time_ns, last_ns);
        out = kymo_stamp_put(out, &cached->stamp, time_ns - last_ns);
        last_ns = time_ns;
    }
    lane->sequence.time_ns = last_ns;
    kymo_buffer_advance_to(&writer->packets, out);
    kymo_writer_commit(writer);
    return record;
}

void kymo_encode_open_span(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                           const struct kymo_open_span *span, uint64_t by_ns)
{
    if (kymo_record_kind(span->record[0]) == KYMO_HIDDEN_BEGIN_)
        return;
    uint64_t time_ns = KYMO_MAX(span->began_ns, KYMO_MIN(encoder->encoding->from_ns, by_ns));
    time_ns = KYMO_MAX(time_ns, lane->sequence.time_ns);
    struct kymo_form form;
    kymo_form_init(encoder, lane, &form, span->record);
    write_rare_event(encoder, lane, &form, time_ns,
                     time_ns > span->began_ns ? "kymo.began_ns" : NULL, span->began_ns);
}

void kymo_encode_records(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                         const struct kymo_segment *segment)
{
    uint64_t base = segment->base;
    const uint64_t *end = encoder->block->words + segment->end;
    for (const uint64_t *at = encoder->block->words + segment->begin, *next; at < end; at = next) {
        next = write_stamped(encoder, lane, at, end, base);
        if (next == at) {
            write_record(encoder, lane, at, &base);
            next += kymo_record_words(*at);
        }
    }
}
