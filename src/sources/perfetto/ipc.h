/*
 * The serving side of Perfetto's IPC: frames on a Unix stream socket, and one service whose
 * methods clients bind by name. Nothing here blocks, and a peer that breaks the protocol or a
 * limit is disconnected.
 *
 * Ownership: a host owns its socket and its peers. A peer is valid from `connected` until
 * `disconnected` returns, which happens only within a poll or the host's destruction.
 * Threads: one at a time.
 */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <sys/types.h>

#include "base/cursor.h"
#include "base/error.h"
#include "base/units.h"

/* A frame, with its length. A reply of KYMO_IPC_REPLY_MAX bytes always fits in one. */
#define KYMO_IPC_FRAME_MAX (128 * KYMO_KIB)
#define KYMO_IPC_REPLY_MAX (KYMO_IPC_FRAME_MAX - 64)

#define KYMO_IPC_METHODS_MAX 32
#define KYMO_IPC_PEERS_MAX 1024
#define KYMO_IPC_PEERS_PER_USER 256

/* A peer that leaves this much unread is disconnected. Pace a stream with kymo_ipc_unsent(). */
#define KYMO_IPC_UNSENT_MAX (2 * KYMO_MIB)

struct event_base;
struct kymo_ipc_host;

struct kymo_ipc_peer {
    uid_t user; /* these three are the kernel's word */
    gid_t group;
    pid_t pid;
    int socket;  /* borrowed, for getsockopt() */
    void *state; /* the service's own */
};

/* What is needed to reply, now or later. A zeroed one, like a dropped reply, sends nothing. */
struct kymo_ipc_call {
    struct kymo_ipc_peer *peer;
    uint64_t id;
    bool wants_reply;
};

struct kymo_ipc_method {
    const char *name;
    /* `request` is a message of this type, freed on return; with NULL, a struct kymo_cursor. */
    const ProtobufCMessageDescriptor *type;
    void (*handle)(struct kymo_ipc_call call, const void *request);
};

struct kymo_ipc_service {
    const char *name;
    const struct kymo_ipc_method *methods; /* ends with one that has no name */
    /* False turns the peer away. */
    bool (*connected)(void *context, struct kymo_ipc_peer *peer);
    void (*disconnected)(struct kymo_ipc_peer *peer);
    /* Optional: replies that had to wait have all been sent. */
    void (*drained)(struct kymo_ipc_peer *peer);
};

/* For a socket that stays in the group that it was made in. */
#define KYMO_IPC_NO_GROUP ((gid_t)-1)

/*
 * A listening socket at a path, or an abstract one if `name` starts with "@". A dead daemon's
 * socket is replaced; one that is being served is an error with errnum EADDRINUSE. No other user's
 * symbolic link is followed. It briefly clears the process's umask.
 */
struct kymo_error *kymo_ipc_listen(const char *name, mode_t mode, gid_t group, int *out);

/* Removes the file of a socket that kymo_ipc_listen() made, if it has one. */
void kymo_ipc_unlink(const char *name);

/* Takes `listener`, even on failure. Given a loop, the host polls itself there. */
struct kymo_error *kymo_ipc_host_create(const struct kymo_ipc_service *service, void *context,
                                        int listener, struct event_base *loop,
                                        struct kymo_ipc_host **out);
void kymo_ipc_host_destroy(struct kymo_ipc_host *host);

/* Readable while a poll would find work. */
int kymo_ipc_host_fd(const struct kymo_ipc_host *host);

/*
 * Handles a fair share of what is waiting; not to be called from a handler. Returns the shortest
 * rest that handlers asked for, or 0.
 */
uint64_t kymo_ipc_host_poll(struct kymo_ipc_host *host);

/* Says that more requests like this one will follow, and may gather for this long. */
void kymo_ipc_rest(struct kymo_ipc_peer *peer, uint64_t rest_ns);

/* Ends a call. `reply` is a protobuf-c message, or NULL for an empty one. */
void kymo_ipc_reply(struct kymo_ipc_call call, const void *reply);
void kymo_ipc_fail(struct kymo_ipc_call call);

/* One reply of a stream that goes on. `fd`, borrowed, travels with it; or -1. */
void kymo_ipc_reply_more(struct kymo_ipc_call call, const void *reply, int fd);

/* A reply that is already encoded. */
void kymo_ipc_reply_bytes(struct kymo_ipc_call call, const void *reply, size_t size, bool has_more);

/* Bytes of replies that wait for the peer to read. */
size_t kymo_ipc_unsent(const struct kymo_ipc_peer *peer);

/* The descriptor that the peer last sent, or -1. The caller ends it with kymo_foreign_close(). */
int kymo_ipc_take_fd(struct kymo_ipc_peer *peer);

/* Has the peer disconnected at the next poll. */
void kymo_ipc_hang_up(struct kymo_ipc_peer *peer);

/* Bytes for a message that is only packed. protobuf-c has no type for constant ones. */
static inline ProtobufCBinaryData kymo_ipc_bytes(const void *bytes, size_t size)
{
    union {
        const void *constant;
        uint8_t *plain;
    } pointer = { bytes };
    return (ProtobufCBinaryData){ size, pointer.plain };
}

static inline char *kymo_ipc_text(const char *text)
{
    return (char *)kymo_ipc_bytes(text, 0).data;
}
