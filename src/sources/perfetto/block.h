/*
 * Blocks of a producer's packets. Each holds whole, validated packets of one sequence, and its
 * `events` counts packets. Its times are those of arrival, since packets have clocks of their own.
 *
 * The encoder gives the sequence an id of the output's own and adds the trusted fields. After a
 * missing block it marks the loss, and leaves out the packets that need the lost state.
 */
#pragma once

#include "recorder/block.h"

/* What has arrived for one buffer. */
struct kymo_packet_stats {
    uint64_t bytes, chunks, packets;
    uint64_t patches, patches_failed;
    uint64_t abi_violations;  /* chunks that made no sense */
    uint64_t invalid_packets; /* malformed, or with a field that only a service may write */
    uint64_t lost;            /* packets, the invalid included; a producer's own gap counts as 1 */
};

struct kymo_packet_block {
    struct kymo_block block; /* its stream is the producer's id */
    uint64_t sequence;       /* unique in this process */
    uint64_t number;         /* from 0 within the sequence */
    pid_t pid;
    bool after_gap; /* packets were lost just before the first */
    bool is_last;   /* of its sequence */
    size_t size;
    uint8_t packets[]; /* each after its length, a varint */
};

extern const struct kymo_block_type kymo_packet_block_type;

/* Has room for `size` bytes of packets, and is otherwise zeroed. NULL when out of memory. */
struct kymo_packet_block *kymo_packet_block_create(size_t size);
