/*
 * A small instrumented server: the main thread hands requests to two workers through a pipe.
 *
 *     kymo record -- kymo-example [REQUESTS]
 */
#include <kymo.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    WORKERS = 2
};

static int queue[2];
static atomic_int waiting;

static unsigned checksum(int rows)
{
    KYMO_SCOPE("checksum", KYMO_INT("rows", rows));
    volatile unsigned sum = 0;
    for (int i = 0; i < rows * 1000; i++)
        sum = sum * 31 + (unsigned)i;
    return sum;
}

static void handle(int request)
{
    KYMO_SCOPE("handle", KYMO_INT("request", request), KYMO_FLOW_END(request));
    if (request % 10 == 0) {
        KYMO_INSTANT("cache miss");
        KYMO_SCOPE_IN("storage", "read", KYMO_STR("table", "orders"));
        usleep(2000);
    }
    checksum(100 + request % 7 * 50);
}

static void *work(void *name)
{
    pthread_setname_np(pthread_self(), name);
    for (int request; read(queue[0], &request, sizeof(request)) == sizeof(request);) {
        /* Arguments are evaluated only while recording, so side effects stay outside them. */
        int left = --waiting;
        KYMO_COUNTER("queue depth", left);
        handle(request);
        KYMO_ASYNC_END(request, "request");
    }
    return NULL;
}

static void submit(int request)
{
    KYMO_SCOPE("submit", KYMO_FLOW(request));
    KYMO_ASYNC_BEGIN(request, "request");
    int queued = ++waiting;
    KYMO_COUNTER("queue depth", queued);
    if (write(queue[1], &request, sizeof(request)) != sizeof(request))
        exit(EXIT_FAILURE);
}

int main(int argc, char **argv)
{
    static char names[WORKERS][16] = { "worker-1", "worker-2" };
    int requests = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 200;
    pthread_t workers[WORKERS];

    KYMO_BEGIN("start");
    if (pipe(queue))
        return EXIT_FAILURE;
    for (int i = 0; i < WORKERS; i++)
        if (pthread_create(&workers[i], NULL, work, names[i]))
            return EXIT_FAILURE;
    KYMO_END();

    for (int request = 1; request <= requests; request++) {
        submit(request);
        usleep(500);
    }
    close(queue[1]);
    for (int i = 0; i < WORKERS; i++)
        pthread_join(workers[i], NULL);
    printf("handled %d requests\n", requests);
    return EXIT_SUCCESS;
}
