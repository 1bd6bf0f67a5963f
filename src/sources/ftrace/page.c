#include "sources/ftrace/page.h"

#include "base/units.h"

#define COMMIT_MISSED_EVENTS (UINT32_C(1) << 31)
#define COMMIT_LENGTH_MASK ((UINT32_C(1) << 30) - 1)

/* An absolute stamp holds only this many low bits of the time. */
#define STAMP_BITS 59

/* The number after `key` on the line of the field `name`, or 0. */
static unsigned long field_number(const char *text, const char *name, const char *key)
{
    const char *field = strstr(text, name);
    const char *value = field ? strstr(field, key) : NULL;
    return value ? strtoul(value + strlen(key), NULL, 10) : 0;
}

struct kymo_error *kymo_page_layout_parse(const char *text, struct kymo_page_layout *out)
{
    unsigned long commit_size = field_number(text, " commit;", "size:");
    unsigned long offset = field_number(text, " data;", "offset:");
    unsigned long size = field_number(text, " data;", "size:");
    if ((commit_size != 4 && commit_size != 8) || offset < 8 + commit_size || offset > 64 ||
        !size || size > 16 * KYMO_MIB)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "ftrace's page header has an unknown form");
    *out = (struct kymo_page_layout){ (uint32_t)(offset + size), (uint32_t)commit_size,
                                      (uint32_t)offset };
    return NULL;
}

struct kymo_page kymo_page_open(const struct kymo_page_layout *layout, const uint8_t *bytes)
{
    struct kymo_cursor cursor = kymo_cursor_over(bytes, layout->size);
    uint64_t time_ns = kymo_cursor_u64(&cursor);
    /* The flags are ints in the kernel, so they may be sign-extended into a 64-bit word. */
    uint32_t commit = (uint32_t)kymo_cursor_uint(&cursor, layout->commit_size);
    cursor.at = bytes + layout->data_offset;
    return (struct kymo_page){ kymo_cursor_slice(&cursor, commit & COMMIT_LENGTH_MASK), time_ns,
                               commit & COMMIT_MISSED_EVENTS };
}

uint32_t kymo_page_step(struct kymo_page *page, uint32_t type, uint32_t delta_ns)
{
    struct kymo_cursor *entries = &page->entries;
    if (type == KYMO_ENTRY_PADDING && !delta_ns) {
        entries->at = entries->end;
        return 0;
    }
    uint32_t word = kymo_cursor_u32(entries);
    uint64_t wide_ns = (uint64_t)word << KYMO_ENTRY_DELTA_BITS | delta_ns;
    if (type == KYMO_ENTRY_TIME_EXTEND) {
        page->time_ns += wide_ns;
        return 0;
    }
    if (type == KYMO_ENTRY_TIME_STAMP) {
        uint64_t high = page->time_ns >> STAMP_BITS << STAMP_BITS;
        bool wrapped = high && (high | wide_ns) < page->time_ns;
        page->time_ns = (high | wide_ns) + ((uint64_t)wrapped << STAMP_BITS);
        return 0;
    }

    /* A discarded record or a long one: `word` is its length, and counts itself. */
    page->time_ns += delta_ns;
    if (word % 4 || word < (type == KYMO_ENTRY_PADDING ? 4 : 8))
        kymo_cursor_fail(entries);
    else if (type == KYMO_ENTRY_PADDING)
        kymo_cursor_bytes(entries, word - 4);
    else
        return word - 4;
    return 0;
}
