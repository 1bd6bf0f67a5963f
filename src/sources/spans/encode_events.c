/* Writes records as track events. */
#include "sources/spans/encoder.h"
#include "trace/track.h"

enum {
    /* Records encoded between two checks for room. */
    BATCH_RECORDS = 512,
    COUNTER_TRACKS_MAX = 65536,
};

static const uint8_t types[8] = {
    [KYMO_EVENT_BEGIN] = PB_TYPE_BEGIN,       [KYMO_EVENT_END] = PB_TYPE_END,
    [KYMO_EVENT_INSTANT] = PB_TYPE_INSTANT,   [KYMO_EVENT_COUNTER] = PB_TYPE_COUNTER,
    [KYMO_EVENT_ASYNC_BEGIN] = PB_TYPE_BEGIN, [KYMO_EVENT_ASYNC_END] = PB_TYPE_END,
};

static struct kymo_text text_of(const char *string)
{
    return (struct kymo_text){ (const uint8_t *)string, strlen(string) };
}

static uint64_t lane_key(const struct kymo_shown_lane *lane, uint32_t head)
{
    return (uint64_t)lane->generation << 32 | head;
}

static uint32_t intern(struct kymo_shown_lane *lane, unsigned table, struct kymo_text text)
{
    if (!text.size && table == PB_INTERNED_CATEGORY)
        return 0;
    return kymo_sequence_intern(&lane->sequence, table, text.bytes, text.size);
}

/* A malformed event keeps its place, so that spans still nest. */
static bool parse(struct kymo_span_encoder *encoder, const uint64_t *record,
                  struct kymo_parsed_event *event)
{
    if (kymo_record_parse(record, encoder->block->sites, event))
        return true;
    *event = (struct kymo_parsed_event){ .name = text_of("(malformed)") };
    return false;
}

static void describe(struct kymo_span_encoder *encoder, uint64_t uuid, struct kymo_text text,
                     bool is_counter)
{
    struct kymo_writer *writer = encoder->encoding->writer;
    char name[1025]; /* the longest that libkymo writes */
    *(char *)mempcpy(name, text.bytes, KYMO_MIN(text.size, sizeof(name) - 1)) = '\0';
    if (is_counter)
        kymo_track_describe_counter(writer, uuid, encoder->block->process->track_uuid, name,
                                    PB_UNIT_NONE);
    else
        kymo_track_describe(writer, uuid, encoder->block->process->track_uuid, name);
}

/* A uuid that needs no table: odd, like the writer's own, and far above them. */
static uint64_t derived_uuid(const struct kymo_span_encoder *encoder, uint64_t key)
{
    uint64_t uuid = kymo_hash_u64(key + kymo_hash_u64(encoder->block->process->track_uuid));
    return uuid >> 1 | UINT64_C(1) << 62 | 1;
}

static uint64_t counter_track(struct kymo_span_encoder *encoder, struct kymo_text name)
{
    uint64_t key = derived_uuid(encoder, kymo_hash_bytes(name.bytes, name.size));
    uint64_t uuid = kymo_map_get_number(&encoder->counter_tracks, key);
    if (uuid)
        return uuid;
    uuid = kymo_writer_new_uuid(encoder->encoding->writer);
    if (encoder->counter_tracks.count >= COUNTER_TRACKS_MAX ||
        !kymo_map_put_number(&encoder->counter_tracks, key, uuid))
        uuid = key;
    describe(encoder, uuid, name, true);
    return uuid;
}

static uint64_t async_track(struct kymo_span_encoder *encoder, uint32_t kind,
                            const struct kymo_parsed_event *event)
{
    uint64_t uuid = derived_uuid(encoder, kymo_async_key(event));
    uint64_t *recent = &encoder->recent_tracks[(uuid >> 1) % KYMO_RECENT_TRACKS];
    if (kind == KYMO_EVENT_ASYNC_BEGIN || *recent != uuid)
        describe(encoder, uuid, event->name, false);
    *recent = kind == KYMO_EVENT_ASYNC_BEGIN ? uuid : 0;
    return uuid;
}

static bool is_annotation(const struct kymo_parsed_arg *arg)
{
    return arg->type >= KYMO_ARG_INT && arg->type <= KYMO_ARG_STRING;
}

