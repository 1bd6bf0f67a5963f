/*
 * What libkymo and a recorder agree on. Programs link libkymo statically and meet newer recorders,
 * so any change here needs a new KYMO_PROTOCOL_VERSION.
 *
 * A process has one sealed memfd:
 *
 *     control area │ site descriptions, append-only │ pages of chunks (shm/pages.h)
 *
 * Open-file-description locks on its first bytes tell who is there. They vanish with their holder,
 * however it ends; a mapping keeps the producer's alive after its descriptor is closed.
 *
 * A writer is a stream of records, cut into numbered chunks. It belongs to one thread at a time.
 */
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "shm/pages.h"

#define KYMO_PROTOCOL_VERSION 1
#define KYMO_MEMFD_NAME "kymo-spans"

/* "VERSION:RECORDER:TOKEN:CLOCK:CATEGORIES", the numbers in hexadecimal. */
#define KYMO_ENVIRONMENT_NAME "KYMO_RECORDING"

enum {
    KYMO_SITES_OFFSET = 4096,
    KYMO_PAGES_OFFSET = 4 << 20,
    KYMO_SHM_PAGE_SIZE = 32 << 10,
    /* Events may fill this many pages. The rest come into use as threads need a chunk each. */
    KYMO_SHM_BACKLOG_PAGES = 1024,
    KYMO_SHM_PAGES = 3072,
    KYMO_SHM_SIZE = KYMO_PAGES_OFFSET + KYMO_SHM_PAGES * KYMO_SHM_PAGE_SIZE,
    KYMO_CATEGORIES_SIZE = 1024,
    KYMO_EARLY_REASON_SIZE = 396,
    KYMO_INVITATION_SIZE = 64 + KYMO_CATEGORIES_SIZE, /* for the value of that variable */
};

enum kymo_lock {
    KYMO_LOCK_PRODUCER, /* the process still runs this program */
    KYMO_LOCK_RECORDER, /* a recorder is attached */
    KYMO_LOCK_CLAIM,    /* the recorder that launched the process wants it from another */
};

bool kymo_lock_take(int fd, enum kymo_lock lock);
void kymo_lock_release(int fd, enum kymo_lock lock);
/* Whether another open description of the file holds the lock. */
bool kymo_lock_is_held(int fd, enum kymo_lock lock);

enum kymo_tick_source {
    KYMO_TICKS_COUNTER,  /* TSC or CNTVCT */
    KYMO_TICKS_BOOTTIME, /* CLOCK_BOOTTIME outside any time namespace */
};

/* What this process's time namespace adds to CLOCK_BOOTTIME. Safe in a signal handler. */
int64_t kymo_boottime_offset_ns(void);

struct kymo_settings {
    uint64_t token;    /* a secret that proves that a process belongs to the recording */
    uint32_t recorder; /* the number of its sockets */
    uint32_t tick_source;
    char categories[KYMO_CATEGORIES_SIZE];
};

/*
 * Whether a comma-separated list selects `category`. A pattern may end in "*", and start with "-"
 * to exclude. The last match decides; with none, the answer is no if any pattern includes.
 */
bool kymo_categories_select(const char list[KYMO_CATEGORIES_SIZE], const char *category);

/* The first kymo_trigger() that finds no recording waits for a recorder that has had a hello. */
enum kymo_early_trigger {
    KYMO_EARLY_NONE,
    KYMO_EARLY_CLAIMED, /* being written, or taken */
    KYMO_EARLY_WAITING,
};

struct kymo_control {
    _Atomic uint32_t recording; /* 0 while none; stored with release, after `settings` */
    uint32_t version;           /* at this offset in every version */
    int32_t pid;                /* as the process knows itself */
    uint32_t launched;          /* the recording that the process joined by itself, or 0 */
    struct kymo_settings settings;

    /* These change often, so they keep away from the cache line that every event reads. */
    _Atomic uint32_t sites_used;    /* words of the site area */
    _Atomic uint32_t pages_touched; /* above every page that gave a chunk since the last look */
    _Atomic uint32_t drains;        /* rises when the recorder has freed chunks */
    _Atomic uint32_t urgent;        /* set with a ring of the bell, cleared by the recorder */
    _Atomic uint64_t lost;          /* events dropped, ever */

    _Atomic uint32_t early_trigger; /* a kymo_early_trigger */
    char early_reason[KYMO_EARLY_REASON_SIZE];
};

/*
 * Each side calls this after its own store, to `early_trigger` or to `recording`. Those are
 * sequentially consistent, so a trigger that races with an attach is taken exactly once.
 */
static inline bool kymo_early_trigger_take(struct kymo_control *control)
{
    uint32_t waiting = KYMO_EARLY_WAITING;
    return control->recording &&
           atomic_compare_exchange_strong(&control->early_trigger, &waiting, KYMO_EARLY_CLAIMED);
}

