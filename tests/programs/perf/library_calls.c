/* A second thread that spends its time inside the C library, and in a callback from there. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define KEEP __attribute__((noipa))
#define COUNT 1000

static int compare(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

static KEEP int sort_and_print(void)
{
    static int numbers[COUNT];
    char text[64];
    for (int i = 0; i < COUNT; i++)
        numbers[i] = snprintf(text, sizeof(text), "%8d %s", i, "text") + i * 7919 % COUNT;
    qsort(numbers, COUNT, sizeof(*numbers), compare);
    return numbers[0];
}

static void *work(void *unused)
{
    while (clock() < CLOCKS_PER_SEC * 3 / 10 && sort_and_print())
        continue;
    return unused;
}

int main(void)
{
    pthread_t thread;
    return pthread_create(&thread, NULL, work, NULL) || pthread_join(thread, NULL);
}
