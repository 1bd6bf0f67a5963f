/*
 * Puts producers' events on the catalog's tracks. An SDK describes its process and threads under
 * uuids of its own, and Perfetto takes a second uuid for a pid or tid as reuse of that id. So a
 * trace that also holds the catalog needs its packet blocks linked first.
 *
 * A producer may describe only its own user's processes; any other becomes a plain track. Nor can
 * it name one of kymo's tracks by its uuid.
 *
 * Threads: the catalog's loop thread.
 */
#pragma once

#include "recorder/catalog.h"
#include "sources/perfetto/block.h"

struct kymo_linker;

struct kymo_error *kymo_linker_create(struct kymo_catalog *catalog, struct kymo_linker **out);
void kymo_linker_destroy(struct kymo_linker *linker);

/* Takes the only reference to each block, in order, and returns it or its replacement. */
struct kymo_block *kymo_linker_link(struct kymo_linker *linker, struct kymo_block *header);
