/*
 * span THREADS BURSTS RATE [CALL TEXT VARYING]: each thread makes bursts of 5,000 calls, RATE calls
 * a second. Prints the median CPU time of a call, in nanoseconds, on the slowest thread. CALL names
 * one from calls.h, by default SPAN. The last VARYING bytes of TEXT, up to 8, count the calls in
 * octal, so 0 gives one text, 2 gives 64 in turn, and with 8 none comes twice.
 *
 * It is built once for each tracer, and as C++ for Tracy.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "calls.h"

enum {
    BURST = 5000,
    THREADS_MAX = 8,
    TEXT_MAX = 1024,
    TEXT_COPIES = 8
};

/* A copy is changed some calls before its use, since reading bytes just written stalls the CPU. */
struct texts {
    char copies[TEXT_COPIES][TEXT_MAX];
    size_t tail;            /* where the last eight bytes are */
    uint64_t plain, digits; /* what they were, and the bits of them that count */
    uint64_t count;
};

static inline const char *next_text(struct texts *texts, long n)
{
    texts->count = ((texts->count | ~texts->digits) + 1) & texts->digits;
    uint64_t tail = texts->plain ^ texts->count;
    memcpy(texts->copies[(size_t)(n - 1) % TEXT_COPIES] + texts->tail, &tail, sizeof(tail));
    return texts->copies[(size_t)n % TEXT_COPIES];
}

#define EACH_CALL(X) \
    X(SPAN)          \
    X(INSTANT) X(COUNTER) X(NUMBERS) X(STRING) X(NAMED) X(FLOW) X(ASYNC) X(CATEGORY) X(FUNCTIONS)

#define DEFINE_BURST(CALL)                                                            \
    static void burst_##CALL(long first, __attribute__((unused)) struct texts *texts) \
    {                                                                                 \
        for (long n = first; n < first + BURST; n++) {                                \
            CALL(n, next_text(texts, n));                                             \
            __asm__ volatile("" : : : "memory");                                      \
        }                                                                             \
    }
EACH_CALL(DEFINE_BURST)

static long bursts, rate;
static void (*write_burst)(long first, struct texts *texts);
static struct texts first_texts;

/* False if the text is too short or too long. */
static int init_texts(struct texts *texts, const char *text, size_t varying)
{
    size_t size = strlen(text);
    if (size < sizeof(texts->plain) || size >= TEXT_MAX || varying > sizeof(texts->plain))
        return 0;
    for (size_t i = 0; i < TEXT_COPIES; i++)
        memcpy(texts->copies[i], text, size + 1);
    texts->tail = size - sizeof(texts->plain);
    memcpy(&texts->plain, text + texts->tail, sizeof(texts->plain));
    memset((char *)(&texts->digits + 1) - varying, 7, varying);
    return 1;
}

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
    struct texts texts = first_texts;
    long due_ns = now_ns(CLOCK_MONOTONIC);
    for (long burst = 0; burst < bursts; burst++) {
        long start_ns = now_ns(CLOCK_THREAD_CPUTIME_ID);
        write_burst(burst * BURST, &texts);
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
    const char *call = argc == 7 ? argv[4] : "SPAN";
#define CHOOSE_BURST(CALL) write_burst = strcmp(call, #CALL) == 0 ? burst_##CALL : write_burst;
    EACH_CALL(CHOOSE_BURST)
    if ((argc != 4 && argc != 7) || !write_burst)
        return 2;
    if (argc == 7 && !init_texts(&first_texts, argv[5], strtoul(argv[6], NULL, 10)))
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
