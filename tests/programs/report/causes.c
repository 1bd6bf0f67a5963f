/*
 * report-causes CAUSE [FILE]: serves quick requests, one of which is slow for the given cause.
 *
 * lock: a thread holds a mutex. hog: a process takes the CPU. hot, quota: a function computes.
 * sync: a file in the current folder is synced. memory: FILE is pushed out of memory.
 */
#include <fcntl.h>
#include <kymo.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define OWN_FRAME static __attribute__((noipa))
#define REQUESTS 21
#define SLOW_REQUEST 10
#define MILLISECOND 1000000L

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static sem_t lock_is_held;
static volatile unsigned long sink;

static void check(int succeeded, const char *what)
{
    if (!succeeded) {
        perror(what);
        exit(1);
    }
}

static long cpu_time_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 * MILLISECOND + now.tv_nsec;
}

static inline __attribute__((always_inline)) void compute(long ns)
{
    for (long end = cpu_time_ns() + ns; cpu_time_ns() < end;)
        for (int i = 0; i < 50000; i++)
            sink += 1;
}

OWN_FRAME void usual_work(void)
{
    compute(MILLISECOND / 5);
}

/* In parts, since a guest counts as CPU time whatever its host keeps it waiting. */
OWN_FRAME void hot_function(void)
{
    for (int i = 0; i < 30; i++)
        compute(5 * MILLISECOND);
}

OWN_FRAME void rebuild_index(void)
{
    compute(150 * MILLISECOND);
}

OWN_FRAME void update_table(void)
{
    pthread_mutex_lock(&table_lock);
    pthread_mutex_unlock(&table_lock);
    sink += 1;
}

static void *hold_lock(void *unused)
{
    prctl(PR_SET_NAME, "holder");
    KYMO_SCOPE("rebuild");
    pthread_mutex_lock(&table_lock);
    sem_post(&lock_is_held);
    rebuild_index();
    pthread_mutex_unlock(&table_lock);
    return unused;
}

/* Keeps the machine's other work from being the cause. Only root may, and the rest do without. */
static void take_priority(int priority)
{
    sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){ .sched_priority = priority });
}

/* It runs on this process's one CPU, once the semaphore is posted. */
static pid_t start_hog(sem_t **go)
{
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(sched_getcpu(), &cpus);
    check(sched_setaffinity(0, sizeof(cpus), &cpus) == 0, "sched_setaffinity");
    *go = mmap(NULL, sizeof(**go), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    check(*go != MAP_FAILED && sem_init(*go, 1, 0) == 0, "sem_init");
    pid_t hog = fork();
    check(hog >= 0, "fork");
    if (!hog) {
        prctl(PR_SET_NAME, "hog");
        take_priority(2);
        sem_wait(*go);
        compute(150 * MILLISECOND);
        _exit(0);
    }
    check(setpriority(PRIO_PROCESS, 0, 19) == 0, "setpriority");
    sched_yield();
    return hog;
}

static int write_journal(void)
{
    static const char block[1 << 20];
    int fd = creat("journal", 0600);
    check(fd >= 0, "journal");
    for (int i = 0; i < 64; i++)
        check(write(fd, block, sizeof(block)) > 0, "write");
    return fd;
}

/* On a fast disk, fsync() computes about as long as it waits. This leaves that to the kernel. */
OWN_FRAME void sync_journal(int fd)
{
    check(syncfs(fd) == 0, "syncfs");
}

/* Each request keeps more memory, until the kernel must take back the pages of a mapped file. */
static void serve_until_reclaim(const char *path)
{
    static unsigned char resident[1 << 16];
    int fd = open(path, O_RDONLY);
    check(fd >= 0, path);
    size_t size = (size_t)lseek(fd, 0, SEEK_END), pages = size / (size_t)getpagesize();
    check(pages <= sizeof(resident), "the file is too large");
    /* Many mappings make each page slow to take back. */
    void *file = NULL;
    for (int i = 0; i < 64; i++)
        file = mmap(NULL, size, PROT_READ, MAP_SHARED | MAP_POPULATE, fd, 0);

    for (size_t left = pages; left > pages / 2;) {
        KYMO_BEGIN("request");
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
        check(mmap(NULL, 2 << 20, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED, "mmap");
        KYMO_END();
        check(mincore(file, size, resident) == 0, "mincore");
        left = 0;
        for (size_t i = 0; i < pages; i++)
            left += resident[i] & 1;
    }
}

static void serve_slowly(const char *cause)
{
    pthread_t holder;
    int locks = strcmp(cause, "lock") == 0;
    if (locks) {
        sem_init(&lock_is_held, 0, 0);
        check(pthread_create(&holder, NULL, hold_lock, NULL) == 0, "pthread_create");
        sem_wait(&lock_is_held);
    }
    sem_t *go = NULL;
    pid_t hog = strcmp(cause, "hog") == 0 ? start_hog(&go) : 0;
    int journal = strcmp(cause, "sync") == 0 ? write_journal() : -1;

    KYMO_BEGIN("request", KYMO_INT("id", SLOW_REQUEST));
    update_table();
    if (hog) {
        sem_post(go);
        compute(5 * MILLISECOND);
    }
    if (journal >= 0)
        sync_journal(journal);
    if (strcmp(cause, "hot") == 0 || strcmp(cause, "quota") == 0)
        hot_function();
    usual_work();
    KYMO_END();

    if (journal >= 0)
        unlink("journal");
    if (locks)
        pthread_join(holder, NULL);
    if (hog)
        waitpid(hog, NULL, 0);
}

int main(int argc, char **argv)
{
    if (argc < 2)
        return 2;
    /* A quota may stop any request, so there is just one. It does not hold real-time threads. */
    if (strcmp(argv[1], "quota") == 0) {
        serve_slowly(argv[1]);
        return 0;
    }
    take_priority(1);
    if (argc > 2) {
        serve_until_reclaim(argv[2]);
        return 0;
    }
    for (int id = 0; id < REQUESTS; id++) {
        if (id == SLOW_REQUEST) {
            serve_slowly(argv[1]);
            continue;
        }
        KYMO_SCOPE("request", KYMO_INT("id", id));
        update_table();
        usual_work();
    }
    return 0;
}
