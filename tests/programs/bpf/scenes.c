/*
 * Threads that wait in known places. `waits-scenes SCENE...` plays each scene in turn.
 *
 * A waker starts its delay only once it has seen the sleeper asleep, and each timed call prints
 * "NAME BEFORE AFTER" in CLOCK_BOOTTIME. So a wait has bounds that hold on a loaded machine.
 */
#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define FRAME __attribute__((noipa))
#define HOLD_MS 20

static pthread_mutex_t locks[2] = { PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER };
static int there[2], back[2];
static atomic_int sleeper, holding;
static long rounds = 2000;

static uint64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static void report(const char *name, uint64_t before_ns)
{
    printf("%s %" PRIu64 " %" PRIu64 "\n", name, before_ns, now_ns());
}

static void nap(long ms)
{
    nanosleep(&(struct timespec){ ms / 1000, ms % 1000 * 1000000 }, NULL);
}

/* The kernel names a thread's system call only once it has left its CPU. */
static void await_sleep(pid_t tid)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/syscall", tid);
    for (char first = 'r'; first == 'r' || first == '-'; sched_yield()) {
        int fd = open(path, O_RDONLY);
        if (fd < 0 || read(fd, &first, 1) != 1)
            err(1, "%s", path);
        close(fd);
    }
}

static void hold_once_asleep(void)
{
    while (!sleeper)
        sched_yield();
    await_sleep(atomic_exchange(&sleeper, 0));
    nap(HOLD_MS);
}

static pthread_t spawn(void *(*function)(void *), void *argument)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, function, argument))
        errx(1, "cannot start a thread");
    return thread;
}

static void put(int fd)
{
    if (write(fd, "", 1) != 1)
        err(1, "write");
}

static void get(int fd)
{
    char byte;
    if (read(fd, &byte, 1) != 1)
        err(1, "read");
}

static FRAME void take_lock(pthread_mutex_t *lock)
{
    pthread_mutex_lock(lock);
}

static FRAME void release_lock(void)
{
    pthread_mutex_unlock(&locks[0]);
}

static FRAME void *holder(void *unused)
{
    pthread_setname_np(pthread_self(), "holder");
    pthread_mutex_lock(&locks[0]);
    holding = 1;
    hold_once_asleep();
    release_lock();
    return unused;
}

static FRAME void scene_mutex(void)
{
    pthread_t thread = spawn(holder, NULL);
    while (!atomic_exchange(&holding, 0))
        sched_yield();
    uint64_t before_ns = now_ns();
    sleeper = gettid();
    take_lock(&locks[0]);
    report("mutex", before_ns);
    pthread_mutex_unlock(&locks[0]);
    pthread_join(thread, NULL);
}

static FRAME void read_pipe(void)
{
    get(there[0]);
}

static FRAME void write_pipe(void)
{
    put(there[1]);
}

/* The writer is another process, which exits at once. */
static FRAME void scene_pipe(void)
{
    pid_t child = fork();
    if (child == 0) {
        pthread_setname_np(pthread_self(), "writer");
        get(back[0]);
        await_sleep(getppid());
        nap(HOLD_MS);
        write_pipe();
        _exit(0);
    }
    uint64_t before_ns = now_ns();
    put(back[1]);
    read_pipe();
    report("pipe", before_ns);
    /* Not reaped, so that its last switch is always that of a zombie. */
    waitid(P_PID, (id_t)child, &(siginfo_t){ 0 }, WEXITED | WNOWAIT);
}

/* Its return address is in a register, since the child uses the stack. */
static FRAME void scene_vfork(void)
{
    /* NOLINTBEGIN(clang-analyzer-*): the child only makes system calls */
    if (vfork() == 0) {
        nap(HOLD_MS);
        _exit(0);
    }
    /* NOLINTEND(clang-analyzer-*) */
    wait(NULL);
}

static FRAME void take_nap(void)
{
    nap(HOLD_MS);
}

static FRAME void scene_sleep(void)
{
    uint64_t before_ns = now_ns();
    take_nap();
    report("sleep", before_ns);
}

/* Between the wait and its callers lie pages of stack that have never been touched. */
static FRAME void *below_buffer(void *unused)
{
    char buffer[20000];
    __asm__ volatile("" : : "r"(buffer) : "memory");
    take_nap();
    return unused;
}

