/*
 * Keeps the strings of arguments out of a narrowed export until an event that stays refers to them.
 * They are interned where they are first used, and may be private to what is left out.
 */
#include "analysis/export/cut.h"

enum {
    PB_ANNOTATION_DICTIONARY_ENTRY = 11,
    PB_ANNOTATION_ARRAY_VALUE = 12,
    NESTING_MAX = 100,
};

struct kymo_cursor kymo_cut_hold_strings(struct kymo_cut *cut, struct kymo_cut_sequence *sequence,
                                         struct kymo_cursor interned)
{
    struct kymo_buffer *rest = &cut->other_interned;
    rest->size = 0;
    const uint8_t *start;
    KYMO_CUT_FOREACH(entry, start, &interned)
    {
        size_t size = (size_t)(interned.at - start);
        if (entry.number != PB_INTERNED_ANNOTATION_STRING) {
            kymo_buffer_append(rest, start, size);
            continue;
        }
        uint32_t id = kymo_intern_add(&cut->held_strings, start, size, NULL);
        uint64_t iid = kymo_wire_parse(entry.bytes).at[PB_INTERNED_IID].value;
        kymo_cut_check(cut, id && kymo_map_put_number(&sequence->held_strings, iid, id));
    }
    kymo_cut_check(cut, !rest->failed);
    return kymo_cursor_over(rest->data, rest->size);
}

/* NOLINTNEXTLINE(misc-no-recursion): NESTING_MAX */
static void release(struct kymo_cut *cut, struct kymo_cut_sequence *sequence,
                    struct kymo_cursor annotation, unsigned depth)
{
    KYMO_WIRE_FOREACH(field, &annotation) {
        bool is_nested = field.number == PB_ANNOTATION_DICTIONARY_ENTRY ||
                         field.number == PB_ANNOTATION_ARRAY_VALUE;
        if (is_nested && depth < NESTING_MAX)
            release(cut, sequence, field.bytes, depth + 1);
        uint64_t id = field.number == PB_ANNOTATION_STRING_IID
                          ? kymo_map_get_number(&sequence->held_strings, field.value)
                          : 0;
        if (!id)
            continue;
        size_t size;
        const char *entry = kymo_intern_get(&cut->held_strings, (uint32_t)id, &size);
        kymo_buffer_append(&cut->writer.packets, entry, size);
        kymo_map_remove(&sequence->held_strings, field.value);
    }
}

void kymo_cut_release_strings(struct kymo_cut *cut, struct kymo_cut_sequence *sequence,
                              struct kymo_cursor event)
{
    KYMO_WIRE_FOREACH(field, &event)
        if (field.number == PB_EVENT_ANNOTATION)
            release(cut, sequence, field.bytes, 0);
}
