/*
 * Two threads write from more sites than the recorder remembers, among more names than a sequence
 * keeps. Each event's name, category and argument can be told from its value.
 */
#include <kymo.h>
#include <pthread.h>
#include <stdio.h>

/* clang-format off */
#define SITE(n) KYMO_INSTANT_IN("c" #n, "s" #n, KYMO_INT("a" #n, n));
#define SITES_5(n) SITE(n##1) SITE(n##2) SITE(n##3) SITE(n##4) SITE(n##5)
#define SITES_20(n) SITES_5(n##1) SITES_5(n##2) SITES_5(n##3) SITES_5(n##4)
#define SITES_80(n) SITES_20(n##1) SITES_20(n##2) SITES_20(n##3) SITES_20(n##4)

static void write_sites(void) /* NOLINT(readability-function-*) */
{
    SITES_80(1) SITES_80(2) SITES_80(3) SITES_80(4)
}
/* clang-format on */

static void *write_all(void *unused)
{
    for (int n = 10000; n < 30000; n++) {
        char name[32], category[32];
        snprintf(name, sizeof(name), "s%d", n);
        snprintf(category, sizeof(category), "c%d", n);
        KYMO_SCOPE_IN("named", "", KYMO_NAME(name), KYMO_INT("n", n));
        kymo_instant(category, "plain");
        if (n % 1000 == 0)
            write_sites();
    }
    return unused;
}

int main(void)
{
    pthread_t other;
    if (pthread_create(&other, NULL, write_all, NULL) != 0)
        return 1;
    write_all(NULL);
    return pthread_join(other, NULL);
}
