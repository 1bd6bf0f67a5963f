/*
 * Puts producers' events on the catalog's tracks. An SDK describes its process and threads under
 * uuids of its own, and Perfetto takes a second uuid for a pid or tid as reuse of that id. So a
 * trace that also holds the catalog needs its packet blocks linked first.
 *
 * Threads: the catalog's loop thread. Release linked blocks before the catalog.
 */
#pragma once

#include "recorder/catalog.h"
#include "sources/perfetto/block.h"

struct kymo_linker;

struct kymo_error *kymo_linker_create(struct kymo_catalog *catalog, struct kymo_linker **out);
void kymo_linker_destroy(struct kymo_linker *linker);

/* Takes each block of one recording, in the order published, and returns it or its replacement. */
struct kymo_block *kymo_linker_link(struct kymo_linker *linker, struct kymo_block *block);