static void put_arg(struct kymo_buffer *out, const struct kymo_parsed_arg *arg, uint32_t name_id)
{
    if (arg->type == KYMO_ARG_FLOW || arg->type == KYMO_ARG_FLOW_END)
        kymo_proto_fixed64(
            out, arg->type == KYMO_ARG_FLOW ? PB_EVENT_FLOW : PB_EVENT_TERMINATING_FLOW, arg->bits);
    if (!is_annotation(arg))
        return;
    size_t annotation = kymo_proto_begin(out, PB_EVENT_ANNOTATION);
    kymo_proto_uint(out, PB_ANNOTATION_NAME_IID, name_id);
    if (arg->type == KYMO_ARG_STRING)
        kymo_proto_text(out, PB_ANNOTATION_STRING, arg->text.bytes, arg->text.size);
    else if (arg->type == KYMO_ARG_DOUBLE)
        kymo_proto_fixed64(out, PB_ANNOTATION_DOUBLE, arg->bits);
    else
        kymo_proto_uint(out, arg->type == KYMO_ARG_INT ? PB_ANNOTATION_INT : PB_ANNOTATION_UINT,
                        arg->bits);
    kymo_proto_end(out, annotation);
}

static void put_mark(struct kymo_buffer *out, const char *name, uint64_t value)
{
    size_t annotation = kymo_proto_begin(out, PB_EVENT_ANNOTATION);
    kymo_proto_string(out, PB_ANNOTATION_NAME, name);
    kymo_proto_uint(out, PB_ANNOTATION_INT, value);
    kymo_proto_end(out, annotation);
}

static void put_counter(struct kymo_buffer *out, const struct kymo_form *form)
{
    const struct kymo_parsed_arg *value = form->event.args;
    kymo_proto_uint(out, PB_EVENT_TRACK_UUID, form->counter_uuid);
    if (form->event.count && value->type == KYMO_ARG_DOUBLE)
        kymo_proto_fixed64(out, PB_EVENT_COUNTER_DOUBLE, value->bits);
    else
        kymo_proto_uint(out, PB_EVENT_COUNTER_VALUE,
                        form->event.count && value->type <= KYMO_ARG_UINT ? value->bits : 0);
}

/* True if it made the lane's ids void. */
static bool trim(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane)
{
    if (!kymo_sequence_trim(&lane->sequence))
        return false;
    lane->generation = ++encoder->last_generation;
    return true;
}

/* Gives the form the ids of its event's names. With `has_ids`, only the event's own name is new. */
static void fill_form(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                      uint32_t kind, struct kymo_form *form, bool has_ids)
{
    const struct kymo_parsed_event *event = &form->event;
    if (kind == KYMO_EVENT_COUNTER) {
        form->category = form->name = 0;
        form->counter_uuid = counter_track(encoder, event->name);
        return;
    }
    if (trim(encoder, lane) || !has_ids) {
        form->category = intern(lane, PB_INTERNED_CATEGORY, event->category);
        for (size_t i = 0; i < event->count; i++)
            form->arg_names[i] =
                is_annotation(&event->args[i])
                    ? intern(lane, PB_INTERNED_ANNOTATION_NAME, event->args[i].name)
                    : 0;
    }
    form->name = intern(lane, PB_INTERNED_EVENT_NAME, event->name);
}

/* The form of a record, good until the next call. */
static const struct kymo_form *form_of(struct kymo_span_encoder *encoder,
                                       struct kymo_shown_lane *lane, const uint64_t *record)
{
    uint32_t kind = kymo_record_kind(*record), site = kymo_record_site(*record);
    uint32_t head = kymo_record_head(kind, site, 0);
    struct kymo_form *form = &encoder->forms[kymo_head_slot(head, KYMO_FORMS)];
    bool has_ids = form->key == lane_key(lane, head) && kymo_record_reparse(record, &form->event);
    if (has_ids && !form->event.has_own_name)
        return form;
    bool is_sound = has_ids || parse(encoder, record, &form->event);
    fill_form(encoder, lane, kind, form, has_ids);
    form->key = site && is_sound ? lane_key(lane, head) : 0;
    return form;
}

