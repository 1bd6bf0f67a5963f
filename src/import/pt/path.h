/*
 * A decoded piece: the moves from one function to another, by thread and with their times.
 * It says nothing of stacks, which depend on the pieces before it.
 */
#pragma once

#include "import/pt/tasks.h"

enum kymo_pt_move_kind {
    /* For these, `address` is that of the instruction which moved. */
    KYMO_PT_CALL,
    KYMO_PT_SYSCALL,   /* tracing stops */
    KYMO_PT_INTERRUPT, /* likewise, before the instruction */
    KYMO_PT_CALL_OUT,  /* likewise, at a call or jump out of an address filter */
    KYMO_PT_RETURN_OUT,
    /* For these, it is where control went. */
    KYMO_PT_RETURN,
    KYMO_PT_JUMP,   /* into another function, in place of this one */
    KYMO_PT_LEAP,   /* an indirect jump into the middle of another function */
    KYMO_PT_RESUME, /* tracing starts, or a piece does */
    /* These have none. */
    KYMO_PT_OVERFLOW,
    KYMO_PT_MISSING_CODE,
    KYMO_PT_LOST_DATA,
    KYMO_PT_BAD_TRACE,
    KYMO_PT_TICK, /* only time passes */
};

struct kymo_pt_move {
    uint64_t time_ns; /* until the path is timed, the instructions before it */
    uint64_t address;
    struct kymo_pt_function *function; /* that control went to */
    enum kymo_pt_move_kind kind;
    bool is_entry; /* at its first instruction */
};

/* The moves from `first` to the next run's are one thread's. */
struct kymo_pt_run {
    size_t first;
    const struct kymo_pt_task *task; /* NULL if it is not known */
    uint32_t program;                /* as in its layout */
};

/* A move whose time a packet gave. */
struct kymo_pt_anchor {
    size_t move;
    uint64_t time_ns;
    bool follows_pause; /* some of the time since the last anchor was not traced */
};

struct kymo_pt_path {
    KYMO_ARRAY(struct kymo_pt_move) moves;
    KYMO_ARRAY(struct kymo_pt_run) runs;
    KYMO_ARRAY(struct kymo_pt_anchor) anchors; /* in order, each later than the last */
    uint64_t instructions, calls;
};

void kymo_pt_path_destroy(struct kymo_pt_path *path);

/*
 * Turns the moves' instruction counts into times, spread evenly between anchors. Before a pause,
 * and after the last anchor, an instruction takes at most a nanosecond. None passes `latest_ns`.
 */
void kymo_pt_path_time(struct kymo_pt_path *path, uint64_t start_ns, uint64_t latest_ns);
