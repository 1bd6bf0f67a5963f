/*
 * Workloads whose kernel events are known exactly.
 *
 *   pingpong ROUNDS   two threads wake each other; each prints its tid, two times, and the
 *                     kernel's count of its context switches between them
 *   calls COUNT RATE  calls getppid, RATE times a second or at full speed if that is 0
 *   nap COUNT         sleeps for 5 ms inside a span
 *   hog KIB PAUSE_US  touches that much new memory, in a span, again and again
 *   mixed             renames itself, signals itself, sleeps, and makes a call that fails
 */
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <kymo.h>

static uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static long switch_count(void)
{
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw + usage.ru_nivcsw;
}

/* The count of switches at a time that is well clear of any. */
static long switches_at(uint64_t *time_ns)
{
    for (;;) {
        long before = switch_count();
        *time_ns = now_ns();
        if (switch_count() == before)
            return before;
    }
}

struct player {
    const char *name;
    int in, out;
    long rounds;
};

static void *play(void *argument)
{
    const struct player *player = argument;
    prctl(PR_SET_NAME, player->name);
    uint64_t from_ns, to_ns;
    long before = switches_at(&from_ns);
    char ball;
    for (long i = 0; i < player->rounds; i++) {
        if (read(player->in, &ball, 1) != 1 || write(player->out, &ball, 1) != 1)
            abort();
    }
    long after = switches_at(&to_ns);
    printf("%s %d %" PRIu64 " %" PRIu64 " %ld\n", player->name, gettid(), from_ns, to_ns,
           after - before);
    return NULL;
}

static void pingpong(long rounds)
{
    int there[2], back[2];
    if (pipe(there) || pipe(back) || write(back[1], "o", 1) != 1)
        abort();
    struct player ping = { "ping", back[0], there[1], rounds };
    struct player pong = { "pong", there[0], back[1], rounds };
    pthread_t thread;
    pthread_create(&thread, NULL, play, &pong);
    play(&ping);
    pthread_join(thread, NULL);
}

static void calls(long count, long rate)
{
    uint64_t start_ns = now_ns();
    for (long i = 0; i < count; i++) {
        while (rate && now_ns() - start_ns < (uint64_t)(1e9 * (double)i / (double)rate))
            continue;
        syscall(SYS_getppid, i, -1L, 2L, 3L, 4L, 5L);
    }
}

static void nap(long count)
{
    for (long i = 0; i < count; i++) {
        KYMO_SCOPE("nap");
        usleep(5000);
    }
}

static void hog(size_t step, long pause_us)
{
    char *memory = mmap(NULL, (size_t)16 << 30, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    for (size_t size = 0; memory != MAP_FAILED; size += step) {
        KYMO_SCOPE("grow", KYMO_INT("bytes", (int64_t)size));
        memset(memory + size, 1, step);
        if (pause_us)
            usleep((useconds_t)pause_us);
    }
}

static void on_signal(int number)
{
    (void)number;
}

static void mixed(void)
{
    signal(SIGUSR1, on_signal);
    for (int i = 0; i < 3; i++) {
        prctl(PR_SET_NAME, i % 2 ? "odd" : "even");
        raise(SIGUSR1);
        usleep(1000);
        close(-7);
    }
}

int main(int argc, char **argv)
{
    const char *mode = argc > 1 ? argv[1] : "";
    long first = argc > 2 ? strtol(argv[2], NULL, 10) : 0;
    long second = argc > 3 ? strtol(argv[3], NULL, 10) : 0;
    if (!strcmp(mode, "pingpong"))
        pingpong(first);
    else if (!strcmp(mode, "calls"))
        calls(first, second);
    else if (!strcmp(mode, "nap"))
        nap(first);
    else if (!strcmp(mode, "hog"))
        hog((size_t)first << 10, second);
    else if (!strcmp(mode, "mixed"))
        mixed();
    else
        return 2;
    return 0;
}
