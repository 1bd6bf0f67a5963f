/* The inside of a recording: recording.c runs its life, and instance.c each producer's part. */
#pragma once

#include "sources/perfetto/client.h"
#include "sources/perfetto/wish.h"

enum kymo_stage {
    KYMO_STAGE_SET_UP,
    KYMO_STAGE_STARTED,
    KYMO_STAGE_STOPPED,
};

struct kymo_target_buffer {
    struct kymo_port_recording *recording;
    uint16_t id; /* what producers call it */
    size_t ring_bytes;
    struct kymo_packet_stats stats;
    uint64_t bytes_at_clear;
};

struct kymo_memory_wish {
    char *producer_name;
    size_t size, page_size;
};

struct kymo_port_recording {
    struct kymo_port *port;
    enum kymo_stage stage;
    KYMO_ARRAY(struct kymo_wish) wishes;
    KYMO_ARRAY(struct kymo_memory_wish) memories;
    size_t awaited[KYMO_PORT_STOPPED + 1]; /* how many instances owe each answer */
    uint64_t clear_period_ns, cleared_ns;
    void *context;
    void (*publish)(void *context, unsigned buffer, struct kymo_block *block);
    void (*answered)(void *context, enum kymo_port_wait what);
    size_t buffer_count;
    struct kymo_target_buffer buffers[];
};

/* Each of these does one producer's part of a recording. */
void kymo_client_set_up(struct kymo_client *client, struct kymo_port_recording *recording,
                        const struct kymo_registration *registration);
void kymo_client_reconsider(struct kymo_client *client, struct kymo_port_recording *recording,
                            const struct kymo_wish *wish);
void kymo_client_start(struct kymo_client *client, const struct kymo_port_recording *recording);
void kymo_client_flush(struct kymo_client *client, const struct kymo_port_recording *recording,
                       uint64_t id, uint64_t flags);
void kymo_client_stop(struct kymo_client *client, const struct kymo_port_recording *recording);
void kymo_client_collect(struct kymo_client *client, const struct kymo_port_recording *recording);
void kymo_client_close(struct kymo_client *client, const struct kymo_port_recording *recording);

/* Has the producers that wrote to a buffer since its last clear drop their incremental state. */
void kymo_target_buffer_clear(struct kymo_target_buffer *buffer);
