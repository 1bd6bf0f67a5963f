/* Translates the prev_state of sched_switch, whose bits have moved between kernels. */
#pragma once

#include <stdint.h>

#define KYMO_STATE_BITS 16

struct kymo_state_map {
    uint16_t bits[KYMO_STATE_BITS]; /* the enum kymo_task_state for each of the kernel's bits */
};

/* From the tracepoint's print format, which gives each bit's letter. */
struct kymo_state_map kymo_state_map_parse(const char *print);

static inline uint32_t kymo_state_translate(const struct kymo_state_map *map, uint64_t raw)
{
    uint32_t state = 0;
    for (raw &= (1 << KYMO_STATE_BITS) - 1; raw; raw &= raw - 1)
        state |= map->bits[__builtin_ctzll(raw)];
    return state;
}
