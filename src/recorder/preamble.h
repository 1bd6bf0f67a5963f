/* What opens every trace: the machine, and what was recorded (docs/trace-format.md). */
#pragma once

#include <sys/utsname.h>

#include "recorder/recorder.h"
#include "recorder/target.h"
#include "trace/track.h"

#define KYMO_LABELS_MAX 64
#define KYMO_LABEL_KEY_MAX 64

/* All of it is borrowed, and stays unchanged while a trace is written. */
struct kymo_preamble {
    const struct kymo_target *target;
    const struct kymo_source_type *sources[KYMO_SOURCES_MAX]; /* NULL where there is none */
    const char *const *labels;                                /* KEY=VALUE */
    size_t label_count;
    /* The machine of an earlier recording, whose clocks are not known; NULL for a live one. */
    const struct utsname *elsewhere;
};

/* Whether there is a source at this index that, with these counts, is worth listing. */
bool kymo_preamble_lists(const struct kymo_preamble *preamble, unsigned source,
                         struct kymo_counts counts);

/* Also describes the track of the recording's own events. */
void kymo_preamble_write(const struct kymo_preamble *preamble, struct kymo_encoding *encoding);

/* Writes an instant on that track. */
void kymo_own_event_write(struct kymo_encoding *encoding, const char *name, uint64_t time_ns,
                          const struct kymo_annotation *annotations, size_t count);

/* Appends what the target is: a command line, "pid 7", a cgroup's path or "the machine". */
void kymo_target_describe(const struct kymo_target *target, struct kymo_buffer *out);

/* The wall-clock time of `time_ns` in UTC, to the millisecond: `format` is for strftime. */
struct kymo_figure kymo_wall_time(uint64_t time_ns, const char *format);
#define KYMO_ISO_8601 "%Y-%m-%dT%H:%M:%S"
