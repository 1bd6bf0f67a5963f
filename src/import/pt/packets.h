/* Reads and rewrites a trace packet by packet, where the block decoder cannot go: with no code. */
#pragma once

#include <intel-pt.h>

#include "import/pt/recording.h"

/* The most that kymo_pt_scan_restart() writes. */
#define KYMO_PT_RESTART_SIZE 64

/* What the packets so far have said. */
struct kymo_pt_scan {
    struct pt_packet packet;
    size_t offset; /* of the packet's end */
    bool has_ip;   /* the packet gave `ip` */
    uint64_t ip;
    /* A full TNT packet came just before, and may hold branches that follow a deferred TIP. */
    bool may_defer;
    uint64_t tsc; /* to the last MTC; 0 while there was none */

    /* Private. */
    struct pt_packet_decoder *decoder;
    struct pt_config config;
    struct pt_packet_mode_exec mode;
    uint64_t crystal, crystal_tsc; /* a tick of the crystal, and the TSC at it */
    uint64_t crystal_mask;         /* the bits of it that are known */
    uint8_t core_ratio;
};

static inline bool kymo_pt_is_kernel(uint64_t address)
{
    return address >> 63;
}

/* For libipt's decoders, over these bytes. */
struct pt_config kymo_pt_config(const struct kymo_pt_recording *recording, uint8_t *bytes,
                                size_t size);

/* There must be a PSB packet at `offset`. False when out of memory; deinit even then. */
bool kymo_pt_scan_init(struct kymo_pt_scan *scan, const struct pt_config *config, size_t offset);
void kymo_pt_scan_deinit(struct kymo_pt_scan *scan);

/* Reads a packet; bytes that are none are passed over to the next PSB. False at the end. */
bool kymo_pt_scan_next(struct kymo_pt_scan *scan);

/*
 * Overwrites the bytes before the scan's offset with a sync point at its address and time, and
 * returns where that starts.
 */
size_t kymo_pt_scan_restart(const struct kymo_pt_scan *scan);

/*
 * A sync point made while tracing is off need not give the execution mode, nor need what follows.
 * This adds the scan's to the one at `offset`, which it moves back, and returns its new start.
 */
size_t kymo_pt_scan_add_mode(const struct kymo_pt_scan *scan, size_t offset);

/* Rewrites the rest of the bytes as the hardware would have, had it traced user mode alone. */
void kymo_pt_scan_hide_kernel(struct kymo_pt_scan *scan);
