/*
 * Joins decoded pieces: gives each thread its runs in time order, whichever CPUs they were on.
 *
 * It holds a path only until its last run is due, so about one for each stream.
 * Threads: one at a time.
 */
#pragma once

#include "import/pt/stack.h"

struct kymo_pt_thread {
    struct kymo_pt_stack stack;
    uint32_t program; /* of its last run; 0 if it has had none */
    uint64_t exit_ns; /* 0 if it is not known, or once its slices have been ended */
};

/* A path, and how far it has been followed. */
struct kymo_pt_strand {
    struct kymo_pt_path *path;
    size_t run;
    uint64_t offset_ns;
};

struct kymo_pt_stitcher {
    struct kymo_pt_slicer slicer;
    struct kymo_pt_thread *threads; /* by the index of the task */
    size_t thread_count;
    uint64_t instructions, calls, last_ns;

    /* Private. */
    KYMO_ARRAY(struct kymo_pt_strand) strands; /* in the order they came */
    bool is_astray;                            /* the last run was of no known thread */
};

/*
 * The spool is borrowed. With `has_exits`, the tasks' times are on the clock of the paths. False
 * when out of memory; deinit even then.
 */
bool kymo_pt_stitcher_init(struct kymo_pt_stitcher *stitcher, const struct kymo_pt_tasks *tasks,
                           bool has_exits, struct kymo_pt_spool *spool, uint64_t min_duration_ns);
void kymo_pt_stitcher_deinit(struct kymo_pt_stitcher *stitcher);

/*
 * Takes the next path, whose times are moved by `offset_ns`. No later path may have a run that
 * starts before `horizon_ns`.
 */
struct kymo_error *kymo_pt_stitcher_add(struct kymo_pt_stitcher *stitcher,
                                        struct kymo_pt_path *path, uint64_t offset_ns,
                                        uint64_t horizon_ns);

/* Follows what is left, ends every slice, and flushes the spool. */
struct kymo_error *kymo_pt_stitcher_finish(struct kymo_pt_stitcher *stitcher);
