/*
 * A block of spans: what one drain took from one producer.
 *
 * The drain thread copies records in, as one run for each writer. The loop thread then checks
 * them, blanks those that are not to be shown, and describes them as segments, each with the spans
 * that were open around it. Once published, a block is immutable.
 */
#pragma once

#include "recorder/catalog.h"
#include "recorder/source.h"
#include "sources/spans/record.h"
#include "sources/spans/ticks.h"
#include "trace/sequence.h"

/* It leaves room for an instant in the innermost span. Deeper spans count as lost. */
#define KYMO_SPAN_DEPTH_MAX (KYMO_SLICE_DEPTH_MAX - 1)

/* A span that outlived the block it began in. Threads' stacks are lists of these. */
struct kymo_open_span {
    atomic_uint references;
    uint32_t depth;                /* how many spans are shown, from the root to this one */
    struct kymo_open_span *parent; /* a reference, or NULL */
    uint64_t began_ns;
    uint64_t serial;              /* of the block it began in */
    const struct kymo_rule *rule; /* the loop thread's: a slow= rule that has yet to fire */
    uint64_t record[];            /* its begin, which may be a hidden one */
};

struct kymo_open_span *kymo_open_span_ref(struct kymo_open_span *span);
void kymo_open_span_unref(struct kymo_open_span *span);

static inline size_t kymo_open_span_size(uint64_t record)
{
    return sizeof(struct kymo_open_span) + kymo_record_words(record) * sizeof(record);
}

static inline uint32_t kymo_open_span_depth(const struct kymo_open_span *span)
{
    return span ? span->depth : 0;
}

struct kymo_run {
    uint32_t writer, words;
    bool is_last; /* the writer ends here */
};

enum kymo_segment_end {
    KYMO_SEGMENT_GOES_ON,
    KYMO_SEGMENT_THREAD_ENDS,
    KYMO_SEGMENT_PROGRAM_ENDS, /* by exit or exec: the thread may go on with another program */
};

/* Records of one thread. Every end in them has its begin in them, or in `before`. */
struct kymo_segment {
    uint64_t lane;              /* the same for all of a thread's segments, and for no others */
    struct kymo_thread *thread; /* a reference; NULL if its id could not be translated */
    pid_t inner_tid;
    enum kymo_segment_end ending;
    uint32_t begin, end; /* words of the block */
    uint64_t base;       /* the writer's, at `begin` */
    uint64_t first_ns;
    struct kymo_open_span *before, *after; /* references */
};

struct kymo_span_block {
    struct kymo_block block;
    struct kymo_span_block *next;   /* on the way from the drain thread */
    struct kymo_producer *producer; /* until it is published */
    bool is_last;                   /* of its producer */

    uint64_t floor_ns, ceiling_ns; /* no record is outside these */
    size_t line_count, run_count;
    struct kymo_tick_line *lines; /* these three are in the block's own memory */
    struct kymo_run *runs;
    uint64_t *words;

    uint64_t serial;              /* rises with each block of a producer */
    struct kymo_process *process; /* references */
    struct kymo_sites *sites;
    KYMO_ARRAY(struct kymo_segment) segments;
    /* References to async spans that began in an earlier block, and end or are shown in this. */
    KYMO_ARRAY(struct kymo_open_span *) carried;
};

/* NULL when out of memory. */
struct kymo_span_block *kymo_span_block_create(size_t lines, size_t runs, size_t words);

static inline uint64_t kymo_span_block_time(const struct kymo_span_block *block, uint64_t ticks)
{
    uint64_t time_ns =
        kymo_line_time(kymo_lines_find(block->lines, block->line_count, ticks), ticks);
    return KYMO_MIN(KYMO_MAX(time_ns, block->floor_ns), block->ceiling_ns);
}

/* In encode.c, which fills in the type. */
extern const struct kymo_block_type kymo_span_block_type;
void kymo_span_block_release(struct kymo_block *header);
