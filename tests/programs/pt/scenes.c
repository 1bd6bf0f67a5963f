/* pt-scenes SCENE...: short paths that are hard to nest, between the marks that pt-step looks for.
 */
#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>

#include "base/macros.h"

#define FUNCTION static __attribute__((noipa))
/* After a call, this keeps it from becoming a jump. */
#define STAY() __asm__ volatile("")

int linked_entry(int value);
void exceptions(void);

static volatile int sink;

FUNCTION void leaf(void)
{
    sink++;
}

FUNCTION void middle(int count)
{
    for (int i = 0; i < count; i++)
        leaf();
    STAY();
}

static void (*volatile pointer)(int) = middle;

FUNCTION void calls(void)
{
    for (int i = 0; i < 30; i++)
        (i % 3 ? middle : pointer)(i % 7 * 5);
    STAY();
}

FUNCTION void tail_last(int count)
{
    middle(count);
    STAY();
}

FUNCTION void tail_second(int count)
{
    leaf();
    tail_last(count + 1);
}

FUNCTION void tail_first(int count)
{
    tail_second(count + 1);
}

FUNCTION void tail_indirect(int count)
{
    pointer(count + 1);
}

/* NOLINTBEGIN(misc-no-recursion) */
FUNCTION void pong(int count);

FUNCTION void ping(int count)
{
    if (count)
        pong(count - 1);
}

FUNCTION void pong(int count)
{
    sink++;
    ping(count);
}

/* A jump table's indirect jumps stay within the function. */
FUNCTION void choose(int which)
{
    /* clang-format off */
    switch (which) {
    case 0: leaf(); break;
    case 1: sink += 3; break;
    case 2: middle(1); break;
    case 3: sink *= 5; break;
    case 4: sink ^= 9; break;
    case 5: middle(2); break;
    default: break;
    }
    /* clang-format on */
    STAY();
}

FUNCTION void tails(void)
{
    for (int i = 0; i < 7; i++) {
        tail_first(i);
        tail_indirect(i);
        choose(i);
    }
    ping(100);
    STAY();
}

FUNCTION void descend(int depth, void (*bottom)(void))
{
    if (depth)
        descend(depth - 1, bottom);
    else
        bottom();
    leaf();
    STAY();
}

FUNCTION int fibonacci(int n)
{
    int sum = n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
    __asm__ volatile("" : "+r"(sum));
    return sum;
}

/* Deeper than the processor's stack of return addresses. */
FUNCTION void recursion(void)
{
    descend(150, calls);
    sink = fibonacci(9);
}

/* Deeper than Perfetto nests slices. */
FUNCTION void abyss(void)
{
    descend(300, calls);
    STAY();
}

static sigjmp_buf landing;

FUNCTION void leap(void)
{
    siglongjmp(landing, 1);
}

FUNCTION void land(int depth, void (*bottom)(void))
{
    if (!sigsetjmp(landing, 1))
        descend(depth, bottom);
    middle(2);
    STAY();
}

FUNCTION void jumps(void)
{
    for (int depth = 0; depth < 80; depth += 26)
        land(depth, leap);
    STAY();
}

/* The jump lands in a function that is on the stack several times, and not in its newest frame. */
FUNCTION void nest(int depth)
{
    if (depth == 3 && sigsetjmp(landing, 0))
        middle(1);
    else if (depth)
        nest(depth - 1);
    else
        leap();
    leaf();
    STAY();
}
/* NOLINTEND(misc-no-recursion) */

FUNCTION void nested_jumps(void)
{
    nest(5);
    STAY();
}

static volatile char *page;

FUNCTION void on_signal(int number)
{
    middle(2);
    if (number == SIGSEGV)
        mprotect((void *)page, 1, PROT_WRITE);
    else if (number == SIGUSR2)
        (void)raise(SIGUSR1);
    else if (number == SIGILL)
        leap();
    STAY();
}

FUNCTION void touch(void)
{
    leaf();
    *page = 1;
    leaf();
    STAY();
}

FUNCTION void trap(void)
{
    __builtin_trap();
}

