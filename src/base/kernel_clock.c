#include "base/kernel_clock.h"

#include "base/clock.h"
#include "base/proc.h"

uint64_t kymo_kernel_clock_offset_ns(void)
{
    /* Being interrupted between two readings can only make their difference larger. */
    int64_t least_ns = INT64_MAX;
    for (int i = 0; i < 3; i++) {
        uint64_t monotonic_ns = kymo_clock_read(CLOCK_MONOTONIC);
        int64_t difference_ns = (int64_t)(kymo_clock_now() - monotonic_ns);
        least_ns = KYMO_MIN(least_ns, difference_ns);
    }
    return (uint64_t)(least_ns + kymo_namespaces()->monotonic_offset_ns);
}
