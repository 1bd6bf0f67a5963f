/*
 * The packets of a trace file, in file order, with compressed batches opened.
 *
 * Threads: one at a time.
 */
#pragma once

#include "base/buffer.h"
#include "base/cursor.h"
#include "base/error.h"
#include "base/units.h"

/* The most that one packet, or one batch once decompressed, may hold. */
#define KYMO_PACKET_LIMIT (32 * KYMO_MIB)
/* Past the allowance, a file may expand by at most the ratio. */
#define KYMO_EXPANSION_ALLOWANCE (256 * KYMO_MIB)
#define KYMO_EXPANSION_RATIO 200

enum kymo_trace_ending {
    KYMO_TRACE_WHOLE,
    KYMO_TRACE_TRUNCATED, /* the file stops inside a packet */
    KYMO_TRACE_DAMAGED,   /* bytes that are no packet come next */
};

struct kymo_packets {
    uint64_t file_size;
    uint64_t position; /* in the file, after the last packet or batch that was read */
    enum kymo_trace_ending ending;

    /* The rest is private. */
    int fd;
    const char *path;
    struct kymo_buffer window, inflated;
    struct kymo_cursor unread, batch;
    uint64_t inflated_total;
    struct libdeflate_decompressor *deflate;
    struct ZSTD_DCtx_s *zstd;
    struct kymo_error *failure;
};

/* `path` is borrowed. Close `packets` only if this succeeds. */
struct kymo_error *kymo_packets_open(struct kymo_packets *packets, const char *path);

/* The body of the next TracePacket, valid until the next call. False at the end, or on failure. */
bool kymo_packets_next(struct kymo_packets *packets, struct kymo_cursor *packet);

/* Returns the failure that ended the walk, if one did. The public fields stay valid. */
struct kymo_error *kymo_packets_close(struct kymo_packets *packets);
