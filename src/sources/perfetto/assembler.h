/*
 * Turns the chunks of one of a producer's writers into blocks of whole packets.
 *
 * A chunk holds fragments, each after its length. The first may continue the previous chunk's
 * last, and the last may await patches, which holds up all that follows. A chunk may be shown
 * many times, as it grows and again when it is committed; each packet comes out once.
 *
 * Threads: one at a time.
 */
#pragma once

#include <sys/queue.h>

#include "base/cursor.h"
#include "sources/perfetto/block.h"

/*
 * Unfinished packets, and chunks that wait behind a patch: of one producer, and of all of a user's.
 * Each may hold a little whatever its user's others do.
 */
#define KYMO_HELD_BYTES_MAX (32 * KYMO_MIB)
#define KYMO_HELD_BYTES_PER_USER (64 * KYMO_MIB)
#define KYMO_HELD_BYTES_ASSURED (256 * KYMO_KIB)

struct kymo_holdings {
    size_t bytes;
    size_t *user_bytes; /* includes `bytes` */
};

enum kymo_chunk_flag {
    KYMO_CHUNK_CONTINUES_PREVIOUS = 1,
    KYMO_CHUNK_CONTINUES_IN_NEXT = 2,
    KYMO_CHUNK_NEEDS_PATCHES = 4,
};

/* A chunk's header, read once, and its payload, which the producer may still change. */
struct kymo_chunk_view {
    uint32_t id;
    uint16_t writer, fragments;
    uint8_t flags;
    bool is_complete; /* if not, its last fragment is unfinished and its flags may change */
    struct kymo_cursor payload;
};

/* The way from one producer to one buffer. */
struct kymo_route {
    uid_t user;
    pid_t pid;
    uint32_t producer;
    struct kymo_holdings *holdings; /* shared by the producer's routes */
    struct kymo_packet_stats *stats;
    void (*publish)(struct kymo_route *route, struct kymo_block *block);
};

/* Counts packets that belong to no writer. */
void kymo_route_lose(struct kymo_route *route, uint64_t packets);

enum kymo_partial {
    KYMO_PARTIAL_NONE,
    KYMO_PARTIAL_OPEN,
    KYMO_PARTIAL_LOST, /* and counted; its further fragments are skipped */
};

struct kymo_assembler {
    struct kymo_route *route;
    uint32_t next_chunk; /* the first that has not been had in full */

    /* Private. */
    uint64_t sequence, blocks;
    bool has_begun;
    STAILQ_HEAD(, kymo_chunk_copy) waiting;
    uint32_t fragments_done, offset; /* in the first waiting chunk, or else in the next */
    enum kymo_partial partial_state;
    struct kymo_buffer partial;
    uint64_t lost;
    bool gap_is_counted; /* no packet has come since the last loss */
};

void kymo_assembler_init(struct kymo_assembler *assembler, struct kymo_route *route);

/* Publishes what can be saved, counts the rest as lost, and frees it all. */
void kymo_assembler_finish(struct kymo_assembler *assembler);

/* A chunk that the producer committed. Any that it skipped are lost. */
void kymo_assembler_commit(struct kymo_assembler *assembler, const struct kymo_chunk_view *chunk);

/* A chunk that was found in memory; it counts only if it is the next. Offer them in order. */
void kymo_assembler_scrape(struct kymo_assembler *assembler, const struct kymo_chunk_view *chunk);

/* The same for a producer that has gone, whose chunks will not be finished. */
void kymo_assembler_salvage(struct kymo_assembler *assembler, const struct kymo_chunk_view *chunk);

/* Overwrites bytes of a chunk that awaits patches. False if there is no such place. */
bool kymo_assembler_patch(struct kymo_assembler *assembler, uint32_t chunk_id, uint32_t offset,
                          struct kymo_cursor bytes);

/* That chunk has had its last patch. Unless all were applied, its last packet is lost. */
void kymo_assembler_patched(struct kymo_assembler *assembler, uint32_t chunk_id, bool applied);
