/* Gives names to the frames of a Perfetto export that were recorded without. */
#include "analysis/export/cut.h"

/* Above any iid that a writer has counted up to. */
#define FIRST_NAME_IID (UINT64_C(1) << 40)

static void remember(struct kymo_cut *cut, struct kymo_map *map, uint64_t iid, uint64_t build_id)
{
    if (build_id)
        kymo_cut_check(cut, kymo_map_put_number(map, iid, build_id));
    else
        kymo_map_remove(map, iid);
}

static void learn_mappings(struct kymo_cut *cut, struct kymo_cut_sequence *sequence,
                           struct kymo_cursor interned)
{
    KYMO_AUTO_BUFFER struct kymo_buffer hex = { 0 };
    struct kymo_cursor rest = interned;
    KYMO_WIRE_FOREACH(entry, &rest) {
        if (entry.number != PB_INTERNED_BUILD_ID)
            continue;
        struct kymo_wire_message fields = kymo_wire_parse(entry.bytes);
        struct kymo_cursor *bytes = &fields.at[PB_INTERNED_TEXT].bytes;
        for (hex.size = 0; kymo_cursor_left(bytes);)
            kymo_buffer_printf(&hex, "%02x", kymo_cursor_u8(bytes));
        remember(cut, &sequence->build_ids, fields.at[PB_INTERNED_IID].value,
                 kymo_trace_intern(cut->trace, hex.data, hex.size));
    }
    KYMO_WIRE_FOREACH(entry, &interned) {
        if (entry.number != PB_INTERNED_MAPPING)
            continue;
        struct kymo_wire_message fields = kymo_wire_parse(entry.bytes);
        remember(cut, &sequence->mappings, fields.at[PB_INTERNED_IID].value,
                 kymo_map_get_number(&sequence->build_ids, fields.at[PB_MAPPING_BUILD_ID].value));
    }
    kymo_cut_check(cut, !hex.failed && !cut->trace->out_of_memory);
}

/* False, having written nothing, if the frame needs no name or none is found. */
static bool write_named(struct kymo_cut *cut, const struct kymo_cut_sequence *sequence,
                        struct kymo_cursor frame)
{
    struct kymo_wire_message fields = kymo_wire_parse(frame);
    kymo_string_id build_id =
        (kymo_string_id)kymo_map_get_number(&sequence->mappings, fields.at[PB_FRAME_MAPPING].value);
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    if (fields.at[PB_FRAME_FUNCTION_NAME].value || !build_id ||
        !cut->hooks->name_frame(cut->hooks->context, kymo_trace_text(cut->trace, build_id),
                                fields.at[PB_FRAME_REL_PC].value, &name))
        return false;

    struct kymo_buffer *out = &cut->writer.packets;
    uint64_t iid = FIRST_NAME_IID + fields.at[PB_INTERNED_IID].value;
    size_t entry = kymo_proto_begin(out, PB_INTERNED_FUNCTION_NAME);
    kymo_proto_uint(out, PB_INTERNED_IID, iid);
    kymo_proto_text(out, PB_INTERNED_TEXT, name.data, name.size);
    kymo_proto_end(out, entry);
    entry = kymo_proto_begin(out, PB_INTERNED_FRAME);
    kymo_buffer_append(out, frame.at, kymo_cursor_left(&frame));
    kymo_proto_uint(out, PB_FRAME_FUNCTION_NAME, iid);
    kymo_proto_end(out, entry);
    return true;
}

void kymo_cut_name_frames(struct kymo_cut *cut, struct kymo_cut_sequence *sequence,
                          struct kymo_cursor interned)
{
    learn_mappings(cut, sequence, interned);
    const uint8_t *start;
    KYMO_CUT_FOREACH(entry, start, &interned)
    if (entry.number != PB_INTERNED_FRAME || !write_named(cut, sequence, entry.bytes))
        kymo_cut_copy(cut, start, &interned);
}
