/* What the port needs to know about a producer's packet, without decoding its payload. */
#pragma once

#include "trace/fields.h"
#include "trace/reader/fields.h"
#include "trace/reader/wire.h"

/* Perfetto's field numbers that only this folder needs. */
enum {
    SDK_PACKET_TRUSTED_UID = 3,
    SDK_PACKET_TRUSTED_PID = 79,
    SDK_PACKET_MACHINE_ID = 98,
    SDK_PACKET_PROTOVMS = 125,
    SDK_EVENT_EXTRA_COUNTER = 31,
    SDK_EVENT_EXTRA_DOUBLE_COUNTER = 45,
    SDK_TRACK_KEEP_APART = 9,
    SDK_CONFIG_NAME = 1,
    SDK_CONFIG_TARGET_BUFFER = 2,
    SDK_CONFIG_SESSION_ID = 4,
    SDK_CONFIG_TRACK_EVENT = 113,
    SDK_CATEGORIES_DISABLED = 1,
    SDK_CATEGORIES_ENABLED = 2,
};

enum kymo_packet_trait {
    KYMO_PACKET_CLEARS_STATE = PB_SEQUENCE_CLEARED,
    KYMO_PACKET_NEEDS_STATE = PB_SEQUENCE_NEEDS_STATE,
    KYMO_PACKET_AFTER_DROP = 4, /* its writer had no room for some before it */
    KYMO_PACKET_INVALID = 8,    /* malformed, or has a field that only a service may write */
};

static inline unsigned kymo_packet_traits(struct kymo_cursor packet)
{
    unsigned traits = 0;
    KYMO_WIRE_FOREACH(field, &packet) {
        switch (field.number) {
        case PB_PACKET_SEQUENCE_FLAGS:
            traits |= field.value & (PB_SEQUENCE_CLEARED | PB_SEQUENCE_NEEDS_STATE);
            break;
        case RD_PACKET_STATE_CLEARED:
            traits |= field.value ? KYMO_PACKET_CLEARS_STATE : 0;
            break;
        case PB_PACKET_PREVIOUS_DROPPED:
            traits |= field.value ? KYMO_PACKET_AFTER_DROP : 0;
            break;
        case SDK_PACKET_TRUSTED_UID:
        case PB_PACKET_SEQUENCE:
        case RD_PACKET_TRACE_CONFIG:
        case RD_PACKET_TRACE_STATS:
        case RD_PACKET_SYNC_MARKER:
        case PB_PACKET_DEFLATED:
        case RD_PACKET_SERVICE_EVENT:
        case SDK_PACKET_TRUSTED_PID:
        case SDK_PACKET_MACHINE_ID:
        case RD_PACKET_PROVENANCE:
        case SDK_PACKET_PROTOVMS:
        case PB_PACKET_ZSTD:
        case PB_PACKET_KYMO_WATERMARK:
            return KYMO_PACKET_INVALID;
        default:
            break;
        }
    }
    return packet.failed ? KYMO_PACKET_INVALID : traits;
}

/* Steps over one packet of a block. */
static inline struct kymo_cursor kymo_packets_next(struct kymo_cursor *packets)
{
    return kymo_cursor_slice(packets, kymo_cursor_varint(packets));
}
