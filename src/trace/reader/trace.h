/*
 * What a trace names: strings, processes, threads, tracks, frames and stacks.
 *
 * The tables fill as the trace is read, and a name or a thread's process may be learnt after the
 * events that concern it. So keep pointers or indexes while reading, and look at names afterwards.
 * Reading one file twice gives each task and track the same index. All text is outside text.
 *
 * Ownership: the trace owns everything here. A zeroed trace is empty. Threads: one at a time.
 */
#pragma once

#include <sys/types.h>

#include "base/intern.h"
#include "trace/reader/packets.h"
#include "trace/reader/queue.h"

/* An id in the trace's strings. 0 is the empty string. */
typedef uint32_t kymo_string_id;
/*
 * A few bytes of a trace can refer to any string or stack, and each use of one goes through all of
 * it. So longer text is cut, and ends in an ellipsis, and a larger stack keeps its innermost
 * frames.
 */
#define KYMO_TRACE_NAME_LIMIT (4 * KYMO_KIB)
#define KYMO_TRACE_VALUE_LIMIT (64 * KYMO_KIB) /* an argument's text, if events can share it */
#define KYMO_TRACE_STACK_LIMIT 8192
#define KYMO_TRACE_STACK_NAMES_LIMIT (256 * KYMO_KIB)
/* An event with more is skipped. */
#define KYMO_TRACE_ARGUMENTS_LIMIT 1024
/* An index in the trace's stacks. 0 is the empty stack. */
typedef uint32_t kymo_stack_id;

struct kymo_trace_process {
    uint32_t index;
    pid_t pid;
    kymo_string_id name;                   /* without its folder */
    kymo_string_id command;                /* with its arguments, where the trace has them */
    struct kymo_trace_process *parent;     /* or NULL */
    struct kymo_trace_thread *main_thread; /* or NULL */
    uint64_t track_uuid;
};

struct kymo_trace_thread {
    uint32_t index;
    pid_t tid;
    kymo_string_id name;                /* the latest */
    struct kymo_trace_process *process; /* NULL while unknown; always set once reading has ended */
    uint64_t first_ns, last_ns;         /* of its events; 0 if it has none */
    struct kymo_trace_thread *predecessor; /* the one that had this id before, or NULL */
    bool born, ended;                      /* the trace shows it */
    bool named_by_kernel, named_by_recorder;
    uint64_t track_uuid;
};

/* Where a track belongs. Tracks share it. */
struct kymo_track_home {
    const struct kymo_trace_track *parent; /* or NULL */
    struct kymo_trace_thread *thread;      /* that it, or a track above it, belongs to; or NULL */
    struct kymo_trace_process *process;    /* likewise, for a track with no thread */
};

#define KYMO_TRACK_INDEX_BITS 28
#define KYMO_TRACK_BLOCK 1024

/* A row of slices or of counter values. A trace may have one for each async span. */
struct kymo_trace_track {
    uint32_t index : KYMO_TRACK_INDEX_BITS;
    uint32_t is_thread : 1;                /* it is the thread's own track, not one below it */
    uint32_t is_implied : 1;               /* by kernel or polled events */
    uint32_t is_bound : 1, has_extras : 1; /* private */
    kymo_string_id name;
    uint64_t uuid; /* of its descriptor; 0 if it is implied */
    union {
        const struct kymo_track_home *home; /* from its first event, or the end of reading */
        uint64_t parent_uuid;               /* private: until it is bound */
    };
    union { /* private */
        struct kymo_stream events;
        uint64_t number; /* tells apart implied tracks of one owner and name */
    };
};

_Static_assert(sizeof(struct kymo_trace_track) <= 32, "docs/report.md counts on this");

struct kymo_trace_frame {
    kymo_string_id function; /* if not `named`, the file in brackets: "[libfoo.so]" */
    kymo_string_id file;     /* the path of its binary, or 0 */
    kymo_string_id build_id; /* in hex, or 0 */
    uint16_t named, in_kernel;
    uint64_t address; /* in the binary */
};

/* A frame and its callers. Equal stacks have one id, and callers have lower ids. */
struct kymo_trace_stack {
    kymo_stack_id callers;
    uint32_t frame;
};

