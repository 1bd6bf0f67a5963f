/*
 * One buffer of Intel PT, filled as a processor would fill it. The kernel's code is made up.
 *
 * Times are in ticks of the TSC, and never go back. Failures end the program.
 */
#pragma once

#include <intel-pt.h>

#include "base/buffer.h"
#include "path.h"

/* The processor that is imitated: family 6, model 85, stepping 4, with a TSC of 2 GHz. */
enum {
    TICKS_PER_NS = 2,
    TICKS_PER_CRYSTAL = 80,
    BUS_RATIO = 20,
    MTC_PERIOD = 3,
    RETURN_STACK_SIZE = 64,
};

/* Each has the packets of those before it. */
enum timing {
    TIMING_NONE,
    TIMING_TSC,
    TIMING_MTC,
    TIMING_CYC,
};

struct packet_options {
    enum timing timing;
    uint64_t sync_period; /* in bytes */
    bool plain_returns;
    bool traces_kernel;
};

struct packets {
    struct kymo_buffer bytes; /* whole packets */
    bool is_in_user;

    /* Private. */
    const struct packet_options *options;
    struct pt_encoder *encoder;
    uint8_t scratch[32];
    uint64_t since_sync, last_ip, now, cycles_at;
    bool is_on, is_in_kernel, has_synced, owes_mode, has_overflowed;
    struct pt_packet_tnt bits;
    uint64_t first_bit_at;
    uint64_t returns[RETURN_STACK_SIZE];
    unsigned return_top, return_count;
};

void packets_init(struct packets *packets, const struct packet_options *options);

/* The kernel turns tracing on and off as it switches a traced thread in and out. */
void packets_turn_on(struct packets *packets, uint64_t now);
void packets_turn_off(struct packets *packets, uint64_t now);

/* Begins instead as a snapshot does, with a sync point in the middle of user code. */
void packets_join(struct packets *packets, uint64_t ip, uint64_t now);

void packets_run(struct packets *packets, const struct path_step *instruction, uint64_t now);

/* Enters the kernel, unless it is there, before the instruction at `ip`. */
void packets_interrupt(struct packets *packets, uint64_t ip, uint64_t now);

/* Drops an instruction. The overflow ends at the next one that is not dropped. */
void packets_lose(struct packets *packets, const struct path_step *instruction, uint64_t now);
