#include "sources/sched/state.h"

#include "sources/sched/event.h"

struct kymo_state_map kymo_state_map_parse(const char *print)
{
    static const char letters[] = "SDTtXZPI"; /* in the order of enum kymo_task_state */
    struct kymo_state_map map = { 0 };
    int highest = -1;
    for (const char *at = print; (at = strchr(at, '{')); at++) {
        char *end;
        unsigned long value = strtoul(at + 1, &end, 0);
        const char *quote = strchr(end, '"');
        if (!value || value >> KYMO_STATE_BITS || !quote || !quote[1])
            continue;
        int bit = __builtin_ctzl(value);
        const char *letter = strchr(letters, quote[1] == 'x' ? 'X' : quote[1]);
        map.bits[bit] = letter ? (uint16_t)(1 << (letter - letters)) : 0;
        highest = KYMO_MAX(highest, bit);
    }
    /* Preemption is the bit above every state. With no letters, today's bits are assumed. */
    for (int bit = highest + 1; bit < KYMO_STATE_BITS; bit++)
        map.bits[bit] = highest < 0 ? KYMO_MIN(1 << bit, KYMO_TASK_PREEMPTED) : KYMO_TASK_PREEMPTED;
    return map;
}
