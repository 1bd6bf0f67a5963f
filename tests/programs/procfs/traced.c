/* Spins in one span, then runs short threads, four at a time, each asleep in a span of its name. */
#include <kymo.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static void *nap(void *name)
{
    prctl(PR_SET_NAME, name);
    kymo_begin(NULL, name);
    usleep(1000);
    kymo_end();
    return NULL;
}

static long used_ms(void)
{
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return used.tv_sec * 1000 + used.tv_nsec / 1000000;
}

static void spin(void)
{
    KYMO_SCOPE("spin");
    for (long until_ms = used_ms() + 200; used_ms() <= until_ms;)
        for (volatile int i = 0; i < 100000; i++) {
        }
}

int main(void)
{
    enum {
        THREADS = 40,
        AT_ONCE = 4
    };
    spin();
    for (int first = 0; first < THREADS; first += AT_ONCE) {
        pthread_t threads[AT_ONCE];
        char names[AT_ONCE][16];
        for (int i = 0; i < AT_ONCE; i++) {
            snprintf(names[i], sizeof(names[i]), "nap-%d", first + i);
            if (pthread_create(&threads[i], NULL, nap, names[i]))
                return 1;
        }
        for (int i = 0; i < AT_ONCE; i++)
            pthread_join(threads[i], NULL);
    }
    usleep(300000); /* for a recorder that polls */
    return 0;
}