/* Starts at the chunk's first multiple of 8. The records follow. */
struct kymo_chunk_header {
    _Atomic uint32_t recording; /* stored last, with release; 0 in a free chunk */
    uint32_t writer, sequence;
    uint32_t opened;            /* spans still open whose begins were dropped before this chunk */
    _Atomic uint32_t closed;    /* spans whose ends were dropped after its last record */
    uint32_t is_last;           /* the writer ends here; counts once the chunk is complete */
    _Atomic uint64_t committed; /* words of records */
};

_Static_assert(sizeof(struct kymo_control) == 1480, "the layout is shared");
_Static_assert(sizeof(struct kymo_chunk_header) == 32, "the layout is shared");

static inline struct kymo_chunk_header *kymo_chunk_header(const struct kymo_chunk *chunk)
{
    return (struct kymo_chunk_header *)(void *)(chunk->bytes + ((uintptr_t)chunk->bytes & 4));
}

/* How many words of records a chunk has room for. */
static inline uint32_t kymo_chunk_capacity(const struct kymo_chunk *chunk)
{
    return (uint32_t)((chunk->size - sizeof(struct kymo_chunk_header)) / sizeof(uint64_t));
}

/*
 * A record is one word and a payload:
 *
 *     63                     32 31        22 21      3 2    0
 *     ticks since writer's base │ payload words │ site │ kind
 *
 * The kind is a kymo_event_kind, KYMO_HIDDEN_BEGIN_, or KYMO_RECORD_NOTE with a kymo_note for its
 * site. A site is the index of a word in the site area, where a description starts:
 *
 *     text category, text name, u8 count, then for each argument: u8 kymo_arg_type, text name
 *
 * With site 0 the description starts the payload instead. The arguments' values follow: text for
 * strings and names, else 8 bytes. Text is a 16-bit length and that many bytes.
 */
enum {
    KYMO_RECORD_NOTE = 0,
    KYMO_PAYLOAD_WORDS_MAX = 1023,
    KYMO_SITE_WORDS = (KYMO_PAGES_OFFSET - KYMO_SITES_OFFSET) / 8,
};

enum kymo_note {
    KYMO_NOTE_NOTHING,
    KYMO_NOTE_BASE,    /* payload: the writer's new base, in ticks */
    KYMO_NOTE_THREAD,  /* payload: kymo_thread_note, of the thread that writes from here on */
    KYMO_NOTE_EXIT,    /* payload: kymo_thread_note, of that thread as it ends */
    KYMO_NOTE_TRIGGER, /* payload: text */
    KYMO_NOTE_PAUSE,
    KYMO_NOTE_RESUME,
    /* The recorder makes these from chunk headers, with a count in place of the ticks. */
    KYMO_NOTE_OPENED,
    KYMO_NOTE_CLOSED,
};

struct kymo_thread_note {
    int64_t tid; /* as the thread knows itself */
    char name[16];
};

static inline uint32_t kymo_record_head(uint32_t kind, uint32_t site, size_t payload_words)
{
    return (uint32_t)payload_words << 22 | site << 3 | kind;
}

static inline uint32_t kymo_record_kind(uint64_t record)
{
    return record & 7;
}

static inline uint32_t kymo_record_site(uint64_t record)
{
    return record >> 3 & 0x7ffff;
}

static inline uint32_t kymo_record_payload_words(uint64_t record)
{
    return (uint32_t)record >> 22;
}

/* Abstract sockets. A producer sends a kymo_hello and its memfd, and hangs up. */
enum kymo_socket {
    KYMO_SOCKET_RECORDING, /* SOCK_SEQPACKET, numbered by recorder */
    KYMO_SOCKET_MACHINE,   /* SOCK_SEQPACKET, numbered by the user of a machine-wide recorder */
    KYMO_SOCKET_BELL,      /* SOCK_DGRAM, numbered by recorder: any datagram asks for a drain */
    KYMO_SOCKET_DOOR,      /* SOCK_DGRAM, numbered by recorder: the end of a pair, see below */
    /* SOCK_SEQPACKET, numbered by the target's process group: connecting asks for a look in /proc
     */
    KYMO_SOCKET_GROUP,
};

/*
 * A launcher leaves its command a door: this descriptor, which still leads to it when a program has
 * no environment, or is in a network namespace that has other abstract names. One datagram waits
 * there, to be peeked at: the value of KYMO_RECORDING. A hello may be sent through it, and any
 * other datagram rings the bell.
 */
#define KYMO_DOOR_FD 1023

/* The recorder that the door leads to, or 0 if the descriptor is something else. */
uint32_t kymo_door_recorder(void);

struct kymo_hello {
    uint64_t version; /* first in every version */
    uint64_t token;
};

socklen_t kymo_socket_address(enum kymo_socket which, uint32_t number, struct sockaddr_un *out);

/* A connected descriptor that does not block, or -1 with errno set. */
int kymo_socket_connect(enum kymo_socket which, uint32_t number);

/* False if the recorder is out of reach, or gone. */
bool kymo_socket_ring(uint32_t recorder);
