/* Writes blocks of spans, on a sequence for each thread. */
#include <stdio.h>

#include "sources/spans/encoder.h"
#include "trace/track.h"

#define LEFT_OPEN_MAX 4096

/* Spans that were open on a thread when its program ended. */
union left_open {
    uint64_t number;
    struct {
        uint64_t count : 10, time_us : 54;
    };
};

/* Makes the trace's open spans those of the segment, after blocks that this trace lacks. */
static void reconcile(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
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
    kymo_encode_cuts(lane, kymo_open_span_depth(lane->top) - kymo_open_span_depth(shown), 0,
                     "kymo.end_lost");
    while (count)
        kymo_encode_open_span(encoder, lane, missing[--count], segment->first_ns);
}

static uint64_t describe_thread(struct kymo_span_encoder *encoder,
                                const struct kymo_segment *segment)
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
    kymo_track_describe(writer, uuid, encoder->block->process->track_uuid, name);
    return uuid;
}

static struct kymo_shown_lane *open_lane(struct kymo_span_encoder *encoder,
                                         const struct kymo_segment *segment)
{
    struct kymo_shown_lane *lane = encoder->spare_lanes.count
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
        kymo_encode_cuts(lane, left.count, segment->first_ns - 1, "kymo.ended_by_exec");
    }
    return lane;
}

static void clear_lane(struct kymo_shown_lane *lane)
{
    kymo_open_span_unref(KYMO_TAKE_PTR(lane->top));
    kymo_sequence_deinit(&lane->sequence);
}

static void close_lane(struct kymo_span_encoder *encoder, const struct kymo_segment *segment)
{
    struct kymo_shown_lane *lane = kymo_map_remove(&encoder->lanes, segment->lane);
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

static bool write_segment(struct kymo_span_encoder *encoder, const struct kymo_segment *segment)
{
    struct kymo_shown_lane *lane = kymo_map_get(&encoder->lanes, segment->lane);
    if (!lane && segment->begin == segment->end && !segment->before)
        return true;
    lane = lane ? lane : open_lane(encoder, segment);
    if (!lane)
        return false;
    reconcile(encoder, lane, segment);
    kymo_encode_records(encoder, lane, segment);
    kymo_open_span_unref(lane->top);
    lane->top = kymo_open_span_ref(segment->after);
    if (segment->ending != KYMO_SEGMENT_GOES_ON)
        close_lane(encoder, segment);
    return true;
}

/* Begins the block's async spans that began before this trace's first block of their process. */
static void restore_async(struct kymo_span_encoder *encoder)
{
    const struct kymo_span_block *block = encoder->block;
    uint64_t first = kymo_map_get_number(&encoder->first_serials, block->block.stream);
    if (!first)
        kymo_map_put_number(&encoder->first_serials, block->block.stream, first = block->serial);
    if (block->is_last)
        kymo_map_remove(&encoder->first_serials, block->block.stream);

    struct kymo_shown_lane *lane = &encoder->async_lane;
    KYMO_ARRAY_FOREACH(span, &block->carried) {
        if ((*span)->serial >= first)
            continue;
        kymo_process_describe(block->process, encoder->encoding->writer);
        /* They come in no order, so each starts the sequence's clock afresh. */
        kymo_sequence_start(&lane->sequence, encoder->encoding->writer, block->process->track_uuid);
        kymo_encode_open_span(encoder, lane, *span, block->block.first_ns);
    }
}

static void encode(void *state, const struct kymo_block *block, struct kymo_encoding *encoding)
{
    struct kymo_span_encoder *encoder = state;
    encoder->encoding = encoding;
    encoder->block = (const struct kymo_span_block *)block;
    encoder->process_hash = kymo_hash_u64(encoder->block->process->track_uuid);
    restore_async(encoder);
    KYMO_ARRAY_FOREACH(segment, &encoder->block->segments)
        if (!write_segment(encoder, segment))
            kymo_writer_out_of_memory(encoding->writer);
}

static void finish(void *state, KYMO_UNUSED struct kymo_encoding *encoding)
{
    struct kymo_span_encoder *encoder = state;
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
    .state_size = sizeof(struct kymo_span_encoder),
    .encode = encode,
    .finish = finish,
    .release = kymo_span_block_release,
};
