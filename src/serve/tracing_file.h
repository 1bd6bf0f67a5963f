/* Moves a session's blocks to its destination, which a thread writes. Threads: the loop thread. */
#pragma once

#include "serve/tracing.h"

/* With `last`, also ends the trace. Once the thread has ended, so does the session. */
struct kymo_error *kymo_tracing_write(struct kymo_tracing *tracing, bool last);

/* Waits for the thread, if there is one, and takes its totals and its failure. */
void kymo_tracing_close(struct kymo_tracing *tracing);
