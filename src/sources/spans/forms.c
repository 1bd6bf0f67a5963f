/* Gives events the ids of their names and the uuids of their tracks. */
#include "sources/spans/encoder.h"
#include "trace/track.h"

#define COUNTER_TRACKS_MAX 65536
#define TRACK_NAME_SIZE_MAX 1024 /* the longest that libkymo writes */

static uint32_t intern(struct kymo_shown_lane *lane, unsigned table, struct kymo_text text)
{
    return kymo_sequence_intern(&lane->sequence, table, text.bytes, text.size);
}

static void describe(struct kymo_span_encoder *encoder, uint64_t uuid, struct kymo_text text,
                     bool is_counter)
{
    struct kymo_track_descriptor track = {
        .uuid = uuid,
        .parent_uuid = encoder->block->process->track_uuid,
        .name = { text.bytes, KYMO_MIN(text.size, TRACK_NAME_SIZE_MAX) },
        .is_counter = is_counter,
    };
    kymo_track_write_descriptor(encoder->encoding->writer, &track);
}

/* A uuid that needs no table: odd, like the writer's own, and far above them. */
static uint64_t derived_uuid(const struct kymo_span_encoder *encoder, uint64_t hash)
{
    return (hash + encoder->process_hash) << 2 >> 1 | UINT64_C(1) << 62 | 1;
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

static uint64_t async_track(struct kymo_span_encoder *encoder, struct kymo_form *form)
{
    uint64_t uuid = derived_uuid(encoder, kymo_async_key(&form->event));
    uint64_t *recent = &encoder->recent_tracks[kymo_head_slot((uint32_t)uuid, KYMO_RECENT_TRACKS)];
    if (form->kind == KYMO_EVENT_ASYNC_BEGIN || *recent != uuid)
        describe(encoder, uuid, form->event.name, false);
    *recent = form->kind == KYMO_EVENT_ASYNC_BEGIN ? uuid : 0;
    return uuid;
}

void kymo_form_update(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                      struct kymo_form *form)
{
    const struct kymo_parsed_event *event = &form->event;
    if (form->kind == KYMO_EVENT_COUNTER) {
        form->track_uuid = counter_track(encoder, event->name);
        return;
    }
    form->track_uuid = kymo_kind_is_async(form->kind) ? async_track(encoder, form) : 0;
    if (form->lacks_name)
        kymo_sequence_intern_common(&lane->sequence, &encoder->sightings, PB_INTERNED_EVENT_NAME,
                                    event->name, &form->name);
    for (size_t i = 0; i < event->count; i++)
        if (event->args[i].type == KYMO_ARG_STRING)
            kymo_sequence_intern_common(&lane->sequence, &encoder->sightings,
                                        PB_INTERNED_ANNOTATION_STRING, event->args[i].text,
                                        &form->strings[i]);
}

void kymo_form_fill(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                    struct kymo_form *form)
{
    static const uint8_t types[] = {
        [KYMO_EVENT_BEGIN] = PB_TYPE_BEGIN,     [KYMO_EVENT_INSTANT] = PB_TYPE_INSTANT,
        [KYMO_EVENT_COUNTER] = PB_TYPE_COUNTER, [KYMO_EVENT_ASYNC_BEGIN] = PB_TYPE_BEGIN,
        [KYMO_EVENT_ASYNC_END] = PB_TYPE_END,
    };
    const struct kymo_parsed_event *event = &form->event;
    /* The others are known by their tracks. */
    bool is_named = form->kind != KYMO_EVENT_COUNTER && form->kind != KYMO_EVENT_ASYNC_END;
    uint32_t category =
        is_named && event->category.size ? intern(lane, PB_INTERNED_CATEGORY, event->category) : 0;
    uint32_t name =
        is_named && !event->has_own_name ? intern(lane, PB_INTERNED_EVENT_NAME, event->name) : 0;
    kymo_stamp_init(&form->stamp, &lane->sequence, types[form->kind], category, name);

    form->lacks_name = is_named && event->has_own_name;
    form->varies = event->has_own_name || kymo_kind_is_async(form->kind);
    for (size_t i = 0; i < event->count && form->kind != KYMO_EVENT_COUNTER; i++) {
        if (kymo_arg_is_annotation(&event->args[i]))
            form->arg_names[i] = intern(lane, PB_INTERNED_ANNOTATION_NAME, event->args[i].name);
        form->varies |= event->args[i].type == KYMO_ARG_STRING;
    }
    kymo_form_update(encoder, lane, form);
}

bool kymo_form_init(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                    struct kymo_form *form, const uint64_t *record)
{
    bool is_sound = kymo_record_parse(record, encoder->block->sites, &form->event);
    /* A malformed event keeps its place, so that spans still nest. */
    if (!is_sound)
        form->event = (struct kymo_parsed_event){ .name = kymo_text_of("(malformed)") };
    form->kind = kymo_record_kind(*record);
    kymo_form_fill(encoder, lane, form);
    return is_sound;
}
