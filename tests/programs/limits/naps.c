/* For each line "COUNT KIB" of input, sleeps COUNT times below a frame of KIB, and says "done". */
#include <alloca.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static __attribute__((noinline)) void nap_below(long count, size_t size)
{
    char *frame = alloca(size);
    explicit_bzero(frame, size);
    while (count--)
        usleep(20);
}

int main(void)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("pid %d\n", getpid());
    char line[64], *rest;
    for (int done = 1; fgets(line, sizeof(line), stdin) && strcmp(line, "exit\n") != 0; done++) {
        long count = strtol(line, &rest, 10);
        nap_below(count, strtoul(rest, NULL, 10) << 10);
        printf("done %d\n", done);
    }
    return 0;
}
