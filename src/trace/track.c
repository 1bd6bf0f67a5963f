#include "trace/track.h"

/* Each async span has a track, so this works out its sizes and writes in one go. */
void kymo_track_write_descriptor(struct kymo_writer *writer,
                                 const struct kymo_track_descriptor *track)
{
    struct kymo_text name = kymo_writer_utf8(writer, track->name);
    size_t unit_size =
        track->unit != PB_UNIT_NONE ? kymo_proto_uint_size(PB_TRACK_COUNTER_UNIT, track->unit) : 0;
    size_t track_size =
        kymo_proto_uint_size(PB_TRACK_UUID, track->uuid) +
        kymo_proto_bytes_size(PB_TRACK_NAME, name.size) +
        (track->parent_uuid ? kymo_proto_uint_size(PB_TRACK_PARENT_UUID, track->parent_uuid) : 0) +
        (track->is_counter ? kymo_proto_bytes_size(PB_TRACK_COUNTER, unit_size) : 0);
    size_t packet_size = kymo_proto_uint_size(PB_PACKET_SEQUENCE, KYMO_SEQUENCE_PLAIN) +
                         kymo_proto_bytes_size(PB_PACKET_TRACK_DESCRIPTOR, track_size);
    uint8_t *at = kymo_buffer_reserve(&writer->packets, 1 + KYMO_VARINT_MAX + packet_size);
    if (!at)
        return;

    at = kymo_proto_put_length(at, PB_TRACE_PACKET, packet_size);
    at = kymo_proto_put_uint(at, PB_PACKET_SEQUENCE, KYMO_SEQUENCE_PLAIN);
    at = kymo_proto_put_length(at, PB_PACKET_TRACK_DESCRIPTOR, track_size);
    at = kymo_proto_put_uuid(at, PB_TRACK_UUID, track->uuid);
    at = kymo_proto_put_text(at, PB_TRACK_NAME, name);
    if (track->parent_uuid)
        at = kymo_proto_put_uuid(at, PB_TRACK_PARENT_UUID, track->parent_uuid);
    if (track->is_counter)
        at = kymo_proto_put_length(at, PB_TRACK_COUNTER, unit_size);
    if (track->is_counter && unit_size)
        at = kymo_proto_put_uint(at, PB_TRACK_COUNTER_UNIT, track->unit);
    kymo_buffer_advance_to(&writer->packets, at);
    kymo_writer_commit(writer);
}

void kymo_track_describe(struct kymo_writer *writer, uint64_t uuid, uint64_t parent_uuid,
                         const char *name)
{
    struct kymo_track_descriptor track = { uuid, parent_uuid, .name = kymo_text_of(name) };
    kymo_track_write_descriptor(writer, &track);
}

void kymo_track_describe_counter(struct kymo_writer *writer, uint64_t uuid, uint64_t parent_uuid,
                                 const char *name, unsigned unit)
{
    struct kymo_track_descriptor track = { uuid, parent_uuid, kymo_text_of(name), true, unit };
    kymo_track_write_descriptor(writer, &track);
}

static void annotate(struct kymo_buffer *out, const struct kymo_annotation *annotation)
{
    size_t start = kymo_proto_begin(out, PB_EVENT_ANNOTATION);
    kymo_proto_string(out, PB_ANNOTATION_NAME, annotation->name);
    if (annotation->text)
        kymo_proto_string(out, PB_ANNOTATION_STRING, annotation->text);
    else
        kymo_proto_int(out, PB_ANNOTATION_INT, annotation->number);
    kymo_proto_end(out, start);
}

void kymo_track_write(struct kymo_writer *writer, const struct kymo_track_event *event)
{
    struct kymo_buffer *out = &writer->packets;
    size_t packet = kymo_packet_begin(writer, KYMO_SEQUENCE_PLAIN, event->time_ns);
    size_t start = kymo_proto_begin(out, PB_PACKET_TRACK_EVENT);
    kymo_proto_uint(out, PB_EVENT_TYPE, event->type);
    kymo_proto_uint(out, PB_EVENT_TRACK_UUID, event->track_uuid);
    if (event->name)
        kymo_proto_string(out, PB_EVENT_NAME, event->name);
    if (event->category)
        kymo_proto_string(out, PB_EVENT_CATEGORY, event->category);
    if (event->type == PB_TYPE_COUNTER)
        kymo_proto_int(out, PB_EVENT_COUNTER_VALUE, event->value);
    for (size_t i = 0; i < event->annotation_count; i++)
        annotate(out, &event->annotations[i]);
    kymo_proto_end(out, start);
    kymo_packet_end(writer, packet);
}
