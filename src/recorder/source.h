/*
 * The interface of a source of events, and what the recorder offers it.
 *
 * A source embeds struct kymo_source in its own struct. Its life, in order:
 *
 *   create   before the command is forked: check, allocate, start no thread
 *   start    the target's pid is known, and a command waits to exec until all have started
 *   drain    again and again on the drain thread, each followed by reduce on the loop thread
 *   stop     then one more drain and a last reduce
 *   destroy  after every block has been released
 *
 * Threads: drain runs on the drain thread, which must never wait for the loop, the catalog or
 * the disk. Every other call is made on the loop thread. Sources are reduced in the order they
 * were added and drained in reverse, so the first one can name what the later ones have seen.
 */
#pragma once

#include "base/clock.h"
#include "recorder/block.h"
#include "recorder/trigger.h"

struct event_base;
struct kymo_catalog;
struct kymo_recorder;
struct kymo_source;
struct kymo_target;

/* Why a drain or reduce happens. Each level asks for all that those before it do. */
enum kymo_flush {
    KYMO_FLUSH_NONE,     /* a source asked for it: records may wait for a fuller block */
    KYMO_FLUSH_TICK,     /* every KYMO_TICK_NS: take all there is and publish it */
    KYMO_FLUSH_SNAPSHOT, /* a trace ends here: also publish what is still open or blocked */
    KYMO_FLUSH_FINAL,    /* after stop */
};

#define KYMO_TICK_NS (250 * KYMO_MILLISECOND)

struct kymo_drain {
    enum kymo_flush flush;
    uint64_t now_ns;
    uint64_t wait_ns; /* lower it to be drained again within that time */
    bool reduce;      /* set it to be reduced now, not at the next tick */
};

/* Every function but destroy is optional. */
struct kymo_source_type {
    const char *name;
    bool only_if_fed; /* summaries list it only once it has had events */
    struct kymo_error *(*start)(struct kymo_source *source);
    /* Before the drain for a KYMO_FLUSH_SNAPSHOT: takes in what the loop has yet to notice. */
    void (*catch_up)(struct kymo_source *source);
    void (*drain)(struct kymo_source *source, struct kymo_drain *drain);
    void (*reduce)(struct kymo_source *source, enum kymo_flush flush);
    /* The target, or the user, paused or resumed sampling at `time_ns`. */
    void (*pause)(struct kymo_source *source, bool paused, uint64_t time_ns);
    /* Whether processes that outlived the command still feed this source. */
    bool (*busy)(struct kymo_source *source);
    void (*stop)(struct kymo_source *source);
    /* Also follows a failed start, or none. */
    void (*destroy)(struct kymo_source *source);
};

struct kymo_source {
    const struct kymo_source_type *type;
    struct kymo_recorder *recorder;
    unsigned index; /* set by kymo_recorder_add() */
};

/* On the loop thread: */

/* Hands over a block, and with it the caller's reference. */
void kymo_source_publish(struct kymo_source *source, struct kymo_block *block);

/* Counts events that were lost and that no block will report. */
void kymo_source_lose(struct kymo_source *source, uint64_t events);

/* Tells the user something in the closing summary. A repeated note is kept once. */
void kymo_recorder_note(struct kymo_recorder *recorder, const char *format, ...) KYMO_PRINTF(2, 3);

/* The conditions to watch for, fixed before any source is created. */
struct kymo_rules *kymo_recorder_rules(struct kymo_recorder *recorder);

/*
 * Reports that a condition was met. Cheap enough to call for every hit. False if the hit `goes_on`
 * and met a cooldown: then it is to be reported again, until it is taken or has ended.
 */
bool kymo_recorder_fire(struct kymo_recorder *recorder, const struct kymo_trigger *trigger);

/* Passes a request to pause or resume on to every source. */
void kymo_recorder_pause(struct kymo_recorder *recorder, bool paused, uint64_t time_ns);

struct kymo_catalog *kymo_recorder_catalog(struct kymo_recorder *recorder);
struct kymo_target *kymo_recorder_target(struct kymo_recorder *recorder);

/* The loop, for a source's own timers and descriptors. */
struct event_base *kymo_recorder_loop(struct kymo_recorder *recorder);

/* Whether this is a flight recorder, which runs for long and should favour low cost. */
bool kymo_recorder_is_watching(const struct kymo_recorder *recorder);

/* On any thread: */

/*
 * Has the source drained whenever `fd` becomes readable (edge-triggered, so drain it until it
 * is empty). Call kymo_source_unwatch() before closing the descriptor.
 */
struct kymo_error *kymo_source_watch(struct kymo_source *source, int fd);
void kymo_source_unwatch(struct kymo_source *source, int fd);
