#include "sources/spans/ticks.h"

#include <kymo.h>

#include "base/file.h"
#include "base/proc.h"

#if defined(__x86_64__)
#define COUNTER_NAME "tsc\n"
#elif defined(__aarch64__)
#define COUNTER_NAME "arch_sys_counter\n"
#else
#define COUNTER_NAME "none of them"
#endif

enum {
    DRIFT_MAX_NS = 400,
    /* Pairs closer than this say more about noise than about the slope. */
    INTERVAL_MIN_NS = 1000000,
    SUSPEND_MIN_NS = 1000000,
    WAKE_UP_MAX_NS = 50000000,
    PAIR_ATTEMPTS = 4,
};

enum kymo_tick_source kymo_tick_source_find(void)
{
    KYMO_AUTO_BUFFER struct kymo_buffer name = { 0 };
    kymo_error_destroy(kymo_file_read(
        AT_FDCWD, "/sys/devices/system/clocksource/clocksource0/current_clocksource", 64, &name));
    return strcmp(kymo_buffer_text(&name), COUNTER_NAME) == 0 ? KYMO_TICKS_COUNTER
                                                              : KYMO_TICKS_BOOTTIME;
}

struct kymo_clock_pair kymo_clock_pair_read(enum kymo_tick_source source)
{
    /* The tightest of a few readings is one that no interrupt came into. */
    struct kymo_clock_pair best = { 0 };
    uint64_t best_width = UINT64_MAX;
    for (int attempt = 0; attempt < PAIR_ATTEMPTS; attempt++) {
        uint64_t before_ns = kymo_clock_now();
        uint64_t monotonic_ns = kymo_clock_read(CLOCK_MONOTONIC);
        uint64_t ticks = source == KYMO_TICKS_COUNTER ? kymo_ticks_() : 0;
        uint64_t width = kymo_clock_now() - before_ns;
        if (width < best_width) {
            best_width = width;
            best =
                (struct kymo_clock_pair){ ticks, before_ns + width / 2, before_ns - monotonic_ns };
        }
    }
    if (source != KYMO_TICKS_COUNTER)
        best.ticks = best.time_ns - (uint64_t)kymo_namespaces()->boottime_offset_ns;
    return best;
}

static void push(struct kymo_timeline *timeline, struct kymo_tick_line line)
{
    if (timeline->count == KYMO_TIMELINE_LINES)
        memmove(timeline->lines, timeline->lines + 1, --timeline->count * sizeof(line));
    timeline->lines[timeline->count++] = line;
}

static void push_between(struct kymo_timeline *timeline, uint64_t ticks, uint64_t time_ns,
                         struct kymo_clock_pair to)
{
    uint64_t length = KYMO_MAX(to.ticks - ticks, 1);
    unsigned __int128 rise = (unsigned __int128)kymo_clock_before(to.time_ns, time_ns) << 32;
    push(timeline, (struct kymo_tick_line){ ticks, time_ns, length, (uint64_t)(rise / length) });
}

/*
 * No program runs from well before a suspend until well after it, and the alarm has a pair taken as
 * soon as they do. So only the last few ticks before that pair can be of records from after it.
 */
static void push_jump(struct kymo_timeline *timeline, struct kymo_clock_pair pair)
{
    struct kymo_tick_line *before = &timeline->lines[timeline->count - 1];
    uint64_t elapsed = pair.ticks - timeline->last.ticks;
    uint64_t length = KYMO_MIN(((uint64_t)WAKE_UP_MAX_NS << 32) / (before->slope + 1), elapsed / 2);
    if (pair.ticks < timeline->last.ticks)
        length = pair.ticks; /* the counter started again from 0 */
    else
        before->length += elapsed - length;
    struct kymo_tick_line after = { pair.ticks, pair.time_ns, length, before->slope };
    after.time_ns = kymo_line_time(&after, pair.ticks - length);
    after.ticks -= length;
    push(timeline, after);
}

void kymo_timeline_add(struct kymo_timeline *timeline, struct kymo_clock_pair pair)
{
    struct kymo_clock_pair last = timeline->last;
    if (timeline->count) {
        if (pair.time_ns < last.time_ns + INTERVAL_MIN_NS)
            return;
        struct kymo_tick_line *line = &timeline->lines[timeline->count - 1];
        if (llabs((int64_t)(kymo_line_time(line, pair.ticks) - pair.time_ns)) <= DRIFT_MAX_NS)
            line->length = pair.ticks - line->ticks;
        else if (pair.ticks < last.ticks ||
                 (int64_t)(pair.asleep_ns - last.asleep_ns) > SUSPEND_MIN_NS)
            push_jump(timeline, pair);
        else
            push_between(timeline, last.ticks, kymo_line_time(line, last.ticks), pair);
    } else if (last.time_ns) {
        push_between(timeline, last.ticks, last.time_ns, pair);
    }
    timeline->last = pair;
}

size_t kymo_timeline_since(const struct kymo_timeline *timeline, uint64_t time_ns)
{
    size_t first = timeline->count - 1;
    while (first && timeline->lines[first].time_ns > time_ns)
        first--;
    return first;
}

const struct kymo_tick_line *kymo_lines_search(const struct kymo_tick_line *lines, size_t count,
                                               uint64_t ticks)
{
    const struct kymo_tick_line *nearest = lines;
    uint64_t nearest_distance = UINT64_MAX;
    while (count-- && nearest_distance) {
        const struct kymo_tick_line *line = &lines[count];
        uint64_t distance = ticks < line->ticks
                                ? line->ticks - ticks
                                : kymo_clock_before(ticks - line->ticks, line->length);
        if (distance < nearest_distance) {
            nearest = line;
            nearest_distance = distance;
        }
    }
    return nearest;
}