/* What samples were taken on: a perf event, with its parts on a hybrid CPU joined. */
struct kymo_trace_measure {
    kymo_string_id name;
    bool follows_time; /* a clock, or cycles */
    uint64_t samples;  /* in the file so far, which may be ahead of the events */
};

struct kymo_trace {
    KYMO_ARRAY(struct kymo_trace_process *) processes;
    KYMO_ARRAY(struct kymo_trace_thread *) threads;
    size_t track_count; /* see kymo_trace_track_at() */
    KYMO_ARRAY(struct kymo_trace_frame) frames;
    KYMO_ARRAY(struct kymo_trace_stack) stacks;     /* the first entry stands for the empty stack */
    KYMO_ARRAY(struct kymo_trace_measure) measures; /* in the order of the file */

    uint64_t start_ns, end_ns; /* of the events so far */
    uint64_t events;
    uint64_t unknown_packets; /* of kinds that the reader does not know */
    uint64_t skipped_events;  /* of such kinds, or malformed, or whose names or clock were lost */
    uint64_t gaps;            /* places where the writer marked lost packets or kernel events */
    uint64_t file_size, bytes_read;
    enum kymo_trace_ending ending;
    kymo_string_id kernel_release;
    bool out_of_memory; /* sticks, and fails the reading */

    /* The rest is private. */
    struct kymo_intern strings, frame_ids;
    struct kymo_map stack_ids, latest_threads;
    KYMO_ARRAY(struct kymo_trace_track *) track_blocks;
    KYMO_ARRAY(struct kymo_track_home *) homes;
};

void kymo_trace_deinit(struct kymo_trace *trace);

/* The thread that had this id at a time, or NULL. */
struct kymo_trace_thread *kymo_trace_find_thread(const struct kymo_trace *trace, pid_t tid,
                                                 uint64_t time_ns);

/* Valid until the trace gains another string. A NUL inside a name ends it. */
const char *kymo_trace_text(const struct kymo_trace *trace, kymo_string_id id);

/* These add what is new. Out of memory, they set `out_of_memory` and return 0. */
kymo_string_id kymo_trace_intern(struct kymo_trace *trace, const void *bytes, size_t size);
kymo_string_id kymo_trace_intern_value(struct kymo_trace *trace, const void *bytes, size_t size);
kymo_string_id kymo_trace_intern_text(struct kymo_trace *trace, const char *text);
uint32_t kymo_trace_add_frame(struct kymo_trace *trace, const struct kymo_trace_frame *frame);
kymo_stack_id kymo_trace_add_stack(struct kymo_trace *trace, kymo_stack_id callers, uint32_t frame);

/* A stack written as text: a frame a line, innermost first, with " [k]" after the kernel's. */
kymo_stack_id kymo_trace_parse_stack(struct kymo_trace *trace, kymo_string_id text);

/* The innermost frame of a stack that is not empty. */
static inline const struct kymo_trace_frame *kymo_stack_frame(const struct kymo_trace *trace,
                                                              kymo_stack_id stack)
{
    return &trace->frames.items[trace->stacks.items[stack].frame];
}

static inline kymo_stack_id kymo_stack_callers(const struct kymo_trace *trace, kymo_stack_id stack)
{
    return trace->stacks.items[stack].callers;
}

/* `at` is each of a stack's tails in turn, so that kymo_stack_frame() goes from the innermost. */
#define KYMO_STACK_FOREACH(at, trace, stack) \
    for (kymo_stack_id at = (stack); at; (at) = kymo_stack_callers(trace, at))

static inline struct kymo_trace_track *kymo_trace_track_at(const struct kymo_trace *trace,
                                                           size_t index)
{
    return &trace->track_blocks.items[index / KYMO_TRACK_BLOCK][index % KYMO_TRACK_BLOCK];
}

static inline kymo_string_id kymo_track_parent_name(const struct kymo_trace_track *track)
{
    return track->home->parent ? track->home->parent->name : 0;
}

static inline struct kymo_trace_process *kymo_track_process(const struct kymo_trace_track *track)
{
    return track->home->thread ? track->home->thread->process : track->home->process;
}
