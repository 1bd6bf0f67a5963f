/*
 * Makes tracks, and finds them by uuid. A trace may have one for each async span, so they lie side
 * by side in blocks, and their index is small enough to stay in the processor's cache.
 */
#include "trace/reader/decoder.h"

#define BLOCK_TRACKS 1024
#define FIRST_SLOTS 64

static inline struct kymo_decoded_track *track_at(const struct kymo_decoder *decoder, size_t index)
{
    struct kymo_decoded_track *block = decoder->trace->track_blocks.items[index / BLOCK_TRACKS];
    return &block[index % BLOCK_TRACKS];
}

static struct kymo_decoded_track *new_track(struct kymo_decoder *decoder)
{
    struct kymo_trace *trace = decoder->trace;
    size_t index = trace->tracks.count;
    if (!kymo_decoder_check(decoder, index < INT32_MAX && KYMO_ARRAY_RESERVE(&trace->tracks, 1)))
        return NULL;
    if (index % BLOCK_TRACKS == 0) {
        KYMO_AUTO_FREE void *block = malloc(BLOCK_TRACKS * sizeof(struct kymo_decoded_track));
        if (!kymo_decoder_check(decoder, block && KYMO_ARRAY_PUSH(&trace->track_blocks, block)))
            return NULL;
        block = NULL;
    }
    struct kymo_decoded_track *track = track_at(decoder, index);
    *track = (struct kymo_decoded_track){ .shown.index = (uint32_t)index };
    trace->tracks.items[trace->tracks.count++] = &track->shown;
    return track;
}

struct kymo_track_extras *kymo_decoder_extras(struct kymo_decoder *decoder,
                                              struct kymo_decoded_track *track)
{
    if (track->extras)
        return track->extras;
    KYMO_AUTO_FREE struct kymo_track_extras *extras = malloc(sizeof(*extras));
    if (!kymo_decoder_check(decoder,
                            extras && KYMO_ARRAY_PUSH(&decoder->trace->track_extras, extras)))
        return NULL;
    *extras = (struct kymo_track_extras){ .track = track, .multiplier = 1 };
    return track->extras = KYMO_TAKE_PTR(extras);
}

/*
 * A slot has a track's index plus one under the mask, and bits of its hash above, which spare a
 * look at most other tracks. Returns the slot of `uuid`, or the free one where it belongs.
 */
static inline uint32_t *find_slot(const struct kymo_decoder *decoder, uint64_t uuid, uint32_t *tag)
{
    uint64_t hash = kymo_hash_u64(uuid);
    uint32_t mask = decoder->track_mask;
    *tag = (uint32_t)(hash >> 32) & ~mask;
    for (;; hash++) {
        uint32_t *slot = &decoder->track_slots[hash & mask];
        if (!*slot ||
            ((*slot & ~mask) == *tag && track_at(decoder, (*slot & mask) - 1)->shown.uuid == uuid))
            return slot;
    }
}

struct kymo_decoded_track *kymo_decoder_find_track(const struct kymo_decoder *decoder,
                                                   uint64_t uuid)
{
    uint32_t tag, slot = decoder->track_slots ? *find_slot(decoder, uuid, &tag) : 0;
    return slot ? track_at(decoder, (slot & decoder->track_mask) - 1) : NULL;
}

static inline void enter(struct kymo_decoder *decoder, const struct kymo_trace_track *track)
{
    uint32_t tag, *slot = find_slot(decoder, track->uuid, &tag);
    *slot = tag | (track->index + 1);
}

static inline bool has_room(size_t slots, size_t tracks)
{
    return tracks < slots / 4 * 3;
}

static bool grow_index(struct kymo_decoder *decoder)
{
    size_t count = decoder->trace->tracks.count, size = FIRST_SLOTS;
    while (!has_room(size, count))
        size *= 2;
    uint32_t *slots = calloc(size, sizeof(*slots));
    if (!kymo_decoder_check(decoder, slots))
        return false;
    free(decoder->track_slots);
    decoder->track_slots = slots;
    decoder->track_mask = (uint32_t)(size - 1);
    for (size_t i = 0; i < count; i++) {
        const struct kymo_decoded_track *track = track_at(decoder, i);
        if (!track->shown.is_implied)
            enter(decoder, &track->shown);
    }
    return true;
}

struct kymo_decoded_track *kymo_decoder_track(struct kymo_decoder *decoder, uint64_t uuid)
{
    struct kymo_decoded_track *track = kymo_decoder_find_track(decoder, uuid);
    if (track)
        return track;
    if (!has_room((size_t)decoder->track_mask + 1, decoder->trace->tracks.count) &&
        !grow_index(decoder))
        return NULL;
    track = new_track(decoder);
    if (track) {
        track->shown.uuid = uuid;
        enter(decoder, &track->shown);
    }
    return track;
}

struct kymo_trace_track *kymo_decoder_implied_track(struct kymo_decoder *decoder,
                                                    const struct kymo_trace_track *like,
                                                    uint64_t number)
{
    uint64_t key[] = { (uintptr_t)like->thread, (uintptr_t)like->process, like->name, number };
    uint64_t hash = kymo_hash_bytes(key, sizeof(key));
    struct kymo_decoded_track *track;
    for (; (track = kymo_map_get(&decoder->implied_tracks, hash)); hash++)
        if (track->shown.thread == like->thread && track->shown.process == like->process &&
            track->shown.name == like->name && track->number == number)
            return &track->shown;

    track = new_track(decoder);
    if (!track || !kymo_decoder_check(decoder, kymo_map_put(&decoder->implied_tracks, hash, track)))
        return NULL;
    uint32_t index = track->shown.index;
    track->shown = *like;
    track->shown.index = index;
    track->shown.is_implied = true;
    track->number = number;
    return &track->shown;
}
