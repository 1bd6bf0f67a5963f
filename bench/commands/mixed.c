/*
 * bench-mixed ROUNDS: makes a trace that is wide where the other benchmarks' are long. Each round
 * brings a new process, new threads and new names, with every kind of event among them.
 */
#include <kymo.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    THREADS = 4,
    REQUESTS = 50
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void *serve(void *first_id)
{
    long first = *(const long *)first_id;
    for (long id = first; id < first + REQUESTS; id++) {
        char name[32];
        snprintf(name, sizeof(name), "GET /item/%ld", id / 10);
        KYMO_SCOPE("request", KYMO_INT("id", id), KYMO_STR("path", name), KYMO_FLOW_END(id));
        KYMO_SCOPE("", KYMO_NAME(name));
        KYMO_COUNTER("depth", id % 17);
        pthread_mutex_lock(&lock);
        if (id % (REQUESTS * THREADS) == 0)
            usleep(1100);
        pthread_mutex_unlock(&lock);
        KYMO_ASYNC_END(id, "in flight");
    }
    return NULL;
}

static void run_round(long round)
{
    KYMO_SCOPE("round");
    pthread_t threads[THREADS];
    long firsts[THREADS];
    for (long i = 0; i < THREADS; i++) {
        firsts[i] = (round * THREADS + i) * REQUESTS;
        for (long id = firsts[i]; id < firsts[i] + REQUESTS; id++)
            KYMO_ASYNC_BEGIN(id, "in flight", KYMO_FLOW(id));
        if (pthread_create(&threads[i], NULL, serve, &firsts[i]) != 0)
            abort();
    }
    pid_t child;
    char name[] = "true", *arguments[] = { name, NULL };
    if (posix_spawnp(&child, name, NULL, NULL, arguments, environ) != 0)
        abort();
    waitpid(child, NULL, 0);
    for (long i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

int main(int argc, char **argv)
{
    for (long round = 0; argc == 2 && round < strtol(argv[1], NULL, 10); round++)
        run_round(round);
    return argc != 2;
}
