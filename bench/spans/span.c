/*
 * span THREADS BURSTS RATE [CALL TEXT]: each thread makes bursts of 5,000 calls, RATE calls a
 * second. Prints the median CPU time of a call, in nanoseconds, on the slowest thread. CALL names
 * one from calls.h, by default SPAN.
 *
 * It is built once for each tracer, and as C++ for Tracy.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "calls.h"

enum {
    BURST = 5000,
    THREADS_MAX = 8
};

#define EACH_CALL(X) \
    X(SPAN)          \
    X(INSTANT) X(COUNTER) X(NUMBERS) X(STRING) X(NAMED) X(FLOW) X(ASYNC) X(CATEGORY) X(FUNCTIONS)

#define DEFINE_BURST(CALL)                                                         \
    static void burst_##CALL(long first, __attribute__((unused)) const char *text) \
    {                                                                              \
        for (long n = first; n < first + BURST; n++) {                             \
            CALL(n, text);                                                         \
            __asm__ volatile("" : : : "memory");                                   \
        }                                                                          \
    }
EACH_CALL(DEFINE_BURST)

static long bursts, rate;
static void (*write_burst)(long first, const char *text);
static const char *burst_text;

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
        write_burst(burst * BURST, burst_text);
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
    const char *call = argc == 6 ? argv[4] : "SPAN";
#define CHOOSE_BURST(CALL) write_burst = strcmp(call, #CALL) == 0 ? burst_##CALL : write_burst;
    EACH_CALL(CHOOSE_BURST)
    if ((argc != 4 && argc != 6) || !write_burst)
        return 2;
    burst_text = argv[argc - 1];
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
