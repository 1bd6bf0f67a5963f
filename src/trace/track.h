/* Describes tracks, and writes occasional events on them with no interning. */
#pragma once

#include "trace/writer.h"

struct kymo_track_descriptor {
    uint64_t uuid, parent_uuid; /* a parent of 0 makes it global */
    struct kymo_text name;
    bool is_counter;
    unsigned unit; /* of a counter: a PB_UNIT_ value */
};

void kymo_track_write_descriptor(struct kymo_writer *writer,
                                 const struct kymo_track_descriptor *track);

/* The same for a track of slices, and for one of counter values. */
void kymo_track_describe(struct kymo_writer *writer, uint64_t uuid, uint64_t parent_uuid,
                         const char *name);
void kymo_track_describe_counter(struct kymo_writer *writer, uint64_t uuid, uint64_t parent_uuid,
                                 const char *name, unsigned unit);

/* An argument of an event: `text` if that is set, else `number`. */
struct kymo_annotation {
    const char *name, *text;
    int64_t number;
};

struct kymo_track_event {
    unsigned type; /* a PB_TYPE_ value */
    uint64_t track_uuid, time_ns;
    const char *name, *category; /* each may be NULL */
    int64_t value;               /* of a counter */
    const struct kymo_annotation *annotations;
    size_t annotation_count;
};

void kymo_track_write(struct kymo_writer *writer, const struct kymo_track_event *event);
