#include "trace/track.h"

static void describe(struct kymo_writer *writer, uint64_t uuid, uint64_t parent_uuid,
                     const char *name, const unsigned *counter_unit)
{
    struct kymo_buffer *out = &writer->packets;
    size_t packet = kymo_packet_begin(writer, KYMO_SEQUENCE_PLAIN, 0);
    size_t track = kymo_proto_begin(out, PB_PACKET_TRACK_DESCRIPTOR);
    kymo_proto_uint(out, PB_TRACK_UUID, uuid);
    kymo_proto_string(out, PB_TRACK_NAME, name);
    if (parent_uuid)
        kymo_proto_uint(out, PB_TRACK_PARENT_UUID, parent_uuid);
    if (counter_unit) {
        size_t counter = kymo_proto_begin(out, PB_TRACK_COUNTER);
        if (*counter_unit != PB_UNIT_NONE)
            kymo_proto_uint(out, PB_TRACK_COUNTER_UNIT, *counter_unit);
        kymo_proto_end(out, counter);
    }
    kymo_proto_end(out, track);
    kymo_packet_end(writer, packet);
}

void kymo_track_describe(struct kymo_writer *writer, uint64_t uuid, uint64_t parent_uuid,
                         const char *name)
{
    describe(writer, uuid, parent_uuid, name, NULL);
}

void kymo_track_describe_counter(struct kymo_writer *writer, uint64_t uuid, uint64_t parent_uuid,
                                 const char *name, unsigned unit)
{
    describe(writer, uuid, parent_uuid, name, &unit);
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
