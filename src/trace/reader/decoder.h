/*
 * What the parts of the reader share.
 *
 * Past the feed, reading has two stages. In file order, packets are decoded into records, because
 * interned names and incremental clocks depend on the packets before. In time order, records become
 * events, because what a pid means depends on the events before.
 */
#pragma once

#include "trace/reader/fields.h"
#include "trace/reader/queue.h"
#include "trace/reader/reader.h"
#include "trace/reader/wire.h"

#define KYMO_READER_CPU_LIMIT 8192
#define KYMO_BUILTIN_CLOCKS 16
#define KYMO_SEQUENCE_CLOCKS 4

/* The comments list each record's fields. */
enum kymo_queued_kind {
    /* Of a track. The first four are the event kinds of the same value. */
    KYMO_QUEUED_BEGIN,     /* name, category, stack */
    KYMO_QUEUED_END,       /* */
    KYMO_QUEUED_INSTANT,   /* name, category, stack */
    KYMO_QUEUED_COUNTER,   /* the bits of a double, with the bytes reversed */
    KYMO_QUEUED_DESCRIBE,  /* name, whether the packet had a time */
    KYMO_QUEUED_EARLY_END, /* an end that was written with its begin */
    /* Of a CPU. */
    KYMO_QUEUED_SWITCH,     /* next tid, its name, state, and if known: previous tid + 1, name */
    KYMO_QUEUED_WAKING,     /* tid, name, flags, and if known: the waker's tid + 1 */
    KYMO_QUEUED_SAMPLE,     /* pid, tid, stack, period in ns, measure, period */
    KYMO_QUEUED_FORK,       /* tid, name, parent's tid, clone flags */
    KYMO_QUEUED_TRACEPOINT, /* tid, event kind, name, category */
    KYMO_QUEUED_MARKER,     /* tid, phase letter, pid, name, value */
    KYMO_QUEUED_RSS,        /* tid, counter's name, bytes, address space, whether it is the tid's */
    /* Of nothing in particular. */
    KYMO_QUEUED_PROCESS, /* pid, parent's pid, name, command */
    KYMO_QUEUED_THREAD,  /* tid, name, pid */
    KYMO_QUEUED_GAUGE,   /* pid or 0, name, value */
};

/* What only the tracks of tasks, counters and whole slices need. */
struct kymo_track_extras {
    struct kymo_trace_track *track;
    struct kymo_stream descriptors, early_ends;
    pid_t pid, tid; /* from its descriptor */
    bool is_incremental;
    double multiplier, sum;
};

struct kymo_decoded_cpu {
    uint32_t index;
    bool switched; /* a switch has been seen, so `current` is known */
    struct kymo_trace_thread *current;
    struct kymo_cpu_stream {
        struct kymo_stream stream;
        struct kymo_decoded_cpu *cpu;
    } switches, wakings, events, samples;
};

struct kymo_sequence_clock {
    uint32_t id;
    bool is_incremental;
    uint64_t unit_ns, last, offset_ns;
};

/* What a sequence's samples are taken on. */
struct kymo_timebase {
    kymo_string_id name;
    bool is_clock, follows_time;
    uint64_t period_ns;
};

struct kymo_sequence {
    bool is_started, has_state;
    struct kymo_map interned; /* by table and iid */
    uint32_t default_clock;
    struct kymo_trace_track *default_track;
    struct kymo_timebase timebase;
    struct kymo_sequence_clock clocks[KYMO_SEQUENCE_CLOCKS];
};

struct kymo_clock_offset {
    uint64_t from, offset_ns;
};

struct kymo_decoder {
    struct kymo_trace *trace;
    struct kymo_read_hooks hooks;
    kymo_event_handler *handler;
    void *context;
    struct kymo_error *failure; /* the handler's, or a limit's */
    struct kymo_queue queue;
    struct kymo_buffer scratch;

    /* In file order. */
    struct kymo_map sequences, measures;
    struct kymo_trace_track *last_track; /* that was looked up, or NULL */
    kymo_string_id last_track_name;
    struct kymo_map extras;                       /* by the track's index */
    uint32_t *track_slots, track_mask;            /* the index by uuid */
    KYMO_ARRAY(struct kymo_trace_frame) mappings; /* each as a frame in it that has no name */
    KYMO_ARRAY(struct kymo_clock_offset) clocks[KYMO_BUILTIN_CLOCKS];
    KYMO_ARRAY(struct kymo_decoded_cpu *) cpus;
    KYMO_ARRAY(kymo_string_id) comms; /* of the bundle at hand */
    struct kymo_stream tasks, gauges;
    uint64_t latest_ns, ftrace_from_ns;
    bool keeps_early_ftrace;
    bool is_kymos; /* one of the recorder's own events has been seen */
    kymo_string_id recorder_category, wait_category, callstack, waker_callstack;
    kymo_string_id flow, terminating_flow; /* 0 until they are needed */

    /* In time order. */
    struct kymo_map processes, implied_tracks, homes, address_spaces;
};

static inline kymo_string_id kymo_decoder_intern(struct kymo_decoder *decoder,
                                                 struct kymo_cursor text)
{
    return kymo_trace_intern(decoder->trace, text.at, kymo_cursor_left(&text));
}

/* Notes a failed allocation, and passes on whether it succeeded. */
static inline bool kymo_decoder_check(struct kymo_decoder *decoder, bool allocated)
{
    if (KYMO_UNLIKELY(!allocated))
        decoder->trace->out_of_memory = true;
    return allocated;
}

