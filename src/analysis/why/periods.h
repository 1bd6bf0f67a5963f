/*
 * A list of periods, each with a number, packed into a few bytes apiece. They are read back in the
 * order in which they were added, and if that is the order of their ends they can be looked up by
 * time.
 *
 * A zeroed list is empty. Adding to one spoils its readers.
 */
#pragma once

#include "base/array.h"
#include "base/buffer.h"
#include "base/cursor.h"

struct kymo_period {
    uint64_t begin_ns, end_ns;
};

/* A place from which entries can be read. */
struct kymo_periods_mark {
    uint64_t after_ns; /* the end of the entry before */
    size_t offset;
};

struct kymo_periods {
    struct kymo_buffer bytes;
    KYMO_ARRAY(struct kymo_periods_mark) marks;
    uint64_t end_ns; /* of the last entry */
    size_t count;
};

/* It starts with only `periods` set. */
struct kymo_periods_reader {
    const struct kymo_periods *periods;
    struct kymo_period period; /* of the entry at hand */
    uint64_t value;

    /* Private. */
    uint64_t after_ns;
    size_t offset, taken;
};

void kymo_periods_deinit(struct kymo_periods *periods);

/* The period must be shorter than 2^63 ns. False when out of memory. */
bool kymo_periods_add(struct kymo_periods *periods, struct kymo_period period, uint64_t value);

/* Moves to the next entry; false if there is none. */
bool kymo_periods_next(struct kymo_periods_reader *reader);

/* Moves to the first entry that ends after a time; false if none does. Small steps are quickest. */
bool kymo_periods_seek(struct kymo_periods_reader *reader, uint64_t time_ns);

/* NOLINTBEGIN(bugprone-macro-parentheses): `entry` is being declared. */
#define KYMO_PERIODS_FOREACH(entry, all) \
    for (struct kymo_periods_reader entry = { .periods = (all) }; kymo_periods_next(&(entry));)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline uint64_t kymo_period_length(struct kymo_period period)
{
    return period.end_ns - period.begin_ns;
}

/* What two periods share, which may be of no length. */
static inline struct kymo_period kymo_period_overlap(struct kymo_period a, struct kymo_period b)
{
    uint64_t begin_ns = KYMO_MAX(a.begin_ns, b.begin_ns), end_ns = KYMO_MIN(a.end_ns, b.end_ns);
    return (struct kymo_period){ begin_ns, KYMO_MAX(begin_ns, end_ns) };
}
