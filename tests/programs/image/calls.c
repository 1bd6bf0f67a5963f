/*
 * main -> outer -> middle, which stops itself, makes calls of every kind, and stops again. A test
 * steps through all that lies between. With an argument, it instead recurses that deep and stops.
 */
#include <alloca.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "leaf.h"

#define KEEP __attribute__((noipa))

static volatile int sink;

static KEEP void on_signal(int number)
{
    sink += leaf(number);
}

/* Its frame is found through the frame pointer, however the program is compiled. */
static KEEP int with_alloca(int size)
{
    volatile int *room = alloca((size_t)size * sizeof(int));
    room[0] = size;
    sink += leaf(room[0]);
    return room[0];
}

/* gcc finds this one's through a copy of the stack pointer, with DWARF expressions. */
static KEEP int realigned(int size)
{
    _Alignas(64) volatile int aligned[16];
    volatile int *room = alloca((size_t)size * sizeof(int));
    aligned[0] = room[0] = size;
    return with_alloca(size) + aligned[0] + room[0];
}

static KEEP void middle(void)
{
    struct timespec resolution;
    (void)raise(SIGSTOP);
    sink += realigned(40);
    clock_getres(CLOCK_MONOTONIC, &resolution); /* through the PLT and the vDSO */
    (void)raise(SIGUSR1);
    (void)raise(SIGSTOP);
    sink++;
}

static KEEP void outer(void)
{
    middle();
    sink++;
}

static KEEP void recurse(long depth) /* NOLINT(misc-no-recursion): that is the workload */
{
    volatile char room[1000];
    room[0] = 1;
    if (depth > 1)
        recurse(depth - 1);
    else
        (void)raise(SIGSTOP);
    sink += room[0];
}

int main(int argc, char **argv)
{
    (void)signal(SIGUSR1, on_signal);
    if (argc > 1)
        recurse(strtol(argv[1], NULL, 10));
    else
        outer();
    return sink == 0;
}
