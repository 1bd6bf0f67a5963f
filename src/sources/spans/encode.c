/* Writes blocks of spans as track events, on a sequence for each thread. */
#include <stdio.h>

#include "sources/spans/block.h"
#include "trace/sequence.h"
#include "trace/track.h"

enum {
    STAMPS = 1024,
    /* Records encoded between two checks for room. */
    BATCH_RECORDS = 512,
    COUNTER_TRACKS_MAX = 65536,
    LEFT_OPEN_MAX = 4096,
};

/* What the trace has been told of a thread. */
struct lane {
    struct kymo_sequence sequence;
    uint32_t generation;        /* tells its stamps from those of others, and from its old ones */
    struct kymo_open_span *top; /* a reference */
};

/* Spans that were open on a thread when its program ended. */
union left_open {
    uint64_t number;
    struct {
        uint64_t count : 10, time_us : 54;
    };
};

struct encoder {
    struct kymo_encoding *encoding;
    const struct kymo_span_block *block;
    struct kymo_map lanes;
    KYMO_ARRAY(struct lane *) spare_lanes; /* reused, for low sequence ids take one byte */
    struct kymo_map counter_tracks;        /* by a hash of process and name */
    struct kymo_map left_open;             /* by track */
    struct kymo_map first_serials;         /* of each stream's first block here */
    struct lane async_lane;                /* for async spans that began before the window */
    uint32_t last_generation;
    struct cached_stamp {
        uint64_t key; /* a lane's generation and a record's head */
        struct kymo_stamp stamp;
    } stamps[STAMPS];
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

static uint32_t intern(struct lane *lane, unsigned table, struct kymo_text text)
{
    if (!text.size && table == PB_INTERNED_CATEGORY)
        return 0;
    return kymo_sequence_intern(&lane->sequence, table, text.bytes, text.size);
}

/* A malformed event keeps its place, so that spans still nest. */
static void parse(struct encoder *encoder, const uint64_t *record, struct kymo_parsed_event *event)
{
    if (!kymo_record_parse(record, encoder->block->sites, event))
        *event = (struct kymo_parsed_event){ .name = text_of("(malformed)") };
}

static void describe(struct encoder *encoder, uint64_t uuid, struct kymo_text text, bool is_counter)
{
    struct kymo_writer *writer = encoder->encoding->writer;
    char name[256];
    snprintf(name, sizeof(name), "%.*s", (int)text.size, (const char *)text.bytes);
    if (is_counter)
        kymo_track_describe_counter(writer, uuid, encoder->block->process->track_uuid, name,
                                    PB_UNIT_NONE);
    else
        kymo_track_describe(writer, uuid, encoder->block->process->track_uuid, name);
}

/* A uuid that needs no table: odd, like the writer's own, and far above them. */
static uint64_t derived_uuid(const struct encoder *encoder, uint64_t key)
{
    uint64_t uuid = kymo_hash_u64(key + kymo_hash_u64(encoder->block->process->track_uuid));
    return uuid >> 1 | UINT64_C(1) << 62 | 1;
}

static uint64_t counter_track(struct encoder *encoder, struct kymo_text name)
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

static void write_counter(struct encoder *encoder, struct lane *lane,
                          const struct kymo_parsed_event *event, uint64_t time_ns)
{
    struct kymo_buffer *out = &lane->sequence.writer->packets;
    uint64_t uuid = counter_track(encoder, event->name);
    struct kymo_open_event open =
        kymo_sequence_begin_event(&lane->sequence, time_ns, PB_TYPE_COUNTER, 0, 0);
    kymo_proto_uint(out, PB_EVENT_TRACK_UUID, uuid);
    const struct kymo_parsed_arg *value = event->args;
    if (event->count && value->type == KYMO_ARG_DOUBLE)
        kymo_proto_fixed64(out, PB_EVENT_COUNTER_DOUBLE, value->bits);
    else
        kymo_proto_uint(out, PB_EVENT_COUNTER_VALUE,
                        event->count && value->type <= KYMO_ARG_UINT ? value->bits : 0);
    kymo_sequence_end_event(&lane->sequence, open);
}

static void trim(struct encoder *encoder, struct lane *lane)
{
    if (kymo_sequence_trim(&lane->sequence))
        lane->generation = ++encoder->last_generation;
}

/* `began_ns` is the real start of a span that is shown from later on, or else 0. */
static void write_event(struct encoder *encoder, struct lane *lane, uint32_t kind,
                        const struct kymo_parsed_event *event, uint64_t time_ns, uint64_t began_ns)
{
    uint64_t uuid = 0;
    if (kind == KYMO_EVENT_ASYNC_BEGIN || kind == KYMO_EVENT_ASYNC_END) {
        uuid = derived_uuid(encoder, kymo_async_key(event));
        describe(encoder, uuid, event->name, false);
    }
    trim(encoder, lane);
    uint32_t category = intern(lane, PB_INTERNED_CATEGORY, event->category);
    uint32_t name = intern(lane, PB_INTERNED_EVENT_NAME, event->name), arg_names[KYMO_ARGS_MAX];
    for (size_t i = 0; i < event->count; i++)
        arg_names[i] = is_annotation(&event->args[i])
                           ? intern(lane, PB_INTERNED_ANNOTATION_NAME, event->args[i].name)
                           : 0;

    struct kymo_buffer *out = &lane->sequence.writer->packets;
    struct kymo_open_event open =
        kymo_sequence_begin_event(&lane->sequence, time_ns, types[kind], category, name);
    if (uuid)
        kymo_proto_uint(out, PB_EVENT_TRACK_UUID, uuid);
    for (size_t i = 0; i < event->count; i++)
        put_arg(out, &event->args[i], arg_names[i]);
    if (began_ns)
        put_mark(out, "kymo.began_ns", began_ns);
    kymo_sequence_end_event(&lane->sequence, open);
}

/* Ends spans whose own ends will not come, and says why in `mark`. */
static void cut_spans(struct lane *lane, uint64_t count, uint64_t time_ns, const char *mark)
{
    for (; count; count--) {
        struct kymo_open_event open =
            kymo_sequence_begin_event(&lane->sequence, time_ns, PB_TYPE_END, 0, 0);
        put_mark(&lane->sequence.writer->packets, mark, 1);
        kymo_sequence_end_event(&lane->sequence, open);
    }
}

static void write_trigger(struct encoder *encoder, struct lane *lane, const uint64_t *record,
                          uint64_t time_ns)
{
    struct kymo_parsed_event event = {
        .name = text_of("kymo_trigger"),
        .count = 1,
        .args = { { KYMO_ARG_STRING, text_of("reason"), kymo_note_text(record), 0 } },
    };
    write_event(encoder, lane, KYMO_EVENT_INSTANT, &event, time_ns, 0);
}

static struct cached_stamp *stamp_slot(struct encoder *encoder, uint32_t head)
{
    return &encoder->stamps[head * 0x9e3779b1U / (UINT32_MAX / STAMPS + 1)];
}

/* Writes any record, and remembers how to write a plain one faster next time. */
static void write_record(struct encoder *encoder, struct lane *lane, const uint64_t *record,
                         uint64_t *base)
{
    uint32_t kind = kymo_record_kind(*record), category = 0, name = 0;
    uint64_t time_ns = kymo_span_block_time(encoder->block, *base + (*record >> 32));
    if (kymo_record_is_note(*record, KYMO_NOTE_BASE))
        *base = record[1];
    else if (kymo_record_is_note(*record, KYMO_NOTE_CLOSED))
        cut_spans(lane, *record >> 32, 0, "kymo.end_lost");
    else if (kymo_record_is_note(*record, KYMO_NOTE_TRIGGER))
        write_trigger(encoder, lane, record, time_ns);
    if (!types[kind])
        return;

    struct kymo_parsed_event event;
    if (kind == KYMO_EVENT_END) {
        kymo_sequence_end_event(&lane->sequence, kymo_sequence_begin_event(&lane->sequence, time_ns,
                                                                           PB_TYPE_END, 0, 0));
    } else {
        parse(encoder, record, &event);
        if (kind == KYMO_EVENT_COUNTER)
            write_counter(encoder, lane, &event, time_ns);
        else
            write_event(encoder, lane, kind, &event, time_ns, 0);
        if (kind > KYMO_EVENT_INSTANT || kymo_record_payload_words(*record))
            return;
        category = intern(lane, PB_INTERNED_CATEGORY, event.category);
        name = intern(lane, PB_INTERNED_EVENT_NAME, event.name);
    }
    *stamp_slot(encoder, (uint32_t)*record) = (struct cached_stamp){
        (uint64_t)lane->generation << 32 | (uint32_t)*record,
        kymo_sequence_stamp(&lane->sequence, types[kind], category, name),
    };
}

/* Writes records that have a stamp and lie on one line of the clock, up to the first other one. */
static const uint64_t *write_stamped(struct encoder *encoder, struct lane *lane,
                                     const uint64_t *record, const uint64_t *end, uint64_t base)
{
    const uint64_t generation = (uint64_t)lane->generation << 32;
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
        const struct cached_stamp *cached = stamp_slot(encoder, (uint32_t)*record);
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

/* Begins a span whose own begin is not in this trace, no later than `by_ns`. */
static void restore(struct encoder *encoder, struct lane *lane, const struct kymo_open_span *span,
                    uint64_t by_ns)
{
    uint32_t kind = kymo_record_kind(span->record[0]);
    if (!types[kind])
        return;
    uint64_t time_ns = KYMO_MAX(span->began_ns, KYMO_MIN(encoder->encoding->from_ns, by_ns));
    time_ns = KYMO_MAX(time_ns, lane->sequence.time_ns);
    struct kymo_parsed_event event;
    parse(encoder, span->record, &event);
    write_event(encoder, lane, kind, &event, time_ns,
                time_ns > span->began_ns ? span->began_ns : 0);
}

/* Makes the trace's open spans those of the segment, after blocks that this trace lacks. */
static void reconcile(struct encoder *encoder, struct lane *lane,
                      const struct kymo_segment *segment)
{
    const struct kymo_open_span *missing[KYMO_SPAN_DEPTH_MAX], *shown = lane->top;
    size_t count = 0;
    for (const struct kymo_open_span *wanted = segment->before; wanted != shown;) {
        /* Spans that began no later than the one shown, and are still open, are shown too. */
        if (wanted && (!shown || wanted->serial > shown->serial)) {
            missing[count++] = wanted;
            wanted = wanted->parent;
        } else {
            shown = shown->parent;
        }
    }
    cut_spans(lane, kymo_open_span_depth(lane->top) - kymo_open_span_depth(shown), 0,
              "kymo.end_lost");
    while (count)
        restore(encoder, lane, missing[--count], segment->first_ns);
}

static uint64_t describe_thread(struct encoder *encoder, const struct kymo_segment *segment)
{
    struct kymo_writer *writer = encoder->encoding->writer;
    if (segment->thread) {
        kymo_thread_describe(segment->thread, writer);
        return segment->thread->track_uuid;
    }
    char name[32];
    snprintf(name, sizeof(name), "thread %d", segment->inner_tid);
    uint64_t uuid = kymo_writer_new_uuid(writer);
    kymo_process_describe(encoder->block->process, writer);
    describe(encoder, uuid, text_of(name), false);
    return uuid;
}

static struct lane *open_lane(struct encoder *encoder, const struct kymo_segment *segment)
{
    struct lane *lane = encoder->spare_lanes.count
                            ? encoder->spare_lanes.items[--encoder->spare_lanes.count]
                            : calloc(1, sizeof(*lane));
    if (!lane || !kymo_map_put(&encoder->lanes, segment->lane, lane)) {
        free(lane);
        return NULL;
    }
    uint64_t uuid = describe_thread(encoder, segment);
    kymo_sequence_start(&lane->sequence, encoder->encoding->writer, uuid);
    lane->generation = ++encoder->last_generation;

    /* What an exec left open must not swallow the spans of the next program. */
    union left_open left = { kymo_map_get_number(&encoder->left_open, uuid) };
    if (left.number && left.time_us <= segment->first_ns / KYMO_MICROSECOND) {
        kymo_map_remove(&encoder->left_open, uuid);
        cut_spans(lane, left.count, segment->first_ns - 1, "kymo.ended_by_exec");
    }
    return lane;
}

static void clear_lane(struct lane *lane)
{
    kymo_open_span_unref(KYMO_TAKE_PTR(lane->top));
    kymo_sequence_deinit(&lane->sequence);
}

static void close_lane(struct encoder *encoder, const struct kymo_segment *segment)
{
    struct lane *lane = kymo_map_remove(&encoder->lanes, segment->lane);
    union left_open left = { .count = kymo_open_span_depth(lane->top),
                             .time_us = lane->sequence.time_ns / KYMO_MICROSECOND };
    if (segment->ending == KYMO_SEGMENT_PROGRAM_ENDS && segment->thread && left.count) {
        /* Most are of programs that exited, and the next program after an exec comes at once. */
        if (encoder->left_open.count >= LEFT_OPEN_MAX)
            kymo_map_deinit(&encoder->left_open);
        kymo_map_put_number(&encoder->left_open, segment->thread->track_uuid, left.number);
    }
    clear_lane(lane);
    if (!KYMO_ARRAY_PUSH(&encoder->spare_lanes, lane))
        free(lane);
}

static bool write_segment(struct encoder *encoder, const struct kymo_segment *segment)
{
    struct lane *lane = kymo_map_get(&encoder->lanes, segment->lane);
    if (!lane && segment->begin == segment->end && !segment->before)
        return true;
    lane = lane ? lane : open_lane(encoder, segment);
    if (!lane)
        return false;
    reconcile(encoder, lane, segment);

    uint64_t base = segment->base;
    const uint64_t *end = encoder->block->words + segment->end;
    for (const uint64_t *at = encoder->block->words + segment->begin, *next; at < end; at = next) {
        next = write_stamped(encoder, lane, at, end, base);
        if (next == at) {
            write_record(encoder, lane, at, &base);
            next += kymo_record_words(*at);
        }
    }
    kymo_open_span_unref(lane->top);
    lane->top = kymo_open_span_ref(segment->after);
    if (segment->ending != KYMO_SEGMENT_GOES_ON)
        close_lane(encoder, segment);
    return true;
}

/* Begins the block's async spans that began before this trace's first block of their process. */
static void restore_async(struct encoder *encoder)
{
    const struct kymo_span_block *block = encoder->block;
    uint64_t first = kymo_map_get_number(&encoder->first_serials, block->block.stream);
    if (!first)
        kymo_map_put_number(&encoder->first_serials, block->block.stream, first = block->serial);
    if (block->is_last)
        kymo_map_remove(&encoder->first_serials, block->block.stream);

    struct lane *lane = &encoder->async_lane;
    KYMO_ARRAY_FOREACH(span, &block->carried) {
        if ((*span)->serial >= first)
            continue;
        kymo_process_describe(block->process, encoder->encoding->writer);
        /* They come in no order, so each starts the sequence's clock afresh. */
        kymo_sequence_start(&lane->sequence, encoder->encoding->writer, block->process->track_uuid);
        restore(encoder, lane, *span, block->block.first_ns);
    }
}

static void encode(void *state, const struct kymo_block *block, struct kymo_encoding *encoding)
{
    struct encoder *encoder = state;
    encoder->encoding = encoding;
    encoder->block = (const struct kymo_span_block *)block;
    restore_async(encoder);
    KYMO_ARRAY_FOREACH(segment, &encoder->block->segments)
        if (!write_segment(encoder, segment))
            kymo_writer_out_of_memory(encoding->writer);
}

static void finish(void *state, KYMO_UNUSED struct kymo_encoding *encoding)
{
    struct encoder *encoder = state;
    KYMO_MAP_FOREACH(entry, &encoder->lanes) {
        clear_lane(entry->pointer);
        free(entry->pointer);
    }
    KYMO_ARRAY_FOREACH(lane, &encoder->spare_lanes)
        free(*lane);
    free(encoder->spare_lanes.items);
    clear_lane(&encoder->async_lane);
    kymo_map_deinit(&encoder->lanes);
    kymo_map_deinit(&encoder->counter_tracks);
    kymo_map_deinit(&encoder->left_open);
    kymo_map_deinit(&encoder->first_serials);
}

const struct kymo_block_type kymo_span_block_type = {
    .state_size = sizeof(struct encoder),
    .encode = encode,
    .finish = finish,
    .release = kymo_span_block_release,
};