static FRAME void scene_sparse(void)
{
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 64 << 20); /* too large to be a reused one */
    if (pthread_create(&thread, &attributes, below_buffer, NULL))
        errx(1, "cannot start a thread");
    pthread_join(thread, NULL);
}

static FRAME void sync_file(int fd)
{
    if (fsync(fd) < 0)
        err(1, "fsync");
}

static FRAME void scene_sync(void)
{
    static char data[1 << 20];
    int fd = open("synced", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    for (int i = 0; i < 8; i++)
        if (write(fd, data, sizeof(data)) != sizeof(data))
            err(1, "synced");
    uint64_t before_ns = now_ns();
    sync_file(fd);
    report("sync", before_ns);
    close(fd);
}

static pthread_barrier_t both_hold;
static atomic_int stuck[2];

static void cross(int own, const char *name)
{
    pthread_setname_np(pthread_self(), name);
    pthread_mutex_lock(&locks[own]);
    pthread_barrier_wait(&both_hold);
    stuck[own] = gettid();
}

static FRAME void *lock_left_first(void *unused)
{
    cross(0, "left");
    take_lock(&locks[1]);
    return unused;
}

static FRAME void *lock_right_first(void *unused)
{
    cross(1, "right");
    take_lock(&locks[0]);
    return unused;
}

static FRAME void scene_deadlock(void)
{
    pthread_barrier_init(&both_hold, NULL, 2);
    pthread_t left = spawn(lock_left_first, NULL);
    spawn(lock_right_first, NULL);
    while (!stuck[0] || !stuck[1])
        sched_yield();
    await_sleep(stuck[0]);
    await_sleep(stuck[1]);
    nap(HOLD_MS);
    printf("deadlocked %d\n", getpid());
    pthread_join(left, NULL);
}

/* Waits for a byte from whoever started it. */
static FRAME void scene_input(void)
{
    printf("reading %d\n", getpid());
    get(STDIN_FILENO);
}

static FRAME void *echo(void *unused)
{
    pthread_setname_np(pthread_self(), "echo");
    for (long i = 0; i < rounds; i++) {
        get(there[0]);
        if (i == rounds / 2) {
            pthread_setname_np(pthread_self(), "fifteen-letters");
            setpriority(PRIO_PROCESS, (id_t)gettid(), getpriority(PRIO_PROCESS, 0) + 1);
        }
        put(back[1]);
    }
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    printf("echo %d %ld\n", gettid(), usage.ru_nvcsw + usage.ru_nivcsw);
    return unused;
}

/* Short waits, with a change of name and priority between two switches. */
static FRAME void scene_chatter(void)
{
    pthread_t thread = spawn(echo, NULL);
    for (long i = 0; i < rounds; i++) {
        put(there[1]);
        get(back[0]);
    }
    pthread_join(thread, NULL);
}

static FRAME void scene_naps(void)
{
    for (long i = 0; i < rounds; i++)
        nanosleep(&(struct timespec){ .tv_nsec = 1 }, NULL);
}

static void *exec_chatter(void *unused)
{
    printf("former %d\n", gettid());
    execl("/proc/thread-self/exe", "waits-scenes", "1", "chatter", NULL);
    err(1, "exec");
    return unused;
}

/* A thread takes over its process's id while it has a CPU. */
static void scene_exec(void)
{
    pthread_join(spawn(exec_chatter, NULL), NULL);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*play)(void);
    } scenes[] = {
        { "mutex", scene_mutex }, { "pipe", scene_pipe },       { "sleep", scene_sleep },
        { "sync", scene_sync },   { "sparse", scene_sparse },   { "deadlock", scene_deadlock },
        { "input", scene_input }, { "chatter", scene_chatter }, { "naps", scene_naps },
        { "vfork", scene_vfork }, { "exec", scene_exec },
    };
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (pipe(there) < 0 || pipe(back) < 0)
        err(1, "pipe");
    printf("pid %d\n", getpid());
    for (int i = 1; i < argc; i++) {
        size_t scene = 0, count = sizeof(scenes) / sizeof(*scenes);
        while (scene < count && strcmp(argv[i], scenes[scene].name) != 0)
            scene++;
        if (scene < count)
            scenes[scene].play();
        else if (!(rounds = strtol(argv[i], NULL, 10)))
            errx(2, "%s is neither a scene nor a number of rounds", argv[i]);
    }
    return 0;
}
