#include "spin.h"

#include <time.h>

static long cpu_microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

FRAME void SPIN(long milliseconds)
{
    long end = cpu_microseconds() + milliseconds * 1000;
    while (cpu_microseconds() < end)
        for (int i = 0; i < 200000; i++)
            __asm__ volatile("");
}
