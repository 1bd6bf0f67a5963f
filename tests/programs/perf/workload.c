/*
 * Runs the steps in its arguments, each STEP=VALUE. With no arguments it reads one step from each
 * line of standard input, and answers each with "done N".
 */
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifdef INSTRUMENTED
#include <kymo.h>
#endif

#include "spin.h"

#define DEEP_FRAMES 60

static FRAME void b(long milliseconds)
{
    SPIN(milliseconds);
}

static FRAME void a(long milliseconds)
{
    b(milliseconds);
}

static FRAME void read_clock(long times)
{
    for (struct timespec now; times > 0; times--)
        clock_gettime(CLOCK_MONOTONIC, &now);
}

static long handler_milliseconds;

static FRAME void handler(int number)
{
    (void)number;
    SPIN(handler_milliseconds); /* NOLINT(bugprone-signal-handler): it only reads a clock */
}

static FRAME void interrupt(long milliseconds)
{
    handler_milliseconds = milliseconds;
    sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = handler }, NULL);
    raise(SIGUSR1);
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is the point */
static FRAME void descend(long milliseconds, int levels)
{
    char ballast[2048];
    memset(ballast, levels, sizeof(ballast));
    __asm__ volatile("" : : "r"(ballast) : "memory");
    if (levels > 1)
        descend(milliseconds, levels - 1);
    else
        a(milliseconds);
}

static FRAME void deep(long milliseconds)
{
    descend(milliseconds, DEEP_FRAMES);
}

static inline void spell(long number, int digits);

/* NOLINTBEGIN(misc-no-recursion): the calls are the point */
static FRAME void zero(long number, int digits)
{
    spell(number, digits);
}

static FRAME void one(long number, int digits)
{
    spell(number, digits);
}

static inline __attribute__((always_inline)) void spell(long number, int digits)
{
    if (digits-- == 0)
        getppid();
    else if (digits < 32 && number >> digits & 1)
        one(number, digits);
    else
        zero(number, digits);
}
/* NOLINTEND(misc-no-recursion) */

/* Each call comes from a deep stack of its own, whose frames spell its number in binary. */
static void count_up(long calls)
{
    static long number;
    for (; calls > 0; calls--)
        zero(number++, 500);
}

static FRAME void touch(long pages)
{
    long page = sysconf(_SC_PAGESIZE);
    size_t size = (size_t)(pages * page);
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        abort();
    madvise(memory, size, MADV_NOHUGEPAGE);
    for (long i = 0; i < pages; i++)
        ((volatile char *)memory)[i * page] = 1;
    munmap(memory, size);
}

static FRAME void call(long times)
{
    for (; times > 0; times--)
        getppid();
}

static FRAME void nap(long times)
{
    for (; times > 0; times--)
        usleep(2000);
}

/* Each makes a record in every ring that follows tasks. */
static void rename_self(long times)
{
    for (; times > 0; times--)
        prctl(PR_SET_NAME, "renamed");
}

static void *work(void *milliseconds)
{
    a(*(long *)milliseconds);
    return NULL;
}

/* Three processes, named for their share of the work; each does half of it on a second thread. */
static void family(long milliseconds)
{
    for (int share = 1; share <= 3; share++) {
        if (fork() != 0)
            continue;
        prctl(PR_SET_NAME, (char[]){ 'x', (char)('0' + share), 0 });
        long half = milliseconds * share / 2;
        pthread_t thread;
        pthread_create(&thread, NULL, work, &half);
        work(&half);
        touch(2000L * share);
        pthread_join(thread, NULL);
        _exit(0);
    }
    while (wait(NULL) > 0)
        continue;
}

/* Short children that each make one call; every tenth runs this program again. */
static void children(long count)
{
    for (long i = 0; i < count; i++) {
        if (fork() == 0) {
            if (i % 10 == 0)
                execl("/proc/self/exe", "child", "call=1", NULL);
            call(1);
            _exit(0);
        }
        wait(NULL);
    }
}

