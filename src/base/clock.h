/* Time. Every timestamp in kymo is CLOCK_BOOTTIME in nanoseconds unless its name says otherwise. */
#pragma once

#include <stdint.h>
#include <sys/time.h>
#include <time.h>

#define KYMO_MICROSECOND UINT64_C(1000)
#define KYMO_MILLISECOND UINT64_C(1000000)
#define KYMO_SECOND UINT64_C(1000000000)

static inline uint64_t kymo_clock_read(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * KYMO_SECOND + (uint64_t)now.tv_nsec;
}

static inline uint64_t kymo_clock_now(void)
{
    return kymo_clock_read(CLOCK_BOOTTIME);
}

/* `time_ns` less `duration_ns`, or 0 if that is before boot. */
static inline uint64_t kymo_clock_before(uint64_t time_ns, uint64_t duration_ns)
{
    return time_ns > duration_ns ? time_ns - duration_ns : 0;
}

static inline struct timeval kymo_timeval(uint64_t ns)
{
    return (struct timeval){ (time_t)(ns / KYMO_SECOND),
                             (suseconds_t)(ns % KYMO_SECOND / KYMO_MICROSECOND) };
}