/* `began_ns` is the real start of a span that is shown from later on, or else 0. */
static void write_event(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                        uint32_t kind, const struct kymo_form *form, uint64_t time_ns,
                        uint64_t began_ns)
{
    bool is_async = kind == KYMO_EVENT_ASYNC_BEGIN || kind == KYMO_EVENT_ASYNC_END;
    uint64_t uuid = is_async ? async_track(encoder, kind, &form->event) : 0;
    struct kymo_buffer *out = &lane->sequence.writer->packets;
    struct kymo_open_event open = kymo_sequence_begin_event(&lane->sequence, time_ns, types[kind],
                                                            form->category, form->name);
    if (uuid)
        kymo_proto_uint(out, PB_EVENT_TRACK_UUID, uuid);
    if (kind == KYMO_EVENT_COUNTER)
        put_counter(out, form);
    else
        for (size_t i = 0; i < form->event.count; i++)
            put_arg(out, &form->event.args[i], form->arg_names[i]);
    if (began_ns)
        put_mark(out, "kymo.began_ns", began_ns);
    kymo_sequence_end_event(&lane->sequence, open);
}

void kymo_encode_cuts(struct kymo_shown_lane *lane, uint64_t count, uint64_t time_ns,
                      const char *mark)
{
    for (; count; count--) {
        struct kymo_open_event open =
            kymo_sequence_begin_event(&lane->sequence, time_ns, PB_TYPE_END, 0, 0);
        put_mark(&lane->sequence.writer->packets, mark, 1);
        kymo_sequence_end_event(&lane->sequence, open);
    }
}

static void write_trigger(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                          const uint64_t *record, uint64_t time_ns)
{
    struct kymo_form form = {
        .event.name = text_of("kymo_trigger"),
        .event.count = 1,
        .event.args = { { KYMO_ARG_STRING, text_of("reason"), kymo_note_text(record), 0 } },
    };
    fill_form(encoder, lane, KYMO_EVENT_INSTANT, &form, false);
    write_event(encoder, lane, KYMO_EVENT_INSTANT, &form, time_ns, 0);
}

static struct kymo_cached_stamp *stamp_slot(struct kymo_span_encoder *encoder, uint32_t head)
{
    return &encoder->stamps[kymo_head_slot(head, KYMO_STAMPS)];
}

/* Writes any record, and remembers how to write a plain one faster next time. */
static void write_record(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                         const uint64_t *record, uint64_t *base)
{
    uint32_t kind = kymo_record_kind(*record), category = 0, name = 0;
    uint64_t time_ns = kymo_span_block_time(encoder->block, *base + (*record >> 32));
    if (kymo_record_is_note(*record, KYMO_NOTE_BASE))
        *base = record[1];
    else if (kymo_record_is_note(*record, KYMO_NOTE_CLOSED))
        kymo_encode_cuts(lane, *record >> 32, 0, "kymo.end_lost");
    else if (kymo_record_is_note(*record, KYMO_NOTE_TRIGGER))
        write_trigger(encoder, lane, record, time_ns);
    if (!types[kind])
        return;

    if (kind == KYMO_EVENT_END) {
        kymo_sequence_end_event(&lane->sequence, kymo_sequence_begin_event(&lane->sequence, time_ns,
                                                                           PB_TYPE_END, 0, 0));
    } else {
        const struct kymo_form *form = form_of(encoder, lane, record);
        write_event(encoder, lane, kind, form, time_ns, 0);
        if (kind > KYMO_EVENT_INSTANT || kymo_record_payload_words(*record))
            return;
        category = form->category;
        name = form->name;
    }
    *stamp_slot(encoder, (uint32_t)*record) = (struct kymo_cached_stamp){
        lane_key(lane, (uint32_t)*record),
        kymo_sequence_stamp(&lane->sequence, types[kind], category, name),
    };
}

/* Writes records that have a stamp and lie on one line of the clock, up to the first other one. */
static const uint64_t *write_stamped(struct kymo_span_encoder *encoder,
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

    for (end = KYMO_MIN(end - record, BATCH_RECORDS) + record; record < end; record++) {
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
    uint32_t kind = kymo_record_kind(span->record[0]);
    if (!types[kind])
        return;
    uint64_t time_ns = KYMO_MAX(span->began_ns, KYMO_MIN(encoder->encoding->from_ns, by_ns));
    time_ns = KYMO_MAX(time_ns, lane->sequence.time_ns);
    struct kymo_form form;
    parse(encoder, span->record, &form.event);
    fill_form(encoder, lane, kind, &form, false);
    write_event(encoder, lane, kind, &form, time_ns, time_ns > span->began_ns ? span->began_ns : 0);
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
