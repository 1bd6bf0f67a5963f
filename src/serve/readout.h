/*
 * Sends a session's buffers to a consumer, as replies to ReadBuffers, no faster than it reads.
 * All its reads together make one trace. A zeroed readout is idle.
 *
 * Ownership: deinit it before its session. Threads: the loop thread.
 */
#pragma once

#include "serve/tracing.h"

struct kymo_readout {
    struct kymo_ipc_call call; /* its peer is NULL between reads */

    /* Private. */
    struct kymo_output output;
    enum {
        KYMO_READOUT_NEW,
        KYMO_READOUT_OPEN,
        KYMO_READOUT_FINISHED
    } state;
    uint64_t blocks_left; /* of this read, so that a busy session cannot prolong it */
    bool all_encoded;
    struct kymo_buffer reply;
    size_t sent, packet_left; /* within the writer's kept bytes */
};

void kymo_readout_deinit(struct kymo_readout *readout);

/* A failure, here or later, fails the call. */
void kymo_readout_begin(struct kymo_readout *readout, struct kymo_tracing *tracing,
                        struct kymo_ipc_call call);

/* Call whenever the session has changed or the peer has drained. */
void kymo_readout_continue(struct kymo_readout *readout, struct kymo_tracing *tracing);
