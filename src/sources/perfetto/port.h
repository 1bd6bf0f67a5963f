/*
 * Perfetto's producer port: programs that carry its SDK connect, offer data sources, and write
 * packets into shared memory for the recordings that ask for them.
 *
 * A recording's life: create (sets its data sources up), start, any number of flushes and
 * collections, stop, a last collection, destroy. Producers that come later join it. Starting,
 * flushing and stopping only send requests: the owner waits for the answers as long as it cares to.
 *
 * Ownership: destroy every recording before its port. Blocks outlive both.
 * Threads: one at a time. Callbacks may not call back into the port; defer that.
 */
#pragma once

#include "base/array.h"
#include "sources/perfetto/block.h"
#include "sources/perfetto/ipc.h"

#define KYMO_PORT_DATA_SOURCES_MAX 256 /* of one producer */
#define KYMO_PORT_BUFFERS_MAX 128      /* of one recording */

struct kymo_port;
struct kymo_port_recording;

/* A data source that a producer has registered. */
struct kymo_offer {
    char *name;
    struct kymo_cursor descriptor; /* a DataSourceDescriptor */
};

/* A connected producer, borrowed until the port is next polled. */
struct kymo_producer {
    uint32_t id; /* from 1, never reused */
    uid_t user;
    pid_t pid;
    char *name, *sdk_version; /* outside text */
    KYMO_ARRAY(struct kymo_offer *) offers;
};

struct kymo_port_options {
    struct event_base *loop; /* or NULL: the owner polls kymo_port_host() */
    void *context;
    /* Each is optional. Without `admits`, whoever reaches the socket may connect. */
    bool (*admits)(void *context, const struct kymo_ipc_peer *peer);
    void (*trigger)(void *context, const struct kymo_producer *producer, const char *name);
};

/* Takes `listener`, even on failure. */
struct kymo_error *kymo_port_create(const struct kymo_port_options *options, int listener,
                                    struct kymo_port **out);
void kymo_port_destroy(struct kymo_port *port);

struct kymo_ipc_host *kymo_port_host(struct kymo_port *port);

/* The producers in the order they came; NULL past the last. */
const struct kymo_producer *kymo_port_producer(const struct kymo_port *port, size_t index);

/* A data source that a recording asks for. */
struct kymo_port_request {
    const char *name;
    /* A DataSourceConfig, passed on as it is, with only its target buffer replaced. */
    const void *config;
    size_t config_size;
    unsigned buffer; /* an index among the recording's */
    /* With any of these, only producers whose whole name matches one. Patterns are Perl's. */
    char *const *producer_names, *const *producer_patterns;
    size_t producer_name_count, producer_pattern_count;
};

/* Shared memory for a producer that has none yet. A size of 0 leaves the choice to the port. */
struct kymo_port_memory {
    const char *producer_name;
    size_t size, page_size;
};

enum kymo_port_wait {
    KYMO_PORT_STARTED,
    KYMO_PORT_FLUSHED,
    KYMO_PORT_STOPPED,
};

/* Nothing here is borrowed but `context`. */
struct kymo_port_recording_options {
    const struct kymo_port_request *requests;
    size_t request_count;
    const struct kymo_port_memory *memories;
    size_t memory_count;
    /*
     * By buffer: the size of the ring that its blocks go to, or 0 if none are overwritten. A
     * ring's producers clear their incremental state many times a lap, so it is never blank.
     */
    const size_t *ring_bytes;
    size_t buffer_count;
    uint64_t clear_period_ns; /* also clear this often, at a collection; or 0 */

    void *context;
    /* Takes the reference to a block of one buffer. */
    void (*publish)(void *context, unsigned buffer, struct kymo_block *block);
    /* Optional: the last producer that was awaited has answered, or gone. */
    void (*answered)(void *context, enum kymo_port_wait what);
};

struct kymo_error *kymo_port_recording_create(struct kymo_port *port,
                                              const struct kymo_port_recording_options *options,
                                              struct kymo_port_recording **out);

/* Stops it if need be. What was not collected is discarded. */
void kymo_port_recording_destroy(struct kymo_port_recording *recording);

/* Replaces a request's names and patterns of producers. Those that have joined it stay. */
struct kymo_error *kymo_port_recording_refilter(struct kymo_port_recording *recording, size_t index,
                                                const struct kymo_port_request *request);

/* Whether a connected producer offers what this request asks for. */
bool kymo_port_recording_is_served(const struct kymo_port_recording *recording, size_t request);

/* The same, counting only the producers of root and of kymo's own user. */
bool kymo_port_recording_is_served_in_trust(const struct kymo_port_recording *recording,
                                            size_t request);

/* Each returns whether any answer is awaited; if not, `answered` will not be called for it. */
bool kymo_port_recording_start(struct kymo_port_recording *recording);
bool kymo_port_recording_flush(struct kymo_port_recording *recording, uint64_t flags);
bool kymo_port_recording_stop(struct kymo_port_recording *recording);

bool kymo_port_recording_awaits(const struct kymo_port_recording *recording,
                                enum kymo_port_wait what);

/*
 * Publishes every finished packet, including those in chunks that are still being written.
 * Otherwise only committed chunks are published. The `last` collection counts unfinished
 * packets as lost, and nothing is published after it.
 */
void kymo_port_recording_collect(struct kymo_port_recording *recording, bool last);

struct kymo_packet_stats kymo_port_recording_stats(const struct kymo_port_recording *recording,
                                                   unsigned buffer);
