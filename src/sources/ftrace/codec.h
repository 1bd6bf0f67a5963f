/*
 * Writes a tracepoint's records as Perfetto's FtraceEvent messages.
 *
 * An event that Perfetto draws gets its own message, and any fields that this lacks follow in a
 * generic event named NAME.extra. Every other event is generic, in the form that all releases read.
 *
 * A codec is immutable and borrows its format. A namer belongs to one output.
 */
#pragma once

#include "base/intern.h"
#include "sources/ftrace/format.h"

/* Names kernel addresses. A zeroed one is ready, and reads nothing until it is asked. */
struct kymo_namer {
    /* Entries of InternedData that typed events need; the caller writes and empties it. */
    struct kymo_buffer interned;

    /* Private. */
    struct kymo_image_cache *cache;
    struct kymo_map ids; /* of each address's name */
    struct kymo_map announced;
    struct kymo_intern names;
};

void kymo_namer_deinit(struct kymo_namer *namer);

struct kymo_codec;

/* With `generic`, Perfetto gives the event no meaning. NULL when out of memory. */
struct kymo_codec *kymo_codec_create(const struct kymo_format *format, bool generic);
void kymo_codec_destroy(struct kymo_codec *codec);

/* Appends to an open FtraceEventBundle. The record has at least its format's `min_size` bytes. */
void kymo_codec_write(const struct kymo_codec *codec, const struct kymo_record *record,
                      struct kymo_namer *namer, struct kymo_buffer *out);
