/* An entry is its length with a flag, the gap before it if the flag is set, and its number. */
#include "analysis/why/periods.h"

#include "base/varint.h"

#define ENTRIES_A_MARK 32

void kymo_periods_deinit(struct kymo_periods *periods)
{
    kymo_buffer_deinit(&periods->bytes);
    free(periods->marks.items);
    *periods = (struct kymo_periods){ 0 };
}

bool kymo_periods_add(struct kymo_periods *periods, struct kymo_period period, uint64_t value)
{
    struct kymo_periods_mark mark = { periods->end_ns, periods->bytes.size };
    uint8_t *at = kymo_buffer_reserve(&periods->bytes, 3 * KYMO_VARINT_MAX);
    if (!at || (periods->count % ENTRIES_A_MARK == 0 && !KYMO_ARRAY_PUSH(&periods->marks, mark)))
        return false;
    uint64_t gap_ns = period.begin_ns - periods->end_ns; /* wraps round for an overlap */
    at = kymo_varint_put(at, kymo_period_length(period) << 1 | (gap_ns != 0));
    if (gap_ns)
        at = kymo_varint_put(at, gap_ns);
    kymo_buffer_advance_to(&periods->bytes, kymo_varint_put(at, value));
    periods->end_ns = period.end_ns;
    periods->count++;
    return true;
}

bool kymo_periods_next(struct kymo_periods_reader *reader)
{
    const struct kymo_buffer *all = &reader->periods->bytes;
    if (reader->offset == all->size)
        return false;
    struct kymo_cursor bytes = { all->data + reader->offset, all->data + all->size, false };
    uint64_t head = kymo_cursor_varint(&bytes);
    reader->after_ns = reader->period.end_ns;
    reader->period.begin_ns = reader->after_ns + (head & 1 ? kymo_cursor_varint(&bytes) : 0);
    reader->period.end_ns = reader->period.begin_ns + (head >> 1);
    reader->value = kymo_cursor_varint(&bytes);
    reader->offset = (size_t)(bytes.at - all->data);
    reader->taken++;
    return true;
}

/* Whether the entry that is sought lies between the one at hand and the next mark. */
static bool is_near(const struct kymo_periods_reader *reader, uint64_t time_ns)
{
    const struct kymo_periods *periods = reader->periods;
    size_t next = (reader->taken + ENTRIES_A_MARK - 1) / ENTRIES_A_MARK;
    return reader->after_ns <= time_ns &&
           (next == periods->marks.count || periods->marks.items[next].after_ns > time_ns);
}

bool kymo_periods_seek(struct kymo_periods_reader *reader, uint64_t time_ns)
{
    const struct kymo_periods *periods = reader->periods;
    if (periods->count && !is_near(reader, time_ns)) {
        const struct kymo_periods_mark *mark = periods->marks.items;
        for (size_t count = periods->marks.count; count > 1; count -= count / 2)
            if (mark[count / 2].after_ns <= time_ns)
                mark += count / 2;
        reader->period.end_ns = mark->after_ns;
        reader->offset = mark->offset;
        reader->taken = (size_t)(mark - periods->marks.items) * ENTRIES_A_MARK;
    }
    while (reader->period.end_ns <= time_ns)
        if (!kymo_periods_next(reader))
            return false;
    return true;
}