/* Passes a byte to a child and back, which takes two context switches on one CPU. */
static void rally(long rounds)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends))
        abort();
    int is_child = fork() == 0;
    for (char byte = 0; rounds > 0; rounds--)
        if (write(ends[is_child], &byte, 1) != 1 || read(ends[is_child], &byte, 1) != 1)
            abort();
    if (is_child)
        _exit(0);
    wait(NULL);
}

static long relay_lanes;
static atomic_long relay_work;
static sem_t relay_finished;

/* Each thread starts the next and exits, so a mistake about one thread stays with its lane. */
static void *run_leg(void *unused)
{
    usleep(3000);
    long amount = relay_work;
    pthread_t next;
    if (amount) {
        call(amount);
        sem_post(&relay_finished);
    } else if (pthread_create(&next, NULL, run_leg, NULL) || pthread_detach(next)) {
        abort();
    }
    return unused;
}

static void relay(long lanes)
{
    sem_init(&relay_finished, 0, 0);
    for (; relay_lanes < lanes; relay_lanes++)
        run_leg(NULL);
}

/* The last thread of each lane makes this many calls. */
static void finish(long times)
{
    relay_work = times;
    for (; relay_lanes > 0; relay_lanes--)
        sem_wait(&relay_finished);
}

static void *work_after_a_line(void *milliseconds)
{
    getchar();
    return work(milliseconds);
}

/* The main thread exits. Another waits for a line of input, spins, and ends the process. */
static void abdicate(long milliseconds)
{
    static long kept;
    kept = milliseconds;
    pthread_t heir;
    if (pthread_create(&heir, NULL, work_after_a_line, &kept))
        abort();
    pthread_exit(NULL);
}

#ifdef INSTRUMENTED
static void set_paused(long paused)
{
    if (paused)
        kymo_pause();
    else
        kymo_resume();
}
#endif

#ifndef NO_LIBRARIES
/* Spins for 100 ms in a library, and then unloads it or cuts its file short. */
static FRAME void visit(const char *path, int cut_short)
{
    void *library = dlopen(path, RTLD_NOW);
    void *function = library ? dlsym(library, "spin") : NULL;
    if (library && !function)
        function = dlsym(library, "spun");
    if (!function)
        abort();
    ((void (*)(long))function)(100);
    if (cut_short)
        _exit(truncate(path, 100));
    dlclose(library);
}
#endif

static const struct {
    const char *name;
    void (*run)(long value);
} steps[] = {
#ifdef INSTRUMENTED
    { "paused=", set_paused },
#endif
    { "spin=", a },
    { "clock=", read_clock },
    { "signal=", interrupt },
    { "deep=", deep },
    { "touch=", touch },
    { "call=", call },
    { "nap=", nap },
    { "rename=", rename_self },
    { "family=", family },
    { "relay=", relay },
    { "finish=", finish },
    { "children=", children },
    { "rally=", rally },
    { "count=", count_up },
    { "abdicate=", abdicate },
};

static inline __attribute__((always_inline)) void run_step(const char *step)
{
    const char *value = strchrnul(step, '=') + 1;
    size_t length = (size_t)(value - step);
    for (size_t i = 0; i < sizeof(steps) / sizeof(steps[0]); i++)
        if (strncmp(step, steps[i].name, length) == 0)
            steps[i].run(strtol(value, NULL, 10));
#ifndef NO_LIBRARIES
    if (strncmp(step, "visit=", length) == 0 || strncmp(step, "shrink=", length) == 0)
        visit(value, step[0] == 's');
#endif
}

int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++)
        run_step(argv[i]);
    if (argc > 1)
        return 0;

    setlinebuf(stdout);
    printf("pid %d\n", getpid());
    char line[256];
    for (int done = 1; fgets(line, sizeof(line), stdin) && strcmp(line, "exit\n") != 0; done++) {
        line[strcspn(line, "\n")] = '\0';
        run_step(line);
        printf("done %d\n", done);
    }
    return 0;
}
