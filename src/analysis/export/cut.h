/*
 * The state of a Perfetto export. It copies packets, not the reader's events, so that it keeps what
 * the reader has no use for. A first reading has found the window, the tasks and the open slices.
 *
 * Running out of memory fails the writer's buffer.
 */
#pragma once

#include "analysis/export/export.h"
#include "trace/reader/wire.h"
#include "trace/writer.h"

struct kymo_cut_switch {
    uint64_t time_ns;
    struct kymo_cut_task {
        uint64_t tid, priority;
        struct kymo_cursor name;
    } next, previous; /* `previous` only if it `is_full` */
    uint64_t state;
    uint32_t order;
    bool is_full;
};

struct kymo_cut_cpu {
    bool has_switched, is_busy;
    /* The last switch before the window, which says who runs at its start. */
    bool holds_switch;
    uint64_t held_tid, held_priority;
    char held_name[16];
};

struct kymo_cut_sequence {
    uint64_t default_track, default_clock;
    uint64_t incremental_clock, unwritten_ticks;
    struct kymo_map build_ids, mappings; /* by iid, each to a build id in the trace's strings */
    struct kymo_map held_strings;        /* by iid, each to its entry among those of the cut */
};

/* The parts of a TracePacket that decide its fate. */
struct kymo_cut_packet {
    bool has_time;
    struct kymo_cut_sequence *sequence;
    struct kymo_wire_field payload;
    struct kymo_cursor interned;
    uint64_t time_ns;
    uint64_t ticks, clock; /* its time as it was written */
    bool changes_state;    /* of its sequence, so that it stays even without its payload */
};

struct kymo_cut {
    struct kymo_writer writer;
    struct kymo_trace *trace;
    const struct kymo_read_hooks *hooks;
    uint64_t from_ns, to_ns;
    bool is_narrowed;           /* to some processes */
    struct kymo_map pids, tids; /* theirs */

    KYMO_ARRAY(struct kymo_cut_sequence) sequences;
    struct kymo_map sequence_places;

    /* cut_strings.c */
    struct kymo_intern held_strings;
    struct kymo_buffer other_interned;

    /* cut_ftrace.c */
    KYMO_ARRAY(struct kymo_cut_cpu) cpus;
    KYMO_ARRAY(struct kymo_cut_switch) switches;
    KYMO_ARRAY(struct kymo_cursor) names_read;
    struct kymo_intern names_written;
    struct kymo_buffer columns[PB_COMPACT_WAKING_FLAGS + 1];
};

static inline bool kymo_cut_has_time(const struct kymo_cut *cut, uint64_t time_ns)
{
    return time_ns >= cut->from_ns && time_ns <= cut->to_ns;
}

static inline bool kymo_cut_has_tid(const struct kymo_cut *cut, uint64_t tid)
{
    return !cut->is_narrowed || kymo_map_get_number(&cut->tids, tid);
}

static inline bool kymo_cut_check(struct kymo_cut *cut, bool allocated)
{
    if (!allocated)
        kymo_writer_out_of_memory(&cut->writer);
    return allocated;
}

/* As KYMO_WIRE_FOREACH, with `start` at each field's tag, for kymo_cut_copy(). */
#define KYMO_CUT_FOREACH(field, start, message) \
    for (struct kymo_wire_field field; (start) = (message)->at, kymo_wire_next(message, &(field));)

/* Copies the field that was just read. */
static inline void kymo_cut_copy(struct kymo_cut *cut, const uint8_t *start,
                                 const struct kymo_cursor *message)
{
    kymo_buffer_append(&cut->writer.packets, start, (size_t)(message->at - start));
}

/*
 * Writes all of a packet but its time, payload and interned data, and fills `packet`, whose
 * `time_ns` is set.
 */
bool kymo_cut_open_packet(struct kymo_cut *cut, const uint8_t *at, const uint8_t *end,
                          struct kymo_cut_packet *packet);
void kymo_cut_write_time(struct kymo_buffer *out, const struct kymo_cut_packet *packet,
                         bool has_moved);
void kymo_cut_write_interned(struct kymo_cut *cut, const struct kymo_cut_packet *packet,
                             bool keeps_payload);

/* Returns the other fields of the interned data, until the next call. */
struct kymo_cursor kymo_cut_hold_strings(struct kymo_cut *cut, struct kymo_cut_sequence *sequence,
                                         struct kymo_cursor interned);

/* Writes, as fields of interned data, the held strings that a track event refers to. */
void kymo_cut_release_strings(struct kymo_cut *cut, struct kymo_cut_sequence *sequence,
                              struct kymo_cursor event);

/* Writes the fields of a bundle of kernel events. False if nothing in it is wanted. */
bool kymo_cut_bundle(struct kymo_cut *cut, struct kymo_cursor bundle);

/* Writes packets that say who is on each CPU at the start of the window. */
void kymo_cut_release_switches(struct kymo_cut *cut);

/* Writes the fields of interned data, with the names that `hooks` has for nameless frames. */
void kymo_cut_name_frames(struct kymo_cut *cut, struct kymo_cut_sequence *sequence,
                          struct kymo_cursor interned);
