/* The inside of the service: its sessions, and the consumers that own them. */
#pragma once

#include "serve/readout.h"
#include "serve/service.h"

#define KYMO_CONSUMER_FLUSHES_MAX 64

struct kymo_pending_flush {
    struct kymo_ipc_call call;
    uint64_t ticket;
};

struct kymo_consumer {
    struct kymo_service *service;
    struct kymo_ipc_peer *peer;
    struct kymo_served *served; /* its session, or NULL */

    /* Calls that await a reply. Each has a peer until then. */
    struct kymo_ipc_call end, events, clone;
    KYMO_ARRAY(struct kymo_pending_flush) flushes;

    uint32_t observed; /* a set of event types */
    bool told_started;

    /* The clone that waits for a flush. */
    Kymo__Cp__Clone *clone_request;
    uint64_t clone_of, clone_ticket;
};

/* A session, and whose it is. With neither a consumer nor a key, it goes once it has ended. */
struct kymo_served {
    struct kymo_service *service;
    struct kymo_tracing *tracing;
    struct kymo_readout readout;
    struct kymo_consumer *consumer;
    char *key; /* while detached */
    uint64_t id;
    uid_t user;
    uint64_t origin; /* of a clone, the id of its session; else 0 */
    struct kymo_destination destination;
    int fd;                /* of write_into_file, or -1 */
    int fd_flags;          /* as the client had them */
    atomic_bool abandoned; /* tells the stream not to wait for a pipe */
};

struct kymo_service {
    struct kymo_service_options options;
    struct kymo_port *port;
    struct kymo_ipc_host *host;
    KYMO_ARRAY(struct kymo_served *) sessions;
    KYMO_ARRAY(struct kymo_consumer *) consumers;
    uint64_t last_id, started;
    bool winding_down;
};

extern const struct kymo_ipc_service kymo_consumer_port;

/* Gives the consumer a session. Takes the config and `fd`, its file or -1, even on failure. */
struct kymo_error *kymo_served_create(struct kymo_consumer *consumer, Kymo__Tc__TraceConfig *config,
                                      int fd);
struct kymo_error *kymo_served_clone(struct kymo_consumer *consumer,
                                     const struct kymo_served *from);

/* Takes the consumer's session from it, if it has one. Without a `key`, which is taken, it stops.
 */
void kymo_served_release(struct kymo_consumer *consumer, char *key);

/* Sends the replies and events that have become due. */
void kymo_consumer_update(struct kymo_consumer *consumer);
void kymo_consumer_snapshot_due(struct kymo_consumer *consumer, const struct kymo_hit *hit);

/* Whether the consumer may see, and clone, the session. */
static inline bool kymo_consumer_sees(const struct kymo_consumer *consumer,
                                      const struct kymo_served *served)
{
    return consumer->peer->user == 0 || consumer->peer->user == served->user;
}

/* Methods of the consumer port that have files of their own. */
void kymo_consumer_query(struct kymo_ipc_call call, const void *request);
void kymo_consumer_clone(struct kymo_ipc_call call, const void *message);
void kymo_consumer_update_clone(struct kymo_consumer *consumer);
