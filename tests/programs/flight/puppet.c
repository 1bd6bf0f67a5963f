/*
 * Does what its arguments say, or with none each line of standard input, and then prints "done".
 * An order is a verb and maybe an operand, joined by '=': see `orders`.
 */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <kymo.h>

static long rate; /* per second, for the orders that repeat; 0 is full speed */

static long number(const char *text)
{
    return strtol(text, NULL, 10);
}

/* Sleeps until the `done`th repeat is due. */
static void pace(long done)
{
    static struct timespec start;
    if (!done)
        clock_gettime(CLOCK_MONOTONIC, &start);
    if (!rate || done % (rate / 1000 + 1))
        return;
    long ns = start.tv_nsec + done * 1000000000 / rate;
    struct timespec due = { start.tv_sec + ns / 1000000000, ns % 1000000000 };
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
}

static void set_rate(const char *operand)
{
    rate = number(operand);
}

static void begin(const char *name)
{
    kymo_begin(NULL, name);
}

static void end(__attribute__((unused)) const char *operand)
{
    kymo_end();
}

static void span(const char *name)
{
    KYMO_SCOPE("span", KYMO_NAME(name));
}

static void spans(const char *count)
{
    for (long i = 0, total = number(count); i < total; i++) {
        pace(i);
        KYMO_SCOPE("step");
    }
}

static void triggers(const char *count)
{
    for (long i = 0, total = number(count); i < total; i++) {
        pace(i);
        kymo_trigger("again");
    }
}

static void sleep_ms(const char *milliseconds)
{
    usleep((useconds_t)number(milliseconds) * 1000);
}

__attribute__((noinline)) static void burn_ms(const char *milliseconds)
{
    clock_t until = clock() + number(milliseconds) * (CLOCKS_PER_SEC / 1000);
    while (clock() < until)
        for (volatile int i = 0; i < 100000; i++)
            ;
}

static void *hang_in_span(void *name)
{
    prctl(PR_SET_NAME, name);
    KYMO_SCOPE("hang");
    for (;;)
        pause();
    return NULL;
}

static void hang(const char *name)
{
    pthread_t thread;
    pthread_create(&thread, NULL, hang_in_span, strdup(name));
}

static void *run_briefly(void *name)
{
    prctl(PR_SET_NAME, name);
    KYMO_SCOPE("brief");
    return NULL;
}

/* Each repeat is one short thread and one short process. */
static void churn(const char *count)
{
    static char thread_name[] = "brief-thread", process_name[] = "brief-child";
    for (long i = 0, total = number(count); i < total; i++) {
        pace(i);
        pthread_t thread;
        pthread_create(&thread, NULL, run_briefly, thread_name);
        pthread_join(thread, NULL);
        pid_t child = fork();
        if (child == 0) {
            run_briefly(process_name);
            _exit(0);
        }
        waitpid(child, NULL, 0);
    }
}

static void *echo(void *descriptors)
{
    const int *fds = descriptors;
    for (char byte; read(fds[0], &byte, 1) == 1 && write(fds[3], &byte, 1) == 1;)
        ;
    return NULL;
}

/* Each repeat is a round trip to another thread. */
static void switches(const char *count)
{
    int fds[4];
    pthread_t thread;
    if (pipe(fds) || pipe(fds + 2) || pthread_create(&thread, NULL, echo, fds))
        abort();
    char byte = 0;
    for (long i = 0, total = number(count); i < total; i++) {
        pace(i);
        if (write(fds[1], &byte, 1) != 1 || read(fds[2], &byte, 1) != 1)
            abort();
    }
    close(fds[1]);
    pthread_join(thread, NULL);
}

/* Prints the number of each span before that span takes 256 KiB, up to a total in MiB. */
static void leak(const char *mebibytes)
{
    for (long i = 0, total = 4 * number(mebibytes); i < total; i++) {
        pace(i);
        KYMO_SCOPE("allocate", KYMO_INT("number", i));
        dprintf(STDOUT_FILENO, "%ld\n", i);
        if (mmap(NULL, 1 << 18, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE,
                 -1, 0) == MAP_FAILED)
            abort();
    }
}

static void await_recorder(__attribute__((unused)) const char *operand)
{
    while (!kymo_enabled(NULL))
        usleep(1000);
}

static void crash(__attribute__((unused)) const char *operand)
{
    setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
    raise(SIGSEGV);
}

static const struct {
    const char *verb;
    void (*obey)(const char *operand);
} orders[] = {
    { "rate", set_rate },     { "begin", begin },          { "end", end },
    { "span", span },         { "spans", spans },          { "trigger", kymo_trigger },
    { "triggers", triggers }, { "sleep", sleep_ms },       { "burn", burn_ms },
    { "hang", hang },         { "churn", churn },          { "switches", switches },
    { "leak", leak },         { "await", await_recorder }, { "crash", crash },
};

static void obey(char *order)
{
    const char *verb = strsep(&order, "=");
    for (size_t i = 0; i < sizeof(orders) / sizeof(orders[0]); i++) {
        if (strcmp(verb, orders[i].verb) == 0) {
            orders[i].obey(order ? order : "");
            return;
        }
    }
    abort();
}

int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++)
        obey(argv[i]);
    for (char line[256]; argc == 1 && fgets(line, sizeof(line), stdin);) {
        line[strcspn(line, "\n")] = '\0';
        obey(line);
        dprintf(STDOUT_FILENO, "done\n");
    }
    return 0;
}
