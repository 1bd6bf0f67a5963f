/*
 * A tracing session's buffers. Each holds blocks up to its size, and then overwrites the oldest or
 * discards the new. Memory is taken only as blocks arrive. Threads: the loop thread.
 */
#pragma once

#include "recorder/history.h"
#include "serve/config.h"

struct kymo_store_buffer {
    struct kymo_history history;
    bool discards;
    uint64_t bytes_written, blocks_written, blocks_discarded, blocks_taken;
};

struct kymo_store {
    struct kymo_store_buffer *buffers;
    size_t count;
    uint64_t discarded[KYMO_SOURCES_MAX]; /* events */
};

/* Deinit even after a failure. */
struct kymo_error *kymo_store_init(struct kymo_store *store, const Kymo__Tc__TraceConfig *config);
void kymo_store_deinit(struct kymo_store *store);

/* Gives a new store of the same config the blocks and counts of `from`. */
void kymo_store_copy(struct kymo_store *store, const struct kymo_store *from);

/* Takes the reference. */
void kymo_store_add(struct kymo_store *store, size_t index, struct kymo_block *block,
                    uint64_t watermark_ns);

/* Removes the oldest block of any buffer; NULL when there is none. */
struct kymo_block *kymo_store_take(struct kymo_store *store, uint64_t *watermark_ns);

/* What its blocks take up. */
uint64_t kymo_store_bytes(const struct kymo_store *store);

/* No block starts before this. UINT64_MAX when there is none. */
uint64_t kymo_store_watermark(const struct kymo_store *store);

/* When the oldest block begins, if a ring has overwritten any; else 0. */
uint64_t kymo_store_wrapped_from_ns(const struct kymo_store *store);

/* What the rings have overwritten of a source since this was last asked. */
struct kymo_evicted kymo_store_take_evicted(struct kymo_store *store, unsigned source);

uint64_t kymo_store_blocks_held(const struct kymo_store_buffer *buffer);
uint64_t kymo_store_blocks_overwritten(const struct kymo_store_buffer *buffer);
