/*
 * Watches producers' track events for the `slow` rules: a span of some name that runs too long,
 * whether or not it ends. Threads: the recorder's loop thread.
 */
#pragma once

#include "recorder/source.h"
#include "sources/perfetto/block.h"

struct kymo_slow_packets;

/* NULL when out of memory. */
struct kymo_slow_packets *kymo_slow_packets_create(struct kymo_recorder *recorder);
void kymo_slow_packets_destroy(struct kymo_slow_packets *slow);

/* Reads each linked block, in order. */
void kymo_slow_packets_read(struct kymo_slow_packets *slow, const struct kymo_packet_block *block);

/* Fires for the spans that are still open, once every packet from before `time_ns` was read. */
void kymo_slow_packets_check(struct kymo_slow_packets *slow, uint64_t time_ns);
