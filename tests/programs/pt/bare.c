/* A whole program of a few dozen instructions, with no C library. */
#include <sys/syscall.h>

void bare_start(void);

static volatile int sink;

static __attribute__((noipa)) void bare_leaf(void)
{
    sink++;
}

void bare_start(void)
{
    for (int i = 0; i < 5; i++)
        bare_leaf();
    __asm__ volatile("syscall" : : "a"(SYS_exit), "D"(0));
}
