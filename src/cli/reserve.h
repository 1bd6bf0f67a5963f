/* Sets the allocator up for a recorder. Call the first two before any thread starts. */
#pragma once

#include "base/error.h"

/* Keeps freed blocks' memory for the next ones, which spares a page fault for every 4 KiB. */
void kymo_heap_tune(void);

/*
 * Takes `bytes` from the system now and never returns them, so that keeping a history needs no
 * new memory while the machine is short of it. Where allowed, it and the code stay out of swap.
 * Whatever a burst takes beyond that goes back to the system afterwards.
 */
struct kymo_error *kymo_heap_reserve(size_t bytes);

/* Gives back the holes that a burst left above that reserve. Costs nothing if there was none. */
void kymo_heap_tidy(void);
