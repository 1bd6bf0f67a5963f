/* Instrumented scenes for the tests of spans: spans-scenes SCENE [ARGUMENT]. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <kymo.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static const char *self, *argument;
static long number;
static pthread_barrier_t barrier;

static void check(int ok)
{
    if (!ok)
        abort();
}

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static pthread_t spawn(void *(*run)(void *))
{
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 18);
    pthread_t thread;
    check(pthread_create(&thread, &small, run, NULL) == 0);
    pthread_attr_destroy(&small);
    return thread;
}

static void steps(long count)
{
    for (long i = 0; i < count; i++) {
        KYMO_SCOPE("step");
    }
}

static void *run_steps(void *unused)
{
    steps(number);
    return unused;
}

static void *write_and_sleep(void *unused)
{
    steps(1);
    KYMO_SCOPE("asleep");
    pthread_barrier_wait(&barrier);
    for (;;)
        pause();
    return unused;
}

__attribute__((constructor)) static void constructed(void)
{
    KYMO_INSTANT_IN("life", "constructor");
}

static void exiting(void)
{
    KYMO_INSTANT_IN("life", "atexit");
}

static void *finish_request(void *unused)
{
    pthread_setname_np(pthread_self(), "helper");
    KYMO_SCOPE("reply", KYMO_FLOW_END(7));
    KYMO_ASYNC_END(1, "request");
    return unused;
}

static void api(void)
{
    static char long_text[10000];
    memset(long_text, 'x', sizeof(long_text) - 1);
    errno = EDOM;
    KYMO_SCOPE(__func__, KYMO_INT("int", -3), KYMO_UINT("uint", 4), KYMO_DOUBLE("real", 0.5),
               KYMO_STR("text", "caf\xc3\xa9"), KYMO_STRN("part", "abcdef", 2),
               KYMO_STR("null", NULL), KYMO_STR("long", long_text));
    KYMO_BEGIN_IN("db", "query");
    KYMO_BEGIN_IN("net.debug", "packet");
    KYMO_INSTANT_IN("net.send", "unnamed", KYMO_NAME(argument));
    KYMO_END();
    KYMO_END();
    KYMO_COUNTER("depth", -2);
    KYMO_COUNTER("depth", 1.5);
    kymo_begin("db", "plain");
    kymo_counter(NULL, "depth", 3);
    kymo_end();
    check(errno == EDOM);
    KYMO_ASYNC_BEGIN(1, "request");
    KYMO_INSTANT("ask", KYMO_FLOW(7));
    pthread_join(spawn(finish_request), NULL);
}

static void names(void)
{
    for (long i = 0; i < number; i++) {
        char name[32];
        snprintf(name, sizeof(name), "name %ld", i);
        kymo_begin(name, name);
        steps(1);
        kymo_end();
    }
}

/* Text that comes often, a few times and once, among more categories than a sequence keeps. */
static void texts(void)
{
    static const char *const stems[] = { "plain", "\xe6\xbc\xa2", "bad\xff" };
    for (long i = 0; i < number; i++) {
        char often[32], seldom[32], once[256];
        snprintf(often, sizeof(often), "%s %ld", stems[i % 3], i % 50);
        snprintf(seldom, sizeof(seldom), "%s %ld", stems[i / 4 % 3], i / 4);
        snprintf(once, sizeof(once), "%s %0*ld", stems[i % 3], (int)(i % 120), i);
        KYMO_ASYNC_BEGIN(i, "", KYMO_NAME(often), KYMO_INT("i", i), KYMO_STR("often", often),
                         KYMO_STR("seldom", seldom), KYMO_STR("once", once));
        kymo_instant(once, often);
        KYMO_ASYNC_END(i, "", KYMO_NAME(often));
    }
}

