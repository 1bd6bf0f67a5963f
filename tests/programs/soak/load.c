/*
 * The workload of tests/tools/soak. For each line of standard input it runs one round, at the end
 * of which it has no child or thread left, and prints how many events it has written in all.
 *
 * Every span carries its round, so a trace shows whether a round arrived whole.
 */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <kymo.h>

enum {
    STORM = 16,
    THREADS = 16,
    SPANS = 200
};

static atomic_long *written; /* shared with every child */
static long round_number;

static void spans(const char *name, int count)
{
    for (int i = 0; i < count; i++) {
        KYMO_SCOPE("span", KYMO_NAME(name), KYMO_INT("round", round_number));
        *written += 2;
    }
}

/* No name is used twice, so a table that never forgets one shows as growth. */
static void take_new_name(const char *kind)
{
    char name[32];
    snprintf(name, sizeof(name), "%s%ld", kind, atomic_load(written));
    prctl(PR_SET_NAME, name);
}

static pid_t spawn(void (*body)(void))
{
    pid_t child = fork();
    if (child < 0)
        abort();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        body();
        _exit(0);
    }
    return child;
}

static void await(pid_t child, int options)
{
    if (waitpid(child, NULL, options) != child)
        abort();
}

static void *run_thread(__attribute__((unused)) void *unused)
{
    take_new_name("t");
    spans("thread", 1);
    return NULL;
}

static void churn_threads(void)
{
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        if (pthread_create(&threads[i], NULL, run_thread, NULL))
            abort();
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
}

static void run_child(void)
{
    take_new_name("p");
    spans("child", 1);
}

static void run_again(void)
{
    char number[32];
    snprintf(number, sizeof(number), "%ld", round_number);
    *written += 2;
    execl("/proc/self/exe", "soak-load", number, NULL);
    abort();
}

static void storm(void)
{
    pid_t children[STORM];
    for (int i = 0; i < STORM; i++)
        children[i] = spawn(i ? run_child : run_again);
    for (int i = 0; i < STORM; i++)
        await(children[i], 0);
}

static void stop_in_span(void)
{
    spans("victim", SPANS);
    KYMO_SCOPE("unfinished", KYMO_INT("round", round_number));
    *written += 1;
    raise(SIGSTOP);
}

static void run_paused(void)
{
    spans("paused", SPANS);
}

/* Stays stopped, holding its chunk, for as long as the soak runs. */
static void freeze(void)
{
    await(spawn(stop_in_span), WUNTRACED);
}

static void run_round(void)
{
    KYMO_SCOPE("round", KYMO_INT("round", round_number));
    *written += 2;
    pid_t victim = spawn(stop_in_span);
    await(victim, WUNTRACED);

    /* This one is stopped wherever it happens to be, even inside a record. */
    pid_t paused = spawn(run_paused);
    usleep((useconds_t)(round_number % 32 * 20));
    kill(paused, SIGSTOP);

    storm();
    churn_threads();
    spans("main", SPANS);

    kill(victim, SIGKILL);
    kill(paused, SIGCONT);
    await(victim, 0);
    await(paused, 0);
}

int main(int argc, char **argv)
{
    if (argc > 1) {
        KYMO_SCOPE("exec", KYMO_INT("round", strtol(argv[1], NULL, 10)));
        return 0;
    }
    written =
        mmap(NULL, sizeof(*written), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (written == MAP_FAILED)
        abort();
    while (!kymo_enabled(NULL))
        usleep(1000);
    freeze();
    for (char line[16]; fgets(line, sizeof(line), stdin);) {
        round_number++;
        run_round();
        dprintf(STDOUT_FILENO, "%ld\n", atomic_load(written));
    }
    return 0;
}
