/* Makes processes and threads come, go and grow. Usage: procs-load MODE [NUMBER] */
#include <pthread.h>
#include <setjmp.h>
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

static void check(int succeeded, const char *what)
{
    if (!succeeded) {
        perror(what);
        _exit(99);
    }
}

static void run_thread(void *(*body)(void *), void *argument)
{
    pthread_t thread;
    check(!pthread_create(&thread, NULL, body, argument) && !pthread_join(thread, NULL), "thread");
}

/* Says that it is ready, and waits for a line or for the end of the input. */
static void pause_for_test(void)
{
    printf("ready %d\n", getpid());
    fflush(stdout);
    for (int c = 0; c != '\n' && c != EOF;)
        c = getchar();
}

static void *nothing(void *argument)
{
    return argument;
}

static void *named(void *name)
{
    prctl(PR_SET_NAME, name);
    run_thread(nothing, NULL); /* inherits the name */
    return NULL;
}

static void name_threads(long count)
{
    for (long i = 0; i < count; i++) {
        char name[32];
        snprintf(name, sizeof(name), "worker-%ld", i);
        run_thread(named, name);
    }
}

static void churn(long count)
{
    for (long i = 0; i < count; i++) {
        run_thread(nothing, NULL);
        if (i + 1 == count / 10 || i + 1 == count)
            pause_for_test();
    }
}

static void *exec_true(void *argument)
{
    execl("/bin/true", "true", "from-a-thread", (char *)NULL);
    return argument;
}

static void exec_in_thread(long unused)
{
    (void)unused;
    run_thread(exec_true, NULL);
}

static void *raise_later(void *signal)
{
    usleep(20000);
    dprintf(STDOUT_FILENO, "raiser %d\n", gettid());
    raise(*(int *)signal);
    return NULL;
}

/* A child with several threads dies of the signal, after its main thread has left if `late`. */
static void kill_child(int signal, int late)
{
    static int number;
    number = signal;
    pid_t child = fork();
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
        prctl(PR_SET_NAME, "victim");
        pthread_t thread;
        check(!pthread_create(&thread, NULL, raise_later, &number), "thread");
        if (late)
            pthread_exit(NULL);
        pause();
    }
    printf("victim %d\n", child);
    /* A zombie until the test goes on, so that any kernel can tell how it ended. */
    check(!waitid(P_PID, (id_t)child, &(siginfo_t){ 0 }, WEXITED | WNOWAIT), "wait");
    pause_for_test();
}

static void die(long signal)
{
    kill_child((int)signal, 0);
}

static void die_late(long signal)
{
    kill_child((int)signal, 1);
}

static sigjmp_buf recovery;

static void recover(int signal)
{
    siglongjmp(recovery, signal);
}

static void handle_fault(long unused)
{
    (void)unused;
    volatile char *page = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, recover);
    if (!sigsetjmp(recovery, 1))
        *page = 1;
}

static void hold_memory(long mib)
{
    check(mmap(NULL, (size_t)mib << 20, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0) != MAP_FAILED,
          "mmap");
    pause_for_test();
}

static void *spin_and_pause(void *limit)
{
    long ms = *(long *)limit;
    prctl(PR_SET_NAME, "spinner");
    for (struct timespec used = { 0 }; used.tv_sec * 1000 + used.tv_nsec / 1000000 < ms;)
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    pause_for_test();
    return NULL;
}

static void spin(long ms)
{
    run_thread(spin_and_pause, &ms);
}

/* Children that sleep, or that change size twice a second. */
static void crowd(long count, int restless)
{
    for (long i = 0; i < count; i++) {
        pid_t child = fork();
        check(child >= 0, "fork");
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            if (!restless)
                pause();
            while (mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
                usleep(500000);
            _exit(1);
        }
    }
    pause_for_test();
}

static void idle_crowd(long count)
{
    crowd(count, 0);
}

static void restless_crowd(long count)
{
    crowd(count, 1);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(long number);
    } modes[] = {
        { "name-threads", name_threads },
        { "churn", churn },
        { "exec-in-thread", exec_in_thread },
        { "die", die },
        { "die-late", die_late },
        { "handle-fault", handle_fault },
        { "hold", hold_memory },
        { "spin", spin },
        { "idle-crowd", idle_crowd },
        { "restless-crowd", restless_crowd },
    };
    for (size_t i = 0; argc > 1 && i < sizeof(modes) / sizeof(modes[0]); i++) {
        if (strcmp(argv[1], modes[i].name) == 0) {
            modes[i].run(argc > 2 ? strtol(argv[2], NULL, 10) : 0);
            return 0;
        }
    }
    fputs("usage: procs-load MODE [NUMBER]\n", stderr);
    return 2;
}
