/*
 * Gathers one poll's readings into a block: packets in Perfetto's own forms, and counters on
 * tracks that are named here. A zeroed struct is empty.
 *
 * Threads: the loop thread.
 */
#pragma once

#include "base/array.h"
#include "recorder/source.h"

struct kymo_counter {
    uint64_t parent_uuid; /* a process's or a thread's track; else 0, and `group` names a track */
    const char *group, *name;
    unsigned unit; /* a PB_UNIT_ value */
};

struct kymo_samples {
    uint64_t time_ns;
    /* Readings that have not changed are left out, except in a keyframe. */
    bool keyframe;
    struct kymo_buffer packets;
    uint64_t events;

    /* Private. */
    struct kymo_buffer records;
};

void kymo_samples_deinit(struct kymo_samples *samples);

/* Stores `value` in `*last`, and says whether it is to be recorded. */
static inline bool kymo_samples_want(const struct kymo_samples *samples, uint64_t *last,
                                     uint64_t value)
{
    bool wanted = samples->keyframe || *last != value;
    *last = value;
    return wanted;
}

/* An open packet in `packets`. */
struct kymo_sample_packet {
    size_t before, packet, payload;
};

struct kymo_sample_packet kymo_samples_begin(struct kymo_samples *samples, uint32_t payload_field);

/* Takes the packet back if nothing was put in it. */
void kymo_samples_end(struct kymo_samples *samples, struct kymo_sample_packet open);

void kymo_samples_add(struct kymo_samples *samples, const struct kymo_counter *counter,
                      uint64_t value);

/* Says, once in each trace, that a process is held to a cgroup's CPU quota. */
void kymo_samples_add_member(struct kymo_samples *samples, uint64_t process_uuid, const char *path);

/* Leaves `samples` empty. */
void kymo_samples_publish(struct kymo_samples *samples, struct kymo_source *source);

/* Rereads a file of /proc or /sys that is kept open. "" if that fails or `fd` is -1. */
const char *kymo_reread(int fd, struct kymo_buffer *text);

/* The number after `key` on the first line that starts with it. */
bool kymo_keyed_number(const char *text, const char *key, uint64_t *value);
