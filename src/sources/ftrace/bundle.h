/* Opens the messages that hold ftrace events. Close each with kymo_proto_end(). */
#pragma once

#include <sys/types.h>

#include "trace/writer.h"

/* In an open packet. */
static inline size_t kymo_bundle_begin(struct kymo_buffer *out, uint64_t cpu, bool after_gap)
{
    size_t bundle = kymo_proto_begin(out, PB_PACKET_FTRACE_EVENTS);
    kymo_proto_uint(out, PB_BUNDLE_CPU, cpu);
    if (after_gap)
        kymo_proto_uint(out, PB_BUNDLE_LOST_EVENTS, true);
    return bundle;
}

/* In an open bundle. */
static inline size_t kymo_bundle_event_begin(struct kymo_buffer *out, uint64_t time_ns, pid_t tid)
{
    size_t event = kymo_proto_begin(out, PB_BUNDLE_EVENT);
    kymo_proto_uint(out, PB_FTRACE_TIMESTAMP, time_ns);
    kymo_proto_uint(out, PB_FTRACE_PID, (uint32_t)tid);
    return event;
}
