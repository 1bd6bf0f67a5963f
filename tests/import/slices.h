/* Reads a spool back as text, such as "main@0(leaf@2(5)9)": begins, ends and their times. */
#pragma once

#include "import/pt/spool.h"
#include "unit.h"

struct slices {
    const struct kymo_pt_spool *spool;
    uint64_t wanted_track, track, time_ns;
    bool has_times;
    struct kymo_buffer text;
};

/* A `name` of NULL ends a slice. */
static inline void slices_put(struct kymo_buffer *text, bool has_times, const char *name,
                              uint64_t time_ns)
{
    kymo_buffer_printf(text, "%s", name ? name : "");
    if (has_times)
        kymo_buffer_printf(text, "%s%" PRIu64, name ? "@" : "", time_ns);
    kymo_buffer_printf(text, "%s", name ? "(" : ")");
}

static inline void slices_start_track(void *context, uint64_t track_uuid)
{
    struct slices *slices = context;
    slices->track = track_uuid;
    slices->time_ns = 0;
}

static inline void slices_step(void *context, uint64_t delta_ns, uint32_t name)
{
    struct slices *slices = context;
    slices->time_ns += delta_ns;
    if (slices->track == slices->wanted_track)
        slices_put(&slices->text, slices->has_times,
                   name ? slices->spool->names.items[name - 1] : NULL, slices->time_ns);
}

static inline struct kymo_buffer slices_of(const struct kymo_pt_spool *spool, uint64_t track_uuid,
                                           bool has_times)
{
    struct slices slices = { spool, track_uuid, .has_times = has_times };
    struct kymo_pt_player player = { slices_start_track, slices_step, &slices };
    uint64_t too_deep = 0;
    for (size_t i = 0; i < spool->chunks.count; i++)
        assert_ok(kymo_pt_spool_play(spool, i, &player, &too_deep));
    return slices.text;
}

/* Fails with the text around the first difference. */
static inline void assert_same_slices(struct kymo_buffer *found, const char *wanted,
                                      const char *what, uint64_t number)
{
    const char *text = kymo_buffer_text(found);
    size_t same = 0;
    while (text[same] && text[same] == wanted[same])
        same++;
    size_t from = same - KYMO_MIN(same, 60);
    if (text[same] != wanted[same])
        fail_msg("%s %" PRIu64 ", at %zu:\n found %.160s\nwanted %.160s", what, number, from,
                 text + from, wanted + from);
    kymo_buffer_deinit(found);
}
