/* Writes records as track events. */
#include "sources/spans/encoder.h"

/* A byte of text can become three. */
#define EVENT_BYTES_MAX (3 * sizeof(uint64_t) * KYMO_PAYLOAD_WORDS_MAX + KYMO_KIB)
/* What is written between two checks for room, give or take an event. */
#define STRETCH_BYTES (8 * KYMO_KIB)

/*
 * Where a lane's next event goes, held apart from its writer so that it can stay in registers.
 * Nothing else may write between take_pen() and return_pen().
 */
struct pen {
    uint8_t *at;          /* NULL when out of memory */
    const uint8_t *limit; /* any event fits that starts before this */
    uint64_t time_ns;     /* of the last event */
};

KYMO_ALWAYS_INLINE struct pen take_pen(const struct kymo_shown_lane *lane)
{
    uint8_t *at = kymo_buffer_reserve(&lane->sequence.writer->packets,
                                      STRETCH_BYTES + KYMO_EVENT_OVERHEAD_MAX + EVENT_BYTES_MAX);
    return (struct pen){ at, at ? at + STRETCH_BYTES : NULL, lane->sequence.time_ns };
}

KYMO_ALWAYS_INLINE void return_pen(struct kymo_shown_lane *lane, struct pen pen)
{
    lane->sequence.time_ns = pen.time_ns;
    kymo_buffer_advance_to(&lane->sequence.writer->packets, pen.at);
    kymo_writer_commit(lane->sequence.writer);
}

KYMO_ALWAYS_INLINE void put_stamp(struct pen *pen, const struct kymo_stamp *stamp, uint64_t time_ns)
{
    time_ns = KYMO_MAX(time_ns, pen->time_ns);
    pen->at = kymo_stamp_put(pen->at, stamp, time_ns - pen->time_ns);
    pen->time_ns = time_ns;
}

/*
 * True if it made the lane's ids void. That also resets the lane's time, so call it only before
 * filling or updating the form of an event with a time of its own.
 */
static inline bool trim(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane)
{
    if (!kymo_sequence_trim(&lane->sequence))
        return false;
    lane->generation = ++encoder->last_generation;
    return true;
}

static uint64_t lane_key(const struct kymo_shown_lane *lane, uint32_t head)
{
    return (uint64_t)lane->generation << 32 | head;
}

static uint8_t *put_string(uint8_t *at, uint32_t name_id, struct kymo_text text)
{
    size_t size = kymo_proto_uint_size(PB_ANNOTATION_NAME_IID, name_id) +
                  kymo_proto_bytes_size(PB_ANNOTATION_STRING, text.size);
    at = kymo_proto_put_length(at, PB_EVENT_ANNOTATION, size);
    at = kymo_proto_put_uint(at, PB_ANNOTATION_NAME_IID, name_id);
    return kymo_proto_put_text(at, PB_ANNOTATION_STRING, text);
}

/* An annotation whose value is a number, or an interned string. */
static inline uint8_t *put_number(uint8_t *at, const struct kymo_form *form, size_t index)
{
    const struct kymo_parsed_arg *arg = &form->event.args[index];
    uint8_t *start = kymo_proto_put_length(at, PB_EVENT_ANNOTATION, 0);
    at = kymo_proto_put_uint(start, PB_ANNOTATION_NAME_IID, form->arg_names[index]);
    if (arg->type == KYMO_ARG_INT)
        at = kymo_proto_put_uint(at, PB_ANNOTATION_INT, arg->bits);
    else if (arg->type == KYMO_ARG_STRING)
        at = kymo_proto_put_uint(at, PB_ANNOTATION_STRING_IID, form->strings[index].id);
    else if (arg->type == KYMO_ARG_DOUBLE)
        at = kymo_proto_put_fixed64(at, PB_ANNOTATION_DOUBLE, arg->bits);
    else
        at = kymo_proto_put_uint(at, PB_ANNOTATION_UINT, arg->bits);
    start[-1] = (uint8_t)(at - start);
    return at;
}

