/*
 * Walks the records of one page (sub-buffer) of ftrace's ring buffer. No system calls.
 *
 * A page is a 64-bit time, a commit word, and entries. Each entry starts with 32 bits: 5 of type
 * or length, and 27 of time since the entry before.
 */
#pragma once

#include "sources/ftrace/format.h"

struct kymo_page_layout {
    uint32_t size;        /* with the header */
    uint32_t commit_size; /* 4 or 8 */
    uint32_t data_offset;
};

/* From the text of events/header_page. */
struct kymo_error *kymo_page_layout_parse(const char *text, struct kymo_page_layout *out);

struct kymo_page {
    struct kymo_cursor entries; /* `failed` once the page has proved damaged */
    uint64_t time_ns;
    bool after_gap; /* the kernel overwrote records that came before this page */
};

enum {
    KYMO_ENTRY_MAX_SHORT = 28, /* up to here, the type is the length in words */
    KYMO_ENTRY_PADDING = 29,
    KYMO_ENTRY_TIME_EXTEND = 30,
    KYMO_ENTRY_TIME_STAMP = 31,
    KYMO_ENTRY_TYPE_BITS = 5,
    KYMO_ENTRY_DELTA_BITS = 27,
};

struct kymo_page kymo_page_open(const struct kymo_page_layout *layout, const uint8_t *bytes);

/* Steps over an entry that is not a short record. Returns its length if it is a long one. */
uint32_t kymo_page_step(struct kymo_page *page, uint32_t type, uint32_t delta_ns);

/* Sets all of `record` but its CPU; it has at least 4 bytes. False at the end, or at damage. */
static inline bool kymo_page_next(struct kymo_page *page, struct kymo_record *record)
{
    while (kymo_cursor_left(&page->entries)) {
        uint32_t head = kymo_cursor_u32(&page->entries);
        uint32_t type = head & ((1U << KYMO_ENTRY_TYPE_BITS) - 1), size = type * 4;
        if (KYMO_LIKELY(type && type <= KYMO_ENTRY_MAX_SHORT))
            page->time_ns += head >> KYMO_ENTRY_TYPE_BITS;
        else if (!(size = kymo_page_step(page, type, head >> KYMO_ENTRY_TYPE_BITS)))
            continue;
        record->time_ns = page->time_ns;
        record->size = size;
        record->data = kymo_cursor_bytes(&page->entries, size);
        return record->data;
    }
    return false;
}

/* The id of the record's format. */
static inline uint16_t kymo_record_id(const struct kymo_record *record)
{
    return (uint16_t)kymo_integer_load(record->data, 2, false);
}
