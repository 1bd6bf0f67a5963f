/* Gives events the ids of their names and the uuids of their tracks. */
#include "sources/spans/encoder.h"
#include "trace/track.h"

#define COUNTER_TRACKS_MAX 65536

static uint32_t intern(struct kymo_shown_lane *lane, unsigned table, struct kymo_text text)
{
    if (!text.size && table == PB_INTERNED_CATEGORY)
        return 0;
    return kymo_sequence_intern(&lane->sequence, table, text.bytes, text.size);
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
static uint64_t derived_uuid(const struct kymo_span_encoder *encoder, uint64_t hash)
{
    return (hash + kymo_hash_u64(encoder->block->process->track_uuid)) >> 1 | UINT64_C(1) << 62 | 1;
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

uint64_t kymo_form_async_track(struct kymo_span_encoder *encoder, struct kymo_form *form)
{
    uint64_t uuid = derived_uuid(encoder, kymo_async_key(&form->event));
    uint64_t *recent = &encoder->recent_tracks[(uuid >> 1) % KYMO_RECENT_TRACKS];
    if (form->kind == KYMO_EVENT_ASYNC_BEGIN || *recent != uuid)
        describe(encoder, uuid, form->event.name, false);
    *recent = form->kind == KYMO_EVENT_ASYNC_BEGIN ? uuid : 0;
    return uuid;
}

/* True if it made the lane's ids void. */
static bool trim(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane)
{
    if (!kymo_sequence_trim(&lane->sequence))
        return false;
    lane->generation = ++encoder->last_generation;
    return true;
}

void kymo_form_fill(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                    struct kymo_form *form, bool has_ids)
{
    static const uint8_t types[] = {
        [KYMO_EVENT_BEGIN] = PB_TYPE_BEGIN,     [KYMO_EVENT_INSTANT] = PB_TYPE_INSTANT,
        [KYMO_EVENT_COUNTER] = PB_TYPE_COUNTER, [KYMO_EVENT_ASYNC_BEGIN] = PB_TYPE_BEGIN,
        [KYMO_EVENT_ASYNC_END] = PB_TYPE_END,
    };
    const struct kymo_parsed_event *event = &form->event;
    uint32_t name = 0;
    if (form->kind == KYMO_EVENT_COUNTER) {
        form->category = 0;
        form->counter_uuid = counter_track(encoder, event->name);
    } else {
        if (trim(encoder, lane) || !has_ids) {
            form->category = intern(lane, PB_INTERNED_CATEGORY, event->category);
            for (size_t i = 0; i < event->count; i++)
                if (kymo_arg_is_annotation(&event->args[i]))
                    form->arg_names[i] =
                        intern(lane, PB_INTERNED_ANNOTATION_NAME, event->args[i].name);
        }
        name = intern(lane, PB_INTERNED_EVENT_NAME, event->name);
    }
    kymo_stamp_init(&form->stamp, &lane->sequence, types[form->kind], form->category, name);
}

bool kymo_form_init(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                    struct kymo_form *form, const uint64_t *record)
{
    bool is_sound = kymo_record_parse(record, encoder->block->sites, &form->event);
    /* A malformed event keeps its place, so that spans still nest. */
    if (!is_sound)
        form->event = (struct kymo_parsed_event){ .name = kymo_text_of("(malformed)") };
    form->kind = kymo_record_kind(*record);
    kymo_form_fill(encoder, lane, form, false);
    return is_sound;
}