/* Pushes a record with the given fields and no tail. */
#define KYMO_DECODER_PUSH(decoder, stream, time, record_kind, ...)                                \
    kymo_queue_push(                                                                              \
        &(decoder)->queue, stream,                                                                \
        &(struct kymo_queued){ .time_ns = time, .kind = record_kind, .fields = { __VA_ARGS__ } }, \
        KYMO_COUNT(((uint64_t[]){ __VA_ARGS__ })))

/* sequence.c: interned data, defaults and clocks. */
void kymo_sequence_clear(struct kymo_sequence *sequence);
void kymo_decode_interned(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                          struct kymo_cursor bytes);
void kymo_decode_defaults(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                          struct kymo_cursor bytes);
void kymo_decode_clocks(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                        struct kymo_cursor bytes);
/* Converts `*time` to CLOCK_BOOTTIME; false if the trace has not said how. */
bool kymo_decoder_convert_time(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                               uint32_t clock, uint64_t *time);

static inline uint64_t kymo_sequence_key(unsigned table, uint64_t iid)
{
    return (uint64_t)table << 56 ^ iid;
}

/* The trace's id for an entry of a PB_INTERNED_ table, or 0. Frames and mappings count from 1. */
static inline uint32_t kymo_sequence_lookup(const struct kymo_sequence *sequence, unsigned table,
                                            uint64_t iid)
{
    return (uint32_t)kymo_map_get_number(&sequence->interned, kymo_sequence_key(table, iid));
}

/* tracks.c */
extern const struct kymo_track_home kymo_track_nowhere;
/* NULL if there is none. */
struct kymo_trace_track *kymo_decoder_find_track(const struct kymo_decoder *decoder, uint64_t uuid);
/* Each of these is made on first use, and is NULL when out of memory. */
struct kymo_trace_track *kymo_decoder_track(struct kymo_decoder *decoder, uint64_t uuid);
struct kymo_track_extras *kymo_decoder_extras(struct kymo_decoder *decoder,
                                              struct kymo_trace_track *track);
/* The track that has no descriptor, and is like this one in its home, name and number. */
struct kymo_trace_track *kymo_decoder_implied_track(struct kymo_decoder *decoder,
                                                    const struct kymo_trace_track *like);
/* A lasting home with these contents. Out of memory, it is an empty one. */
const struct kymo_track_home *kymo_decoder_home(struct kymo_decoder *decoder,
                                                const struct kymo_track_home *like);

/* Fetches into the cache what finding a track will need. Call it this many tracks before. */
#define KYMO_TRACK_LOOKAHEAD 16
KYMO_ALWAYS_INLINE void kymo_decoder_expect_track(const struct kymo_decoder *decoder, uint64_t uuid)
{
    if (decoder->track_slots)
        __builtin_prefetch(&decoder->track_slots[kymo_hash_u64(uuid) & decoder->track_mask]);
}

/* NULL if it has none. */
static inline struct kymo_track_extras *
kymo_decoder_find_extras(const struct kymo_decoder *decoder, const struct kymo_trace_track *track)
{
    return track->has_extras ? kymo_map_get(&decoder->extras, track->index) : NULL;
}

/* track_event.c. These take pointers, since a cursor would go through memory for every event. */
void kymo_decode_descriptor(struct kymo_decoder *decoder, uint64_t time_ns, bool has_time,
                            const uint8_t *at, const uint8_t *end);
void kymo_decode_track_event(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                             uint64_t time_ns, const uint8_t *at, const uint8_t *end);
void kymo_decode_trigger(struct kymo_decoder *decoder, uint64_t time_ns, struct kymo_cursor bytes);

/* ftrace.c. NULL past the limit, or out of memory. */
struct kymo_decoded_cpu *kymo_decoder_cpu(struct kymo_decoder *decoder, uint64_t index);
void kymo_decode_ftrace(struct kymo_decoder *decoder, struct kymo_cursor bytes);

/* system.c */
void kymo_decode_sample_defaults(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                                 struct kymo_cursor bytes);
void kymo_decode_sample(struct kymo_decoder *decoder, struct kymo_sequence *sequence,
                        uint64_t time_ns, struct kymo_cursor bytes);
void kymo_decode_process_tree(struct kymo_decoder *decoder, uint64_t time_ns,
                              struct kymo_cursor bytes);
void kymo_decode_process_stats(struct kymo_decoder *decoder, uint64_t time_ns,
                               struct kymo_cursor bytes);
void kymo_decode_system_stats(struct kymo_decoder *decoder, uint64_t time_ns,
                              struct kymo_cursor bytes);

/* tasks.c: what an id means now. Each returns NULL for id 0, or out of memory. */
struct kymo_trace_process *kymo_decoder_process(struct kymo_decoder *decoder, pid_t pid);
struct kymo_trace_thread *kymo_decoder_thread(struct kymo_decoder *decoder, pid_t pid, pid_t tid,
                                              uint64_t time_ns);
struct kymo_trace_thread *kymo_decoder_fork(struct kymo_decoder *decoder,
                                            struct kymo_trace_thread *parent, pid_t tid,
                                            bool is_thread);
void kymo_decoder_bind_track(struct kymo_decoder *decoder, struct kymo_trace_track *track,
                             uint64_t time_ns);
void kymo_decoder_name_task(struct kymo_decoder *decoder, struct kymo_trace_track *track,
                            kymo_string_id name);
void kymo_decoder_finish_tasks(struct kymo_decoder *decoder);

/* deliver.c: hands over at most `limit` records, up to `until_ns`. False once those are all out. */
bool kymo_decoder_deliver(struct kymo_decoder *decoder, uint64_t until_ns, size_t limit);
