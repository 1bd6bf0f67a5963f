/*
 * Makes tracks and their homes, and finds them. A trace may have a track for each async span, so
 * they lie side by side in blocks, and their index has slots of 4 bytes: a kymo_map of them would
 * be larger than the tracks themselves.
 */
#include "base/map_values.h"
#include "trace/reader/decoder.h"

#define FIRST_SLOTS 64

const struct kymo_track_home kymo_track_nowhere;

static struct kymo_trace_track *new_track(struct kymo_decoder *decoder)
{
    struct kymo_trace *trace = decoder->trace;
    size_t index = trace->track_count;
    if (!kymo_decoder_check(decoder, !(index >> KYMO_TRACK_INDEX_BITS)))
        return NULL;
    if (index % KYMO_TRACK_BLOCK == 0) {
        KYMO_AUTO_FREE struct kymo_trace_track *block = malloc(KYMO_TRACK_BLOCK * sizeof(*block));
        if (!kymo_decoder_check(decoder, block && KYMO_ARRAY_PUSH(&trace->track_blocks, block)))
            return NULL;
        block = NULL;
    }
    struct kymo_trace_track *track = kymo_trace_track_at(trace, trace->track_count++);
    *track = (struct kymo_trace_track){ .index = index % (1U << KYMO_TRACK_INDEX_BITS) };
    return track;
}

struct kymo_track_extras *kymo_decoder_extras(struct kymo_decoder *decoder,
                                              struct kymo_trace_track *track)
{
    struct kymo_track_extras *extras =
        kymo_map_get_or_add(&decoder->extras, track->index, sizeof(*extras));
    if (kymo_decoder_check(decoder, extras) && !track->has_extras) {
        *extras = (struct kymo_track_extras){ .track = track, .multiplier = 1 };
        track->has_extras = true;
    }
    return extras;
}

const struct kymo_track_home *kymo_decoder_home(struct kymo_decoder *decoder,
                                                const struct kymo_track_home *like)
{
    /* A parent all but settles the rest. Without one, there is a thread or a process, not both. */
    uint64_t key =
        like->parent ? (uintptr_t)like->parent : (uintptr_t)like->thread | (uintptr_t)like->process;
    const struct kymo_track_home *known;
    for (; (known = kymo_map_get(&decoder->homes, key)); key++)
        if (known->parent == like->parent && known->thread == like->thread &&
            known->process == like->process)
            return known;

    KYMO_AUTO_FREE struct kymo_track_home *home = malloc(sizeof(*home));
    if (!kymo_decoder_check(decoder, home && KYMO_ARRAY_PUSH(&decoder->trace->homes, home)))
        return &kymo_track_nowhere;
    *home = *like;
    kymo_decoder_check(decoder, kymo_map_put(&decoder->homes, key, home));
    return KYMO_TAKE_PTR(home);
}

static inline struct kymo_trace_track *track_in(const struct kymo_decoder *decoder, uint32_t slot)
{
    return kymo_trace_track_at(decoder->trace, (slot & decoder->track_mask) - 1);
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
        if (!*slot || ((*slot & ~mask) == *tag && track_in(decoder, *slot)->uuid == uuid))
            return slot;
    }
}

struct kymo_trace_track *kymo_decoder_find_track(const struct kymo_decoder *decoder, uint64_t uuid)
{
    uint32_t tag, slot = decoder->track_slots ? *find_slot(decoder, uuid, &tag) : 0;
    return slot ? track_in(decoder, slot) : NULL;
}

static inline bool has_room(size_t slots, size_t tracks)
{
    return tracks < slots / 4 * 3;
}

static bool grow_index(struct kymo_decoder *decoder)
{
    size_t count = decoder->trace->track_count, size = FIRST_SLOTS;
    while (!has_room(size, count))
        size *= 2;
    /* Fresh pages would each fault twice: when probed, and when written. */
    uint32_t *slots = reallocarray(decoder->track_slots, size, sizeof(*slots));
    if (!kymo_decoder_check(decoder, slots))
        return false;
    decoder->track_slots = memset(slots, 0, size * sizeof(*slots));
    decoder->track_mask = (uint32_t)(size - 1);
    for (size_t i = 0; i < count; i++) {
        const struct kymo_trace_track *track = kymo_trace_track_at(decoder->trace, i);
        if (i + KYMO_TRACK_LOOKAHEAD < count)
            kymo_decoder_expect_track(
                decoder, kymo_trace_track_at(decoder->trace, i + KYMO_TRACK_LOOKAHEAD)->uuid);
        if (!track->is_implied) {
            uint32_t tag, *slot = find_slot(decoder, track->uuid, &tag);
            *slot = tag | (track->index + 1U);
        }
    }
    return true;
}

struct kymo_trace_track *kymo_decoder_track(struct kymo_decoder *decoder, uint64_t uuid)
{
    /* An event often follows its track's descriptor. */
    if (decoder->last_track && decoder->last_track->uuid == uuid)
        return decoder->last_track;
    if (!has_room((size_t)decoder->track_mask + 1, decoder->trace->track_count) &&
        !grow_index(decoder))
        return NULL;
    uint32_t tag, *slot = find_slot(decoder, uuid, &tag);
    struct kymo_trace_track *track = *slot ? track_in(decoder, *slot) : new_track(decoder);
    if (track && !*slot) {
        track->uuid = uuid;
        *slot = tag | (track->index + 1U);
    }
    return decoder->last_track = track;
}

struct kymo_trace_track *kymo_decoder_implied_track(struct kymo_decoder *decoder,
                                                    const struct kymo_trace_track *like)
{
    const struct kymo_track_home *home = like->home;
    uint64_t key[] = { (uintptr_t)home->thread, (uintptr_t)home->process, like->name,
                       like->number };
    uint64_t hash = kymo_hash_bytes(key, sizeof(key));
    struct kymo_trace_track *track;
    for (; (track = kymo_map_get(&decoder->implied_tracks, hash)); hash++)
        if (track->home->thread == home->thread && track->home->process == home->process &&
            track->name == like->name && track->number == like->number)
            return track;

    track = new_track(decoder);
    if (!track || !kymo_decoder_check(decoder, kymo_map_put(&decoder->implied_tracks, hash, track)))
        return NULL;
    track->is_thread = like->is_thread;
    track->is_implied = track->is_bound = true;
    track->name = like->name;
    track->home = kymo_decoder_home(decoder, home);
    track->number = like->number;
    return track;
}
