/*
 * Reads the events in records (shm/protocol.h), with the help of a private copy of the site
 * descriptions of their producer.
 *
 * Threads: one thread adds sites. Any thread may parse a record whose site was added before the
 * record was handed to it, and may drop a reference.
 */
#pragma once

#include <kymo.h>

#include "base/cursor.h"
#include "base/hash.h"
#include "base/text.h"
#include "shm/protocol.h"

struct kymo_parsed_arg {
    uint8_t type; /* a kymo_arg_type */
    struct kymo_text name, text;
    uint64_t bits; /* of a value that is not text */
};

static inline bool kymo_arg_is_annotation(const struct kymo_parsed_arg *arg)
{
    return arg->type >= KYMO_ARG_INT && arg->type <= KYMO_ARG_STRING;
}

/* Borrows from the record and the sites. */
struct kymo_parsed_event {
    struct kymo_text category, name; /* a name made at run time has replaced the site's */
    uint64_t async_id, name_hash;    /* the hash is 0 until it is needed */
    bool has_own_name;               /* its site does not settle its name */
    size_t count;
    struct kymo_parsed_arg args[KYMO_ARGS_MAX];
};

struct kymo_sites;

/* NULL when out of memory. */
struct kymo_sites *kymo_sites_create(void);
struct kymo_sites *kymo_sites_ref(struct kymo_sites *sites);
void kymo_sites_unref(struct kymo_sites *sites);

/* On the thread that adds to them: the memory that they take. */
size_t kymo_sites_bytes(const struct kymo_sites *sites);

/* Copies a description out of the shared site area. False if there is none at `site`. */
bool kymo_sites_add(struct kymo_sites *sites, const uint64_t *area, uint32_t site);

/* `record` is followed by its whole payload. False if it is malformed. */
bool kymo_record_parse(const uint64_t *record, struct kymo_sites *sites,
                       struct kymo_parsed_event *out);

static inline struct kymo_cursor kymo_record_payload(const uint64_t *record)
{
    return kymo_cursor_over(record + 1, kymo_record_payload_words(*record) * sizeof(*record));
}

static inline struct kymo_text kymo_text_read(struct kymo_cursor *cursor)
{
    size_t size = kymo_cursor_u16(cursor);
    const uint8_t *bytes = kymo_cursor_bytes(cursor, size);
    return bytes ? (struct kymo_text){ bytes, size } : (struct kymo_text){ cursor->end, 0 };
}

/* Inlined, so that the cursor stays in registers. */
KYMO_ALWAYS_INLINE bool kymo_values_read(struct kymo_cursor payload,
                                         struct kymo_parsed_event *event)
{
    const struct kymo_parsed_arg *end = event->args + event->count;
    for (struct kymo_parsed_arg *arg = event->args; arg < end; arg++) {
        if (arg->type == KYMO_ARG_NAME) {
            event->name = kymo_text_read(&payload);
            event->name_hash = 0;
            event->has_own_name = true;
        } else if (arg->type == KYMO_ARG_STRING) {
            arg->text = kymo_text_read(&payload);
        } else if (arg->type == KYMO_ARG_ID) {
            event->async_id = kymo_cursor_u64(&payload);
        } else {
            arg->bits = kymo_cursor_u64(&payload);
        }
    }
    return !payload.failed;
}

/* A quicker parse, where `event` was parsed from a record of the same site, which is not 0. */
KYMO_ALWAYS_INLINE bool kymo_record_reparse(const uint64_t *record, struct kymo_parsed_event *event)
{
    return kymo_values_read(kymo_record_payload(record), event);
}

static inline bool kymo_kind_is_async(uint32_t kind)
{
    return kind == KYMO_EVENT_ASYNC_BEGIN || kind == KYMO_EVENT_ASYNC_END;
}

/* Tells an async span from the others of its process. Near ids give near keys, which compress. */
static inline uint64_t kymo_async_key(struct kymo_parsed_event *event)
{
    if (!event->name_hash)
        event->name_hash = kymo_hash_bytes(event->name.bytes, event->name.size);
    return event->name_hash + event->async_id + kymo_hash_u64(event->async_id >> 32);
}

/* The text that is the payload of a note. */
struct kymo_text kymo_note_text(const uint64_t *record);

/* Spreads heads, sites or the low halves of keys over a cache of a power of two of slots. */
static inline uint32_t kymo_head_slot(uint32_t head, uint32_t slots)
{
    return head * 0x9e3779b1U / (UINT32_MAX / slots + 1);
}

static inline size_t kymo_record_words(uint64_t record)
{
    return 1 + (size_t)kymo_record_payload_words(record);
}

static inline bool kymo_record_is_note(uint64_t record, enum kymo_note note)
{
    return kymo_record_kind(record) == KYMO_RECORD_NOTE && kymo_record_site(record) == note;
}

/* A note with no payload, with a count where other records have their ticks. */
static inline uint64_t kymo_note_with_count(enum kymo_note note, uint64_t count)
{
    return count << 32 | kymo_record_head(KYMO_RECORD_NOTE, note, 0);
}
