/* Goes as far as it is told towards one of libkymo's limits: limits-reach threads|depth|name N */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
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
    for (pthread_t thread; count; count--)
        if (pthread_create(&thread, NULL, write_and_vanish, NULL) || pthread_join(thread, NULL))
            abort();
}

static void depth(long count)
{
    for (long i = 0; i < count; i++)
        KYMO_BEGIN("level");
    for (long i = 0; i < count; i++)
        KYMO_END();
}

static void name(long size)
{
    char *text = calloc(1, (size_t)size + 1);
    if (!text)
        abort();
    memset(text, 'n', (size_t)size);
    kymo_instant(NULL, text);
    kymo_counter(NULL, text, 1);
    free(text);
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return 2;
    (*argv[1] == 't' ? threads : *argv[1] == 'd' ? depth : name)(strtol(argv[2], NULL, 10));
    return 0;
}
