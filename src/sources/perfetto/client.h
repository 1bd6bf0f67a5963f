/* The inside of the port: port.c answers producers, and instance.c commands them. */
#pragma once

#include "sources/perfetto/inlet.h"
#include "sources/perfetto/port.h"

struct kymo_port {
    struct kymo_port_options options;
    struct kymo_ipc_host *host;
    KYMO_ARRAY(struct kymo_client *) clients; /* those that have said who they are */
    KYMO_ARRAY(struct kymo_port_recording *) recordings;
    struct kymo_map buffers; /* the ids in use */
    struct kymo_map users;   /* those that have a connection */
    uint16_t last_buffer;
    uint32_t last_producer;
    uint64_t last_instance, last_flush;
};

struct kymo_registration {
    struct kymo_offer offer;
    Kymo__Pb__Offer *fields;
    uint8_t bytes[];
};

/* A producer's data source at work for a recording. */
struct kymo_instance {
    uint64_t id;
    struct kymo_port_recording *recording;
    const struct kymo_wish *wish;
    const struct kymo_registration *registration;
    /* By kymo_port_wait: nonzero while an answer is due. For a flush, its id. */
    uint64_t awaited[KYMO_PORT_STOPPED + 1];
};

struct kymo_client {
    struct kymo_producer producer;
    struct kymo_port *port;
    struct kymo_ipc_peer *peer;
    struct kymo_ipc_call commands; /* the stream that carries them */
    size_t size_hint, page_size_hint;
    struct kymo_inlet inlet;
    KYMO_ARRAY(struct kymo_instance) instances;
};

/* Tells a producer whose own memory was adopted that it may use it. */
void kymo_client_confirm_memory(struct kymo_client *client);

/* Has a data source join, or leave, the recordings that ask for it. */
void kymo_client_join(struct kymo_client *client, const struct kymo_registration *registration);
void kymo_client_leave(struct kymo_client *client, const struct kymo_registration *registration);

/* Saves what a producer that has gone left in memory, and takes it out of every recording. */
void kymo_client_retire(struct kymo_client *client);

/* The producer has started or stopped the instance with this id, or done the flush with it. */
void kymo_client_answer(struct kymo_client *client, enum kymo_port_wait what, uint64_t id);

/* Follows a commit: clears state where that is due. Returns how long commits may gather. */
uint64_t kymo_client_tend(struct kymo_client *client);