/* Async spans, all open at once, whose ids differ in one bit each. */
static void ids(void)
{
    for (int bit = 0; bit <= 64; bit++)
        KYMO_ASYNC_BEGIN_IN("web", bit < 64 ? UINT64_C(1) << bit : 0, "job",
                            KYMO_INT("begun", bit));
    for (int bit = 0; bit <= 64; bit++)
        KYMO_ASYNC_END(bit < 64 ? UINT64_C(1) << bit : 0, "job", KYMO_INT("ended", bit));
}

static void deep(void)
{
    for (long i = 0; i < number; i++)
        KYMO_BEGIN("deep");
    KYMO_INSTANT("bottom");
    for (long i = 0; i < number; i++)
        KYMO_END();
    steps(1);
}

static void brief(void)
{
    atexit(exiting);
    steps(1);
}

static void die(void)
{
    pthread_barrier_init(&barrier, NULL, 2);
    spawn(write_and_sleep);
    pthread_barrier_wait(&barrier);
    steps(1000);
    KYMO_SCOPE("dying");
    if (number)
        raise((int)number);
    _exit(0);
}

static void crowd(void)
{
    pthread_barrier_init(&barrier, NULL, 1001);
    for (int i = 0; i < 1000; i++)
        spawn(write_and_sleep);
    pthread_barrier_wait(&barrier);
    pthread_t busy[4];
    for (int i = 0; i < 4; i++)
        busy[i] = spawn(run_steps);
    for (int i = 0; i < 4; i++)
        pthread_join(busy[i], NULL);
    _exit(0);
}

static long shared_kib(void)
{
    char text[4096] = "";
    int fd = open("/proc/self/status", O_RDONLY);
    check(read(fd, text, sizeof(text) - 1) > 0);
    close(fd);
    return strtol(strstr(text, "RssShmem:") + strlen("RssShmem:"), NULL, 10);
}

static void churn(void)
{
    long threads = number, early_kib = 0;
    number = 1;
    for (long i = 0; i < threads; i++) {
        pthread_join(spawn(run_steps), NULL);
        early_kib = i == threads / 10 ? shared_kib() : early_kib;
    }
    printf("%ld\n", shared_kib() - early_kib);
}

/* With a number of 1, by the bare system call, which runs no fork handlers. */
static void forks(void)
{
    bool is_raw = number == 1;
    number = 100000;
    pthread_t other = spawn(run_steps);
    KYMO_SCOPE("parent");
    for (int i = 0; i < 10; i++) {
        steps(1);
        pid_t child = is_raw ? (pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) : fork();
        if (!child) {
            KYMO_END();
            KYMO_INSTANT("child", KYMO_INT("pid", getpid()));
            steps(1);
            _exit(0);
        }
        waitpid(child, NULL, 0);
    }
    pthread_join(other, NULL);
}

static void execs(void)
{
    KYMO_SCOPE("before exec");
    execl(self, self, "brief", NULL);
}

static void daemonize(void)
{
    check(daemon(0, 0) == 0);
    closefrom(0);
    usleep(300000);
    KYMO_INSTANT("daemon");
}

static atomic_long signals;

static void on_alarm(int number_of_signal)
{
    KYMO_SCOPE("handler", KYMO_INT("signal", number_of_signal));
    signals++;
}

static void interrupted(void)
{
    signal(SIGALRM, on_alarm);
    setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 50 }, { 0, 50 } }, NULL);
    steps(number);
    signal(SIGALRM, SIG_IGN);
    printf("%ld\n", signals);
}

#ifndef NO_PLUGINS
static void *load_and_unload(void *unused)
{
    void *plugin = dlopen(argument, RTLD_NOW);
    check(plugin != NULL);
    ((void (*)(void))dlsym(plugin, "plugin_run"))();
    dlclose(plugin);
    return unused;
}

static void plugins(void)
{
    int free_fd = dup(0);
    close(free_fd);
    for (int i = 0; i < 50; i++)
        pthread_join(spawn(load_and_unload), NULL);
    check(dup(0) == free_fd);
}
#endif

