/*
 * The state of an output's encoder of spans. encode.c keeps a sequence for each thread and its open
 * spans right, forms.c finds the ids of names and tracks, and encode_events.c writes the events.
 *
 * Threads: the output's.
 */
#pragma once

#include "sources/spans/block.h"
#include "trace/sequence.h"

#define KYMO_STAMPS 1024
#define KYMO_FORMS 256
#define KYMO_RECENT_TRACKS 1024

/* What the trace has been told of a thread. */
struct kymo_shown_lane {
    struct kymo_sequence sequence;
    uint32_t generation;        /* tells its stamps from those of others, and from its old ones */
    struct kymo_open_span *top; /* a reference */
};

/* An event, and the ids that its names have in a lane. The next event of its site reuses them. */
struct kymo_form {
    uint64_t key; /* the lane's generation, the site and the kind; or 0 */
    struct kymo_stamp stamp;
    uint32_t kind, arg_names[KYMO_ARGS_MAX];
    bool lacks_name; /* the event needs one, and the stamp has none */
    bool varies;     /* the next event of its site may differ in what follows */
    struct kymo_varying_text name, strings[KYMO_ARGS_MAX];
    uint64_t track_uuid; /* of a counter or an async span, else 0 */
    struct kymo_parsed_event event;
};

struct kymo_span_encoder {
    struct kymo_encoding *encoding;
    const struct kymo_span_block *block;
    uint64_t process_hash; /* of the block's process */
    struct kymo_map lanes;
    KYMO_ARRAY(struct kymo_shown_lane *)
    spare_lanes;                       /* reused, for low sequence ids take one byte */
    struct kymo_map counter_tracks;    /* by a hash of process and name */
    struct kymo_map left_open;         /* by track */
    struct kymo_map first_serials;     /* of each stream's first block here */
    struct kymo_shown_lane async_lane; /* for async spans that began before the window */
    struct kymo_sightings sightings;
    uint32_t last_generation;
    struct kymo_cached_stamp {
        uint64_t key; /* a lane's generation and a record's head */
        struct kymo_stamp stamp;
    } stamps[KYMO_STAMPS];
    uint64_t recent_tracks[KYMO_RECENT_TRACKS]; /* of async spans whose begins were written */
    struct kymo_form forms[KYMO_FORMS];
};

/* Fills a form from a record that is no note and no plain end. False if that is malformed. */
bool kymo_form_init(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                    struct kymo_form *form, const uint64_t *record);

/* Fills a form that has its kind and event. */
void kymo_form_fill(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                    struct kymo_form *form);

/* Brings a form that `varies` up to date with another event of its site. */
void kymo_form_update(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                      struct kymo_form *form);

void kymo_encode_records(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                         const struct kymo_segment *segment);

/* Ends spans whose own ends will not come, and says why in `mark`. */
void kymo_encode_cuts(struct kymo_shown_lane *lane, uint64_t count, uint64_t time_ns,
                      const char *mark);

/* Begins a span whose own begin is not in this trace, no later than `by_ns`. */
void kymo_encode_open_span(struct kymo_span_encoder *encoder, struct kymo_shown_lane *lane,
                           const struct kymo_open_span *span, uint64_t by_ns);
