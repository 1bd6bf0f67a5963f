/*
 * Streams Perfetto packets to a descriptor, compressed in batches.
 *
 * Encoders append whole packets to `packets` and call kymo_writer_commit() between them. The
 * first failure sticks: later packets are discarded and kymo_writer_flush() reports it. A file
 * that the disk had no room for is cut back to its last whole batch, so it still opens.
 *
 * Ownership: the descriptor and its name are borrowed. Threads: one at a time.
 */
#pragma once

#include "base/error.h"
#include "base/text.h"
#include "base/units.h"
#include "trace/fields.h"
#include "trace/filter.h"
#include "trace/proto.h"

enum kymo_compression {
    KYMO_COMPRESS_DEFLATE,
    KYMO_COMPRESS_ZSTD,
    KYMO_COMPRESS_NONE,
};

/* Packets gather until they pass this size. Perfetto advises under 512 KB once compressed. */
#define KYMO_WRITER_BATCH (256 * KYMO_KIB)

/* The sequence of packets that need no interned state. */
#define KYMO_SEQUENCE_PLAIN 1

struct kymo_writer {
    struct kymo_buffer packets;
    uint64_t bytes_written;
    uint64_t limit; /* if set, the packet that would pass it fails as KYMO_ERROR_LIMIT */
    const struct kymo_filter *filter; /* borrowed; if set, only what it allows is written */
    struct kymo_buffer kept; /* with a descriptor of -1, batches gather here for the owner */
    /* If set, it is called with the errno of a failed write, keeps it, and says whether to retry.
     */
    bool (*make_room)(void *room_context);
    void *room_context;

    /* The rest is private. */
    int fd;
    const char *name;
    struct libdeflate_compressor *deflate;
    struct ZSTD_CCtx_s *zstd;
    struct kymo_buffer filtered, compressed, mended;
    struct kymo_error *failure;
    uint32_t last_sequence;
    uint64_t last_uuid;
};

struct kymo_error *kymo_writer_init(struct kymo_writer *writer, int fd, const char *name,
                                    enum kymo_compression compression);
void kymo_writer_deinit(struct kymo_writer *writer);

/* Writes what has gathered, keeping any failure for kymo_writer_flush(). */
void kymo_writer_emit(struct kymo_writer *writer);

static inline void kymo_writer_commit(struct kymo_writer *writer)
{
    if (writer->packets.size >= KYMO_WRITER_BATCH)
        kymo_writer_emit(writer);
}

/* Writes what has gathered, and reports any failure so far. */
struct kymo_error *kymo_writer_flush(struct kymo_writer *writer);

/* Like a flush, but then writes what another writer has `kept`. Not for a writer with a filter. */
struct kymo_error *kymo_writer_put_batches(struct kymo_writer *writer, struct kymo_buffer *batches);

/* For an encoder whose own allocation failed: the trace would be wrong from here on. */
static inline void kymo_writer_out_of_memory(struct kymo_writer *writer)
{
    writer->packets.failed = true;
}

struct kymo_text kymo_writer_mend_text(struct kymo_writer *writer, struct kymo_text text);

/* As kymo_proto_text() would write it, for an encoder that needs its size first. Good until the
 * next call. */
static inline struct kymo_text kymo_writer_utf8(struct kymo_writer *writer, struct kymo_text text)
{
    return KYMO_LIKELY(kymo_text_is_utf8(text)) ? text : kymo_writer_mend_text(writer, text);
}

/* A sequence id that this trace has not used. Ids below 128 save a byte in every packet. */
static inline uint32_t kymo_writer_new_sequence(struct kymo_writer *writer)
{
    return ++writer->last_sequence;
}

/* An unused track uuid. These are odd; even ones are left to processes and threads. */
static inline uint64_t kymo_writer_new_uuid(struct kymo_writer *writer)
{
    return writer->last_uuid += 2;
}

/* Opens a packet on `sequence`. A `time_ns` of 0 writes no timestamp. */
size_t kymo_packet_begin(struct kymo_writer *writer, uint32_t sequence, uint64_t time_ns);

/* Closes the packet and commits it. */
static inline void kymo_packet_end(struct kymo_writer *writer, size_t packet)
{
    kymo_proto_end(&writer->packets, packet);
    kymo_writer_commit(writer);
}
