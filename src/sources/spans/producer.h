/*
 * A program whose shared memory the recorder has mapped. Nothing in that memory is trusted.
 *
 * Threads: the loop thread attaches a producer and lends it to the drain thread, which gives it
 * back with its last block. Each has a part of the struct to itself meanwhile.
 */
#pragma once

#include <sys/queue.h>

#include "base/map.h"
#include "recorder/foreign_memory.h"
#include "sources/spans/block.h"

/* What a recorder asks of its producers. */
struct kymo_terms {
    struct kymo_settings settings;
    bool is_launcher, is_machine_wide;
    dev_t memfd_device;
    const char *invitation; /* a launcher's value of KYMO_RECORDING */
};

struct kymo_producer {
    int fd;
    ino_t inode;
    pid_t pid, inner_pid; /* as the recorder knows it, and as it knows itself */
    uid_t user;
    uint32_t recording;
    bool is_ours_from_birth; /* so no chunk is of another recording */
    struct kymo_foreign_memory memory;
    struct kymo_control *control;
    struct kymo_pages pages;
    atomic_size_t queued_bytes;  /* drained and not yet reduced */
    _Atomic uint64_t drained_ns; /* its records from before this have been drained */
    atomic_bool is_damaged, may_be_gone;

    /* The drain thread's. */
    TAILQ_ENTRY(kymo_producer) drain_link;
    struct kymo_map writers; /* by id: how far each has been read */
    uint32_t pages_in_use;   /* above the last page that had a chunk at the last look */
    uint64_t lost;           /* as last read */
    uint64_t swept_ns;
    uint8_t page_age[KYMO_SHM_PAGES]; /* 0 once given back; else sweeps since in use, plus 1 */

    /* The loop thread's. */
    TAILQ_ENTRY(kymo_producer) loop_link;
    struct kymo_process *process;
    struct kymo_sites *sites;
    KYMO_ARRAY(uint8_t) known_sites; /* a flag for each id */
    struct kymo_map lanes;           /* by writer id */
    struct kymo_map async_spans;     /* by a hash of name and id */
    size_t open_bytes;               /* in the open spans of its lanes */
    bool hoards;                     /* it has met the limit on open spans */
    bool was_starved;                /* so `is_damaged` is the recorder's doing */
};

enum kymo_attach {
    KYMO_ATTACH_DONE,
    KYMO_ATTACH_NOT_OURS, /* not the sealed memory of this process's libkymo */
    KYMO_ATTACH_OTHER_VERSION,
    KYMO_ATTACH_TAKEN, /* it feeds another recorder */
    KYMO_ATTACH_OVER_LIMIT,
    KYMO_ATTACH_FAILED, /* for want of memory or descriptors; errno is set */
};

/* Maps the memfd that `fd` (borrowed, and perhaps O_PATH) refers to, and changes nothing in it. */
enum kymo_attach kymo_producer_open(int fd, const struct kymo_terms *terms,
                                    struct kymo_producer **out);

/* Takes over from any dead recorder, and switches the program's events on. */
enum kymo_attach kymo_producer_attach(struct kymo_producer *producer,
                                      const struct kymo_terms *terms);

/* Switches the program's events off. */
void kymo_producer_shut(struct kymo_producer *producer);

void kymo_producer_destroy(struct kymo_producer *producer);

/* Fires the `app` rule, if there is one, for a call of kymo_trigger(). `tid` may be 0. */
void kymo_producer_fire(const struct kymo_producer *producer, struct kymo_recorder *recorder,
                        pid_t tid, uint64_t time_ns, const char *reason, size_t reason_size);

/* In drain.c, for the drain thread: */

struct kymo_span_piece;

/* What draining keeps between producers. */
struct kymo_span_drain {
    enum kymo_tick_source tick_source;
    struct kymo_timeline timeline;
    uint64_t start_ns;
    KYMO_ARRAY(struct kymo_span_piece) pieces;
    struct kymo_span_block *blocks, **last_block; /* what it has made, in order */
    size_t complete_bytes;                        /* the most that one producer had waiting */
};

/*
 * Appends blocks to `drain->blocks`. Unless `everything` is set, it waits for enough to fill one.
 * True if `is_last` was set and a last block was made.
 */
bool kymo_producer_drain(struct kymo_producer *producer, struct kymo_span_drain *drain,
                         bool everything, bool is_last);

/* In sweep.c: gives back the memory of pages that have been idle for a while. */
void kymo_producer_sweep(struct kymo_producer *producer, uint64_t now_ns);