/* Raised, nested, from a fault that is repaired, and left by a jump. */
FUNCTION void signals(void)
{
    static const int numbers[] = { SIGUSR1, SIGUSR2, SIGSEGV, SIGILL };
    for (size_t i = 0; i < KYMO_COUNT(numbers); i++)
        sigaction(numbers[i], &(struct sigaction){ .sa_handler = on_signal }, NULL);
    (void)raise(SIGUSR1);
    (void)raise(SIGUSR2);
    page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    descend(2, touch);
    land(3, trap);
    STAY();
}

/* The first call goes through the dynamic linker, and time() is in the vDSO. */
FUNCTION void libraries(void)
{
    for (int i = 0; i < 3; i++)
        sink = linked_entry(i);
    sink = (int)time(NULL);
}

FUNCTION void *use_plugin(const char *file, const char *name)
{
    void *plugin = dlopen(file, RTLD_LAZY);
    int (*entry)(int) = plugin ? (int (*)(int))dlsym(plugin, name) : NULL;
    Dl_info found;
    if (!entry || !dladdr((void *)entry, &found))
        errx(1, "cannot load %s", file);
    sink = entry(1);
    dlclose(plugin);
    return found.dli_fbase;
}

FUNCTION void plugins(void)
{
    if (use_plugin("libpt-red.so", "red_entry") != use_plugin("libpt-blue.so", "blue_entry"))
        errx(1, "the plugins were at different addresses");
}

FUNCTION void *work(void *scene)
{
    descend(3, (void (*)(void))scene);
    return NULL;
}

FUNCTION void threads(void)
{
    void (*const scenes[])(void) = { calls, tails, recursion };
    pthread_t workers[KYMO_COUNT(scenes)];
    for (size_t i = 0; i < KYMO_COUNT(scenes); i++)
        pthread_create(&workers[i], NULL, work, (void *)scenes[i]);
    jumps();
    for (size_t i = 0; i < KYMO_COUNT(scenes); i++)
        pthread_join(workers[i], NULL);
}

/* A child runs some of this program, and then another. */
FUNCTION void children(void)
{
    pid_t child = fork();
    if (!child) {
        tails();
        execl(BARE_PROGRAM, BARE_PROGRAM, NULL);
        _exit(1);
    }
    calls();
    while (!waitpid(child, NULL, WNOHANG))
        sched_yield();
}

/* Code that is in no file. */
FUNCTION void generated(void)
{
    static const unsigned char code[] = { 0x90, 0x90, 0xc3 };
    void *memory = mmap(NULL, sizeof(code), PROT_READ | PROT_WRITE | PROT_EXEC,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    descend(2, (void (*)(void))memcpy(memory, code, sizeof(code)));
    STAY();
}

static ucontext_t outer, inner;

FUNCTION void yield(void)
{
    swapcontext(&inner, &outer);
    STAY();
}

FUNCTION void coroutine(void)
{
    for (;;)
        descend(2, yield);
}

FUNCTION void coroutines(void)
{
    static char stack[65536];
    getcontext(&inner);
    inner.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) };
    makecontext(&inner, coroutine, 0);
    for (int i = 0; i < 10; i++) {
        swapcontext(&outer, &inner);
        middle(1);
    }
}

FUNCTION void on_tick(KYMO_UNUSED int number)
{
    leaf();
    STAY();
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } scenes[] = {
        { "calls", calls },           { "tails", tails },       { "recursion", recursion },
        { "jumps", jumps },           { "signals", signals },   { "nested_jumps", nested_jumps },
        { "libraries", libraries },   { "plugins", plugins },   { "threads", threads },
        { "exceptions", exceptions }, { "children", children }, { "generated", generated },
        { "coroutines", coroutines }, { "abyss", abyss },
    };
    void (*chosen[16])(void) = { 0 };
    for (int i = 1; i < argc && i < (int)KYMO_COUNT(chosen); i++)
        for (size_t j = 0; j < KYMO_COUNT(scenes); j++)
            if (strcmp(argv[i], scenes[j].name) == 0)
                chosen[i - 1] = scenes[j].run;
    /* The first exception binds the unwinder's symbols, which would be most of the path. */
    exceptions();
    sigaction(SIGPROF, &(struct sigaction){ .sa_handler = on_tick, .sa_flags = SA_NODEFER }, NULL);

    __asm__ volatile("int3");
    for (size_t i = 0; chosen[i]; i++)
        chosen[i]();
    __asm__ volatile("int3");
}
