/*
 * span THREADS BURSTS RATE: each thread writes bursts of 5,000 spans, RATE spans a second.
 * Prints the median CPU time of a span, in nanoseconds, on the slowest thread.
 *
 * It is built once for each tracer, and as C++ for Tracy.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include <kymo.h>

#if defined(USE_FLOOR)
#define SPAN() __asm__ volatile("" : : "r"(kymo_ticks_()), "r"(kymo_ticks_()))
#elif defined(USE_NOTHING)
#define SPAN() (void)0
#elif defined(USE_TRACY)
#include <tracy/Tracy.hpp>
#define SPAN() ZoneScopedN("span")
#elif defined(USE_LTTNG)
#define LTTNG_UST_TRACEPOINT_CREATE_PROBES
#define LTTNG_UST_TRACEPOINT_DEFINE
#include "lttng_events.h"
#define SPAN()                          \
    lttng_ust_tracepoint(bench, begin); \
    lttng_ust_tracepoint(bench, end)
#else
#define SPAN() KYMO_SCOPE("span")
#endif

enum {
    BURST = 5000,
    THREADS_MAX = 8
};

static long bursts, rate;

static long now_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static int compare(const void *a, const void *b)
{
    long first = *(const long *)a, second = *(const long *)b;
    return (first > second) - (first < second);
}

static void *write_bursts(void *median_ns)
{
    long *costs = (long *)calloc((size_t)bursts, sizeof(*costs));
    if (!costs)
        abort();
    long due_ns = now_ns(CLOCK_MONOTONIC);
    for (long burst = 0; burst < bursts; burst++) {
        long start_ns = now_ns(CLOCK_THREAD_CPUTIME_ID);
        for (int i = 0; i < BURST; i++) {
            SPAN();
            __asm__ volatile("" : : : "memory");
        }
        costs[burst] = now_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns;

        due_ns += BURST * 1000000000L / rate;
        struct timespec due = { due_ns / 1000000000, due_ns % 1000000000 };
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
    }
    qsort(costs, (size_t)bursts, sizeof(*costs), compare);
    *(long *)median_ns = costs[bursts / 2];
    free(costs);
    return NULL;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    long count = strtol(argv[1], NULL, 10) % THREADS_MAX, medians_ns[THREADS_MAX] = { 0 };
    bursts = strtol(argv[2], NULL, 10);
    rate = strtol(argv[3], NULL, 10);

    pthread_t threads[THREADS_MAX];
    for (long i = 0; i < count; i++)
        pthread_create(&threads[i], NULL, write_bursts, &medians_ns[i]);
    for (long i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    qsort(medians_ns, THREADS_MAX, sizeof(*medians_ns), compare);
    printf("%f\n", (double)medians_ns[THREADS_MAX - 1] / BURST);
    return 0;
}
