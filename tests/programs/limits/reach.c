/* Goes as far as it is told towards one of libkymo's limits: limits-reach LIMIT N */
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <kymo.h>

/* The bare call runs no destructors. To libkymo the thread lives on, but it needs no pid. */
static void *write_and_vanish(__attribute__((unused)) void *unused)
{
    KYMO_INSTANT("alive");
    syscall(SYS_exit, 0);
    return NULL;
}

static void threads(long count)
{
    /* A few at a time, since a busy machine makes each wait for a CPU. */
    for (pthread_t batch[8]; count > 0; count -= 8) {
        for (long i = 0; i < 8 && i < count; i++)
            if (pthread_create(&batch[i], NULL, write_and_vanish, NULL))
                abort();
        for (long i = 0; i < 8 && i < count; i++)
            pthread_join(batch[i], NULL);
    }
}

/* It leaves its descriptors to its parent. To kymo it then lives on, but it needs no pid. */
static void fork_and_vanish(void)
{
    if (syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0) == 0) {
        KYMO_INSTANT("alive");
        _exit(0);
    }
    wait(NULL);
}

/* Makes that many for each line of input. */
static void processes(long count)
{
    while (getchar() == '\n')
        for (long i = 0; i < count; i++)
            fork_and_vanish();
}

static void depth(long count)
{
    for (long i = 0; i < count; i++)
        KYMO_BEGIN("level");
    for (long i = 0; i < count; i++)
        KYMO_END();
}

static char *letters(long size)
{
    char *text = calloc(1, (size_t)size + 1);
    if (!text)
        abort();
    return memset(text, 'n', (size_t)size);
}

static sem_t has_opened;

static void *open_and_stay(void *text)
{
    for (int i = 0; i < 254; i++)
        KYMO_BEGIN("level", KYMO_STR("text", text));
    sem_post(&has_opened);
    pause();
    return NULL;
}

/* For each line of input, one more thread opens 254 spans with a string of that size. */
static void open_spans(long size)
{
    static char *text;
    text = letters(size);
    sem_init(&has_opened, 0, 0);
    for (pthread_t thread; getchar() == '\n'; sem_wait(&has_opened))
        if (pthread_create(&thread, NULL, open_and_stay, text))
            abort();
    KYMO_INSTANT("last");
}

/* Has that many bytes in every kind of text. */
static void text(long size)
{
    char *text = letters(size);
    struct kymo_arg argument = { KYMO_ARG_STRING, text, { .text = text }, SIZE_MAX };
    kymo_event(KYMO_EVENT_INSTANT, text, text, &argument, 1);
    kymo_counter(NULL, text, 1);
    KYMO_INSTANT("two", KYMO_STR("first", text), KYMO_STR("second", text));
    free(text);
}

static void arguments(long count)
{
    static const char names[] = "abcdefghijklmnopqrstuvwxyz";
    struct kymo_arg all[sizeof(names)];
    for (long i = 0; i < count; i++)
        all[i] = (struct kymo_arg){ KYMO_ARG_INT, names + i, { (uint64_t)i }, 0 };
    kymo_event(KYMO_EVENT_INSTANT, NULL, "many", all, (size_t)count);
}

/* Each has a name of 1,000 bytes. */
static void sites(long count)
{
    char *name = letters(1000);
    for (long i = 0; i < count; i++)
        kymo_site_write_(&(struct kymo_site_){ 0 }, KYMO_EVENT_INSTANT, NULL, name, NULL, 0);
    free(name);
}

static void counters(long count)
{
    for (long i = 0; i < 2 * count; i++) {
        char name[32];
        snprintf(name, sizeof(name), "c%ld", i % count);
        kymo_counter(NULL, name, (double)(i >= count));
    }
}

static void open_async(long count, long step)
{
    for (long i = 0; i < count; i++)
        KYMO_ASYNC_BEGIN(i * step, "level");
    while (count--)
        KYMO_ASYNC_END(count * step, "level");
}

static void async_apart(long count)
{
    open_async(count, 1);
}

static void async_nested(long count)
{
    open_async(count, 0);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*reach)(long count);
    } limits[] = {
        { "threads", threads },
        { "processes", processes },
        { "depth", depth },
        { "open", open_spans },
        { "text", text },
        { "arguments", arguments },
        { "sites", sites },
        { "counters", counters },
        { "async-apart", async_apart },
        { "async-nested", async_nested },
    };
    for (size_t i = 0; argc == 3 && i < sizeof(limits) / sizeof(*limits); i++) {
        if (strcmp(argv[1], limits[i].name) == 0) {
            limits[i].reach(strtol(argv[2], NULL, 10));
            return 0;
        }
    }
    return 2;
}