static void timed(void)
{
    for (long i = 0; i < number; i++) {
        int64_t before_ns = now_ns();
        KYMO_BEGIN("sleep");
        int64_t after_ns = now_ns();
        usleep(20000);
        KYMO_END();
        printf("%" PRId64 " %" PRId64 "\n", before_ns, after_ns);
    }
}

static void spin(const char *name)
{
    /* A request takes effect a moment later. */
    usleep(400000);
    KYMO_SCOPE("", KYMO_NAME(name));
    for (clock_t until = clock() + CLOCKS_PER_SEC / 20; clock() < until;) {
    }
}

static void pauses(void)
{
    kymo_pause();
    spin("paused");
    kymo_resume();
    spin("resumed");
}

static void scribble(void)
{
    uint64_t seed = (uint64_t)number;
    steps(1000);
    /* From the header of the thread's chunk, or for an odd seed only over its records. */
    for (int i = number % 2 ? 0 : -5; i < (int)kymo_cursor_.used; i++) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        kymo_cursor_.words[i] = seed ^ seed >> 29;
    }
    steps(1000);
}

/* Overlapping async spans, of which every hundredth stays open, and one that takes 5 ms. */
static void jobs(long count)
{
    for (long id = 1; id <= count; id++)
        KYMO_ASYNC_BEGIN(id, "job", KYMO_INT("id", id));
    for (long id = 1; id <= count; id++)
        if (id % 100)
            KYMO_ASYNC_END(id, "job");
    KYMO_ASYNC_BEGIN(1, "nap");
    usleep(5000);
    KYMO_ASYNC_END(1, "nap");
}

/* Obeys lines of standard input, and numbers its answers. */
static void puppet(void)
{
    char verb[16], word[64];
    for (int line = 1; scanf("%15s %63s", verb, word) == 2; line++) {
        if (strcmp(verb, "begin") == 0)
            KYMO_BEGIN("", KYMO_NAME(word));
        else if (strcmp(verb, "end") == 0)
            KYMO_END();
        else if (strcmp(verb, "async") == 0)
            KYMO_ASYNC_BEGIN(line, "", KYMO_NAME(word));
        else if (strcmp(verb, "jobs") == 0)
            jobs(strtol(word, NULL, 10));
        else if (strcmp(verb, "steps") == 0)
            steps(strtol(word, NULL, 10));
        else if (strcmp(verb, "trigger") == 0)
            kymo_trigger(word);
        else if (strcmp(verb, "await") == 0)
            while (kymo_enabled(NULL) != (strcmp(word, "on") == 0))
                usleep(1000);
        else if (strcmp(verb, "category") == 0)
            while (!kymo_enabled(word))
                usleep(1000);
        else if (strcmp(verb, "shrink") == 0)
            while (shared_kib() > strtol(word, NULL, 10))
                usleep(10000);
        printf("done %d\n", line);
        fflush(stdout);
    }
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*play)(void);
    } scenes[] = {
        { "api", api },
        { "names", names },
        { "texts", texts },
        { "ids", ids },
        { "deep", deep },
        { "brief", brief },
        { "die", die },
        { "crowd", crowd },
        { "churn", churn },
        { "forks", forks },
        { "execs", execs },
        { "daemon", daemonize },
        { "signals", interrupted },
        { "timed", timed },
        { "scribble", scribble },
        { "puppet", puppet },
        { "pauses", pauses },
#ifndef NO_PLUGINS
        { "plugins", plugins },
#endif
    };
    self = argv[0];
    argument = argc > 2 ? argv[2] : "0";
    number = strtol(argument, NULL, 10);
    for (size_t i = 0; argc > 1 && i < sizeof(scenes) / sizeof(scenes[0]); i++) {
        if (strcmp(argv[1], scenes[i].name) == 0) {
            scenes[i].play();
            return EXIT_SUCCESS;
        }
    }
    return EXIT_FAILURE;
}
