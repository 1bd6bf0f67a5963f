/*
 * Cuts a recording at sync points into pieces that can be decoded apart.
 *
 * The cuts follow from the bytes alone, so any number of threads gives the same trace.
 */
#pragma once

#include "base/units.h"
#include "import/pt/recording.h"

/* A piece ends at the first sync point after this many bytes. */
#define KYMO_PT_PIECE_SIZE (32 * KYMO_KIB)

struct kymo_pt_piece {
    const struct kymo_pt_stream *stream;
    uint64_t position, size;
    uint64_t start_ns;
    uint64_t next_ns; /* the start of the stream's next piece, or KYMO_PT_LATEST_NS */
    /* If the next piece goes straight on: the size of its sync point, and the address there. */
    uint64_t seam_size, seam_ip;
    bool ends_in_loss;
};

struct kymo_pt_pieces {
    KYMO_ARRAY(struct kymo_pt_piece) all; /* by their start */
    bool is_timed;
};

/* Sorts the streams' breaks. False when out of memory; free `out->all.items` even then. */
bool kymo_pt_cut(struct kymo_pt_recording *recording, uint64_t piece_size,
                 struct kymo_pt_pieces *out);
