/* Copies what surrounds a packet's payload, and follows the state of its sequence. */
#include "analysis/export/cut.h"
#include "trace/reader/fields.h"

static void note_defaults(struct kymo_cut_sequence *sequence, struct kymo_cursor defaults)
{
    KYMO_WIRE_FOREACH(field, &defaults) {
        if (field.number == PB_DEFAULTS_TRACK_EVENT)
            sequence->default_track = kymo_wire_parse(field.bytes).at[PB_EVENT_TRACK_UUID].value;
        else if (field.number == PB_DEFAULTS_TIMESTAMP_CLOCK)
            sequence->default_clock = field.value;
    }
}

static void note_clocks(struct kymo_cut_sequence *sequence, struct kymo_cursor snapshot)
{
    KYMO_WIRE_FOREACH(field, &snapshot) {
        struct kymo_wire_message clock = kymo_wire_parse(field.bytes);
        if (clock.at[PB_CLOCK_IS_INCREMENTAL].value) {
            sequence->incremental_clock = clock.at[PB_CLOCK_ID].value;
            sequence->unwritten_ticks = 0;
        }
    }
}

void kymo_cut_write_interned(struct kymo_cut *cut, const struct kymo_cut_packet *packet,
                             bool keeps_payload)
{
    struct kymo_buffer *out = &cut->writer.packets;
    struct kymo_cursor interned = packet->interned;
    bool may_release = keeps_payload && packet->sequence->held_strings.count &&
                       packet->payload.number == PB_PACKET_TRACK_EVENT;
    if (!kymo_cursor_left(&interned) && !may_release)
        return;
    size_t before = out->size, message = kymo_proto_begin(out, PB_PACKET_INTERNED_DATA),
           empty = out->size;
    if (cut->hooks->name_frame)
        kymo_cut_name_frames(cut, packet->sequence, interned);
    else
        kymo_buffer_append(out, interned.at, kymo_cursor_left(&interned));
    if (may_release)
        kymo_cut_release_strings(cut, packet->sequence, packet->payload.bytes);
    if (out->size == empty)
        out->size = before;
    else
        kymo_proto_end(out, message);
}

static bool is_incremental(const struct kymo_cut_packet *packet)
{
    uint64_t clock = packet->clock ? packet->clock : packet->sequence->default_clock;
    return clock && clock == packet->sequence->incremental_clock;
}

bool kymo_cut_open_packet(struct kymo_cut *cut, const uint8_t *at, const uint8_t *end,
                          struct kymo_cut_packet *packet)
{
    struct kymo_cursor bytes = { at, end, false }, defaults = { 0 }, interned = { 0 };
    uint64_t sequence_id = 0;
    bool clears = false;
    const uint8_t *start;
    KYMO_CUT_FOREACH(field, start, &bytes)
    {
        if (field.number == PB_PACKET_TIMESTAMP) {
            packet->ticks = field.value;
        } else if (field.number == PB_PACKET_TIMESTAMP_CLOCK) {
            packet->clock = field.value;
        } else if (field.number == PB_PACKET_INTERNED_DATA) {
            interned = field.bytes;
        } else if (field.bytes.at ? field.number != PB_PACKET_DEFAULTS
                                  : field.number == PB_PACKET_KYMO_WATERMARK) {
            packet->payload = field;
        } else {
            kymo_cut_copy(cut, start, &bytes);
            if (field.number == PB_PACKET_SEQUENCE)
                sequence_id = field.value;
            else if (field.number == PB_PACKET_DEFAULTS)
                defaults = field.bytes;
            else if (field.number == PB_PACKET_PREVIOUS_DROPPED)
                packet->changes_state = true;
            else if (field.number == PB_PACKET_SEQUENCE_FLAGS ||
                     field.number == RD_PACKET_STATE_CLEARED)
                clears |= field.value & PB_SEQUENCE_CLEARED;
        }
    }
    struct kymo_cut_sequence *sequence = packet->sequence =
        KYMO_ARRAY_BY_KEY(&cut->sequences, &cut->sequence_places, sequence_id);
    if (!kymo_cut_check(cut, sequence))
        return false;
    packet->changes_state |= clears || defaults.at || interned.at;
    if (clears) {
        sequence->default_track = sequence->default_clock = 0;
        kymo_map_deinit(&sequence->held_strings);
    }
    note_defaults(sequence, defaults);
    bool leaves_out = cut->is_narrowed || cut->from_ns || cut->to_ns != UINT64_MAX;
    packet->interned =
        interned.at && leaves_out ? kymo_cut_hold_strings(cut, sequence, interned) : interned;
    if (packet->payload.number == PB_PACKET_CLOCK_SNAPSHOT)
        note_clocks(sequence, packet->payload.bytes);
    if (packet->has_time && is_incremental(packet))
        sequence->unwritten_ticks += packet->ticks;
    return true;
}

/* An incremental time takes in those that were left out. Any other, or a moved one, is whole. */
void kymo_cut_write_time(struct kymo_buffer *out, const struct kymo_cut_packet *packet,
                         bool has_moved)
{
    struct kymo_cut_sequence *sequence = packet->sequence;
    if (!has_moved && is_incremental(packet)) {
        kymo_proto_uint(out, PB_PACKET_TIMESTAMP, sequence->unwritten_ticks);
        sequence->unwritten_ticks = 0;
        if (packet->clock)
            kymo_proto_uint(out, PB_PACKET_TIMESTAMP_CLOCK, packet->clock);
    } else {
        kymo_proto_uint(out, PB_PACKET_TIMESTAMP, packet->time_ns);
        if (sequence->default_clock)
            kymo_proto_uint(out, PB_PACKET_TIMESTAMP_CLOCK, PB_CLOCK_BOOTTIME);
    }
}
