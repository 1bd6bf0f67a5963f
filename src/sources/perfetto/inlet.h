/*
 * One producer's shared memory and writers. Nothing in the memory is trusted: a chunk that makes
 * no sense, or is meant for a buffer that the producer has no route to, is passed over.
 *
 * Ownership: routes are borrowed until they are closed. Threads: one at a time.
 */
#pragma once

#include "base/map.h"
#include "port.pb-c.h"
#include "recorder/foreign_memory.h"
#include "sources/perfetto/assembler.h"

/* A writer holds a page even while idle, so the default serves 1,024 threads. */
#define KYMO_INLET_BYTES (16 * KYMO_MIB)
#define KYMO_INLET_PAGE_BYTES (16 * KYMO_KIB)
#define KYMO_INLET_BYTES_MAX (32 * KYMO_MIB)
#define KYMO_INLET_WRITERS_MAX 8192

/* A zeroed inlet has no memory yet. */
struct kymo_inlet {
    struct kymo_foreign_memory memory; /* with a descriptor that the inlet owns */
    struct kymo_pages pages;
    struct kymo_map routes;        /* by the id of their buffer */
    struct kymo_map assemblers;    /* by writer */
    struct kymo_holdings holdings; /* its owner sets `user_bytes` */
};

/* Whether producers accept memory of this shape. */
bool kymo_inlet_shape_is_valid(size_t size, size_t page_size);

/* Takes `*fd` if it is a sealed memfd of a valid shape. */
bool kymo_inlet_map(struct kymo_inlet *inlet, int *fd, size_t page_size);

/* Every route must have been closed. */
void kymo_inlet_deinit(struct kymo_inlet *inlet);

static inline size_t kymo_inlet_bytes(const struct kymo_inlet *inlet)
{
    return (size_t)inlet->pages.count * inlet->pages.page_size;
}

/* Whether it led the recorder into a hole, after which nothing that it writes is seen. */
static inline bool kymo_inlet_is_cut_off(const struct kymo_inlet *inlet)
{
    return inlet->pages.start && kymo_foreign_is_cut_off(&inlet->memory);
}

/* Lets the producer write to a buffer. False when out of memory. */
bool kymo_inlet_open_route(struct kymo_inlet *inlet, uint32_t buffer, struct kymo_route *route);

/* Finishes the route's writers. */
void kymo_inlet_close_route(struct kymo_inlet *inlet, uint32_t buffer);

void kymo_inlet_add_writer(struct kymo_inlet *inlet, uint32_t writer, uint32_t buffer);
void kymo_inlet_remove_writer(struct kymo_inlet *inlet, uint32_t writer);

/* Takes and frees the chunks of a commit, then applies its patches. */
void kymo_inlet_commit(struct kymo_inlet *inlet, const Kymo__Pb__Commit *commit);

/* Takes the finished packets of chunks that were not committed, and leaves the chunks as they are.
 */
void kymo_inlet_scrape(struct kymo_inlet *inlet, bool producer_is_gone);