KYMO_ALWAYS_INLINE uint8_t *put_args(struct kymo_writer *writer, uint8_t *at,
                                     const struct kymo_form *form)
{
    for (size_t i = 0; i < form->event.count; i++) {
        const struct kymo_parsed_arg *arg = &form->event.args[i];
        if (arg->type == KYMO_ARG_STRING && !form->strings[i].id)
            at = put_string(at, form->arg_names[i], kymo_writer_utf8(writer, arg->text));
        else if (kymo_arg_is_annotation(arg))
            at = put_number(at, form, i);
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
    if (form->event.count && value->type == KYMO_ARG_DOUBLE)
        return kymo_proto_put_fixed64(at, PB_EVENT_COUNTER_DOUBLE, value->bits);
    return kymo_proto_put_uint(at, PB_EVENT_COUNTER_VALUE,
                               form->event.count && value->type <= KYMO_ARG_UINT ? value->bits : 0);
}

/* An annotation of kymo's own, whose name is short. */
static uint8_t *put_mark(uint8_t *at, const char *name, uint64_t value)
{
    uint8_t *start = kymo_proto_put_length(at, PB_EVENT_ANNOTATION, 0);
    at = kymo_proto_put_text(start, PB_ANNOTATION_NAME, kymo_text_of(name));
    at = kymo_proto_put_uint(at, PB_ANNOTATION_INT, value);
    start[-1] = (uint8_t)(at - start);
    return at;
}

/* `mark` may be NULL. */
KYMO_ALWAYS_INLINE void put_event(struct kymo_writer *writer, struct pen *pen,
                                  const struct kymo_form *form, uint64_t time_ns, const char *mark,
                                  uint64_t mark_value)
{
    uint8_t *packet = pen->at;
    put_stamp(pen, &form->stamp, time_ns);
    uint8_t *at = pen->at, *fields = at - form->stamp.event_size;
    if (form->track_uuid)
        at = kymo_proto_put_uuid(at, PB_EVENT_TRACK_UUID, form->track_uuid);
    if (form->lacks_name && form->name.id)
        at = kymo_proto_put_uint(at, PB_EVENT_NAME_IID, form->name.id);
    else if (form->lacks_name)
        at = kymo_proto_put_text(at, PB_EVENT_NAME, kymo_writer_utf8(writer, form->event.name));
    at = form->kind == KYMO_EVENT_COUNTER ? put_counter(at, form) : put_args(writer, at, form);
    pen->at = kymo_stamp_extend(packet, fields, mark ? put_mark(at, mark, mark_value) : at);
}

static void write_rare_event(struct kymo_shown_lane *lane, const struct kymo_form *form,
                             uint64_t time_ns, const char *mark, uint64_t mark_value)
{
    struct pen pen = take_pen(lane);
    if (!pen.at)
        return;
    put_event(lane->sequence.writer, &pen, form, time_ns, mark, mark_value);
    return_pen(lane, pen);
}

/* Leaves the event's large arrays alone. */
static void init_end(const struct kymo_shown_lane *lane, struct kymo_form *form)
{
    form->kind = KYMO_EVENT_END;
    form->lacks_name = false;
    form->track_uuid = 0;
    form->event.count = 0;
    kymo_stamp_init(&form->stamp, &lane->sequence, PB_TYPE_END, 0, 0);
}

void kymo_encode_cuts(struct kymo_shown_lane *lane, uint64_t count, uint64_t time_ns,
                      const char *mark)
{
    struct kymo_form form;
    init_end(lane, &form);
    for (; count; count--)
        write_rare_event(lane, &form, time_ns, mark, 1);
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
    trim(encoder, lane);
    kymo_form_fill(encoder, lane, &form);
    write_rare_event(lane, &form, time_ns, NULL, 0);
}

void kymo_encode_open_span(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                           const struct kymo_open_span *span, uint64_t by_ns)
{
    if (kymo_record_kind(span->record[0]) == KYMO_HIDDEN_BEGIN_)
        return;
    uint64_t time_ns = KYMO_MAX(span->began_ns, KYMO_MIN(encoder->encoding->from_ns, by_ns));
    time_ns = KYMO_MAX(time_ns, lane->sequence.time_ns);
    struct kymo_form form = { 0 };
    trim(encoder, lane);
    kymo_form_init(encoder, lane, &form, span->record);
    write_rare_event(lane, &form, time_ns, time_ns > span->began_ns ? "kymo.began_ns" : NULL,
                     span->began_ns);
}

static void write_note(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                       const uint64_t *record, uint64_t time_ns)
{
    if (kymo_record_is_note(*record, KYMO_NOTE_CLOSED))
        kymo_encode_cuts(lane, *record >> 32, 0, "kymo.end_lost");
    else if (kymo_record_is_note(*record, KYMO_NOTE_TRIGGER))
        write_trigger(encoder, lane, record, time_ns);
}

static struct kymo_cached_stamp *stamp_slot(struct kymo_span_encoder *encoder, uint32_t head)
{
    return &encoder->stamps[kymo_head_slot(head, KYMO_STAMPS)];
}

/* A record's head without the size of its payload. */
static uint32_t form_head(uint64_t record)
{
    return (uint32_t)record & ~kymo_record_head(0, 0, KYMO_PAYLOAD_WORDS_MAX);
}

static struct kymo_form *form_slot(struct kymo_span_encoder *encoder, uint32_t head)
{
    return &encoder->forms[kymo_head_slot(form_head(head), KYMO_FORMS)];
}

/* Makes `form` that of an event's record, and remembers how to write the next like it faster. */
static void learn(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                  struct kymo_form *form, const uint64_t *record)
{
    uint32_t head = (uint32_t)*record, kind = kymo_record_kind(head);
    bool is_sound = false;
    if (kind == KYMO_EVENT_END)
        init_end(lane, form);
    else
        is_sound = kymo_form_init(encoder, lane, form, record);
    form->key = is_sound && kymo_record_site(head) ? lane_key(lane, form_head(head)) : 0;
    if (kind <= KYMO_EVENT_INSTANT && !kymo_record_payload_words(head))
        *stamp_slot(encoder, head) =
            (struct kymo_cached_stamp){ lane_key(lane, head), form->stamp };
}

/* Writes a record that has no stamp of its own. Inlined, it would slow those that have. */
__attribute__((noinline)) static void put_record(struct kymo_span_encoder *encoder,
                                                 struct kymo_shown_lane *lane, struct pen *pen,
                                                 struct kymo_form *form, const uint64_t *record,
                                                 uint64_t time_ns)
{
    bool is_known = form->key == lane_key(lane, form_head(*record)) &&
                    kymo_record_reparse(record, &form->event);
    if (!is_known || form->varies) {
        uint32_t kind = kymo_record_kind(*record);
        bool is_event = kind != KYMO_RECORD_NOTE && kind != KYMO_HIDDEN_BEGIN_;
        return_pen(lane, *pen);
        if (!is_event)
            write_note(encoder, lane, record, time_ns);
        else if (trim(encoder, lane) || !is_known)
            learn(encoder, lane, form, record);
        else
            kymo_form_update(encoder, lane, form);
        *pen = take_pen(lane);
        if (!is_event || !pen->at)
            return;
    }
    put_event(lane->sequence.writer, pen, form, time_ns, NULL, 0);
}

/* The line of the block's clock that times `ticks`, and most likely the next records too. */
static struct kymo_tick_line line_at(const struct kymo_span_block *block, uint64_t ticks)
{
    const struct kymo_tick_line *found = kymo_lines_find(block->lines, block->line_count, ticks);
    struct kymo_tick_line line = *found;
    /* The newest line may stop just short of the last records. */
    if (found == &block->lines[block->line_count - 1])
        line.length = 2 * line.length + KYMO_SECOND;
    return line;
}

void kymo_encode_records(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                         const struct kymo_segment *segment)
{
    const struct kymo_span_block *block = encoder->block;
    const uint64_t *record = block->words + segment->begin, *end = block->words + segment->end;
    struct kymo_tick_line line = { 0 };
    uint64_t base = segment->base;
    while (record < end) {
        struct pen pen = take_pen(lane);
        while (record < end && pen.at < pen.limit) {
            uint32_t head = (uint32_t)*record;
            uint64_t ticks = base + (*record >> 32), time_ns = kymo_line_time(&line, ticks);
            if (KYMO_UNLIKELY(ticks - line.ticks >= line.length || time_ns < block->floor_ns ||
                              time_ns > block->ceiling_ns)) {
                line = line_at(block, ticks);
                time_ns = kymo_span_block_time(block, ticks);
            }
            const struct kymo_cached_stamp *cached = stamp_slot(encoder, head);
            if (KYMO_LIKELY(cached->key == lane_key(lane, head))) {
                put_stamp(&pen, &cached->stamp, time_ns);
                record++;
                continue;
            }
            if (kymo_record_is_note(head, KYMO_NOTE_BASE))
                base = record[1];
            struct pen lent = pen; /* so that the other's address is never taken */
            put_record(encoder, lane, &lent, form_slot(encoder, head), record, time_ns);
            pen = lent;
            record += kymo_record_words(head);
        }
        if (!pen.at)
            return;
        return_pen(lane, pen);
    }
}
