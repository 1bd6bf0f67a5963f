/*
 * One decoding thread's view of the code: libipt's images, and the places it has met.
 *
 * Each thread has its own, as libipt takes a lock whenever a trace crosses into another file.
 * A view starts zeroed. Threads: one at a time.
 */
#pragma once

#include <intel-pt.h>

#include "import/pt/tasks.h"

#define KYMO_PT_RECENT_PLACES 32768

struct kymo_pt_recent_place {
    uint64_t address;
    const struct kymo_pt_layout *layout;
    struct kymo_pt_place place;
};

struct kymo_pt_view {
    bool failed; /* memory ran out */

    /* Private. */
    struct pt_image_section_cache *sections;
    size_t section_count;
    struct kymo_map images; /* by layout */
    struct kymo_pt_recent_place *recent;
};

void kymo_pt_view_deinit(struct kymo_pt_view *view);

/* Call it before each piece: it forgets the images if there are too many. False if it has failed.
 */
bool kymo_pt_view_prepare(struct kymo_pt_view *view);

/* Borrowed until the next prepare; NULL when out of memory. */
struct pt_image *kymo_pt_view_image(struct kymo_pt_view *view, const struct kymo_pt_layout *layout);

/* Whether the jump that ends a block has its target in the instruction. */
bool kymo_pt_view_is_direct(struct kymo_pt_view *view, int section, uint64_t address);

void kymo_pt_view_look_up(struct kymo_pt_view *view, const struct kymo_pt_layout *layout,
                          uint64_t address, struct kymo_pt_recent_place *out);

static inline const struct kymo_pt_place *
kymo_pt_view_place(struct kymo_pt_view *view, const struct kymo_pt_layout *layout, uint64_t address)
{
    struct kymo_pt_recent_place *recent =
        &view->recent[(address ^ address >> 15) % KYMO_PT_RECENT_PLACES];
    if (KYMO_UNLIKELY(recent->address != address || recent->layout != layout))
        kymo_pt_view_look_up(view, layout, address, recent);
    return &recent->place;
}
