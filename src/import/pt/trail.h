/* Builds the path of a piece: notes each move with its time, and finds the thread that made it. */
#pragma once

#include "import/pt/path.h"
#include "import/pt/pieces.h"

struct kymo_pt_trail {
    const struct kymo_pt_recording *recording;
    const struct kymo_pt_piece *piece;
    bool is_timed;
    struct kymo_pt_path *path;
    const struct kymo_pt_layout *layout; /* of the running thread; NULL if that is not known */
    bool is_paused;                      /* no code is being followed */
    bool failed;                         /* memory ran out */

    /* Private. */
    const struct kymo_pt_history *switches; /* of the CPU, or NULL */
    const struct kymo_pt_task *task;
    uint64_t tsc, time_ns;       /* the latest */
    uint64_t anchored_ns;        /* the last anchor's */
    enum kymo_pt_move_kind loss; /* the kind of gap that is hiding threads, if `is_losing` */
    bool is_losing;
};

/* Set the first three fields, and zero the others. False when out of memory. */
bool kymo_pt_trail_start(struct kymo_pt_trail *trail);

/* Times the path and hands it over. NULL if memory ever ran out. */
struct kymo_pt_path *kymo_pt_trail_finish(struct kymo_pt_trail *trail);

/* The next move is made at this TSC. 0 tells nothing. */
void kymo_pt_trail_tick(struct kymo_pt_trail *trail, uint64_t tsc);

void kymo_pt_trail_anchor(struct kymo_pt_trail *trail);

static inline void kymo_pt_trail_move(struct kymo_pt_trail *trail, enum kymo_pt_move_kind kind,
                                      uint64_t address, const struct kymo_pt_place *place)
{
    struct kymo_pt_path *path = trail->path;
    struct kymo_pt_move move = { path->instructions, address, place->function, kind,
                                 place->is_entry };
    if (KYMO_UNLIKELY(!KYMO_ARRAY_PUSH(&path->moves, move)))
        trail->failed = true;
    else if (trail->time_ns > trail->anchored_ns)
        kymo_pt_trail_anchor(trail);
}

/* Tracing stops, or a gap starts. */
void kymo_pt_trail_pause(struct kymo_pt_trail *trail, enum kymo_pt_move_kind kind,
                         uint64_t address);

/* Finds the thread that is running now, and its layout. A move must follow. */
void kymo_pt_trail_start_run(struct kymo_pt_trail *trail);
