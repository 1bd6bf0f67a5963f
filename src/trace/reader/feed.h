/*
 * Feeds the decoder with a file's packets, a group at a time. It does all that needs no knowledge
 * of earlier packets: it reads, decompresses, and finds each packet's parts.
 *
 * Threads: one caller at a time. For all but a short file, a thread of the feed's own works ahead.
 */
#pragma once

#include <pthread.h>

#include "base/array.h"
#include "trace/reader/packets.h"

#define KYMO_FEED_GROUPS 12

struct kymo_packet_part {
    uint32_t offset, size; /* in its group's bytes */
};

/* A TracePacket. It is kept small, since one is made for every event. */
struct kymo_packet {
    uint64_t time, sequence_id;
    uint32_t clock;
    uint32_t kind; /* the number of its payload */
    struct kymo_packet_part whole;
    union {
        struct kymo_packet_part payload;
        uint64_t watermark_ns; /* if that is its kind */
    };
    bool is_malformed, has_time, follows_loss;
    bool has_state; /* interned data or defaults */
    bool clears_state, needs_state;
};

/* One is filled while the one before is read, so they share no cache line. */
struct kymo_packet_group {
    _Alignas(64) KYMO_ARRAY(struct kymo_packet) packets;
    KYMO_ARRAY(uint64_t) uuids; /* of the tracks that they describe */
    struct kymo_buffer bytes;
    uint64_t position; /* in the file, after them */
};

static inline struct kymo_cursor kymo_group_bytes(const struct kymo_packet_group *group,
                                                  struct kymo_packet_part part)
{
    const uint8_t *at = group->bytes.data + part.offset;
    return (struct kymo_cursor){ at, at + part.size, false };
}

struct kymo_feed {
    /* Its size and path may be read at any time, and the rest once there are no more groups. */
    struct kymo_packets file;

    /* The rest is private. */
    struct kymo_packet_group groups[KYMO_FEED_GROUPS]; /* group N is at N % KYMO_FEED_GROUPS */
    size_t taken;
    pthread_t thread;
    bool has_thread;
    pthread_mutex_t lock; /* guards all below; takes no other */
    pthread_cond_t changed;
    size_t filled, released;
    bool is_over; /* no more will be filled */
};

/* `path` is borrowed. Close `feed`, which must not move, only if this succeeds. */
struct kymo_error *kymo_feed_open(struct kymo_feed *feed, const char *path);

/* The next group, valid until the next call. NULL at the end, or on failure. */
const struct kymo_packet_group *kymo_feed_next(struct kymo_feed *feed);

/* Returns the failure that ended the feed, if one did. It may lie past the groups taken. */
struct kymo_error *kymo_feed_close(struct kymo_feed *feed);
